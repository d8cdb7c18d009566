"""Finds trees of ops in a graph, and turns a function that replaces one into a rewrite rule."""

from __future__ import annotations

import dataclasses
import types
from typing import Any, Callable, Collection, Container, Iterable, Iterator, Optional

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from castwise.graph_rewrite.graph.view import Node, Tensor

from .builder import Builder
from .patch import Patch

_COMMUTATIVE = frozenset(("Add", "AddV2", "Mul", "Maximum", "Minimum", "SquaredDifference"))


class Match(types.SimpleNamespace):
    """Has an attribute for each name in the pattern, and the matched `nodes`, the root last."""

    nodes: list[Node]


class Op:
    """A node of one of the types `op`, with these first operands and these values of its attributes.

    In a pattern, an operand is an Op, or a name for whatever tensor is there, and `name` captures the node.
    An inner node matches only if the pattern is its one consumer, unless it is `shared`. In a replacement,
    the operands are Ops, tensors and lists of them, and `name` is the new node's.
    """

    def __init__(
        self, op: str | Collection[str], *operands: Any, name: str = "", shared: bool = False, **attrs: Any
    ) -> None:
        self.op, self.operands, self.name, self.shared, self.attrs = op, operands, name, shared, attrs
        self._types = (op,) if isinstance(op, str) else op

    def match(self, node: Node, pinned: Container[Node] = ()) -> Match | None:
        """No `pinned` node, such as a fed or a fetched one, is part of a match."""
        found = self._bind(node, pinned, {"nodes": []})
        return Match(**found) if found else None

    def matches(self, nodes: Iterable[Node], pinned: Container[Node] = ()) -> Iterator[Match]:
        return filter(None, (self.match(node, pinned) for node in nodes if node.op in self._types))

    def _bind(self, node: Node, pinned: Container[Node], bound: dict[str, Any]) -> dict[str, Any] | None:
        if node.op not in self._types or node in pinned or len(node.inputs) < len(self.operands):
            return None
        if any(_value(node, key) != value for key, value in self.attrs.items()):
            return None
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in _COMMUTATIVE)]:
            found: dict[str, Any] | None = bound
            for operand, tensor in zip(self.operands, inputs):
                found = found and self._bind_operand(operand, tensor, pinned, found)
            if found:
                return {**found, **({self.name: node} if self.name else {}), "nodes": [*found["nodes"], node]}
        return None

    @staticmethod
    def _bind_operand(
        operand: Op | str, tensor: Tensor, pinned: Container[Node], bound: dict[str, Any]
    ) -> dict[str, Any] | None:
        if isinstance(operand, str):
            return {**bound, operand: tensor} if bound.get(operand, tensor) is tensor else None
        is_private = sum(len(output.uses) for output in tensor.node.outputs) == 1
        return Op._bind(operand, tensor.node, pinned, bound) if operand.shared or is_private else None


def _value(node: Node, key: str) -> Any:
    attr = node.attr(key)
    value = getattr(attr, attr.WhichOneof("value")) if attr is not None else None
    if isinstance(value, AttrValue.ListValue):
        return tuple(value.i)
    return value.decode() if isinstance(value, bytes) else value


_Replacement = Callable[[Match], Optional[Op]]


@dataclasses.dataclass
class Replace(Patch):
    """A tree of new nodes takes the place of the matched ones. Its root gets the name of theirs."""

    # The other matched nodes, producers first.
    inner: tuple[str, ...]
    # A tensor's name, or an op with its name, operands and attributes. The op "" stands for a list.
    tree: Any

    def write(self, build: Builder) -> None:
        first, *rest = (build.graph.by_name[name] for name in (*self.inner, self.name))
        build.at(first)
        for name in self.inner:
            build.remove(name, self.name)

        def add(tree: Any, name: str = "", after: Iterable[Node] = ()) -> Any:
            if isinstance(tree, str):
                return tree
            op, own_name, operands, attrs = tree
            inputs, controls = [*map(add, operands)], [*first.controls, *after]
            return (
                build.op(op, *inputs, name=name or own_name, after=controls, **dict(attrs)) if op else inputs
            )

        add(self.tree, self.name, (control for node in rest for control in node.controls))


def rule(kind: str, pattern: Op, reason: str) -> Callable[[_Replacement], Callable[..., Iterator[Patch]]]:
    """Decorates a function that gives the replacement for a match, or None to leave it alone.

    The result takes nodes and the pinned ones, and yields patches of this `kind`.
    """
    patch = type(kind, (Replace,), {})

    def decorate(replacement: _Replacement) -> Callable[..., Iterator[Patch]]:
        def patches(nodes: Iterable[Node], pinned: Container[Node] = ()) -> Iterator[Patch]:
            for match in pattern.matches(nodes, pinned):
                tree = replacement(match)
                if tree:
                    *inner, root = (node.name for node in match.nodes)
                    yield patch(root, reason, tuple(inner), _plain(tree))

        return patches

    return decorate


def _plain(value: Op | Tensor | list) -> Any:
    if isinstance(value, Tensor):
        return value.name
    if isinstance(value, list):
        return "", "", tuple(map(_plain, value)), ()
    return value.op, value.name, tuple(map(_plain, value.operands)), tuple(value.attrs.items())
