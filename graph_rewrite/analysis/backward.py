"""Finds the ops of the backward pass, and the matrix op that each gradient belongs to.

The domain is sets of ops, and it runs forward from each matrix op's operands. A name only suggests a
gradient, since anyone may open a scope called "gradients". The data flow must agree. For `y = x @ w`, the op
`x^T @ dy` shares the operand `x`, reads a tensor shaped like `y`, and gives one shaped like `w`. The same
test finds a gradient's own gradients. Any other op counts as a forward one, except in `possible_gradients`.
"""

from __future__ import annotations

import collections
import re
from typing import Iterable, Iterator, NamedTuple

from castwise.base.tf import TF1, Shape
from castwise.graph_rewrite.graph import functions, matmul, naming, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

from .flow import Flow, is_real

# The scopes that a tape and `tf.gradients` open for the gradient of one op.
_DERIVED = re.compile(r"(^|/)gradient_tape/|_grad(_\d+)?/")
# Grappler folds these into some matrix ops and not into others.
_LAYOUT = opinfo.VIEWS | {"Transpose"}
# They are not linear, so what they make of a gradient is a forward value again.
_NONLINEAR = opinfo.ACTIVATIONS | opinfo.CHOICES | {"Sign"}
MOVES = opinfo.EXACT | opinfo.CONTROL_FLOW | functions.CALLS | {"_Arg", "IdentityN"}


class _Operand(NamedTuple):
    """What the gradients that read one operand of a matrix op have in common."""

    source: Tensor
    # The shapes of the op's other operand, and of its result.
    other: Shape
    result: Shape


class Backward:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        products = [node for node in flow.nodes(opinfo.ALLOW) if node.data()]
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

    def possible_gradients(self) -> set[Tensor]:
        """Every tensor that may be a gradient, for callers to whom a missed one is the greater harm."""
        seeds = {tensor for node in self._flow.body for tensor in self._gradients_made_by(node)}
        return set(reachable([*seeds, *self._before_updates(seeds)], self.linear_results))

    def linear_results(self, tensor: Tensor) -> Iterator[Tensor]:
        """The results that are still gradients if `tensor` is one."""
        return (result for result in self._flow.results(tensor) if result.node.op not in _NONLINEAR)

    def _gradients_made_by(self, node: Node) -> list[Tensor]:
        if node.op in opinfo.CROSS_ENTROPIES:
            return node.outputs[1:]
        if opinfo.info(node.op).gradient:
            return list(filter(is_real, node.outputs))
        # A gradient's scope also moves the forward pass's values.
        moves = node.op in MOVES or node.op in opinfo.IGNORE_VALUES or not any(map(is_real, node.inputs))
        if moves or not (node in self.ops or _is_named_as_gradient(node)):
            return []
        return [tensor for tensor in node.outputs if is_real(tensor) and self._flow.origin(tensor) is tensor]

    def _before_updates(self, seeds: set[Tensor]) -> set[Tensor]:
        """What may be a gradient without the name: one written by hand, or that of a tape in 1.15."""
        flow = self._flow
        ends = [tensor for node in flow.body for tensor in _steps_taken_by(node)]
        for node in flow.body:
            if opinfo.info(node.op).gradient and not _is_named_as_gradient(node):
                ends += filter(is_real, node.inputs)
        named = {tensor for tensor in seeds if _is_named_as_gradient(tensor.node)}
        before = reachable(
            ends, lambda t: (s for s in flow.sources(t) if s.node.op not in _NONLINEAR), seen=named
        )
        results = (tensor for node in (*self.forward, *self.gradients) for tensor in node.outputs)
        made = set(reachable(results, flow.results))
        return {tensor for tensor in before if tensor in made and tensor.node.op not in _NONLINEAR}

    def _candidates(self, products: list[Node]) -> dict[Node, None]:
        named = [
            node for node in products if _DERIVED.search(node.name) or node.op in opinfo.RECURRENT_GRADIENTS
        ]
        return dict.fromkeys([*named, *(self._unnamed_candidates(products) if TF1 else ())])

    def _unnamed_candidates(self, products: list[Node]) -> list[Node]:
        """In 1.15, a tape's ops have no scope. They follow a gradient op, and repeat no op before that."""

        def form(node: Node) -> tuple:
            flips = matmul.transposes(node) if node.op in opinfo.MATMULS else None
            return node.op, flips, self.source(node.data()[-1])

        starts = [tensor for node in self._flow.body if "Grad" in node.op for tensor in node.outputs]
        starts += [node.outputs[1] for node in self._flow.nodes(opinfo.CROSS_ENTROPIES)]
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
                    found += [user for user in consumers if user is not node and self._fits(user, operand)]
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

        def moved_from(view: Tensor) -> list[Tensor]:
            return [self._flow.origin(view.node.inputs[0])] if view.node.op in _LAYOUT else []

        return list(reachable([self._flow.origin(tensor)], moved_from))[-1]

    def _scope(self, node: Node) -> tuple[object, str] | None:
        scope = naming.gradient_scope(node.name)
        if scope:
            return self._flow.body[node], scope
        # `tf.gradients` may be given a name of the user's.
        return (self._flow.body[node], node.name.partition("/")[0]) if "_grad/" in node.name else None


def _is_named_as_gradient(node: Node) -> bool:
    return bool("grad" in node.name and (naming.gradient_scope(node.name) or _DERIVED.search(node.name)))


def _steps_taken_by(node: Node) -> list[Tensor]:
    """What it adds to a matrix of weights. Statistics and metrics have fewer axes."""
    is_sum = node.op in opinfo.ASSIGNMENTS and node.inputs[1].node.op in opinfo.SUMS
    if not (is_sum or node.op in opinfo.ADJUSTMENTS or opinfo.info(node.op).optimizes):
        return []
    return [t for t in node.inputs[1:] if is_real(t) and (t.shape is None or len(t.shape) > 1)]


def _alike(one: Shape, other: Shape) -> bool:
    """A batch that shares an operand gives a gradient for each example, so only the last axes must agree."""
    if not one or not other:
        return True
    swapped = (*other[:-2], *other[-2:][::-1])
    return any(
        all(a == b or min(a, b) < 2 for a, b in zip(one[::-1], sizes[::-1])) for sizes in (other, swapped)
    )
