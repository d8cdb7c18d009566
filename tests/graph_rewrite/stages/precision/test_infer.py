"""The infer-list ops alone: every MatMul is lowered, and every other listed op is a candidate."""

import pytest
import tensorflow as tf

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.stages.precision.decide.choice import Choice, Choices
from castwise.graph_rewrite.stages.precision.decide.infer import InferList
from support import v1
from support.analysis import analysed

CANDIDATES = opinfo.EXACT | opinfo.SUMS | opinfo.MULTIPLICATIONS | opinfo.SATURATING


@pytest.fixture
def x():
    with tf.Graph().as_default():
        yield v1.placeholder(tf.float32, [4, 4])


def choice_for(tensor, result, dtype="bfloat16"):
    graph, ranges = analysed(result)
    candidates = {node: Choice("follows", dtype=dtype) for node in graph if node.op in CANDIDATES}
    choices = Choices(candidates=candidates)
    for node in (node for node in graph if node not in candidates):
        choices.of[node] = Choice("given", dtype=dtype if node.op == "MatMul" else "float32")
    InferList(graph, ranges, choices, {}, lambda _: None).decide()
    return choices.of[graph.by_name[tensor.op.name]]


def test_it_follows_between_two_lowered_ops(x):
    h = tf.tanh(x @ x)
    assert choice_for(h, h @ x).dtype == "bfloat16"


def test_any_float32_consumer_keeps_it_in_float32_and_is_named(x):
    h = tf.tanh(x @ x)
    choice = choice_for(h, (h @ x) + tf.exp(h, name="reader"))
    assert (choice.dtype, choice.detail) == ("float32", "read by reader (Exp)")
    assert choice_for(h, h).dtype == "float32"


def test_only_a_rearrangement_takes_the_cast_in_front_of_it(x):
    moved, squashed = tf.transpose(x), tf.tanh(x)
    assert choice_for(moved, moved @ squashed).lowered
    assert choice_for(squashed, moved @ squashed).reason == "its inputs are float32"


def test_a_long_sum_goes_back_to_float32(x):
    sums = [x @ x]
    for _ in range(12):
        sums.append(sums[-1] + x @ x)
    result = sums[-1] @ x
    assert choice_for(sums[2], result).lowered
    assert "accumulates" in choice_for(sums[-1], result).reason


def test_an_offset_is_not_rounded_before_a_sum_that_may_cancel_it(x):
    shifted = x @ x + x
    assert choice_for(shifted, shifted @ x).lowered
    assert not choice_for(shifted, (shifted - x) @ x).lowered


def test_an_unknown_factor_may_not_fit_float16(x):
    gated = (x @ x) * x
    assert "might not fit float16" in choice_for(gated, gated @ x, "float16").reason
    assert choice_for(gated, gated @ x, "bfloat16").lowered
