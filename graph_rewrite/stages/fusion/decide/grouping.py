"""Gathers candidates into groups, each of which becomes one op.

A candidate is either *inlined*, computed anew by each group that needs it and never stored, or the
*root* of exactly one group. Each node has a depth: the longest path to it, not counting edges along which
roots can be fused. Only roots of one depth share a group, so no path leaves a group and returns to it, and
no root waits for more than it did.
"""

from __future__ import annotations

from typing import Hashable, Iterable, Mapping, NamedTuple

from castwise.base.tf import Shape
from castwise.graph_rewrite.analysis.variables import Variables
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor, producers
from castwise.graph_rewrite.stages.fusion import steps

from . import extents

# Storing a float32 tensor and reading it back takes about as long as this many multiplications.
_MAX_REPEATED_COST = 8
# These bound a program's scratch memory, and keep the stage linear in the size of the graph.
_MAX_INLINED_NODES = 24
_MAX_WAITS = 32
_MAX_ROOTS = 48


class Group(NamedTuple):
    roots: list[Node]
    # The roots and all that is inlined into them, producers first.
    nodes: list[Node]
    # Its control inputs.
    waits: list[Node]


class _Expression(NamedTuple):
    """A candidate with all that is inlined into it."""

    nodes: frozenset[Node]
    reads: frozenset[Tensor]
    waits: frozenset[Node]

    def prerequisites(self) -> frozenset[Node]:
        return self.waits.union(tensor.node for tensor in self.reads)


class Grouping:
    """`earlier` are groups that exist already, each of which runs in the turn of its last node."""

    def __init__(
        self,
        graph: Graph,
        candidates: set[Node],
        setting: Mapping[Node, Hashable],
        fetched: set[Node],
        earlier: Iterable[Group],
    ) -> None:
        self._graph = graph
        self._candidates = candidates
        self._setting = setting
        self._fetched = fetched
        self._ending_with = {group.nodes[-1]: group.nodes for group in earlier}
        self._awaited = {control for node in graph for control in node.controls}
        self._variables = Variables(graph)
        self._position = {node: position for position, node in enumerate(graph)}
        self._costs = {node: steps.cost(node) for node in candidates}
        self._inlined: dict[Node, _Expression] = {}
        self._roots: dict[Node, _Expression] = {}
        self._depth: dict[Node, int] = {}
        self._leader: dict[Node, Node] = {}
        self._first_reader: dict[tuple, Node] = {}

    def groups(self) -> list[Group]:
        for node in self._graph:
            if node not in self._candidates:
                self._depth[node] = 1 + max(
                    (self._depth[producer] for producer in producers(node)), default=0
                )
                self._depth.update(dict.fromkeys(self._ending_with.get(node, ()), self._depth[node]))
                continue
            expression = self._expression(node)
            if self._can_inline(node, expression):
                self._inlined[node] = expression
                self._depth[node] = max(self._depth[other] for other in expression.prerequisites())
            else:
                self._add_root(node, expression)

        together: dict[Node, list[Node]] = {}
        for root in self._roots:
            together.setdefault(self._find(root), []).append(root)
        # Cutting in topological order cannot make a cycle.
        parts = (r[i : i + _MAX_ROOTS] for r in together.values() for i in range(0, len(r), _MAX_ROOTS))
        return [self._group(roots) for roots in parts]

    def _group(self, roots: list[Node]) -> Group:
        nodes = {node for root in roots for node in self._roots[root].nodes}
        waits = {node for root in roots for node in self._roots[root].waits} - nodes
        return Group(roots, self._in_order(nodes), self._in_order(waits))

    def instead_of(self, node: Node) -> list[Node]:
        """What to wait for in place of an inlined node."""
        return self._in_order(self._inlined[node].prerequisites())

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def _expression(self, node: Node) -> _Expression:
        nodes = {node}
        reads: set[Tensor] = set()
        waits: set[Node] = set()
        for tensor in node.inputs:
            if tensor.node in self._inlined:
                nodes |= self._inlined[tensor.node].nodes
                reads |= self._inlined[tensor.node].reads
                waits |= self._inlined[tensor.node].waits
            else:
                reads.add(tensor)
        for control in node.controls:
            waits |= self._inlined[control].prerequisites() if control in self._inlined else {control}
        return _Expression(frozenset(nodes), frozenset(reads), frozenset(waits))

    def _can_inline(self, node: Node, expression: _Expression) -> bool:
        result = node.outputs[0]
        users = {user for user, _ in result.uses}
        if steps.is_final(node) or node in self._fetched:
            return False
        if len(expression.nodes) > _MAX_INLINED_NODES or len(expression.waits) > _MAX_WAITS:
            return False
        # Its waiters would wait for the Switch instead, and so run on either branch.
        if node in self._awaited and any(t.node.op in opinfo.SWITCHES for t in expression.reads):
            return False
        if not users or not all(self._can_read_step(user, node) for user in users):
            return False
        # A later read of a reference variable could see a later write.
        if any(map(self._variables.shares_buffer, node.inputs)):
            return False
        # What it reads lives on in its place, and must not take more memory.
        held = sum(steps.BYTES.get(t.slot.dtype, 0) for t in expression.reads if extents.is_large(t))
        if held > steps.BYTES[result.slot.dtype]:
            return False
        if len(users) == 1 and extents.may_be_alike(result.shape_hint, _swept(*users)):
            return True
        return sum(self._costs[part] for part in expression.nodes) <= _MAX_REPEATED_COST

    def _can_read_step(self, user: Node, node: Node) -> bool:
        return user in self._candidates and user.proto.device == node.proto.device

    def _add_root(self, root: Node, expression: _Expression) -> None:
        self._roots[root] = expression
        self._leader[root] = root
        stored = {tensor.node for tensor in expression.reads if steps.is_final(tensor.node)}
        before = expression.prerequisites()
        fusible = {node for node in before - stored if self._can_follow(root, node)}
        depth = self._depth[root] = max(self._depth[node] + (node not in fusible) for node in before)
        partners = [node for node in fusible if self._depth[node] == depth]
        # Roots that read the same large tensor can do so in one pass.
        for tensor in expression.reads:
            if extents.is_large(tensor) and extents.may_be_alike(tensor.shape_hint, _swept(root)):
                key = (tensor, depth, self._setting[root])
                partners.append(self._first_reader.setdefault(key, root))
        for partner in partners:
            self._leader[self._find(partner)] = self._find(root)

    def _can_follow(self, root: Node, producer: Node) -> bool:
        return (
            producer in self._roots
            and self._setting[producer] == self._setting[root]
            and extents.may_be_alike(_swept(producer), _swept(root))
        )

    def _find(self, root: Node) -> Node:
        leader = self._leader
        while leader[root] is not root:
            leader[root] = leader[leader[root]]
            root = leader[root]
        return root


def _swept(node: Node) -> Shape:
    return (node.inputs if steps.is_final(node) else node.outputs)[0].shape_hint
