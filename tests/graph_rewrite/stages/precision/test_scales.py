"""A gradient with no loss scale gets one from the pass, whatever its size and however it was derived."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import TF1, graphs, needs_tf2, v1

HALF = graphs.MODE["float16"]


@pytest.fixture(autouse=True)
def _graph():
    with tf.Graph().as_default():
        yield


def normal(*shape, seed=0):
    return np.random.RandomState(seed + sum(shape)).randn(*shape).astype("f")


def weights(*shape):
    value = normal(*shape, seed=len(v1.global_variables())) / np.prod(shape[:-1]) ** 0.5
    return v1.Variable(value.astype("f"), use_resource=not TF1)


def dense(x):
    for activation in (tf.nn.relu, tf.tanh, tf.identity):
        x = activation(x @ weights(16, 16) + weights(16))
    return x


def convolutions(x):
    image = tf.nn.conv2d(tf.reshape(x, [-1, 4, 4, 1]), weights(3, 3, 1, 8), 1, "SAME")
    image = v1.nn.fused_batch_norm(image, weights(8), weights(8))[0]
    image = tf.nn.depthwise_conv2d(tf.tanh(image), weights(3, 3, 8, 1), [1] * 4, "SAME")
    return tf.nn.conv2d_transpose(image, weights(3, 3, 2, 8), [32, 8, 8, 2], 2)


def attention(x):
    q, k, v = (tf.reshape(x @ weights(16, 16), [2, 16, 16]) for _ in range(3))
    return tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 4) @ v


def loop(x):
    w = tf.convert_to_tensor(weights(16, 16))
    return tf.while_loop(lambda i, _: i < 4, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))[1]


def branch(x):
    w = tf.convert_to_tensor(weights(16, 16))
    return tf.cond(tf.reduce_max(x) > 0, lambda: tf.tanh(x @ w) @ w, lambda: x @ w)


def vanishing_and_exploding(x):
    """No one scale would serve all of its layers."""
    factor = v1.Variable(1e-10, trainable=False)
    for gain in (factor, 1 / factor, factor):
        x = tf.tanh(x @ weights(16, 16))
        x = tf.stop_gradient(x) + (x - tf.stop_gradient(x)) * gain
    return x


def gradient_penalty(x):
    return tf.gradients(tf.tanh(tf.tanh(x @ weights(16, 16)) @ weights(16, 16)), x)[0]


def inputs(size):
    x, factor = v1.placeholder(tf.float32, [32, 16]), v1.placeholder(tf.float32, [])
    return x, factor, {x: normal(32, 16), factor: size}


def squared_error(y):
    return tf.reduce_sum((y - 0.5) ** 2) / 2


def assert_as_in_float32(fetches, feeds, **options):
    """Returns the nodes that ran."""
    wanted, (got, nodes) = graphs.run(fetches, feeds).values, graphs.run_mixed(fetches, feeds, **options)
    for expected, actual in zip(wanted, got):
        expected = expected.astype(float)
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
    return nodes


def scaled_ops():
    return [edit.name for edit in castwise.plans()[-1].edits if edit.kind == "scale"]


@pytest.mark.parametrize(
    "model, size",
    [
        *((dense, size) for size in (1e-30, 1e-9, 1, 1e4, 1e30)),
        *(
            (model, size)
            for model in (convolutions, attention, loop, branch, vanishing_and_exploding, gradient_penalty)
            for size in (1e-9, 1e4)
        ),
    ],
)
def test_gradients_of_any_size_go_through_float16_products(model, size):
    x, factor, feeds = inputs(size)
    gradients = tf.gradients(squared_error(model(x)) * factor, [x, *v1.trainable_variables()])
    assert set(graphs.matrix_types(assert_as_in_float32(gradients, feeds))) == {"float16"}


@pytest.mark.parametrize("size", [1e-9, 1e4])
def test_minimize_makes_the_update_of_float32_where_a_constant_sets_the_size(size):
    x, _, feeds = inputs(0)
    loss, first = squared_error(dense(x)) * size, v1.trainable_variables()[0]
    with tf.control_dependencies([v1.train.GradientDescentOptimizer(1 / size).minimize(loss)]):
        update = first.read_value() - first.initial_value
    assert set(graphs.matrix_types(assert_as_in_float32([update], feeds))) == {"float16"}


def test_a_sum_over_many_examples_does_not_overflow():
    x, w = v1.placeholder(tf.float32, [None, 4]), weights(4, 2)
    gradient = tf.gradients(squared_error(x @ w + 100), w)
    assert_as_in_float32(gradient, {x: np.full((1 << 16, 4), 50, "f")})
    assert scaled_ops()


def test_a_tape_with_only_a_squared_error_behind_its_last_layer():
    x, factor, feeds = inputs(1e-9)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = squared_error(dense(x)) * factor
    assert_as_in_float32([tape.gradient(loss, x)], feeds)


def test_a_backward_pass_that_is_written_by_hand():
    x, factor, feeds = inputs(1e-9)
    first, second = weights(16, 16), weights(16, 16)
    hidden = tf.sigmoid(x @ first)
    error = (hidden @ second - x) * factor
    earlier = tf.matmul(error, second, transpose_b=True) * hidden * (1 - hidden)
    updated = first.assign_sub(tf.transpose(x) @ earlier / factor)
    assert set(graphs.matrix_types(assert_as_in_float32([updated], feeds))) == {"float16"}


def test_a_custom_gradient_with_products_of_its_own():
    @tf.custom_gradient
    def layer(x, w):
        return x @ w, lambda dy: (dy @ tf.transpose(w), tf.transpose(x) @ dy)

    x, factor, feeds = inputs(1e-9)
    w = tf.convert_to_tensor(weights(16, 16))
    assert_as_in_float32(tf.gradients(squared_error(layer(layer(x, w), w)) * factor, [x, w]), feeds)


@pytest.mark.parametrize("mode", ["force_fp16", "cube_fp16in_fp32out", "allow_fp32_to_fp16"])
def test_every_float16_mode_scales_a_fed_gradient_of_unknown_rank(mode):
    x, _, feeds = inputs(0)
    seed = v1.placeholder(tf.float32)
    gradients = tf.gradients(dense(x), v1.trainable_variables(), seed)
    feeds[seed] = normal(32, 16, seed=1) * 1e-9
    wanted, got = (graphs.run(gradients, feeds, c).values for c in (None, castwise.session_config(mode)))
    assert 0 < np.linalg.norm(got[0] - wanted[0]) < 0.02 * np.linalg.norm(wanted[0])


@pytest.mark.parametrize("model", [dense, lambda x: tf.nn.conv1d(x[..., None], weights(3, 1, 4), 1, "SAME")])
def test_each_example_keeps_its_gradient_however_small_beside_the_others(model):
    x, _, feeds = inputs(0)
    y, sizes = tf.reshape(model(x), [32, -1]), np.logspace(-20, 5, 32, dtype="f")[:, None]
    (gradient,) = tf.gradients(y, x, y * sizes)
    assert set(graphs.matrix_types(assert_as_in_float32([gradient / sizes], feeds))) == {"float16"}


def test_zeros_stay_zeros_and_a_nan_stays_in_its_example():
    x, _, feeds = inputs(0)
    seed = v1.placeholder(tf.float32, [32, 16])
    (gradient,) = tf.gradients(tf.tanh(x @ weights(16, 16)), x, seed)
    values = np.zeros((32, 16), "f")
    assert not graphs.run_mixed(gradient, {**feeds, seed: values}).values.any()
    values[0], values[1] = np.nan, 1
    got = graphs.run_mixed(gradient, {**feeds, seed: values}).values
    assert np.isnan(got[0]).all() and np.isfinite(got[1:]).all() and got[1].all()


def test_a_loss_scale_of_castwise_is_the_only_one_but_an_inner_gradient_gets_its_own():
    x, factor, feeds = inputs(1e-9)
    w = weights(16, 16)
    optimizer = castwise.LossScaleOptimizer(v1.train.GradientDescentOptimizer(1.0))
    (slope,) = tf.gradients(squared_error(x @ w) * factor, x, name="inner")
    attack = tf.stop_gradient(x + tf.sign(slope))
    gradient = optimizer.compute_gradients(tf.reduce_mean(tf.tanh(attack @ w) ** 2), [w])[0][0]
    assert_as_in_float32([slope, gradient], feeds)
    assert [name.split("/")[0] for name in scaled_ops()] == ["inner"]


def test_a_scale_that_the_program_applies_by_hand_keeps_working():
    x, factor, feeds = inputs(1e-9)
    gradients = tf.gradients(squared_error(dense(x)) * factor * 128, v1.trainable_variables())
    assert_as_in_float32([gradient / 128 for gradient in gradients], feeds)


def test_bfloat16_and_inference_get_no_scale():
    x, _, feeds = inputs(0)
    y = dense(x)
    for fetch, dtype in ((y, "float16"), (tf.gradients(y, x), "bfloat16")):
        assert not any("castwise_scale" in node.name for node in graphs.run_mixed(fetch, feeds, dtype).nodes)


def test_a_batch_norm_stays_float32_and_the_plan_says_why():
    x, _, _ = inputs(0)
    gradient = tf.gradients(squared_error(convolutions(x)), x)[0]
    graph_def = v1.get_default_graph().as_graph_def()
    rewritten, plan = castwise.rewrite(graph_def, [gradient.name], precision_mode=HALF, target="gpu-7.5")
    assert {graphs.type_of(node) for node in rewritten.node if "BatchNorm" in node.op} == {"float32"}
    assert all("no loss scale" in op.reason for op in plan.decisions if "BatchNormGrad" in op.op)
    assert castwise.apply_plan(graph_def, plan) == rewritten


@needs_tf2
@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_xla_keeps_the_scale_exact(size):
    x, factor, feeds = inputs(size)
    w = tf.constant(normal(16, 16) / 4)

    def gradient(x, factor):
        return tf.gradients(squared_error(tf.tanh(x @ w) @ w) * factor, x)[0]

    lowered = castwise.function(gradient, HALF, jit_compile=True)
    wanted, got = np.float64(graphs.run([gradient(x, factor), lowered(x, factor)], feeds).values)
    assert 5e-5 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 0.02
