"""Shortens the lives of large tensors, above all the float32 ones that the backward pass reads.

A tensor that would wait long for its next reader is dropped, and computed again just before that
reader from smaller tensors that are kept instead. Only cheap ops that always give the same result are
repeated, so no number changes. Control dependencies then hold the large ops to an order that needs
little memory; they also keep Grappler from merging a repeat with its original.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.analysis import buffers
from castwise.graph_rewrite.analysis.schedule import Large, frugal_order
from castwise.graph_rewrite.analysis.variables import Variables
from castwise.graph_rewrite.analysis.waits import Waits, has_state, is_random, producers
from castwise.graph_rewrite.devices import device
from castwise.graph_rewrite.draft import Draft
from castwise.graph_rewrite.graph import lists, sizes
from castwise.graph_rewrite.graph.marks import SETTLED
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Names, Node, Tensor, split_name
from castwise.graph_rewrite.plan import Edit

# A body in which less than this could be freed is left alone.
WORTHWHILE_BYTES = 64 << 20
# Where the stage would slow a step down, it has to free this much of the machine's memory.
_SHARE_OF_MEMORY = 1 / 4
_SMALLEST_BYTES = 128 << 10
# A tensor waits long if this many like it, or of typical size, are allocated before it is read again.
_LONG_WAIT = 8
# The most ops that are repeated for one tensor.
_LONGEST_RECIPE = 8
# A matrix op that does no more than this for each element of its result costs about as much as writing it.
_CHEAP_FLOPS = 128

_RECOMPUTED = "a large tensor is computed again where it is next read, instead of staying in memory"
_ORDERED = "a large op waits for the one before it, so that fewer tensors are in memory at once"


def apply(draft: Draft) -> None:
    # `auto` is after speed alone, and XLA fuses and orders the ops by itself.
    if draft.options.mode.automatic or draft.body.compiled:
        return
    sizes = buffers.tensor_bytes(draft.body.graph)
    worthwhile = WORTHWHILE_BYTES
    if _costs_speed(draft):
        sizes = {tensor: size for tensor, size in sizes.items() if not tensor.guessed}
        worthwhile = max(worthwhile, int(_SHARE_OF_MEMORY * device.host_memory()))
    if sum(size for size in sizes.values() if size >= _SMALLEST_BYTES) < worthwhile:
        return
    graph = draft.view()
    fed = {graph.by_name[node.name] for node in draft.body.fed}
    goals = _goals(draft, graph)
    waits = Waits(graph, goals, fed)
    needed = [node for node in graph if waits.is_needed(node)]
    large = Large(graph.nodes, _SMALLEST_BYTES)
    order = frugal_order(needed, large)
    pinned = fed.union(*goals)
    storage = _Storage(graph, order, large, pinned)
    if storage.saved >= worthwhile:
        _Rewriter(draft, graph, large, waits, storage).write(order, pinned)


def _costs_speed(draft: Draft) -> bool:
    """On a CPU that computes in 16 bits, the waits leave cores idle, and most tensors have shrunk already."""
    where = draft.machine.device()
    is_native = where.kind == "CPU" and draft.options.dtype_on(where) in where.fast
    return is_native and not draft.options.limits_memory


def _goals(draft: Draft, graph: Graph) -> list[list[Node]]:
    """A graph's fetches may be asked for one at a time. A function runs as a whole."""
    names = sorted(node.name for node in draft.body.fetched)
    function = draft.body.function
    if function is not None:
        names += [*function.control_ret.values(), *(n.name for n in graph if n.op == "_Retval")]
    fetched = [graph.by_name[name] for name in names]
    return [fetched] if any(node.op in ("_Arg", "_Retval") for node in graph) else [[n] for n in fetched]


class _Recipe(NamedTuple):
    """One way to have a tensor later: keep some, and repeat the ops behind others."""

    kept: frozenset[Tensor] = frozenset()
    repeated: frozenset[Tensor] = frozenset()


class _Storage:
    """Decides, for each tensor that waits long, whether to keep it or what to keep in its place."""

    def __init__(self, graph: Graph, order: list[Node], large: Large, pinned: set[Node]) -> None:
        self._large = large
        self._pinned = pinned
        self._variables = Variables(graph)
        self._kept: set[Tensor] = set()
        self._repeated: set[Tensor] = set()
        self.saved = 0
        # The bytes that each node's device has allocated by the time that it runs.
        self.clock: dict[Node, int] = {}
        allocated: dict[str, int] = collections.defaultdict(int)
        for node in order:
            self.clock[node] = allocated[node.proto.device]
            allocated[node.proto.device] += large.allocated_by(node)
        for node in order:
            for tensor in node.outputs:
                if large.size(tensor) and self._waits_long(tensor):
                    self._decide(tensor)

    def is_dropped(self, tensor: Tensor) -> bool:
        return tensor in self._repeated and self._large.owner(tensor) not in self._kept

    def is_long(self, tensor: Tensor, since: Node, until: Node) -> bool:
        unit = max(self._large.size(tensor), self._large.typical)
        return self.clock[until] - self.clock[since] > _LONG_WAIT * unit

    def _waits_long(self, tensor: Tensor) -> bool:
        readers = sorted((u for u, _ in tensor.uses if u in self.clock), key=self.clock.__getitem__)
        return any(self.is_long(tensor, *pair) for pair in zip([tensor.node, *readers], readers))

    def _decide(self, tensor: Tensor) -> None:
        owner = self._large.owner(tensor)
        recipe = _Recipe(frozenset([owner]))
        if all(_can_be_served(user, tensor) for user, _ in tensor.uses):
            # The deepest search may branch into too many ops, where a shallower one would not.
            recipes = [self._cheapest(tensor, depth, {}) for depth in range(2, _LONGEST_RECIPE + 1, 2)]
            recipe = min(recipes, key=self._bytes)
        if owner not in self._kept:
            self.saved += self._large.size(tensor) - self._bytes(recipe)
        self._kept |= recipe.kept
        self._repeated |= recipe.repeated

    def _cheapest(self, tensor: Tensor, depth: int, known: dict[Tensor, _Recipe]) -> _Recipe:
        node, owner = tensor.node, self._large.owner(tensor)
        if not self._large.size(tensor) or owner in self._kept:
            return _Recipe()
        if tensor not in known:
            known[tensor] = _Recipe(frozenset([owner]))
            if depth and self._can_repeat(node):
                parts = [self._cheapest(source, depth - 1, known) for source in node.inputs]
                recipe = _Recipe(
                    frozenset().union(*(part.kept for part in parts)),
                    frozenset([tensor]).union(*(part.repeated for part in parts)),
                )
                if self._bytes(recipe) < self._large.size(tensor) and len(recipe.repeated) <= _LONGEST_RECIPE:
                    known[tensor] = recipe
        return known[tensor]

    def _bytes(self, recipe: _Recipe) -> int:
        return sum(map(self._large.size, recipe.kept))

    def _can_repeat(self, node: Node) -> bool:
        if not _is_repeatable(node) or node in self._pinned:
            return False
        # A reference variable's buffer may have been updated by the time of the repeat.
        return not any(map(self._variables.shares_buffer, node.inputs))


def _is_repeatable(node: Node) -> bool:
    if node.op not in lists.ALLOW:
        return buffers.is_cheap(node)
    # Only an emulated product, which stands between casts: Grappler might fuse just one copy of another.
    is_emulated = SETTLED in node.proto.attr and node.proto.attr[SETTLED].s not in (b"", FLOAT32.encode())
    flops, elements = sizes.flops(node), sizes.elements(node.outputs[0].likely)
    return bool(is_emulated and flops and elements and flops <= _CHEAP_FLOPS * elements)


def _can_be_served(user: Node, tensor: Tensor) -> bool:
    if user.op in lists.CONTROL_FLOW or user.op == "_Retval":
        return False
    return bool(user.proto.device == tensor.node.proto.device)


class _Step(NamedTuple):
    proto: NodeDef
    original: Node
    # The node whose turn it runs in: itself, or the reader that it is repeated for.
    turn: Node


class _Rewriter:
    def __init__(self, draft: Draft, graph: Graph, large: Large, waits: Waits, storage: _Storage) -> None:
        self._draft = draft
        self._graph = graph
        self._large = large
        self._waits = waits
        self._storage = storage
        self._names = Names(graph.by_name)
        self._steps: list[_Step] = []
        # For a dropped tensor, the step that last made it and the node that last read it.
        self._latest: dict[Tensor, tuple[_Step, Node]] = {}

    def write(self, order: list[Node], pinned: set[Node]) -> None:
        for node in order:
            self._add(node.proto, node, node)
        repeats = [step for step in self._steps if step.turn is not step.original]
        nodes = [*self._draft.nodes, *(step.proto for step in repeats)]
        unread = self._unread(nodes, pinned)
        # A node that another is colocated with must exist, although it never runs.
        anchors = {self._graph.by_name.get(name) for proto in nodes for name in _colocated_with(proto)}
        removed = self._unread(nodes, pinned.union(filter(None, anchors)))
        self._draft.nodes = [proto for proto in nodes if proto.name not in removed]
        for name in dict.fromkeys(step.original.name for step in repeats if step.proto.name not in unread):
            self._draft.edits.append(Edit("recompute", name, _RECOMPUTED, self._draft.body.name))
        self._hold_in_order([step for step in self._steps if step.proto.name not in unread], pinned)

    def _add(self, proto: NodeDef, original: Node, turn: Node) -> _Step:
        for index, tensor in enumerate(original.inputs):
            if self._storage.is_dropped(tensor) and _can_be_served(turn, tensor):
                proto.input[index] = self._supply(tensor, turn)
        step = _Step(proto, original, turn)
        self._steps.append(step)
        if original.outputs:
            self._latest[original.outputs[0]] = step, turn
        return step

    def _supply(self, tensor: Tensor, reader: Node) -> str:
        step, last_reader = self._latest[tensor]
        is_at_hand = step.turn is tensor.node or self._waits.allows(step.turn, reader)
        if not is_at_hand or self._storage.is_long(tensor, last_reader, reader):
            step = self._add(self._copy(tensor.node), tensor.node, reader)
        self._latest[tensor] = step, reader
        return str(step.proto.name)

    def _copy(self, node: Node) -> NodeDef:
        proto = NodeDef()
        proto.CopyFrom(node.proto)
        proto.name = self._names.fresh(f"{node.name}/castwise_again")
        proto.input[: len(node.inputs)] = [tensor.name for tensor in node.inputs]
        if SETTLED not in proto.attr:
            proto.attr[SETTLED].b = True
        return proto

    def _unread(self, nodes: list[NodeDef], pinned: set[Node]) -> set[str]:
        """The nodes whose every reader now has a repeat of its own."""
        readers = collections.Counter(name for proto in nodes for name in _sources(proto))
        unread = set()
        for proto, original, _ in reversed(self._steps):
            if not readers[proto.name] and original not in pinned and _is_repeatable(original):
                unread.add(proto.name)
                readers.subtract(_sources(proto))
        return unread

    def _hold_in_order(self, steps: list[_Step], pinned: set[Node]) -> None:
        previous: dict[str, _Step] = {}
        shown: dict[str, str] = {}
        present = {step.proto.name for step in steps}
        for step in steps:
            proto, original, turn = step
            sources = [shown.get(name, name) for name in _sources(proto)]
            if original.op in buffers.VIEWS:
                shown[proto.name] = sources[0]
            if not self._takes_turns(original) or original in pinned:
                continue
            before = previous.get(proto.device)
            previous[proto.device] = step
            if before and self._waits.allows(before.turn, turn):
                gate = before.proto.name
            else:
                gate = self._last_producer(turn, present) if turn is not original else None
            if gate and gate not in sources:
                proto.input.append(f"^{gate}")
                self._draft.edits.append(Edit("wait", proto.name, _ORDERED, self._draft.body.name))

    def _takes_turns(self, node: Node) -> bool:
        if buffers.shares_input(node) or node.op in lists.SHAPE_ONLY or node.op in buffers.SOURCES:
            return False
        is_plain = is_random(node) or not has_state(node)
        return is_plain and bool(self._large.allocated_by(node) or self._large.read_by(node))

    def _last_producer(self, reader: Node, present: set[str]) -> str | None:
        """What `reader` waits for anyway. Waiting for a Switch would mean running on either branch."""
        candidates = [p for p in producers(reader) if p.name in present and p.op not in lists.CONTROL_FLOW]
        return max(candidates, key=self._storage.clock.__getitem__).name if candidates else None


def _colocated_with(proto: NodeDef) -> list[str]:
    groups = proto.attr["_class"].list.s if "_class" in proto.attr else ()
    return [group.decode().partition("loc:@")[2] for group in groups]


def _sources(proto: NodeDef) -> list[str]:
    return [split_name(text.lstrip("^"))[0] for text in proto.input]
