"""The safety rules hold through variables, in gradients of every order, around a tape, and in any scope."""

import contextlib

import hazard_graphs
import numpy as np
import program_graphs
import pytest
import tensorflow as tf

import castwise
from support import graphs, needs_tf2, v1

BF16, FP16 = graphs.MODE["bfloat16"], graphs.MODE["float16"]


def kept_in_a_variable(value, write=v1.assign_add):
    variable = v1.Variable(tf.zeros(value.shape), use_resource=write is not v1.assign)
    with tf.control_dependencies([write(variable, value)]):
        return variable.read_value()


def streaming_covariance(p):
    x = p.feed(program_graphs.points(p))
    mean = kept_in_a_variable(tf.reduce_mean(x, 0, keepdims=True))
    return kept_in_a_variable(tf.matmul(x, x, transpose_a=True)) / 8 - tf.transpose(mean) * mean


def stored_solution(p):
    x = p.random.randn(32, 8)
    kernel = p.feed(x @ x.T)
    return kernel @ kept_in_a_variable(
        tf.linalg.solve(kernel + 1e-2 * tf.eye(32), p.feed(p.random.randn(32, 1)))
    )


THROUGH_VARIABLES = {
    "an inverse": lambda p: tf.linalg.inv(
        kept_in_a_variable(program_graphs.gram(program_graphs.correlated(p, 4)))
    ),
    "a sine": lambda p: tf.sin(kept_in_a_variable(program_graphs.angles(p) @ p.feed(np.eye(8)), v1.assign)),
    "a covariance": streaming_covariance,
    "a solution": stored_solution,
    "a large value": lambda p: p.mm(kept_in_a_variable(p.x * 1e5)),
    "a tiny value": lambda p: p.mm(kept_in_a_variable(p.x * 1e-9, v1.assign)),
}


@pytest.mark.parametrize("dtype", graphs.MODE)
@pytest.mark.parametrize("name", THROUGH_VARIABLES)
def test_a_value_is_followed_through_a_variable(name, dtype):
    with tf.Graph().as_default():
        parts = hazard_graphs.Parts()
        y = THROUGH_VARIABLES[name](parts)
        got, wanted = graphs.run_mixed(y, parts.feeds, dtype), graphs.run(y, parts.feeds)
    assert hazard_graphs.error(got.values, wanted.values) < 0.01


def test_no_need_leads_through_an_optimizers_step_or_an_initializer():
    with tf.Graph().as_default() as graph:
        p = hazard_graphs.Parts()
        weights = v1.Variable(tf.linalg.qr(tf.random.normal([8, 8]))[0], use_resource=True)
        y = tf.nn.relu(p.x @ weights) @ tf.floor(weights * 8)
        step = weights.assign_sub(tf.gradients(y * y, weights)[0], read_value=False)
    plan = castwise.rewrite(graph.as_graph_def(), [step], BF16, target="gpu-8.0").plan
    assert plan["matmul"].lowered and plan["gradients/matmul_grad/MatMul_1"].lowered


@pytest.mark.parametrize("keeps", ["a reader", "the scope"])
def test_a_layer_is_kept_with_its_gradients_of_every_order(keeps):
    with tf.Graph().as_default():
        p = hazard_graphs.Parts()
        activation = tf.sin if keeps == "a reader" else tf.tanh
        with castwise.keep_dtype_scope() if keeps == "the scope" else contextlib.nullcontext():
            h = p.mm(activation(p.mm(p.x)))
        [slope] = tf.gradients(activation(h), p.x)
        [curvature] = tf.gradients(slope * slope, p.x)
        ran = graphs.run_mixed(tf.gradients(curvature * curvature, p.weights), p.feeds, "bfloat16")
    types = graphs.matrix_types(ran.nodes)
    assert len(types) > 15 and set(types) == {"float32"}


@pytest.mark.parametrize("scope", ["gradients", "gradient_tape", "model/gradients_1/norm_grad"])
@pytest.mark.parametrize(
    "name",
    ["a Gram matrix over any number of pixels", "a covariance in one pass", "distances and their gradient"],
)
def test_a_scopes_name_makes_no_op_less_safe(name, scope):
    with tf.Graph().as_default():
        parts = hazard_graphs.Parts()
        with tf.name_scope(scope):
            y = hazard_graphs.ALL[name].build(parts)
        got, wanted = graphs.run_mixed(y, parts.feeds), graphs.run(y, parts.feeds)
    assert hazard_graphs.error(got.values, wanted.values) < 0.01


def in_a_scope(x, weights):
    with castwise.keep_dtype_scope():
        return x @ weights


TAPED = {
    "the scope": (FP16, 2e5, lambda x, weights: tf.tanh(in_a_scope(x, weights * 1e-5))),
    "a constant": (FP16, 1, lambda x, weights: tf.tanh((x * 2e5) @ weights / 1e5)),
    "a reader": (
        BF16,
        1,
        lambda x, weights: (
            program_graphs.lengths(weights)
            - 2 * weights @ tf.transpose(x + 9)
            + tf.reduce_sum(tf.square(x + 9), 1)
        ),
    ),
}


@needs_tf2
@pytest.mark.usefixtures("clean_process")
@pytest.mark.parametrize("way", ["function", "compiled", "enable", "enable, later"])
@pytest.mark.parametrize("name", TAPED)
def test_the_backward_function_of_a_tape_around_a_call(name, way):
    mode, size, forward = TAPED[name]
    random = np.random.RandomState(0)
    x, weights = (
        tf.constant(random.rand(32, 32) * size, tf.float32),
        tf.Variable(random.randn(32, 32).astype("f")),
    )

    def gradient(function):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(function(x, weights) ** 2)
        return tape.gradient(loss, weights).numpy()

    wanted = gradient(forward)
    function = (
        tf.function(forward) if "enable" in way else castwise.function(forward, mode, way == "compiled")
    )
    if "later" in way:
        gradient(function)
    if "enable" in way:
        castwise.enable(mode)
    assert hazard_graphs.error(gradient(function), wanted) < 1e-4
