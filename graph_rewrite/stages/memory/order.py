"""Decides where each recomputation runs, and which control dependencies hold the large ops in order."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple

from castwise.graph_rewrite.analysis.control_dependencies import ControlDependencies, has_state
from castwise.graph_rewrite.analysis.memory import buffers
from castwise.graph_rewrite.analysis.memory.schedule import Large
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Names, Node, Tensor, colocated_with, producers
from castwise.graph_rewrite.graph.walk import dependencies

from .patches import Drop, Recompute, Wait
from .storage import Storage, can_read_copy, is_recomputable

_RECOMPUTED = "a large tensor is computed again where it is next read, instead of staying in memory"
_ORDERED = "a large op waits for the one before it, so that fewer tensors are in memory at once"
_DROPPED = "an op is left out, since its result is computed again for each reader"


class _Execution(NamedTuple):
    """One run of a node: the original, or a recomputation under a new name."""

    name: str
    # The nodes behind its inputs, and then behind its control inputs.
    sources: list[str]
    original: Node
    # The node whose turn it runs in: itself, or the consumer that it is recomputed for.
    turn: Node


class Timeline:
    """Lays out the nodes and their recomputations one after another."""

    def __init__(self, graph: Graph, large: Large, controls: ControlDependencies, storage: Storage) -> None:
        self._graph = graph
        self._large = large
        self._controls = controls
        self._storage = storage
        self._names = Names(graph.by_name)
        self._steps: list[_Execution] = []
        self._consumers: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
        # For a dropped tensor, the step that last made it and the node that last read it.
        self._latest: dict[Tensor, tuple[_Execution, Node]] = {}

    def patches(self, order: list[Node], pinned: set[Node]) -> Iterator[Recompute | Drop | Wait]:
        for node in order:
            self._add(node.name, node, node)
        unused = self._unused(pinned)
        # A node that another is colocated with must exist, although it never runs.
        anchors = {
            self._graph.by_name.get(name) for node in self._graph for name in colocated_with(node.proto)
        }
        removed = self._unused(pinned.union(filter(None, anchors)))
        for name, _, original, turn in self._steps:
            if turn is original and name in removed:
                yield Drop(name, _DROPPED)
            elif turn is not original and name not in removed:
                consumers = tuple(use for use in self._consumers[name] if use[0] not in removed)
                yield Recompute(original.name, _RECOMPUTED, name, consumers)
        yield from self._hold_in_order([step for step in self._steps if step.name not in unused], pinned)

    def _add(self, name: str, original: Node, turn: Node) -> _Execution:
        sources = _sources(original)
        for index, tensor in enumerate(original.inputs):
            if self._storage.is_dropped(tensor) and can_read_copy(turn, tensor):
                sources[index] = self._supply(tensor, turn)
                self._consumers[sources[index]].append((name, index))
        step = _Execution(name, sources, original, turn)
        self._steps.append(step)
        if original.outputs:
            self._latest[original.outputs[0]] = step, turn
        return step

    def _supply(self, tensor: Tensor, consumer: Node) -> str:
        step, last_consumer = self._latest[tensor]
        is_available = step.turn is tensor.node or self._controls.allows(step.turn, consumer)
        if not is_available or self._storage.is_long(tensor, last_consumer, consumer):
            step = self._add(self._names.fresh(f"{tensor.node.name}/castwise_again"), tensor.node, consumer)
        self._latest[tensor] = step, consumer
        return step.name

    def _unused(self, pinned: set[Node]) -> set[str]:
        """The nodes whose every consumer now has a recomputation of its own."""
        consumers = collections.Counter(name for step in self._steps for name in step.sources)
        consumers.update(
            name for node in self._graph if not self._controls.is_needed(node) for name in _sources(node)
        )
        unused = set()
        for name, sources, original, _ in reversed(self._steps):
            if not consumers[name] and original not in pinned and is_recomputable(original):
                unused.add(name)
                consumers.subtract(sources)
        return unused

    def _hold_in_order(self, steps: list[_Execution], pinned: set[Node]) -> Iterator[Wait]:
        previous: dict[str, _Execution] = {}
        viewed: dict[str, str] = {}
        present = {step.name for step in steps}
        for step in steps:
            original, turn = step.original, step.turn
            sources = [viewed.get(name, name) for name in step.sources]
            if original.op in opinfo.VIEWS:
                viewed[step.name] = sources[0]
            if not self._takes_turns(original) or original in pinned:
                continue
            before = previous.get(original.proto.device)
            previous[original.proto.device] = step
            if before and self._controls.allows(before.turn, turn):
                gate: str | None = before.name
            else:
                gate = self._last_producer(turn, present) if turn is not original else None
            if gate and gate not in sources:
                yield Wait(step.name, _ORDERED, gate)

    def _takes_turns(self, node: Node) -> bool:
        if buffers.shares_input(node) or node.op in opinfo.SHAPE_ONLY or node.op in buffers.SOURCES:
            return False
        is_plain = opinfo.info(node.op).random or not has_state(node)
        return is_plain and bool(self._large.allocated_by(node) or self._large.read_by(node))

    def _last_producer(self, consumer: Node, present: set[str]) -> str | None:
        """The last node that `consumer` depends on anyway. A Switch would let it run on either branch."""
        candidates = [p for p in producers(consumer) if p.name in present and p.op not in opinfo.CONTROL_FLOW]
        return max(candidates, key=self._storage.clock.__getitem__).name if candidates else None


def _sources(node: Node) -> list[str]:
    return [source.name for source in dependencies(node)]
