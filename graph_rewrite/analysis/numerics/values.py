"""What the constants in a graph reveal about the size of one tensor, and the arithmetic of that.

Data and weights are unknown, and taken to be of ordinary size, near 1. So a `Value` is mostly an
estimate: it is far from 1 only where a constant has put it there.
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

_FLOAT32_MAX = 3.4e38


class Value(NamedTuple):
    lo: float
    hi: float
    # The bounds hold whatever the data.
    proven: bool = False
    # A factor known only at run time, such as a loss scale, may have lifted it.
    scaled: bool = False

    @property
    def size(self) -> float:
        return max(-self.lo, self.hi)


ORDINARY = Value(-1.0, 1.0)
ZERO = Value(0.0, 0.0, proven=True)
UNIT = Value(0.0, 1.0, proven=True)


def derived(lo: float, hi: float, sources: Sequence[Value], sure: bool = True) -> Value:
    """A result of `sources`, which is as proven as the least of them and as scaled as the most."""
    proven, scaled = sure, False
    for source in sources:
        proven = proven and source.proven
        scaled = scaled or source.scaled
    # Saturating keeps inf - inf and 0 * inf out of the arithmetic.
    if not -_FLOAT32_MAX <= lo <= hi <= _FLOAT32_MAX:
        lo, hi = (min(max(bound, -_FLOAT32_MAX), _FLOAT32_MAX) for bound in (lo, hi))
    return Value(lo, hi, proven, scaled)


def hull(*values: Value) -> Value:
    if len(values) == 1:
        return values[0]
    return derived(min(v.lo for v in values), max(v.hi for v in values), values)


def add(a: Value, b: Value) -> Value:
    if a.proven or b.proven:
        return derived(a.lo + b.lo, a.hi + b.hi, (a, b))
    # Two estimates seldom peak together, and adding them up would grow with the model's depth.
    larger = a if a.size >= b.size else b
    if larger.lo > min(a.size, b.size) or larger.hi < -min(a.size, b.size):
        return derived(a.lo + b.lo, a.hi + b.hi, (a, b))
    return hull(a, b)


def negate(a: Value) -> Value:
    return Value(-a.hi, -a.lo, a.proven, a.scaled)


def subtract(a: Value, b: Value) -> Value:
    return add(a, negate(b))


def multiply(a: Value, b: Value) -> Value:
    if ZERO in (a, b):
        return ZERO
    corners = (a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi)
    return derived(min(corners), max(corners), (a, b))


def power(a: Value, exponent: float) -> Value:
    if a.size == 0:
        return a if exponent > 0 else ORDINARY
    peak = _exp(exponent * math.log(a.size))
    if a.lo > 0 and (exponent > 0 or a.hi <= 16 * a.lo):
        other_end = _exp(exponent * math.log(a.lo))
        return derived(min(other_end, peak), max(other_end, peak), (a,))
    # How near to zero a divisor comes is not known, so its typical size stands for it.
    signed = a.lo < 0 and exponent % 2 == 1
    return derived(-peak if signed else 0.0, peak, (a,), sure=exponent > 0)


def divide(a: Value, b: Value) -> Value:
    return multiply(a, power(b, -1))


def maximum(a: Value, b: Value) -> Value:
    return derived(max(a.lo, b.lo), max(a.hi, b.hi), (a, b))


def minimum(a: Value, b: Value) -> Value:
    return negate(maximum(negate(a), negate(b)))


def clip(a: Value, floor: Value, ceiling: Value) -> Value:
    clipped = minimum(maximum(a, floor), ceiling)
    return clipped._replace(proven=a.proven and floor.proven and ceiling.proven)


def absolute(a: Value) -> Value:
    return derived(max(a.lo, -a.hi, 0.0), a.size, (a,))


def exponential(a: Value) -> Value:
    if not a.proven and a.hi > math.log(_FLOAT32_MAX):
        # float32 would overflow too, so the model must have shifted its values down.
        return Value(0.0, 1.0)
    return derived(_exp(a.lo), _exp(a.hi), (a,))


def logarithm(a: Value) -> Value:
    if a.hi <= 0:
        return ORDINARY
    hi = math.log(a.hi)
    return derived(math.log(a.lo) if a.lo > 0 else min(hi, 0.0) - 1, hi, (a,), sure=a.lo > 0)


def squash(lo: float, hi: float) -> Callable[[Value], Value]:
    """The rule of a function whose results lie between `lo` and `hi`."""
    bounds = Value(lo, hi, proven=True)
    return lambda _: bounds


def odd_squash(a: Value) -> Value:
    """The rule of tanh and its kin, which leave a tiny value as tiny as it was."""
    return a if a.size < 2.0**-8 else Value(-1.0, 1.0, proven=True)


def contract(*operands: Value, count: int = 1) -> Value:
    """The result of a matrix op, in which `count` terms pile up.

    Training keeps the layers' outputs near 1 whatever small factors lie between them, so those
    are forgotten here. Otherwise the estimate would drift without limit in a deep model.
    """
    size = float(count)
    for operand in operands:
        size *= operand.size
    if 2.0**-8 <= size <= 16:
        size = 1.0
    elif size > 0:
        size = 4.0 ** math.trunc(math.log(size, 4))
    return derived(-size, size, operands, sure=size == 0)


def _exp(x: float) -> float:
    return math.exp(min(x, 89.0))
