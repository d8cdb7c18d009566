"""What `explain` and `convert` share: the arguments that name a model, and reading and planning it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Iterator

from castwise import model_files
from castwise.cli import CommandError, flags
from castwise.graph_rewrite.analysis.inputs import InputShapes
from castwise.graph_rewrite.options.checked import Options, from_keywords
from castwise.graph_rewrite.pipeline import Rewritten, rewrite_graph
from castwise.graph_rewrite.plan import Plan
from castwise.model_files import Model, ModelError

LIMIT = "A model with its weights must fit in protobuf's limit of 2 GB."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, help="a SavedModel, a frozen graph (binary or text) or a .keras file"
    )
    parser.add_argument(
        "--outputs",
        metavar="NAME,...",
        type=lambda text: [name.strip() for name in text.split(",")],
        help="a frozen graph's outputs (default: the nodes that nothing reads)",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help="save the plan: as a page if FILE ends in .html, else as JSON",
    )
    flags.add_to(parser)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ModelError, OSError) as error:
        raise CommandError(error) from None


def planned(arguments: argparse.Namespace) -> tuple[Model, Options, Rewritten]:
    options = from_keywords(**flags.given(arguments))
    if arguments.report:
        model_files.check_destination(arguments.model, arguments.report, may_exist=True)
    model = model_files.read(arguments.model, arguments.outputs)
    options = dataclasses.replace(options, input_shapes=_by_tensor(options.input_shapes, model))
    # The commands print the plan, so its headline need not be logged too.
    logger = logging.getLogger("castwise")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        result = rewrite_graph(
            model.graph_def,
            options,
            model.inputs,
            model.outputs,
            arguments.model.resolve().name,
            is_only_graph=True,
        )
    except ValueError as error:
        raise CommandError(f"{arguments.model}: {error}") from None
    finally:
        logger.setLevel(level)
    return model, options, result


def _by_tensor(shapes: InputShapes, model: Model) -> InputShapes:
    """A SavedModel's inputs go by the names that its signatures give them."""
    signatures = model.meta_graph.signature_def.values() if model.meta_graph else ()
    return tuple(
        (tensor, shape)
        for name, shape in shapes
        for tensor in sorted({each.inputs[name].name for each in signatures if name in each.inputs}) or [name]
    )


def advice(plan: Plan, options: Options) -> str:
    """What to try when `auto` has found nothing worth lowering on the machine that runs the command."""
    if plan.lowered or not plan.matrix_ops or options.target or not options.mode.automatic:
        return ""
    return (
        "This plan is for this machine. For another, pass --target (cpu-bf16, cpu-amx, gpu-8.0, ...); "
        "to lower whatever the speed, pass --precision-mode."
    )


def size(count: int) -> str:
    unit, name = (10**9, "GB") if count >= 10**9 else (10**6, "MB") if count >= 10**6 else (10**3, "kB")
    return f"{count / unit:.1f} {name}"
