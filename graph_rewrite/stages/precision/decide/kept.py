"""Under XLA, lowers the backward ops that read a float32 activation, so that it is kept in 16 bits.

XLA fuses casts away, so a step's cost lies in the tensors that are stored. It also drops a cast there and
back, so the gradient's op itself has to be a 16-bit one. The forward pass keeps its numbers.
"""

from __future__ import annotations

from typing import Container

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.graph_rewrite.graph import opinfo, sizes
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.graph.walk import skip

from .choice import Choices

_REASON = "under XLA, it lets the backward pass keep a tensor in 16 bits"
# For these, an operand's relative error stays as small as it is.
_TOLERANT = opinfo.MULTIPLICATIONS | {"Neg", "ReluGrad", "Relu6Grad", "LeakyReluGrad", "SoftplusGrad"}
_CENTRING = ("Sub", "Square", "SquaredDifference")


def lower_consumers(
    graph: Graph, choices: Choices, gradients: Container[Node], exact: Container[Node]
) -> None:
    """Lowers all the backward consumers of a large activation, or none. The `exact` ones need float32."""
    backward: set[Node] = set()
    activations: dict[Node, None] = {}
    for node in graph:
        sources = [tensor.node for tensor in node.inputs if tensor.slot.dtype == DT_FLOAT]
        # A custom gradient's ops have no scope of their own.
        follows_gradient = not backward.isdisjoint((*sources, *node.controls))
        if node.op != "Const" and (follows_gradient or node in gradients):
            backward.add(node)
        elif node.op in opinfo.ALLOW or any(source in activations for source in sources):
            activations[node] = None
    for tensor in (t for node in activations if not choices.of[node].lowered for t in node.outputs):
        if tensor.slot.dtype != DT_FLOAT or (sizes.elements(tensor.shape_hint) or 0) < sizes.LARGE:
            continue
        consumers = [
            user
            for user, _ in tensor.uses
            if user in backward and not choices.of[user].lowered and user.op not in opinfo.IGNORE_VALUES
        ]
        is_safe = all(u in choices.candidates and u.op in _TOLERANT and u not in exact for u in consumers)
        if is_safe and not _is_normed(tensor):
            choices.of.update({user: choices.candidates[user]._replace(reason=_REASON) for user in consumers})


def _is_normed(tensor: Tensor) -> bool:
    """Whether a norm may take an offset out of it. So would its gradient, and bare the rounding error."""
    if tensor.node.op == "Sub" and skip(tensor.node.inputs[1], opinfo.VIEWS).node.op == "Mean":
        return False
    return any(user.op in _CENTRING or user.inputs == [tensor] * 2 for user, _ in tensor.uses)
