"""Says where a control dependency can be added without changing what a graph computes.

The domain is sets of nodes, as bits. Blocking ops, which may never finish, are carried forward, and the goals
that need a node are carried backward. An op that only the training step needs may not come before one that
the loss needs, since fetching the loss alone would then run it.
"""

from __future__ import annotations

from typing import Iterable

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Node, producers
from castwise.graph_rewrite.graph.walk import propagate

from . import conditions


def has_state(node: Node) -> bool:
    return node.definition is None or bool(node.definition.is_stateful)


class ControlDependencies:
    """`goals` are groups of nodes that may be run separately, such as the fetches of a graph."""

    def __init__(self, graph: Graph, goals: Iterable[Iterable[Node]]) -> None:
        self._frames = conditions.frames(graph)
        self._conditions = conditions.of_nodes(graph)
        self._blocking = _blocking_ops(graph)
        bits: dict[Node, int] = {}
        for index, goal in enumerate(goals):
            bits.update({node: bits.get(node, 0) | 1 << index for node in goal})
        self._goals = propagate(graph, bits, backwards=True, cut=graph.fed)

    def is_needed(self, node: Node) -> bool:
        return bool(self._goals[node])

    def allows(self, first: Node, then: Node) -> bool:
        """Whether `first` runs whenever `then` does. The caller sees to it that no cycle arises."""
        return (
            self._frames[first] == self._frames[then]
            and self._conditions[first] <= self._conditions[then]
            and not self._blocking[first] & ~self._blocking[then]
            and not self._goals[then] & ~self._goals[first]
        )


def _blocking_ops(graph: Graph) -> dict[Node, int]:
    """For each node, those before it in the same iteration."""
    blocking = [node for node in graph if node.op in opinfo.MERGES or _may_block(node)]
    found = {**dict.fromkeys(graph, 0), **{node: 1 << index for index, node in enumerate(blocking)}}
    for node in graph:
        for producer in producers(node):
            found[node] |= found[producer]
    return found


def _may_block(node: Node) -> bool:
    """A queue or a collective may be waiting for the very op that would be made to wait for it."""
    facts = opinfo.info(node.op)
    return has_state(node) and not (facts.on_variable or facts.random or node.op == "_Arg")
