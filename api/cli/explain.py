"""`castwise explain`."""

from __future__ import annotations

import argparse

from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base import amounts
from castwise.cli import CommandError, models
from castwise.graph_rewrite.analysis import inputs, peak_memory
from castwise.model_files import Model, as_served


def run(arguments: argparse.Namespace) -> int:
    if arguments.batch_size < 1:
        raise CommandError(f"--batch-size must be at least 1, not {arguments.batch_size}")
    with models.one_line_errors():
        model, options, (mixed, plan) = models.planned(arguments, arguments.weights)
        if arguments.report:
            plan.save(arguments.report)
    print(plan)
    shapes = options.input_shapes
    batch_size = inputs.batch_size_in(shapes) or arguments.batch_size
    graphs = (model.graph_def, as_served(model, mixed))
    before, after = (_peak(model, graph_def, batch_size, shapes) for graph_def in graphs)
    emulated = " (emulated ops still hold float32)" if any(op.emulated for op in plan.lowered) else ""
    print(
        f"Estimated peak memory of inference at batch size {batch_size}: "
        f"{amounts.to_text(before)} in float32, {amounts.to_text(after)} mixed{emulated}"
    )
    if models.advice(plan, options):
        print(models.advice(plan, options))
    return 0


def _peak(model: Model, graph_def: GraphDef, batch_size: int, shapes: inputs.InputShapes) -> int:
    """Signatures run one at a time, so the largest counts."""
    runs = model.signatures.values() or [model.outputs]
    return max(peak_memory.estimate(graph_def, outputs, batch_size, shapes) for outputs in runs)
