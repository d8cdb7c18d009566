"""Finds the conditions under which each node of a graph with lowered control flow runs.

The domain is sets of conditions, and it runs forward. A node with one dead input does not run at all, so it
has the union of its inputs' conditions. In `tf.cond(p, f, g)` the nodes of `f` have `{(p, 1)}`, those of `g`
have `{(p, 0)}`, and the Merge after them has neither.
"""

from __future__ import annotations

from typing import FrozenSet, Tuple, Union

from tensorflow.core.framework.types_pb2 import DT_BOOL

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor, is_back_edge, producers
from castwise.graph_rewrite.graph.walk import skip

# A predicate and the port that it must choose, a loop's frame, or a Merge that we cannot see through.
Condition = Union[Tuple[Tensor, int], bytes, Node]
Conditions = FrozenSet[Condition]

_ALWAYS: Conditions = frozenset()


def frames(graph: Graph) -> dict[Node, tuple[bytes, ...]]:
    """The names of the lowered loops that each node's results are in, outermost first."""
    found: dict[Node, tuple[bytes, ...]] = {}
    for node in graph:
        before = producers(node)
        frame = found[before[0]] if before else ()
        if node.op in opinfo.ENTERS:
            frame = (*frame, node.attr("frame_name").s)
        found[node] = frame[:-1] if node.op in opinfo.EXITS else frame
    return found


def of_nodes(graph: Graph) -> dict[Node, Conditions]:
    of: dict[Node, Conditions] = {}

    def of_tensor(tensor: Tensor) -> Conditions:
        node = tensor.node
        if node.op not in opinfo.SWITCHES:
            return of[node]
        return of[node] | {(skip(node.inputs[1], ("Identity",)), tensor.port)}

    for node in graph:
        given = [of_tensor(tensor) for tensor in node.inputs if not is_back_edge(tensor.node)]
        if node.op in opinfo.MERGES:
            given = [_either(node, given)]
        needed = _ALWAYS
        for more in (*given, *(of[control] for control in node.controls)):
            needed = needed if more <= needed else needed | more
        if node.op in opinfo.ENTERS:
            needed |= {node.attr("frame_name").s}
        elif node.op in opinfo.EXITS:
            needed = _after_loop(node, of)
        of[node] = needed
    return of


def _either(merge: Node, alternatives: list[Conditions]) -> Conditions:
    if len(alternatives) == 1:
        return alternatives[0]
    if len(alternatives) == 2:
        first, second = alternatives
        choices = [c for c in (*(first - second), *(second - first)) if isinstance(c, tuple)]
        is_one_test = len(first ^ second) == len(choices) == 2 and len(first) == len(second)
        if is_one_test and choices[0][0] is choices[1][0] and choices[0][0].slot.dtype == DT_BOOL:
            return first & second
    return frozenset([merge])


def _after_loop(exit_node: Node, of: dict[Node, Conditions]) -> Conditions:
    """A loop's result is alive if the variable was when it entered."""
    node = exit_node
    for op in ("Switch", "Merge", "Enter"):
        node = next((t.node for t in node.inputs if t.node.op in (op, f"Ref{op}")), exit_node)
        if node is exit_node:
            return frozenset([exit_node])
    return of[node] - {node.attr("frame_name").s}
