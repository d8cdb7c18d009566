"""Says where a control dependency can be added without changing what a graph computes."""

from __future__ import annotations

from typing import Container, Hashable, Iterable

from castwise.graph_rewrite.graph.view import Graph, Node, Tensor, is_back_edge

_SWITCHES = ("Switch", "RefSwitch", "_SwitchN")
_MERGES = ("Merge", "RefMerge")


def producers(node: Node) -> list[Node]:
    return [tensor.node for tensor in node.inputs if not is_back_edge(tensor.node)] + node.controls


def frames(graph: Graph) -> dict[Node, tuple[bytes, ...]]:
    """The names of the lowered loops that each node's results are in, outermost first."""
    found: dict[Node, tuple[bytes, ...]] = {}
    for node in graph:
        before = producers(node)
        frame = found[before[0]] if before else ()
        if node.op in ("Enter", "RefEnter"):
            frame = (*frame, node.attr("frame_name").s)
        found[node] = frame[:-1] if node.op in ("Exit", "RefExit") else frame
    return found


def is_random(node: Node) -> bool:
    return "Random" in node.op or node.op == "TruncatedNormal"


def has_state(node: Node) -> bool:
    return node.definition is None or bool(node.definition.is_stateful)


class Waits:
    """Each node has two sets, held as bits: the conditions under which it runs, and the goals that need it.

    `goals` are groups of nodes that may be run separately, such as the fetches of a graph.
    """

    def __init__(self, graph: Graph, goals: Iterable[Iterable[Node]], fed: Container[Node]) -> None:
        self._frames = frames(graph)
        self._bits: dict[Hashable, int] = {}
        self._conditions: dict[Node, int] = {}
        for node in graph:
            self._conditions[node] = self._gather(node)
        self._goals = dict.fromkeys(graph, 0)
        for index, goal in enumerate(goals):
            for node in goal:
                self._goals[node] |= 1 << index
        self._spread_goals(graph, fed)

    def is_needed(self, node: Node) -> bool:
        return bool(self._goals[node])

    def allows(self, first: Node, then: Node) -> bool:
        """Whether `first` runs whenever `then` does. The caller sees to it that no cycle arises."""
        return (
            self._frames[first] == self._frames[then]
            and not self._conditions[first] & ~self._conditions[then]
            and not self._goals[then] & ~self._goals[first]
        )

    def _gather(self, node: Node) -> int:
        inputs = [self._of(tensor) for tensor in node.inputs if not is_back_edge(tensor.node)]
        if node.op in _MERGES:
            # It runs if any one of its inputs does.
            common = -1
            for conditions in inputs:
                common &= conditions
            return max(common, 0) | self._bit(node)
        conditions = self._bit(node) if _may_block(node) else 0
        for each in (*inputs, *(self._conditions[control] for control in node.controls)):
            conditions |= each
        return conditions

    def _of(self, tensor: Tensor) -> int:
        node = tensor.node
        return self._conditions[node] | (
            self._bit((node.inputs[1], tensor.port)) if node.op in _SWITCHES else 0
        )

    def _bit(self, condition: Hashable) -> int:
        return self._bits.setdefault(condition, 1 << len(self._bits))

    def _spread_goals(self, graph: Graph, fed: Container[Node]) -> None:
        again = True
        while again:
            again = False
            for node in reversed(graph.nodes):
                for producer in () if node in fed else (*(t.node for t in node.inputs), *node.controls):
                    goals = self._goals[producer] | self._goals[node]
                    again |= goals != self._goals[producer] and is_back_edge(producer)
                    self._goals[producer] = goals


def _may_block(node: Node) -> bool:
    """A queue or a collective may be waiting for the very op that would be made to wait for it."""
    is_variable_op = "Variable" in node.op or node.op.startswith("Resource")
    return has_state(node) and not (is_variable_op or is_random(node) or node.op == "_Arg")
