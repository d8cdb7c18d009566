"""`castwise explain`."""

from __future__ import annotations

import argparse

from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.cli import CommandError, models
from castwise.graph_rewrite import peak_memory
from castwise.model_files import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = models.LIMIT
    models.add_arguments(parser)
    parser.add_argument(
        "--batch-size",
        "--batch_size",
        metavar="N",
        type=int,
        default=32,
        help="for the memory estimate, where the model leaves it open (default: 32)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.batch_size < 1:
        raise CommandError(f"--batch-size must be at least 1, not {arguments.batch_size}")
    with models.one_line_errors():
        model, options, (mixed, plan) = models.planned(arguments)
        if arguments.report:
            plan.save(arguments.report)
    print(plan)
    before, after = (_peak(model, graph_def, arguments.batch_size) for graph_def in (model.graph_def, mixed))
    emulated = " (emulated ops still hold float32)" if any(op.emulated for op in plan.lowered) else ""
    print(
        f"Estimated peak memory of inference at batch size {arguments.batch_size}: "
        f"{models.size(before)} in float32, {models.size(after)} mixed{emulated}"
    )
    if models.advice(plan, options):
        print(models.advice(plan, options))
    return 0


def _peak(model: Model, graph_def: GraphDef, batch_size: int) -> int:
    """Signatures run one at a time, so the largest counts."""
    runs = model.signatures.values() or [model.outputs]
    return max(peak_memory.estimate(graph_def, outputs, batch_size) for outputs in runs)
