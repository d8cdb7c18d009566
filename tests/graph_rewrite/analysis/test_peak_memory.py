import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.analysis.memory.peak_memory import estimate
from support import v1
from support.control_flow import control_flow

WIDTH = 64
BATCH = 1000
ACTIVATION = BATCH * WIDTH * 4
WEIGHTS = WIDTH * WIDTH * 4


def graph_of(build):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, WIDTH])
        w = v1.get_variable("w", [WIDTH, WIDTH], use_resource=True)
        tf.identity(build(x, w), name="out")
    return graph.as_graph_def()


def activations(build):
    """The peak, in units of one activation."""
    return (estimate(graph_of(build), ["out"], BATCH) - WEIGHTS) / ACTIVATION


def stack(x, w, depth=8):
    for _ in range(depth):
        x = tf.tanh(tf.matmul(x, w))
    return x


def test_inference_holds_the_input_and_two_layers():
    assert activations(stack) == 3


def test_training_holds_every_layer():
    def gradient(depth):
        return lambda x, w: tf.gradients(stack(x, w, depth), w)[0]

    assert activations(gradient(16)) - activations(gradient(8)) == pytest.approx(8, abs=0.6)


def test_views_and_unneeded_nodes_cost_nothing():
    def build(x, w):
        tf.tile(x, [50, 1])
        return tf.expand_dims(tf.reshape(tf.matmul(x, w), [-1]), 0)

    assert activations(build) == pytest.approx(2, abs=0.01)


def test_a_function_counts_as_if_it_were_inlined():
    assert activations(lambda x, w: tf.function(stack)(x, w)) == 3


@pytest.mark.parametrize("version", [1, 2])
def test_a_branch_counts(version):
    def build(x, w):
        wide = lambda: tf.reduce_sum(tf.tile(x, [1, 10]))  # noqa: E731
        return tf.cond(w[0, 0] > 0, wide, lambda: tf.reduce_sum(x))

    with control_flow(version):
        assert activations(build) == pytest.approx(11, abs=0.1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_loop_keeps_each_iteration_for_its_gradient(version):
    def loop(trips, gradient):
        def build(x, w):
            _, y = tf.while_loop(lambda i, _: i < trips, lambda i, h: (i + 1, stack(h, w, 1)), (0, x))
            return tf.gradients(y, w)[0] if gradient else y

        return activations(build)

    with control_flow(version):
        assert loop(100, gradient=False) < 4
        assert 100 <= loop(100, gradient=True) < 230
        assert 10 <= loop(10, gradient=True) < 35


def test_a_lowered_graph_is_smaller():
    graph_def = graph_of(lambda x, w: tf.gradients(stack(x, w, 32), w)[0])
    lowered = castwise.rewrite(graph_def, ["out"], "allow_mix_precision", target="gpu-7.0").graph_def
    assert estimate(lowered, ["out"], BATCH) < 0.65 * estimate(graph_def, ["out"], BATCH)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="batch_size"):
        estimate(graph_of(stack), ["out"], 0)
    with pytest.raises(ValueError, match="no output named 'oot'"):
        estimate(graph_of(stack), ["oot"], 1)
