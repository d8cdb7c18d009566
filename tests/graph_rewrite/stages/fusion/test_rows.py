"""Programs that go on after reducing their rows, against TensorFlow's kernels."""

import numpy as np
import pytest
import tensorflow as tf

from support import fusing, needs_tf2, v1

pytestmark = pytest.mark.usefixtures("everything_is_large")
# Rows on both sides of a vector, of a tile of their own, and of the usual tile.
SHAPES = [(1, 7), (700, 2), (130, 33), (41, 255), (41, 256), (1, 1500), (19, 5001)]


def given(shape, seed=0):
    x = v1.placeholder(tf.float32, [None, *shape[1:]])
    return x, {x: np.random.RandomState(seed).randn(*shape) * 3 + 1}


@pytest.mark.parametrize("shape", [*SHAPES, (0, 9), (3, 1, 40)])
def test_a_layer_norm_and_its_gradient(shape):
    (x, feeds), (dy, more), (gain, last) = given(shape), given(shape, 1), given((1, shape[-1]), 2)
    mean, variance = tf.nn.moments(x, [len(shape) - 1], keepdims=True)
    y = (x - mean) * tf.math.rsqrt(variance + 0.1) * gain
    feeds.update({**more, **last})
    assert len(fusing.fused_nodes(fusing.assert_same([y, mean], feeds, 1e-4, 1e-4))) == 1
    fusing.assert_same([y, *tf.gradients(y, [x, gain], dy)], feeds, 1e-3, 1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_softmaxes_and_cross_entropies(shape):
    x, feeds = given(shape)
    feeds[x][-1, 0] = -np.inf
    labels = np.random.RandomState(0).randint(1, shape[1], shape[0])
    sparse = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=x * 2, labels=labels)
    dense = tf.raw_ops.SoftmaxCrossEntropyWithLogits(
        features=tf.nn.relu(x), labels=tf.one_hot(labels, shape[1])
    )
    fetches = [tf.identity(y) for y in (tf.nn.softmax(x), tf.nn.log_softmax(-tf.nn.relu(x)), *sparse, *dense)]
    fused = fusing.assert_same(fetches, feeds, 2e-5, 2e-6)
    assert not any("Softmax" in node.op for node in fused.node)


def test_a_row_that_is_not_finite_spoils_only_itself():
    x, feeds = given((4, 40))
    feeds[x][0, 3], feeds[x][1, 39], feeds[x][2] = np.nan, np.inf, -np.inf
    [got] = fusing.run_both([tf.nn.softmax(x)], feeds)[1]
    assert np.isnan(got[:3]).all() and got[3].sum() == pytest.approx(1)


@pytest.mark.parametrize("labels", [[0, 5], [-1, 0], [0]])
def test_a_bad_label_is_an_error(labels):
    (x, feeds), fed = given((2, 5)), v1.placeholder(tf.int32, [None])
    loss = tf.identity(tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=fed)[0])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"label.*which castwise fused"):
        fusing.run(fusing.fuse([loss]).graph_def, [loss], {**feeds, fed: labels})


@needs_tf2
@pytest.mark.parametrize("trains", [False, True])
def test_a_batch_norm_joins_a_chain_only_in_inference(trains):
    x, feeds = given((3, 5, 4, 17))
    vectors = np.random.RandomState(1).rand(4, 17).astype("f")
    y = tf.nn.relu(v1.nn.fused_batch_norm(x, *vectors, is_training=trains)[0])
    assert bool(fusing.fused_nodes(fusing.assert_same([y], feeds, 1e-5, 1e-5))) != trains


@pytest.mark.parametrize("shape", [(5, 4), (1, 4), (0, 8), (3, 1, 132), (70, 2, 400), (3, 8200)])
def test_gates_are_read_where_they_lie(shape):
    (x, feeds), (state, more) = given(shape), given((*shape[:-1], shape[-1] // 4), 1)
    first, second, third, last = tf.split(x, 4, -1)
    new = tf.abs(first) * state + second * tf.reshape(tf.reshape(third, [-1]), tf.shape(state))
    halves = tf.split(-x * 2, 2, len(shape) - 1)
    fused = fusing.assert_same([-new, tf.identity(last), halves[0] * halves[1]], {**feeds, **more})
    assert not any(node.op == "Split" for node in fused.node)
