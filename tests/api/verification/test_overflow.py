"""A float16 overflow in a forward pass reaches no weight and no result, in any call."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import graphs, needs_tf2, v1
from support.checking import FP16, LARGE, PLAIN, WEIGHTS, entries, error, expected, network, runner

EVERY_WAY = entries("session", "enable", "function", "function compiled", "enable compiled nested")


def in_control_flow(x):
    def once(x):
        return tf.cond(tf.size(x) > 0, lambda: tf.function(network, autograph=False)(x), lambda: x)

    return tf.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, once(x)), (0, x))[1]


@EVERY_WAY
@pytest.mark.parametrize("build", [network, in_control_flow])
@pytest.mark.parametrize("healthy_calls", [0, 5])
def test_a_call_without_effects_is_cured(entry, build, healthy_calls):
    with runner(entry, build, FP16) as run:
        for data in [PLAIN] * healthy_calls + [LARGE] * 2:
            assert 1e-5 < error(run(data), expected(data)) < 0.01


@EVERY_WAY
def test_a_training_step_is_cured_or_names_the_op_and_leaves_the_weights(entry):
    weights = [] if entry == "session" else [tf.Variable(matrix) for matrix in WEIGHTS]

    def step(x):
        weights[:] = weights or [tf.Variable(matrix) for matrix in WEIGHTS]
        # The value of a reference variable is no copy.
        before = -weights[2]
        gradient = tf.gradients(tf.reduce_mean(network(x, weights) ** 2), weights[2])[0]
        with tf.control_dependencies([before]):
            return before, -weights[2].assign_sub(0.1 * gradient)

    with runner(entry, step, FP16) as run:
        latest = [run(PLAIN) for _ in range(6)][-1][1]
        if entry != "function compiled":
            with pytest.raises(
                tf.errors.InvalidArgumentError, match=r"first \(MatMul\) gives inf or NaN in float16"
            ):
                run(LARGE)
        before, after = run(LARGE)
    # XLA may compute the result and the variable apart, and fuse a multiplication into only one.
    np.testing.assert_allclose(before, latest, rtol=1e-6)
    assert np.isfinite(after).all() and (after != before).any()


@entries("session", "function", "function compiled")
def test_bad_data_gives_what_it_gives_in_float32(entry):
    with runner(entry, lambda x: tf.matmul(tf.matmul(x, WEIGHTS[0]), WEIGHTS[1]), FP16) as run:
        assert all(np.isnan(run(PLAIN * np.nan)).all() for _ in range(2))


def test_a_rewritten_graph_raises_unless_the_check_is_off():
    with tf.Graph().as_default() as graph:
        y = network(v1.placeholder(tf.float32, PLAIN.shape, name="x"))
    guarded, bare = (castwise.rewrite(graph.as_graph_def(), [y], FP16, verify=on) for on in (None, False))
    assert str(castwise.apply_plan(graph.as_graph_def(), guarded.plan)) == str(guarded.graph_def)
    with pytest.raises(tf.errors.InvalidArgumentError, match="first"):
        graphs.run_graph_def(guarded.graph_def, y.name, {"x:0": LARGE})
    assert not error(graphs.run_graph_def(bare.graph_def, y.name, {"x:0": LARGE}), expected(LARGE)) < 0.5


@needs_tf2
def test_an_op_that_a_rule_lowers_raises_and_force_fp16_does_not():
    with pytest.raises(tf.errors.InvalidArgumentError, match="first"):
        castwise.function(network, FP16, policy={"nodes": {"first": "float16"}})(LARGE)
    assert not error(castwise.function(network, "force_fp16")(LARGE), expected(LARGE)) < 0.5
