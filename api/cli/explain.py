"""`castwise explain`."""

from __future__ import annotations

import argparse

from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base import amounts
from castwise.base.tf.internals import shape_of
from castwise.cli import CommandError, models
from castwise.graph_rewrite.analysis.memory import buffers, peak_memory
from castwise.graph_rewrite.analysis.shapes import inputs
from castwise.graph_rewrite.graph import graph_state
from castwise.model_files import Model, as_served

# Python's loader, Grappler and the executor each hold the graph. Measured on dense, convolutional, recurrent
# and transformer models of 300 to 4000 nodes.
_BYTES_FOR_A_NODE = 30_000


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
    peaks = [_peak(model, graph_def, batch_size, shapes) for graph_def in graphs]
    emulated = " (emulated ops still hold float32)" if any(op.emulated for op in plan.lowered) else ""
    pair = "{} in float32, {} mixed".format
    print(f"Estimated peak memory of inference at batch size {batch_size}{emulated}:")
    print(f"  weights and tensors: {pair(*map(amounts.to_text, peaks))}")
    if model.meta_graph:
        served = (amounts.to_text(_in_process(*pair)) for pair in zip(graphs, peaks))
        print(f"  added to a Python process on a CPU: {pair(*served)}")
    if models.advice(plan, options):
        print(models.advice(plan, options))
    return 0


def _peak(model: Model, graph_def: GraphDef, batch_size: int, shapes: inputs.InputShapes) -> int:
    """The model's peak memory: the largest of its signatures', since they run one at a time."""
    runs = model.signatures.values() or [model.outputs]
    return max(peak_memory.estimate(graph_def, outputs, batch_size, shapes) for outputs in runs)


def _in_process(graph_def: GraphDef, peak: int) -> int:
    """Estimates the memory of a process that serves the graph."""
    # glibc keeps about as many freed bytes as the tensors of one call take.
    nodes = list(graph_state.all_nodes(graph_def))
    weights = sum(
        buffers.bytes_of(shape_of(tensor.tensor_shape), tensor.dtype)
        for tensor in (node.attr["value"].tensor for node in nodes if node.op == "Const")
    )
    return weights + 2 * max(peak - weights, 0) + _BYTES_FOR_A_NODE * len(nodes)
