"""Works out which matrix ops need more than 16 bits, backwards from what reads their results.

It sees the whole program. A need ends at a hidden layer, whose values are noisy whatever follows. The
gradient of an op has that op's need.
"""

from __future__ import annotations

import collections
import math
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

import tensorflow as tf

from castwise.graph_rewrite.graph import constants, functions, lists
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.graph.view import Node, Tensor

from .flow import Flow, is_real, spread
from .ranges import Ranges
from .roles import Roles
from .terms import Reading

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
_CHOOSE = frozenset(
    """Softmax LogSoftmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits ArgMax ArgMin
    TopK TopKV2 Multinomial StatelessMultinomial""".split()  # noqa: SIM905
)


class Need(NamedTuple):
    reason: str
    detail: str
    # The significant bits that would do.
    bits: float = math.inf


class Needs:
    def __init__(self, bodies: Sequence[Body], ranges: Mapping[Body, Ranges]) -> None:
        """The main graph is the last of `bodies`."""
        self.flow = flow = Flow(bodies)
        self.of: dict[Node, Need] = {}
        self._main = bodies[-1]
        self._ranges = ranges
        self._products = [node for node in flow.body if node.op in lists.ALLOW and node.data()]
        self._gradients: dict[Tensor, list[Node]] = collections.defaultdict(list)
        if not self._products:
            return
        for node in self._products:
            for operand in node.data() if GRADIENT.match(node.name) else ():
                self._gradients[flow.origin(operand)].append(node)
        self._roles = Roles(flow, self._products)
        self._follow_readers()
        self._follow_solutions()
        self._follow_divisors()
        reading = Reading(self._main, ranges, self._roles)
        for node, subtraction in reading.cancelled.items():
            self.of.setdefault(node, Need(_CANCELLED, f"read by {_named(subtraction)}"))
        # Standardised weights add up to zero too, but they meet hidden values.
        forward = (node for node in self._products if not GRADIENT.match(node.name))
        for node in (node for node in forward if self._roles.hidden.isdisjoint(node.data())):
            for operand in filter(_takes_differences, map(flow.origin, node.data())):
                self.of.setdefault(node, Need(_DIFFERENCES, f"the taps of {operand.name} add up to zero"))
        for node, (largest, tensor) in reading.counting.items():
            size = f"reaches {largest:g}" if math.isfinite(largest) else "has no known bound"
            self.of.setdefault(node, Need(_COUNTING, f"{tensor.name} {size}", math.log2(max(largest, 1))))
        for node, need in list(self.of.items()):
            for gradient in self.gradients_of(node):
                self.of.setdefault(gradient, need._replace(detail=f"it is a gradient of {node.name}"))

    def gradients_of(self, product: Node) -> Iterator[Node]:
        """Each reads one operand of the matrix op, and gives a result that is shaped like the other."""
        operands = product.data()
        for operand, other in zip(operands, operands[::-1]):
            for gradient in self._gradients.get(self.flow.origin(operand), ()):
                shapes = other.shape, gradient.outputs[0].shape
                # A batch that shares an operand gives a gradient for each example.
                ends = zip(*(reversed(shape or ()) for shape in shapes))
                if not GRADIENT.match(product.name) and all(a == b or min(a, b) < 2 for a, b in ends):
                    yield gradient

    def around_gradients(self) -> set[Node]:
        """The ops between a gradient that has a need and the next matrix ops, where its terms cancel."""
        kept = [node for node in self.of if GRADIENT.match(node.name)]
        after = spread(
            (tensor for node in kept for tensor in node.outputs),
            lambda tensor: (t for t in self.flow.results(tensor) if t.node.op not in lists.ALLOW),
        )
        before = spread(
            (tensor for node in kept for tensor in node.data()),
            lambda tensor: () if tensor.node.op in lists.ALLOW else self.flow.sources(tensor),
        )
        return {tensor.node for tensor in (*after, *before)}

    def logits(self) -> set[Node]:
        """The last matrix ops of the forward pass, if a softmax, an argmax or an output reads them."""
        forward = [node for node in self._products if not GRADIENT.match(node.name)]
        inner = set(spread((tensor for node in forward for tensor in node.data()), self.flow.sources))
        ends = [node.inputs[0] for node in self.flow.body if node.op in _CHOOSE]
        ends += [*self._main.results(), *(t for node in self._main.analysed.fetched for t in node.outputs)]
        read = spread(
            (tensor for tensor in ends if is_real(tensor)),
            lambda t: () if t.node.op in lists.ALLOW or t in inner else self.flow.sources(t),
        )
        return {tensor.node for tensor in read if tensor not in inner}.intersection(forward)

    def _follow_readers(self) -> None:
        seen: set[Tensor] = set()
        for reader, reason, operands in self._magnifiers():
            for tensor in spread(filter(is_real, operands), self._upstream, seen):
                if tensor.node.op in lists.ALLOW:
                    self.of.setdefault(tensor.node, Need(reason, f"read by {_named(reader)}"))

    def _magnifiers(self) -> Iterator[tuple[Node, str, list[Tensor]]]:
        below_logs: set[Tensor] = set()
        for reader, body in self.flow.body.items():
            reason = self._magnifies(reader, self._ranges[body])
            if reason:
                yield reader, reason, reader.inputs
            elif reader.op == "Log" and reader.inputs[0] not in self._roles.hidden:
                # As in a spectrum, whose weak lines are what is left when large terms cancel.
                below = spread(reader.inputs, self._within_formula, below_logs)
                yield reader, _LOGARITHM, [tensor for tensor in below if _is_magnitude(tensor.node)]

    def _follow_divisors(self) -> None:
        """A product that nothing guards may cancel or vanish, as the residual of an iterative solver does."""
        seen: set[Tensor] = set()
        for reader in (node for node in self.flow.body if node.op in lists.DIVISIONS):
            for node in (tensor.node for tensor in spread(reader.inputs[-1:], self._unchanged, seen)):
                if node.op in lists.ALLOW and not self._roles.weights_of(node):
                    self.of.setdefault(node, Need(_DIVISOR, f"read by {_named(reader)}"))

    def _unchanged(self, tensor: Tensor) -> list[Tensor]:
        op = tensor.node.op
        moves = op in lists.VIEWS or op in lists.CONTROL_FLOW or op in functions.CALLS
        return self.flow.sources(tensor) if moves or op in ("_Arg", "StridedSlice") else []

    def _within_formula(self, tensor: Tensor) -> list[Tensor]:
        return [] if tensor.node.op == "Exp" else self.flow.sources(tensor)

    def _magnifies(self, reader: Node, ranges: Ranges) -> str:
        op = reader.op
        if op in lists.FACTORISATIONS:
            return _FACTORISED
        if op in lists.STEEP:
            return _STEEP
        if not reader.inputs or not is_real(reader.inputs[0]):
            return ""
        operand = reader.inputs[0]
        if op in lists.PERIODIC or (op == "Exp" and tf.as_dtype(operand.slot.dtype).is_complex):
            # Only a hidden layer's values are known to be of ordinary size; data may be timestamps.
            is_small = operand in self._roles.hidden and ranges[operand].size <= _SMALL_ANGLE
            return "" if is_small else _PERIODIC
        if op in lists.ROUNDING or (op == "Cast" and tf.as_dtype(reader.attr("DstT").type).is_integer):
            # Rounding a probability is a decision, like a comparison.
            return "" if ranges[operand].proven and ranges[operand].size <= 1 else _ROUNDED
        return ""

    def _upstream(self, tensor: Tensor) -> Iterable[Tensor]:
        sources = self.flow.sources(tensor)
        is_product = tensor.node.op in lists.ALLOW
        return [each for each in sources if not (is_product and each in self._roles.hidden)]

    def _follow_solutions(self) -> None:
        seen: set[Tensor] = set()
        for solver in (node for node in self.flow.body if node.op in lists.FACTORISATIONS):
            for tensor in spread(solver.outputs, self._downstream, seen):
                if tensor.node.op in lists.ALLOW:
                    self.of.setdefault(tensor.node, Need(_SOLVED, f"from {_named(solver)}"))

    def _downstream(self, tensor: Tensor) -> Iterator[Tensor]:
        if tensor.node.op in lists.ALLOW and tensor in self._roles.hidden:
            return
        for result in self.flow.results(tensor):
            is_product = result.node.op in lists.ALLOW
            if not is_product or self._roles.weights_of(result.node) in (None, tensor):
                yield result


def _is_magnitude(node: Node) -> bool:
    is_square = node.op == "Mul" and node.inputs[0] is node.inputs[1]
    return is_square or node.op in ("Abs", "ComplexAbs", "Square", "Pow")


def _takes_differences(operand: Tensor) -> bool:
    """Whether it is a fixed filter whose taps add up to zero, such as an edge detector."""
    while operand.node.op in lists.REARRANGE - {"OneHot", "Fill"}:
        operand = operand.node.inputs[-1 if operand.node.op == "Split" else 0]
    taps = constants.stored_numbers(operand.node.attr("value").tensor) if operand.node.op == "Const" else None
    if taps is None or taps.size > _LARGEST_FILTER:
        return False
    return bool(abs(taps.sum(dtype=float)) < 1e-6 * abs(taps).sum(dtype=float))


def _named(node: Node) -> str:
    return f"{node.name} ({node.op})"
