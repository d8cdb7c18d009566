"""Each safety rule has a program that is right with the rule, and wrong without it."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.stages.precision.decide import rules
from support import graphs, v1

RANDOM = np.random.RandomState(0)
X, W = (RANDOM.uniform(0.5, 1, (64, 64)).astype("f") for _ in range(2))


def centred(y):
    return y - tf.reduce_mean(y, 0)


# The type in which each goes wrong, what it is fed, and the program. No other rule objects to it.
PROGRAMS = {
    "value_overflows": ("float16", X, lambda x, w: (x * 1e6) @ (w * 1e-4)),
    "value_vanishes": ("float16", X, lambda x, w: (x * 1e-8) @ (w * 1e4)),
    "matrix_product_leaves_range": ("float16", X, lambda x, w: (x * 100) @ (w * 100)),
    "long_sum_overflows": (
        "float16",
        X,
        lambda x, w: tf.tile(tf.sigmoid(x + 3), [1, 2048]) @ tf.tile(tf.sigmoid(w + 3), [2048, 1]),
    ),
    "unbounded_product": ("float16", X * 20, lambda x, w: ((x @ w) * (x @ w) * 1e-3) @ w),
    "offset_swamps_operand": ("bfloat16", X, lambda x, w: centred((x + 300) @ w)),
}


def error(name):
    dtype, value, program = PROGRAMS[name]
    with tf.Graph().as_default() as graph:
        tf.identity(program(*(v1.placeholder(tf.float32, X.shape, name) for name in "xw")), name="out")
    original = graph.as_graph_def()
    mixed = castwise.rewrite(original, ["out"], graphs.MODE[dtype], target="cpu").graph_def
    got, wanted = (
        graphs.run_graph_def(each, "out:0", {"x:0": value, "w:0": W}) for each in (mixed, original)
    )
    return np.nan_to_num(np.abs(got - wanted).max() / np.abs(wanted).max(), nan=np.inf)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_rule_is_what_keeps_the_result_right(name, monkeypatch):
    assert error(name) < 0.01
    monkeypatch.setattr(rules, "RULES", tuple(rule for rule in rules.RULES if rule.__name__ != name))
    assert error(name) > 0.1


def test_every_rule_has_a_program():
    assert [rule.__name__ for rule in rules.RULES] == list(PROGRAMS)
