"""Gathers candidates into groups, each of which becomes one op.

A candidate is either *inlined*, computed anew by each group that needs it and never stored, or the
*root* of exactly one group. Each node has a depth: the longest path to it, not counting edges along which
roots can be fused. Only roots of one depth share a group, so no path leaves a group and returns to it, and
no root waits for more than it did. Each matmul has a depth of its own, so a group has at most one.
"""

from __future__ import annotations

import functools
from typing import Hashable, Iterable, Mapping, NamedTuple

from castwise.base.tf import Shape
from castwise.graph_rewrite.analysis.variables import Variables
from castwise.graph_rewrite.graph import opinfo, own_matmul, sizes
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor, producers
from castwise.graph_rewrite.graph.walk import consumers, reachable

from . import extents, steps

# Storing a float32 tensor and reading it back takes about as long as this many multiplications.
_MAX_REPEATED_COST = 8
# These bound a program's scratch memory, and keep the stage linear in the size of the graph.
_MAX_INLINED_NODES = 24
_MAX_CONTROLS = 32
_MAX_ROOTS = 48
# A matmul or a large input lies this much deeper than it must, so that small operands are there before it.
_HEAD_START = 16


class Group(NamedTuple):
    roots: list[Node]
    # The roots and all that is inlined into them, producers first.
    nodes: list[Node]
    controls: list[Node]


class _Expression(NamedTuple):
    """A candidate with all that is inlined into it."""

    nodes: frozenset[Node]
    reads: frozenset[Tensor]
    controls: frozenset[Node]

    def prerequisites(self) -> frozenset[Node]:
        return self.controls.union(tensor.node for tensor in self.reads)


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
        self._control_sources = {control for node in graph for control in node.controls}
        self._variables = Variables(graph)
        self._position = {node: position for position, node in enumerate(graph)}
        self._cost = functools.lru_cache(maxsize=None)(steps.cost)
        self._inlined: dict[Node, _Expression] = {}
        self._roots: dict[Node, _Expression] = {}
        self._depth: dict[Node, int] = {}
        # For each root, those that it shares a group with directly.
        self._partners: dict[Node, list[Node]] = {}
        self._first_consumer: dict[tuple, Node] = {}
        self._matmul_depth = 0
        # For a reduction of rows, and for what is computed for each row from that: the shape of the rows.
        self._rows: dict[Node, Shape] = {}

    def groups(self) -> list[Group]:
        for node in self._graph:
            if node not in self._candidates:
                start = _HEAD_START * any(extents.is_large(t) for t in node.outputs if t.shape_hint)
                self._depth[node] = 1 + max(map(self._depth.__getitem__, producers(node)), default=start)
                self._depth.update(dict.fromkeys(self._ending_with.get(node, ()), self._depth[node]))
                continue
            expression = self._expression(node)
            self._note_rows(node)
            if node.op == own_matmul.OP:
                self._add_matmul(node, expression)
            elif self._can_inline(node, expression):
                self._inlined[node] = expression
                self._depth[node] = max(self._depth[other] for other in expression.prerequisites())
            else:
                self._add_root(node, expression)

        groups: list[Group] = []
        seen: set[Node] = set()
        for root in self._roots:
            roots = self._in_order(reachable([root], self._partners.__getitem__, seen=seen))
            # Cutting in topological order cannot make a cycle.
            groups += [self._group(roots[i : i + _MAX_ROOTS]) for i in range(0, len(roots), _MAX_ROOTS)]
        return groups

    def _group(self, roots: list[Node]) -> Group:
        nodes = {node for root in roots for node in self._roots[root].nodes}
        controls = {node for root in roots for node in self._roots[root].controls} - nodes
        return Group(roots, self._in_order(nodes), self._in_order(controls))

    def control_replacements(self, node: Node) -> list[Node]:
        """The nodes that a control dependency on an inlined node moves to."""
        return self._in_order(self._inlined[node].prerequisites())

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def _expression(self, node: Node) -> _Expression:
        nodes = {node}
        reads: set[Tensor] = set()
        controls: set[Node] = set()
        for tensor in node.inputs:
            if tensor.node in self._inlined:
                nodes |= self._inlined[tensor.node].nodes
                reads |= self._inlined[tensor.node].reads
                controls |= self._inlined[tensor.node].controls
            else:
                reads.add(tensor)
        for control in node.controls:
            controls |= self._inlined[control].prerequisites() if control in self._inlined else {control}
        return _Expression(frozenset(nodes), frozenset(reads), frozenset(controls))

    def _can_inline(self, node: Node, expression: _Expression) -> bool:
        result, users = node.outputs[0], set(consumers(node))
        if steps.is_final(node) or node in self._fetched or node in self._rows or node.op == "Split":
            return False
        if any(user.op in (own_matmul.OP, "Split") for user in users):
            return False
        if len(expression.nodes) > _MAX_INLINED_NODES or len(expression.controls) > _MAX_CONTROLS:
            return False
        # A control dependency on it would move to the Switch, and so be met on either branch.
        if node in self._control_sources and any(t.node.op in opinfo.SWITCHES for t in expression.reads):
            return False
        if not users or not all(u in self._candidates and u.proto.device == node.proto.device for u in users):
            return False
        # A later read of a reference variable could see a later write.
        if any(map(self._variables.shares_buffer, node.inputs)):
            return False
        # What it reads lives on in its place, and must not take more memory.
        held = sum(steps.BYTES.get(t.slot.dtype, 0) for t in expression.reads if extents.is_large(t))
        if held > steps.BYTES[result.slot.dtype]:
            return False
        if len(users) == 1 and extents.may_be_alike(result.shape_hint, self._loop_shape(*users)):
            return True
        return sum(map(self._cost, expression.nodes)) <= _MAX_REPEATED_COST

    def _note_rows(self, node: Node) -> None:
        if steps.reduces_rows(node):
            self._rows[node] = node.inputs[0].shape_hint
        for tensor in node.inputs:
            is_per_row = tensor.node in self._rows and tensor.shape_hint != self._rows[tensor.node]
            if is_per_row and sizes.elements(tensor.shape_hint) == sizes.elements(node.outputs[0].shape_hint):
                self._rows.setdefault(node, self._rows[tensor.node])

    def _add_matmul(self, matmul: Node, expression: _Expression) -> None:
        before = (self._depth[node] for node in expression.prerequisites())
        self._depth[matmul] = self._matmul_depth = max(self._matmul_depth, *before) + _HEAD_START
        self._roots[matmul], self._partners[matmul] = expression, []

    def _add_root(self, root: Node, expression: _Expression) -> None:
        self._roots[root] = expression
        stored = {tensor.node for tensor in expression.reads if steps.is_final(tensor.node)}
        before = expression.prerequisites()
        fusible = {node for node in before - stored if self._can_follow(root, node)}
        depth = self._depth[root] = max(self._depth[node] + (node not in fusible) for node in before)
        partners = [node for node in fusible if self._depth[node] == depth]
        # Roots that read the same large tensor can do so in one pass.
        for tensor in expression.reads:
            if extents.is_large(tensor) and extents.may_be_alike(tensor.shape_hint, self._loop_shape(root)):
                key = (tensor, depth, self._setting[root])
                partners.append(self._first_consumer.setdefault(key, root))
        for partner in partners:
            self._partners.setdefault(partner, []).append(root)
        self._partners[root] = partners

    def _can_follow(self, root: Node, producer: Node) -> bool:
        return (
            producer in self._roots
            and self._setting[producer] == self._setting[root]
            and extents.may_be_alike(self._loop_shape(producer), self._loop_shape(root))
        )

    def _loop_shape(self, node: Node) -> Shape:
        """The shape that its loop nest runs over."""
        if node in self._rows:
            return self._rows[node]
        return (node.inputs if steps.is_final(node) or steps.reduces_rows(node) else node.outputs)[
            0
        ].shape_hint
