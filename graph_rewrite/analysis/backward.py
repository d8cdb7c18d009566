"""Finds the ops of the backward pass, and the matrix op that each gradient belongs to.

A name only suggests a gradient, since anyone may open a scope called "gradients". The data flow must agree.
For `y = x @ w`, the op `x^T @ dy` shares the operand `x`, reads a tensor shaped like `y`, and gives one
shaped like `w`. The same test finds a gradient's own gradients. Any other op counts as a forward one.
"""

from __future__ import annotations

import collections
import re
from typing import Iterable, Iterator, NamedTuple

from castwise.base.tf import TF1, Shape
from castwise.graph_rewrite.graph import matmul, opinfo
from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

from .flow import Flow

# The scopes that a tape and `tf.gradients` open for the gradient of one op.
_DERIVED = re.compile(r"(^|/)gradient_tape/|_grad(_\d+)?/")
# Grappler folds these into some matrix ops and not into others.
_LAYOUT = opinfo.VIEWS | {"Transpose"}


class _Operand(NamedTuple):
    """What the gradients that read one operand of a matrix op have in common."""

    source: Tensor
    # The shapes of the op's other operand, and of its result.
    other: Shape
    result: Shape


class Backward:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        products = [node for node in flow.body if node.op in opinfo.ALLOW and node.data()]
        candidates = self._candidates(products)
        self._consumers: dict[Tensor, list[Node]] = collections.defaultdict(list)
        for node in candidates:
            for source in dict.fromkeys(map(self.source, node.data())):
                self._consumers[source].append(node)
        self._forward_operands = {
            self.source(tensor) for node in products if node not in candidates for tensor in node.data()
        }
        # The matrix ops that are gradients, and all the others.
        self.gradients: set[Node] = set()
        self.forward: list[Node] = []
        seen: set[_Operand] = set()
        # A gradient's name holds that of its op, and so is the longer one.
        for node in sorted(products, key=lambda node: len(node.name) if node in candidates else 0):
            if node not in self.gradients:
                self.forward.append(node)
                self._forward_operands.update(map(self.source, node.data()))
                self.gradients.update(self._derived(node, seen))
        scopes = set(map(self._scope, self.gradients)) - {None, *map(self._scope, self.forward)}
        # The gradients, and the other ops of the scopes that hold no forward matrix op beside them.
        self.ops = self.gradients.union(node for node in flow.body if scopes and self._scope(node) in scopes)

    def gradients_of(self, products: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
        """Their gradients of every order, each with the first of `products` that it belongs to."""
        seen: set[_Operand] = set()
        for product in products:
            found = self._derived(product, seen)
            yield from ((gradient, product) for gradient in found if gradient in self.gradients)

    def _candidates(self, products: list[Node]) -> dict[Node, None]:
        named = [
            node for node in products if _DERIVED.search(node.name) or node.op in opinfo.RECURRENT_GRADIENTS
        ]
        return dict.fromkeys([*named, *(self._unnamed_candidates(products) if TF1 else ())])

    def _unnamed_candidates(self, products: list[Node]) -> list[Node]:
        """In 1.15, a tape's ops have no scope. They follow a gradient op, and repeat no op before that."""

        def form(node: Node) -> tuple:
            flips = matmul.transposes(node) if "MatMul" in node.op else None
            return node.op, flips, self.source(node.data()[-1])

        starts = [tensor for node in self._flow.body if "Grad" in node.op for tensor in node.outputs]
        starts += [node.outputs[1] for node in self._flow.body if node.op in opinfo.CROSS_ENTROPIES]
        later = set(reachable(starts, self._flow.results))
        earlier = {form(node) for node in products if later.isdisjoint(node.data())}
        return [node for node in products if form(node) not in earlier]

    def _derived(self, product: Node, seen: set[_Operand]) -> list[Node]:
        found = [product]
        for node in found:
            operands = node.data()
            for tensor, other in zip(operands, operands[::-1]):
                operand = _Operand(self.source(tensor), other.shape, node.outputs[0].shape)
                if operand not in seen:
                    seen.add(operand)
                    consumers = self._consumers.get(operand.source, ())
                    found += [each for each in consumers if each is not node and self._fits(each, operand)]
        return found[1:]

    def _fits(self, gradient: Node, operand: _Operand) -> bool:
        if gradient.op in opinfo.RECURRENT_GRADIENTS:
            # It reads all the operands of its op. Only the weights tell one layer from another.
            return self.source(gradient.inputs[3]) is operand.source
        return _alike(gradient.outputs[0].shape, operand.other) and any(
            source is not operand.source
            and source not in self._forward_operands
            and _alike(tensor.shape, operand.result)
            for tensor, source in zip(gradient.data(), map(self.source, gradient.data()))
        )

    def source(self, tensor: Tensor) -> Tensor:
        """Where its values were computed, whatever their layout."""

        def moved_from(each: Tensor) -> list[Tensor]:
            return [self._flow.origin(each.node.inputs[0])] if each.node.op in _LAYOUT else []

        return list(reachable([self._flow.origin(tensor)], moved_from))[-1]

    def _scope(self, node: Node) -> tuple[object, str] | None:
        match = GRADIENT.match(node.name)
        if match:
            return self._flow.body[node], node.name[: match.start(1)]
        # `tf.gradients` may be given a name of the user's.
        return (self._flow.body[node], node.name.partition("/")[0]) if "_grad/" in node.name else None


def is_named_as_gradient(node: Node) -> bool:
    return bool("grad" in node.name and (GRADIENT.match(node.name) or _DERIVED.search(node.name)))


def _alike(one: Shape, other: Shape) -> bool:
    """A batch that shares an operand gives a gradient for each example, so only the last axes must agree."""
    if not one or not other:
        return True
    swapped = (*other[:-2], *other[-2:][::-1])
    return any(
        all(a == b or min(a, b) < 2 for a, b in zip(one[::-1], sizes[::-1])) for sizes in (other, swapped)
    )
