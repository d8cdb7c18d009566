"""What `explain` and `convert` share: reading and planning a model."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
from pathlib import Path
from typing import Iterator

from castwise import model_files
from castwise.cli import CommandError, options_in
from castwise.graph_rewrite import history
from castwise.graph_rewrite.analysis.shapes.inputs import InputShapes
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import Rewritten, rewrite_graph
from castwise.graph_rewrite.plan import Plan
from castwise.model_files import Model, ModelError, saved_model


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ModelError, OSError) as error:
        raise CommandError(error) from None


def planned(
    arguments: argparse.Namespace, stored_weights: str | None = None
) -> tuple[Model, Options, Rewritten]:
    options = options_in(arguments)
    if arguments.report:
        model_files.check_destination(arguments.model, arguments.report, may_exist=True)
    model = model_files.read(arguments.model, arguments.outputs)
    options = dataclasses.replace(
        options, input_shapes=_by_tensor(options.input_shapes, model), stored_weights=stored_weights
    )
    try:
        result = rewrite_graph(
            model.graph_def,
            options,
            model.inputs,
            model.outputs,
            name_of(arguments.model),
            is_only_graph=True,
        )
    except ValueError as error:
        raise CommandError(f"{arguments.model}: {error}") from None
    history.warn(result.plan)
    return model, options, result


def name_of(path: Path) -> str:
    """The model's name for reports. A served model is a folder of numbered versions."""
    path = path.resolve()
    path = path.parent if path.name in saved_model.FILE_NAMES else path
    return f"{path.parent.name}/{path.name}" if path.name.isdigit() else path.name


def _by_tensor(shapes: InputShapes, model: Model) -> InputShapes:
    """Translates input names to tensor names. A SavedModel's signatures have names of their own."""
    signatures = model.meta_graph.signature_def.values() if model.meta_graph else ()
    return tuple(
        (tensor, shape)
        for name, shape in shapes
        for tensor in sorted({known.inputs[name].name for known in signatures if name in known.inputs})
        or [name]
    )


def advice(plan: Plan, options: Options) -> str:
    """What to try when `auto` has found nothing worth lowering on the machine that runs the command."""
    if plan.lowered or not plan.matrix_ops or options.target or not options.mode.automatic:
        return ""
    return (
        "This plan is for this machine. For another, pass --target (cpu-bf16, cpu-amx, gpu-8.0, ...); "
        "to lower whatever the speed, pass --precision-mode."
    )
