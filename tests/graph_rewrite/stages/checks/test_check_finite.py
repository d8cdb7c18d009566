import json
import re

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import graphs, needs_tf2, v1

FP16 = "allow_mix_precision"
EYE = np.eye(4, dtype=np.float32)


def layers(x):
    with tf.name_scope("first"):
        x = tf.matmul(tf.reshape(x, [4, 4]), EYE * 2)
    with tf.name_scope("second"):
        x = tf.matmul(tf.nn.relu(x), EYE * 4)
    return tf.matmul(x, EYE / 4, name="last")


def in_a_loop(x):
    return tf.while_loop(
        lambda i, _: i < 2, lambda i, each: (i + 1, layers(each)), (0, tf.reshape(x, [4, 4]))
    )[1]


@pytest.mark.parametrize(
    ("build", "size", "culprit"),
    [
        (layers, 1e5, "first/MatMul"),
        (layers, 1e4, "second/MatMul"),
        (in_a_loop, 6e3, "second/MatMul"),
        (lambda x: tf.matmul(tf.reshape(x, [4, 4]), EYE * 2, name="fetched"), 4e4, "fetched"),
    ],
)
def test_the_first_op_to_overflow_is_named_and_its_rule_moves_the_check_on(build, size, culprit):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [16])
        y, feeds, rules = build(x), {x: np.full(16, size)}, []
        assert not np.isfinite(graphs.run_mixed(y, feeds).values).all()
        for _ in range(4):
            policy = {"nodes": dict(rules)}
            try:
                ran = graphs.run_mixed(y, feeds, check_finite=True, policy=policy)
                break
            except tf.errors.InvalidArgumentError as error:
                rules += json.loads(re.search("policy=(.*?}})", error.message)[1])["nodes"].items()
        assert rules[0][0].endswith(culprit) and len(dict(rules)) == len(rules)
        np.testing.assert_allclose(ran.values, graphs.run(y, feeds).values, rtol=1e-2)


def test_bad_data_and_gradients_are_not_blamed_and_off_it_adds_nothing():
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [16])
        y = layers(x)
        gradient = tf.gradients(y, x, tf.fill([4, 4], x[0] * x[1]) * graphs.loss_scale())[0]
        assert np.isnan(graphs.run_mixed(y, {x: np.full(16, np.nan)}, check_finite=True).values).all()
        on, off = (
            graphs.run_mixed([y, gradient], {x: np.full(16, 512)}, check_finite=each) for each in (True, None)
        )
    assert (on.values[0] == 1024).all() and not np.isfinite(on.values[1]).any()
    assert "CheckNumerics" in {node.op for node in on.nodes}
    assert not {"CheckNumerics", "IsFinite"} & {node.op for node in off.nodes}


def test_on_a_gpu_the_test_reads_16_bit_results():
    with tf.Graph().as_default() as graph:
        y = layers(v1.placeholder(tf.float32, [16], name="x"))
    mixed = castwise.rewrite(graph.as_graph_def(), [y], FP16, target="gpu-7.0", check_finite="on").graph_def
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"second/MatMul \(MatMul\) gives inf or NaN in float16"
    ):
        graphs.run_graph_def(mixed, y.name, {"x:0": np.full(16, 1e4)})


@needs_tf2
def test_a_function_is_checked_whether_or_not_it_is_compiled():
    x = tf.fill([16], 1e4)
    for is_compiled in (False, True):
        with pytest.raises(tf.errors.InvalidArgumentError, match="second/MatMul"):
            castwise.function(layers, FP16, is_compiled, check_finite=True)(x)
