"""What `explain` and `convert` share: reading and planning a model."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
from pathlib import Path
from typing import Callable, Iterator

from castwise import model_files
from castwise.cli import CommandError, options_in
from castwise.graph_rewrite import history
from castwise.graph_rewrite.analysis.shapes.inputs import InputShapes
from castwise.graph_rewrite.graph import graph_state, naming
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.findings import RAW_INPUTS, Findings, Kept
from castwise.graph_rewrite.pipeline import Rewritten, rewrite_graph
from castwise.graph_rewrite.plan import Plan
from castwise.measure import saved
from castwise.measure.npz import DataError, NpzFile
from castwise.model_files import Model, ModelError, saved_model

_MOST_CHECKED = 64


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (DataError, ModelError, OSError) as error:
        raise CommandError(error) from None


def planned(
    arguments: argparse.Namespace, stored_weights: str | None = None
) -> tuple[Model, Options, Rewritten]:
    options = options_in(arguments)
    if arguments.report:
        model_files.check_destination(arguments.model, arguments.report, may_exist=True)
    data = NpzFile(arguments.data) if getattr(arguments, "data", None) else None
    model = model_files.read(arguments.model, arguments.outputs)
    options = dataclasses.replace(
        options, input_shapes=_by_tensor(options.input_shapes, model), stored_weights=stored_weights
    )

    def rewritten(findings: Findings | None) -> Rewritten:
        chosen, name = dataclasses.replace(options, findings=findings), name_of(arguments.model)
        return rewrite_graph(model.graph_def, chosen, model.inputs, model.outputs, name, is_only_graph=True)

    try:
        result = rewritten(None)
        if data:
            result = _checked_on_data(arguments, data, options, result, rewritten)
    except ValueError as error:
        raise CommandError(f"{arguments.model}: {error}") from None
    history.warn(result.plan)
    return model, options, result


def _checked_on_data(
    arguments: argparse.Namespace,
    data: NpzFile,
    options: Options,
    unchecked: Rewritten,
    rewritten: Callable[[Findings], Rewritten],
) -> Rewritten:
    model = model_files.read(arguments.model, arguments.outputs, whole=True)
    subject = saved.subject_of(
        model, name_of(arguments.model), data, arguments.signature, arguments.batch_size, spread=_MOST_CHECKED
    )
    verifier = saved.checked(subject, options)
    if not (verifier and verifier.findings):
        return unchecked
    # The data says nothing of another signature's inputs.
    seen = {naming.as_written(node.name) for node in graph_state.all_nodes(subject.graph_def)}
    raw = {naming.as_written(op.name) for op in unchecked.plan.matrix_ops if op.reason == RAW_INPUTS}
    kept = (*verifier.findings.kept, *(Kept(name, RAW_INPUTS, "") for name in sorted(raw - seen)))
    graph_def, plan = rewritten(verifier.findings._replace(kept=kept))
    return Rewritten(graph_def, verifier.annotated(plan))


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
