"""The safety rules: each says why a listed op must stay in float32, or returns None.

They judge an op by the values around it. What its consumers need is the matter of infer.py and
analysis/numerics/sensitivity.py.
"""

from __future__ import annotations

from typing import Callable, Iterable, Optional

from castwise.graph_rewrite.analysis.numerics.ranges import Ranges, piles_up
from castwise.graph_rewrite.analysis.numerics.values import Value
from castwise.graph_rewrite.graph import opinfo, precision, sizes
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable
from castwise.graph_rewrite.policy import Range

from .choice import Choice

_TOO_LARGE = "a value is too large for 16 bits"
_TOO_SMALL = "a value is too small for 16 bits"
# An estimate is a typical size, and the largest of many elements is several times that.
_HEADROOM = 4
# A factor up to this size cannot carry an ordinary value out of range.
_MODEST_FACTOR = 8
# Stands in for the length of a sum that is known only at run time.
_ANY_LENGTH = 1 << 24
_CENTRING = opinfo.NORMS | {"Sub", "SquaredDifference"}

SafetyRule = Callable[[Node, str, Ranges], Optional[Choice]]


def _too_large(value: Value, dtype: str) -> bool:
    return value.size * (1 if value.proven else _HEADROOM) > precision.LARGEST[dtype]


def _too_small(value: Value, dtype: str) -> bool:
    return 0 < value.size < precision.SMALLEST[dtype] and not value.scaled


def measured_out_of_range(measured: Range, dtype: str) -> Choice | None:
    if measured.overflows(dtype):
        return Choice(f"on your data, {_TOO_LARGE}", f"it reached {measured.high:.3g}", is_final=True)
    if measured.vanishes(dtype):
        return Choice(f"on your data, {_TOO_SMALL}", f"it stayed below {measured.low:.3g}", is_final=True)
    return None


def value_overflows(node: Node, dtype: str, ranges: Ranges) -> Choice | None:
    return overflows(node.data() + node.results(), dtype, ranges)


def value_vanishes(node: Node, dtype: str, ranges: Ranges) -> Choice | None:
    return vanishes(node.data() + node.results(), dtype, ranges)


def overflows(tensors: Iterable[Tensor], dtype: str, ranges: Ranges) -> Choice | None:
    for tensor in tensors:
        if _too_large(ranges[tensor], dtype):
            return Choice(_TOO_LARGE, f"{tensor.name} reaches {ranges[tensor].size:.3g}")
    return None


def vanishes(tensors: Iterable[Tensor], dtype: str, ranges: Ranges) -> Choice | None:
    for tensor in tensors:
        if _too_small(ranges[tensor], dtype):
            return Choice(_TOO_SMALL, f"{tensor.name} is near {ranges[tensor].size:.3g}")
    return None


def matrix_product_leaves_range(node: Node, dtype: str, ranges: Ranges) -> Choice | None:
    """Two operands that each fit may have a sum of products that does not."""
    if node.op not in opinfo.ALLOW or len(node.data()) != 2:
        return None
    left, right = (ranges[tensor] for tensor in node.data())
    size = left.size * right.size
    if _too_large(Value(0, size * _HEADROOM), dtype):
        return Choice(_TOO_LARGE, f"it sums products near {size:.3g}")
    if _too_small(Value(0, size, scaled=left.scaled or right.scaled), dtype):
        return Choice(_TOO_SMALL, f"it sums products near {size:.3g}")
    return None


def long_sum_overflows(node: Node, dtype: str, ranges: Ranges) -> Choice | None:
    """Terms of one sign, as in a Gram matrix, grow with their number."""
    operands = [ranges[tensor] for tensor in node.data()] if node.op in opinfo.ALLOW else []
    if not operands or not piles_up(node, operands):
        return None
    count = sizes.summed(node)
    if _too_large(Value(0, (count or _ANY_LENGTH) * operands[0].size * operands[1].size), dtype):
        return Choice(
            "a long sum could overflow 16 bits", f"it adds {count or 'any number of'} terms of one sign"
        )
    return None


def unbounded_product(node: Node, dtype: str, ranges: Ranges) -> Choice | None:
    """A square of 256 overflows float16, and a multiplication gains too little to risk it."""
    if node.op not in opinfo.MULTIPLICATIONS or dtype != precision.FLOAT16:
        return None
    factors = [ranges[tensor] for tensor in node.inputs]
    if any(factor.proven and factor.size <= _MODEST_FACTOR for factor in factors):
        return None
    return Choice("a product of unbounded values can leave the range of float16")


def offset_swamps_operand(node: Node, dtype: str, ranges: Ranges) -> Choice | None:
    """Rounding `x + 1000` erases x, which matters once something subtracts the offset again."""
    if node.op not in opinfo.ALLOW:
        return None
    steps = 2 ** (precision.SIGNIFICANT_BITS[dtype] - 5)
    for tensor in node.data():
        value = ranges[tensor]
        if not value.proven and 0 < (value.hi - value.lo) * steps < value.size and _is_centred_later(node):
            return Choice("a large offset would swamp the values", f"{tensor.name} is near {value.size:.3g}")
    return None


def _is_centred_later(node: Node) -> bool:
    def users(source: Node) -> list[Node]:
        keeps_offset = source is node or source.op in opinfo.EXACT or source.op in opinfo.SUMS
        return [user for user, _ in source.outputs[0].uses] if keeps_offset else []

    return any(user.op in _CENTRING for user in reachable([node], users))


RULES: tuple[SafetyRule, ...] = (
    value_overflows,
    value_vanishes,
    matrix_product_leaves_range,
    long_sum_overflows,
    unbounded_product,
    offset_swamps_operand,
)


def objection(node: Node, dtype: str, ranges: Ranges, is_gradient: bool) -> Choice | None:
    for rule in () if node.op in opinfo.SHAPE_ONLY else RULES:
        # Loss scaling sees to the sums in a gradient.
        choice = None if is_gradient and rule is long_sum_overflows else rule(node, dtype, ranges)
        if choice:
            return choice
    return None
