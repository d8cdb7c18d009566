import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from castwise.graph_rewrite.analysis.numerics import values
from castwise.graph_rewrite.analysis.numerics.values import ORDINARY, ZERO, Value

QUICK = settings(max_examples=100, derandomize=True, database=None, deadline=None)
OPERATIONS = {
    "add": (values.add, np.add),
    "subtract": (values.subtract, np.subtract),
    "multiply": (values.multiply, np.multiply),
    "divide": (values.divide, np.divide),
    "maximum": (values.maximum, np.maximum),
    "minimum": (values.minimum, np.minimum),
    "hull": (values.hull, lambda a, b: b),
    "absolute": (lambda a, b: values.absolute(a), lambda a, b: np.abs(a)),
    "cube": (lambda a, b: values.power(a, 3), lambda a, b: a**3),
    "exponential": (lambda a, b: values.exponential(a), lambda a, b: np.exp(a)),
    "logarithm": (lambda a, b: values.logarithm(a), lambda a, b: np.log(a)),
    "tanh": (lambda a, b: values.odd_squash(a), lambda a, b: np.tanh(a)),
}
# Each is a lower bound, a member and an upper bound.
members = st.lists(st.integers(-320, 320).map(lambda n: n / 8), min_size=3, max_size=3).map(sorted)


@pytest.mark.parametrize("name", OPERATIONS)
@QUICK
@given(members, members)
def test_a_proven_bound_holds(name, a, b):
    rule, function = OPERATIONS[name]
    bound = rule(Value(a[0], a[2], proven=True), Value(b[0], b[2], proven=True))
    assert bound.lo <= bound.hi
    with np.errstate(all="ignore"):
        result = function(np.float64(a[1]), np.float64(b[1]))
    if bound.proven and np.isfinite(result):
        slack = 1e-9 * max(1, bound.size)
        assert bound.lo - slack <= result <= bound.hi + slack


def test_an_estimate_proves_nothing_and_a_scale_is_remembered():
    product = values.multiply(ORDINARY._replace(scaled=True), Value(3, 3, proven=True))
    assert product == Value(-3, 3, proven=False, scaled=True)
    assert values.multiply(ORDINARY, ZERO) == ZERO


def test_estimates_do_not_grow_with_depth():
    x = ORDINARY
    for _ in range(1000):
        x = values.add(x, values.contract(x, Value(-0.5, 0.5)))
    assert x == ORDINARY


def test_a_constant_moves_an_estimate():
    assert values.add(ORDINARY, Value(200, 200, proven=True)) == Value(199, 201)
    assert values.contract(Value(-1e4, 1e4), ORDINARY).size == 4**6
    assert values.contract(Value(-1e-6, 1e-6), ORDINARY).size == 4**-9


def test_sizes_saturate_and_never_become_nan():
    huge = values.power(Value(-1e30, 1e30), 4)
    for result in (values.multiply(huge, huge), values.subtract(huge, huge)):
        assert math.isfinite(result.size) and result.size > 1e38
