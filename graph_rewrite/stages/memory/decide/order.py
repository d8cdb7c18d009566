"""Decides where each repeat runs, and what each large op waits for."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple

from castwise.graph_rewrite.analysis import buffers
from castwise.graph_rewrite.analysis.control_dependencies import ControlDependencies, has_state, is_random
from castwise.graph_rewrite.analysis.schedule import Large
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Names, Node, Tensor, colocated_with, producers
from castwise.graph_rewrite.stages.memory.edits import Drop, Recompute, Wait

from .storage import Storage, can_be_served, is_repeatable

_RECOMPUTED = "a large tensor is computed again where it is next read, instead of staying in memory"
_ORDERED = "a large op waits for the one before it, so that fewer tensors are in memory at once"
_DROPPED = "an op is left out, since its result is computed again for each reader"


class _Step(NamedTuple):
    name: str
    # The nodes behind its inputs, and then behind its control inputs.
    sources: list[str]
    original: Node
    # The node whose turn it runs in: itself, or the reader that it is repeated for.
    turn: Node


class Order:
    def __init__(self, graph: Graph, large: Large, waits: ControlDependencies, storage: Storage) -> None:
        self._graph = graph
        self._large = large
        self._waits = waits
        self._storage = storage
        self._names = Names(graph.by_name)
        self._steps: list[_Step] = []
        self._readers: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
        # For a dropped tensor, the step that last made it and the node that last read it.
        self._latest: dict[Tensor, tuple[_Step, Node]] = {}

    def edits(self, order: list[Node], pinned: set[Node]) -> Iterator[Recompute | Drop | Wait]:
        for node in order:
            self._add(node.name, node, node)
        unread = self._unread(pinned)
        # A node that another is colocated with must exist, although it never runs.
        anchors = {
            self._graph.by_name.get(name) for node in self._graph for name in colocated_with(node.proto)
        }
        removed = self._unread(pinned.union(filter(None, anchors)))
        for name, _, original, turn in self._steps:
            if turn is original and name in removed:
                yield Drop(name, _DROPPED)
            elif turn is not original and name not in removed:
                readers = tuple(use for use in self._readers[name] if use[0] not in removed)
                yield Recompute(original.name, _RECOMPUTED, name, readers)
        yield from self._hold_in_order([step for step in self._steps if step.name not in unread], pinned)

    def _add(self, name: str, original: Node, turn: Node) -> _Step:
        sources = _sources(original)
        for index, tensor in enumerate(original.inputs):
            if self._storage.is_dropped(tensor) and can_be_served(turn, tensor):
                sources[index] = self._supply(tensor, turn)
                self._readers[sources[index]].append((name, index))
        step = _Step(name, sources, original, turn)
        self._steps.append(step)
        if original.outputs:
            self._latest[original.outputs[0]] = step, turn
        return step

    def _supply(self, tensor: Tensor, reader: Node) -> str:
        step, last_reader = self._latest[tensor]
        is_at_hand = step.turn is tensor.node or self._waits.allows(step.turn, reader)
        if not is_at_hand or self._storage.is_long(tensor, last_reader, reader):
            step = self._add(self._names.fresh(f"{tensor.node.name}/castwise_again"), tensor.node, reader)
        self._latest[tensor] = step, reader
        return step.name

    def _unread(self, pinned: set[Node]) -> set[str]:
        """The nodes whose every reader now has a repeat of its own."""
        readers = collections.Counter(name for step in self._steps for name in step.sources)
        readers.update(
            name for node in self._graph if not self._waits.is_needed(node) for name in _sources(node)
        )
        unread = set()
        for name, sources, original, _ in reversed(self._steps):
            if not readers[name] and original not in pinned and is_repeatable(original):
                unread.add(name)
                readers.subtract(sources)
        return unread

    def _hold_in_order(self, steps: list[_Step], pinned: set[Node]) -> Iterator[Wait]:
        previous: dict[str, _Step] = {}
        shown: dict[str, str] = {}
        present = {step.name for step in steps}
        for step in steps:
            original, turn = step.original, step.turn
            sources = [shown.get(name, name) for name in step.sources]
            if original.op in opinfo.VIEWS:
                shown[step.name] = sources[0]
            if not self._takes_turns(original) or original in pinned:
                continue
            before = previous.get(original.proto.device)
            previous[original.proto.device] = step
            if before and self._waits.allows(before.turn, turn):
                gate: str | None = before.name
            else:
                gate = self._last_producer(turn, present) if turn is not original else None
            if gate and gate not in sources:
                yield Wait(step.name, _ORDERED, gate)

    def _takes_turns(self, node: Node) -> bool:
        if buffers.shares_input(node) or node.op in opinfo.SHAPE_ONLY or node.op in buffers.SOURCES:
            return False
        is_plain = is_random(node) or not has_state(node)
        return is_plain and bool(self._large.allocated_by(node) or self._large.read_by(node))

    def _last_producer(self, reader: Node, present: set[str]) -> str | None:
        """What `reader` waits for anyway. Waiting for a Switch would mean running on either branch."""
        candidates = [p for p in producers(reader) if p.name in present and p.op not in opinfo.CONTROL_FLOW]
        return max(candidates, key=self._storage.clock.__getitem__).name if candidates else None


def _sources(node: Node) -> list[str]:
    return [source.name for source in (*(tensor.node for tensor in node.inputs), *node.controls)]
