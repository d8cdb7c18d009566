import numpy as np
import pytest
import tensorflow as tf

from castwise.graph_rewrite.analysis.numerics.values import ORDINARY, UNIT, Value
from support import v1
from support.analysis import analysed
from support.control_flow import control_flow


@pytest.fixture
def x():
    with tf.Graph().as_default():
        yield v1.placeholder(tf.float32, [8, 100])


def value_of(tensor, feeds=()):
    graph, ranges = analysed(tensor, feeds)
    return ranges[graph.by_name[tensor.op.name].outputs[tensor.value_index]]


def test_constants_carry_through_arithmetic_and_rearranging(x):
    assert value_of(x) == ORDINARY
    assert value_of(tf.transpose(x * 1000 + 5)) == Value(-995, 1005)
    assert value_of(tf.nn.softmax(x * 1e6)) == UNIT


def test_weights_frozen_into_constants_are_ordinary(x):
    assert value_of(tf.constant(np.random.RandomState(0).randn(8, 8) * 30, tf.float32)) == ORDINARY
    assert value_of(tf.constant([0.0, 30.0])) == Value(0, 30, proven=True)


def test_a_fed_tensor_may_hold_anything(x):
    large = x * 1e6
    assert value_of(large * 2, feeds=[large]).size == 2


def test_only_terms_of_one_sign_pile_up(x):
    assert value_of(tf.reduce_sum(tf.square(x), 1)).size == 100
    assert value_of(tf.reduce_sum(x, 1)).size == 1


def test_the_elements_on_a_clamp_are_followed(x):
    h = tf.nn.relu(x)
    assert value_of(1 / (h + 1e-7)).size == pytest.approx(1e7)
    assert value_of(h / (h + 1e-7)).size < 2


def test_a_factor_known_only_at_run_time_marks_its_product(x):
    assert value_of(x * 1e-9 * v1.placeholder(tf.float32, [])).scaled
    assert not value_of(x * 1e-9).scaled


def test_values_go_into_a_function_and_come_back(x):
    double = tf.function(lambda y: y * 2, autograph=False)
    assert value_of(double(x * 1e4)).size == 2e4
    assert value_of(double(x)).size == 2


@pytest.mark.parametrize("version", [1, 2])
def test_either_branch_may_run_and_a_loop_keeps_what_it_hands_on(x, version):
    with control_flow(version):
        chosen = tf.cond(v1.placeholder(tf.bool, []), lambda: x * 1e5, lambda: x * 2)
        _, kept = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y), (0, x * 1e-6))
    assert value_of(chosen).size == 1e5
    assert value_of(kept).size == pytest.approx(1e-6)
