"""An op is split only if its parts account for all its attributes and operands. Any other stays whole."""

from __future__ import annotations

from typing import Iterator

from castwise.base.tf import Shape
from castwise.graph_rewrite.graph import opinfo, shapes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Names
from castwise.graph_rewrite.stages import Context

from . import parts
from .edits import Split

_REASON = "an op that TensorFlow had fused is split, so that each part can get its own type"


def decide(body: Body, context: Context) -> Iterator[Split]:
    fused = [node for node in body.graph if node.op in opinfo.REMAPPED and len(node.inputs) > 2]
    if fused:
        shapes.annotate(body.graph, body.argument_shapes, context.program.library)
    for node in fused:
        bias_is_vector = len(node.inputs[2].shape or ()) == 1
        try:
            operands = parts.of(node, Names(()), bias_is_vector).broadcast
        except parts.Unaccounted:
            continue
        if all(_broadcasts_to(operand.shape, node.outputs[0].shape) for operand in operands):
            yield Split(node.name, _REASON, bias_is_vector)


def _broadcasts_to(operand: Shape, result: Shape) -> bool:
    """Whether stock ops would broadcast it to the product's shape, and not beyond."""
    if operand is None or result is None or len(operand) > len(result):
        return False
    return all(size in (1, full) and size != -1 for size, full in zip(operand[::-1], result[::-1]))
