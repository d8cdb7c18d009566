"""Decides which tensors stay in memory, and which are computed again."""

from __future__ import annotations

import collections
from typing import NamedTuple

from castwise.graph_rewrite.analysis.memory import buffers
from castwise.graph_rewrite.analysis.memory.schedule import Large
from castwise.graph_rewrite.analysis.variables import Variables
from castwise.graph_rewrite.graph import opinfo, sizes
from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor

# A tensor waits long if this many like it, or of typical size, are allocated before it is read again.
_LONG_WAIT = 8
# The most ops that are run again for one tensor.
_MOST_OPS = 8
# A matrix op that does no more than this for each element of its result costs about as much as writing it.
_CHEAP_FLOPS = 128


class _Checkpointing(NamedTuple):
    """One way to have a tensor later: keep some tensors, and recompute others from them."""

    kept: frozenset[Tensor] = frozenset()
    recomputed: frozenset[Tensor] = frozenset()


class Storage:
    """Decides, for each tensor that waits long, whether to keep it or what to keep in its place."""

    def __init__(self, graph: Graph, order: list[Node], large: Large, pinned: set[Node]) -> None:
        self._large = large
        self._pinned = pinned
        self._variables = Variables(graph)
        self._kept: set[Tensor] = set()
        self._recomputed: set[Tensor] = set()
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
        return tensor in self._recomputed and self._large.owner(tensor) not in self._kept

    def is_long(self, tensor: Tensor, since: Node, until: Node) -> bool:
        unit = max(self._large.size(tensor), self._large.typical)
        return self.clock[until] - self.clock[since] > _LONG_WAIT * unit

    def _waits_long(self, tensor: Tensor) -> bool:
        consumers = sorted((u for u, _ in tensor.uses if u in self.clock), key=self.clock.__getitem__)
        return any(self.is_long(tensor, *pair) for pair in zip([tensor.node, *consumers], consumers))

    def _decide(self, tensor: Tensor) -> None:
        owner = self._large.owner(tensor)
        option = _Checkpointing(frozenset([owner]))
        if all(can_read_copy(user, tensor) for user, _ in tensor.uses):
            # The deepest search may branch into too many ops, where a shallower one would not.
            options = [self._cheapest(tensor, depth, {}) for depth in range(2, _MOST_OPS + 1, 2)]
            option = min(options, key=self._bytes)
        if owner not in self._kept:
            self.saved += self._large.size(tensor) - self._bytes(option)
        self._kept |= option.kept
        self._recomputed |= option.recomputed

    def _cheapest(self, tensor: Tensor, depth: int, known: dict[Tensor, _Checkpointing]) -> _Checkpointing:
        node, owner = tensor.node, self._large.owner(tensor)
        if not self._large.size(tensor) or owner in self._kept:
            return _Checkpointing()
        if tensor not in known:
            known[tensor] = _Checkpointing(frozenset([owner]))
            if depth and self._can_recompute(node):
                parts = [self._cheapest(source, depth - 1, known) for source in node.inputs]
                option = _Checkpointing(
                    frozenset().union(*(part.kept for part in parts)),
                    frozenset([tensor]).union(*(part.recomputed for part in parts)),
                )
                if self._bytes(option) < self._large.size(tensor) and len(option.recomputed) <= _MOST_OPS:
                    known[tensor] = option
        return known[tensor]

    def _bytes(self, option: _Checkpointing) -> int:
        return sum(map(self._large.size, option.kept))

    def _can_recompute(self, node: Node) -> bool:
        if not is_recomputable(node) or node in self._pinned:
            return False
        # A reference variable's buffer may have been updated by the time of the recomputation.
        return not any(map(self._variables.shares_buffer, node.inputs))


def is_recomputable(node: Node) -> bool:
    if node.op not in opinfo.ALLOW:
        return buffers.is_cheap(node)
    # Only an emulated matrix op, which stands between casts: Grappler might fuse just one copy of another.
    is_emulated = REWRITTEN in node.proto.attr and node.proto.attr[REWRITTEN].s not in (b"", FLOAT32.encode())
    flops, elements = sizes.flops(node), sizes.elements(node.outputs[0].shape_hint)
    return bool(is_emulated and flops and elements and flops <= _CHEAP_FLOPS * elements)


def can_read_copy(user: Node, tensor: Tensor) -> bool:
    """Whether the consumer may be given a recomputed copy of the tensor."""
    if user.op in opinfo.CONTROL_FLOW or user.op == "_Retval":
        return False
    return bool(user.proto.device == tensor.node.proto.device)
