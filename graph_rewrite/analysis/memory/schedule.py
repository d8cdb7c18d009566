"""Finds an order of a graph's ops in which few large tensors are alive at once.

It is a forward list scheduler, whose state is the consumers that each large buffer still has. An op that
frees as much as it allocates runs as soon as it can, as the Relu after a matrix op does. A cheap op runs only
when its result is about to be read. The rest keep the order in which they become ready.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor, producers

from . import buffers


class Large:
    """The tensors of a graph that are worth managing. A view stands for the tensor that it shows."""

    def __init__(self, nodes: Sequence[Node], floor: int) -> None:
        self._bytes = buffers.tensor_bytes(nodes)
        self._owner: dict[Tensor, Tensor] = {}
        for node in nodes:
            if node.op in opinfo.VIEWS:
                self._owner[node.outputs[0]] = self.owner(node.inputs[0])
        own = {t: size for t, size in self._bytes.items() if size >= floor and t not in self._owner}
        self.typical = _weighted_median(own)
        self._large = {tensor: size for tensor, size in own.items() if size >= self.typical // 16}

    def owner(self, tensor: Tensor) -> Tensor:
        return self._owner.get(tensor, tensor)

    def size(self, tensor: Tensor) -> int:
        """The bytes of the buffer behind `tensor`; 0 if it is not large."""
        return self._large.get(self._owner.get(tensor, tensor), 0)

    def allocated_by(self, node: Node) -> int:
        if buffers.shares_input(node) or node.op in buffers.SOURCES:
            return 0
        return sum([self._large.get(tensor, 0) for tensor in node.outputs])

    def read_by(self, node: Node) -> list[Tensor]:
        owners = () if node.op in opinfo.VIEWS else dict.fromkeys(map(self.owner, node.inputs))
        return [tensor for tensor in owners if tensor in self._large]


def _weighted_median(sizes: Mapping[Tensor, int]) -> int:
    remaining = sum(sizes.values()) / 2
    for size in sorted(sizes.values()):
        remaining -= size
        if remaining <= 0:
            return size
    return 0


def frugal_order(nodes: Sequence[Node], large: Large) -> list[Node]:
    """`nodes` come producers first. A producer that is not among them is taken to have run."""
    return _Scheduler(nodes, large).run()


class _Scheduler:
    def __init__(self, nodes: Sequence[Node], large: Large) -> None:
        self._nodes = nodes
        self._large = large
        self._rank = {node: rank for rank, node in enumerate(nodes)}
        self._reads = {node: large.read_by(node) for node in nodes}
        self._missing = {node: {p for p in producers(node) if p in self._rank} for node in nodes}
        self._dependents: dict[Node, list[Node]] = {node: [] for node in nodes}
        self._consumers: dict[Tensor, set[Node]] = {}
        for node in nodes:
            for producer in self._missing[node]:
                self._dependents[producer].append(node)
            for tensor in self._reads[node]:
                self._consumers.setdefault(tensor, set()).add(node)
        self._done: dict[Node, None] = {}

    def run(self) -> list[Node]:
        for node in self._nodes:
            if self._is_free(node):
                self._emit(node)
        costly = [node for node in self._nodes if self._reads[node] and not buffers.is_cheap(node)]
        for goal in (*costly, *self._nodes):
            self._reach(goal)
        return list(self._done)

    def _reach(self, goal: Node) -> None:
        stack = [goal]
        while stack:
            node = stack[-1]
            if self._missing[node]:
                # The deepest input goes first, so that a shallow one does not wait in memory for it.
                stack += sorted(self._missing[node], key=self._rank.__getitem__)
            elif stack.pop() not in self._done:
                self._emit(node)

    def _emit(self, first: Node) -> None:
        stack = [first]
        while stack:
            node = stack.pop()
            if node in self._done:
                continue
            self._done[node] = None
            woken: list[Node] = []
            for tensor in self._reads[node]:
                consumers = self._consumers[tensor]
                consumers.remove(node)
                woken += consumers if len(consumers) == 1 else ()
            for dependent in self._dependents[node]:
                self._missing[dependent].remove(node)
                woken.append(dependent)
            stack += sorted(filter(self._is_free, woken), key=self._large.allocated_by, reverse=True)

    def _is_free(self, node: Node) -> bool:
        if self._missing[node] or node in self._done:
            return False
        freed = sum([self._large.size(t) for t in self._reads[node] if len(self._consumers[t]) == 1])
        return self._large.allocated_by(node) <= freed
