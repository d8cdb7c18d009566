"""Finds the matrix ops whose consumers would magnify the rounding of 16 bits.

The domain is a `Requirement` for each matrix op, or none. It runs backward from the consumers through the
whole program, variables included. In `sin(t @ frequencies)` the product must stay in float32, and so must its
gradients of every order. A requirement ends at a hidden layer, whose values are noisy whatever follows.
"""

from __future__ import annotations

import math
from typing import Iterable, Iterator, NamedTuple

import tensorflow as tf

from castwise.graph_rewrite.analysis.flow import is_real, is_write
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import constants, functions, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

from .cancellation import Cancellation
from .ranges import Ranges

_PERIODIC = "a periodic function would turn its rounding into noise"
_STEEP = "a function with an infinite slope would magnify its rounding"
_ROUNDED = "its result is rounded to integers, which 16 bits would change"
_FACTORISED = "a factorisation, inverse or solve would magnify its rounding"
_SOLVED = "it multiplies the result of a factorisation, inverse or solve, whose large terms cancel"
_CANCELLED = "a nearly equal term is subtracted from its result"
_DIFFERENCES = "its filter subtracts nearly equal neighbours"
_LOGARITHM = "the logarithm of its magnitude would magnify its rounding near zero"
_DIVISOR = "its result is a divisor, whose rounding near zero has no bound"
_COUNTING = "it works on integers that 16 bits may not hold exactly"
# Up to this size, an angle's rounding moves its sine about as much as a layer's own rounding does.
_SMALL_ANGLE = 4
# Among more numbers, a sum of zero may be chance.
_LARGEST_FILTER = 1 << 16
_MOVES = opinfo.VIEWS | opinfo.CONTROL_FLOW | functions.CALLS | {"_Arg", "StridedSlice", "ReadVariableOp"}


class Requirement(NamedTuple):
    reason: str
    detail: str
    # The significant bits that would do.
    bits: float = math.inf


class Sensitivity:
    def __init__(self, program: Program) -> None:
        self.flow = flow = program.flow
        self.of: dict[Node, Requirement] = {}
        self._program, self._ranges, self._roles = program, program.ranges, program.roles
        self._backward = backward = program.backward
        if not backward.forward:
            return
        # An optimizer's step is noisy like a hidden value, so no requirement leads through it.
        steps = reachable((t for node in backward.gradients for t in node.outputs), self._up_to_next_product)
        updates = set(steps) if flow.writes else set()
        self._written = {
            variable: [value for value in values if value not in updates]
            for variable, values in flow.writes.items()
        }
        self._follow_consumers()
        self._follow_solutions()
        self._follow_divisors()
        cancellation = Cancellation(program, self._written)
        for node, subtraction in cancellation.cancelled.items():
            self.of.setdefault(node, Requirement(_CANCELLED, f"read by {_named(subtraction)}"))
        # Standardised weights add up to zero too, but they meet hidden values.
        for node in (node for node in backward.forward if self._roles.hidden.isdisjoint(node.data())):
            for operand in filter(_takes_differences, map(flow.origin, node.data())):
                self.of.setdefault(
                    node, Requirement(_DIFFERENCES, f"the taps of {operand.name} add up to zero")
                )
        for node, (largest, tensor) in cancellation.counting.items():
            size = f"reaches {largest:g}" if math.isfinite(largest) else "has no known bound"
            self.of.setdefault(
                node, Requirement(_COUNTING, f"{tensor.name} {size}", math.log2(max(largest, 1)))
            )
        strictest = sorted(self.of.keys() - backward.gradients, key=lambda n: (-self.of[n].bits, n.name))
        for gradient, node in backward.gradients_of(strictest):
            self.of.setdefault(gradient, self.of[node]._replace(detail=f"it is a gradient of {node.name}"))

    def around_gradients(self) -> set[Node]:
        """The ops between a sensitive gradient and the next matrix ops, where its terms cancel."""
        kept = self._backward.gradients.intersection(self.of)
        after = reachable((tensor for node in kept for tensor in node.outputs), self._up_to_next_product)
        before = reachable(
            (tensor for node in kept for tensor in node.data()),
            lambda tensor: () if tensor.node.op in opinfo.ALLOW else self.flow.sources(tensor),
        )
        return {tensor.node for tensor in (*after, *before)}

    def logits(self) -> set[Node]:
        """The last matrix ops of the forward pass, if a softmax, an argmax or an output reads them."""
        forward = self._backward.forward
        inner = set(reachable((tensor for node in forward for tensor in node.data()), self.flow.sources))
        ends = [node.inputs[0] for node in self.flow.nodes(opinfo.CHOICES)]
        ends += self._program.outputs
        read = reachable(
            (tensor for tensor in ends if is_real(tensor)),
            lambda t: () if t.node.op in opinfo.ALLOW or t in inner else self.flow.sources(t),
        )
        return {tensor.node for tensor in read if tensor not in inner}.intersection(forward)

    def _up_to_next_product(self, tensor: Tensor) -> Iterator[Tensor]:
        return (result for result in self.flow.results(tensor) if result.node.op not in opinfo.ALLOW)

    def _sources(self, tensor: Tensor) -> list[Tensor]:
        return [*self.flow.sources(tensor), *self._written.get(tensor, ())]

    def _follow_consumers(self) -> None:
        seen: set[Tensor] = set()
        for consumer, reason, operands in self._magnifiers():
            for tensor in reachable(filter(is_real, operands), self._upstream, seen=seen):
                if tensor.node.op in opinfo.ALLOW:
                    self.of.setdefault(tensor.node, Requirement(reason, f"read by {_named(consumer)}"))

    def _magnifiers(self) -> Iterator[tuple[Node, str, list[Tensor]]]:
        below_logs: set[Tensor] = set()
        for consumer, body in self.flow.body.items():
            reason = self._magnifies(consumer, self._ranges[body])
            if reason:
                yield consumer, reason, consumer.inputs
            elif consumer.op == "Log" and consumer.inputs[0] not in self._roles.hidden:
                # As in a spectrum, whose weak lines are what is left when large terms cancel.
                below = reachable(consumer.inputs, self._within_formula, seen=below_logs)
                yield consumer, _LOGARITHM, [tensor for tensor in below if _is_magnitude(tensor.node)]

    def _follow_divisors(self) -> None:
        """A product that nothing guards may cancel or vanish, as the residual of an iterative solver does."""
        seen: set[Tensor] = set()
        for consumer in self.flow.nodes(opinfo.DIVISIONS):
            for node in (
                tensor.node for tensor in reachable(consumer.inputs[-1:], self._unchanged, seen=seen)
            ):
                if node.op in opinfo.ALLOW and not self._roles.weights_of(node):
                    self.of.setdefault(node, Requirement(_DIVISOR, f"read by {_named(consumer)}"))

    def _unchanged(self, tensor: Tensor) -> list[Tensor]:
        return self._sources(tensor) if tensor.node.op in _MOVES or tensor in self._written else []

    def _within_formula(self, tensor: Tensor) -> list[Tensor]:
        return [] if tensor.node.op == "Exp" else self._sources(tensor)

    def _magnifies(self, consumer: Node, ranges: Ranges) -> str:
        op = consumer.op
        if op in opinfo.FACTORISATIONS:
            return _FACTORISED
        if op in opinfo.STEEP:
            return _STEEP
        if not consumer.inputs or not is_real(consumer.inputs[0]):
            return ""
        operand = consumer.inputs[0]
        if op in opinfo.PERIODIC or (op == "Exp" and tf.as_dtype(operand.slot.dtype).is_complex):
            # Only a hidden layer's values are known to be of ordinary size; data may be timestamps.
            is_small = operand in self._roles.hidden and ranges[operand].size <= _SMALL_ANGLE
            return "" if is_small else _PERIODIC
        if op in opinfo.ROUNDING or (op == "Cast" and tf.as_dtype(consumer.attr("DstT").type).is_integer):
            # Rounding a probability is a decision, like a comparison.
            return "" if ranges[operand].proven and ranges[operand].size <= 1 else _ROUNDED
        return ""

    def _upstream(self, tensor: Tensor) -> Iterable[Tensor]:
        is_product = tensor.node.op in opinfo.ALLOW
        return [
            source for source in self._sources(tensor) if not (is_product and source in self._roles.hidden)
        ]

    def _follow_solutions(self) -> None:
        seen: set[Tensor] = set()
        for solver in self.flow.nodes(opinfo.FACTORISATIONS):
            for tensor in reachable(solver.outputs, self._downstream, seen=seen):
                if tensor.node.op in opinfo.ALLOW:
                    self.of.setdefault(tensor.node, Requirement(_SOLVED, f"from {_named(solver)}"))

    def _downstream(self, tensor: Tensor) -> Iterator[Tensor]:
        if tensor.node.op in opinfo.ALLOW and tensor in self._roles.hidden:
            return
        for result in self.flow.results(tensor):
            is_product = result.node.op in opinfo.ALLOW
            if not is_product or self._roles.weights_of(result.node) in (None, tensor):
                yield result
        # An orthogonal initializer factorises too, but only noise.
        if not self._roles.is_constant(tensor):
            variables = (self.flow.origin(user.inputs[0]) for user, _ in tensor.uses if is_write(user))
            yield from (variable for variable in variables if tensor in self._written[variable])


def _is_magnitude(node: Node) -> bool:
    is_square = node.op == "Mul" and node.inputs[0] is node.inputs[1]
    return is_square or node.op in ("Abs", "ComplexAbs", "Square", "Pow")


def _takes_differences(operand: Tensor) -> bool:
    """Whether it is a fixed filter whose taps add up to zero, such as an edge detector."""
    while operand.node.op in opinfo.REARRANGE - {"OneHot", "Fill"}:
        operand = operand.node.inputs[-1 if operand.node.op == "Split" else 0]
    taps = constants.stored_numbers(operand.node.attr("value").tensor) if operand.node.op == "Const" else None
    if taps is None or taps.size > _LARGEST_FILTER:
        return False
    return bool(abs(taps.sum(dtype=float)) < 1e-6 * abs(taps).sum(dtype=float))


def _named(node: Node) -> str:
    return f"{node.name} ({node.op})"
