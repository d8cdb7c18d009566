"""Says where a control dependency can be added without changing what a graph computes."""

from __future__ import annotations

import itertools
from typing import Iterable

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Node, is_back_edge, producers

from . import conditions


def is_random(node: Node) -> bool:
    return opinfo.info(node.op).random


def has_state(node: Node) -> bool:
    return node.definition is None or bool(node.definition.is_stateful)


class ControlDependencies:
    """`goals` are groups of nodes that may be run separately, such as the fetches of a graph."""

    def __init__(self, graph: Graph, goals: Iterable[Iterable[Node]]) -> None:
        self._frames = conditions.frames(graph)
        self._conditions = conditions.of_nodes(graph)
        # For each node, as bits: the ops before it that may never finish, and the goals that need it.
        self._hurdles = _hurdles(graph)
        self._goals = dict.fromkeys(graph, 0)
        for index, goal in enumerate(goals):
            for node in goal:
                self._goals[node] |= 1 << index
        self._spread_goals(graph)

    def is_needed(self, node: Node) -> bool:
        return bool(self._goals[node])

    def allows(self, first: Node, then: Node) -> bool:
        """Whether `first` runs whenever `then` does. The caller sees to it that no cycle arises."""
        return (
            self._frames[first] == self._frames[then]
            and self._conditions[first] <= self._conditions[then]
            and not self._hurdles[first] & ~self._hurdles[then]
            and not self._goals[then] & ~self._goals[first]
        )

    def _spread_goals(self, graph: Graph) -> None:
        again = True
        while again:
            again = False
            for node in reversed(graph.nodes):
                for producer in () if node in graph.fed else (*(t.node for t in node.inputs), *node.controls):
                    goals = self._goals[producer] | self._goals[node]
                    again |= goals != self._goals[producer] and is_back_edge(producer)
                    self._goals[producer] = goals


def _hurdles(graph: Graph) -> dict[Node, int]:
    found: dict[Node, int] = {}
    count = itertools.count()
    for node in graph:
        found[node] = 1 << next(count) if node.op in opinfo.MERGES or _may_block(node) else 0
        for producer in producers(node):
            found[node] |= found[producer]
    return found


def _may_block(node: Node) -> bool:
    """A queue or a collective may be waiting for the very op that would be made to wait for it."""
    is_variable_op = "Variable" in node.op or node.op.startswith("Resource")
    return has_state(node) and not (is_variable_op or is_random(node) or node.op == "_Arg")
