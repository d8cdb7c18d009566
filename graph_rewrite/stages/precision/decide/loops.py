"""Finds the tensors that a loop would cast again, unchanged, in every iteration."""

from __future__ import annotations

from castwise.graph_rewrite.analysis.ranges import is_invariant
from castwise.graph_rewrite.analysis.variables import Variables
from castwise.graph_rewrite.graph.view import Node, Tensor, is_back_edge

from .choice import Entry


def hoist(tensor: Tensor, user: Node, variables: Variables) -> Entry | None:
    """Where the value of `tensor` enters its loop, if it can be cast before that."""
    # An op that waits for a Switch would run whichever way the Switch goes.
    if tensor.node.op == "Switch" or variables.written_before(tensor, user):
        return None
    source = _through_identities(tensor).node
    if source.op != "ReadVariableOp":
        enter = _entry(tensor)
        return Entry(enter, is_read=False) if enter else None
    enter = _entry(source.inputs[0])
    unwritten = not variables.written_before(source.inputs[0], source)
    return Entry(enter, is_read=True) if enter and unwritten else None


def _through_identities(tensor: Tensor) -> Tensor:
    while tensor.node.op == "Identity":
        tensor = tensor.node.inputs[0]
    return tensor


def _entry(tensor: Tensor) -> Node | None:
    """The Enter of a loop constant, or of a loop variable that never changes."""
    node = _through_identities(tensor).node
    if node.op == "Enter":
        return node if node.attr("is_constant").b else None
    if node.op != "Switch" or node.inputs[1].node.op != "LoopCond":
        return None
    merge = node.inputs[0].node
    starts = [tensor.node for tensor in merge.inputs if not is_back_edge(tensor.node)]
    is_loop_variable = (
        merge.op == "Merge" and len(starts) == 1 < len(merge.inputs) and starts[0].op == "Enter"
    )
    return starts[0] if is_loop_variable and is_invariant(merge) else None
