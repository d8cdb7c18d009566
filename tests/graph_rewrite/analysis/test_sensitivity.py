"""What looks like a hazard but is an ordinary layer stays lowered. test_hazards.py has the real ones."""

import hazard_graphs
import numpy as np
import program_graphs
import pytest
import tensorflow as tf
from hazard_graphs import layer_norm, one_pass_norm, relu, rms_norm, softmax, written_out_softmax

import castwise
from support import graphs, needs_tf2, v1


def hidden(p):
    return relu(p.mm(p.x))


def attention(p, x, normalise=softmax):
    scores = tf.matmul(p.mm(x), p.mm(x), transpose_b=True) - 1e9 * (1 - p.mask)
    return p.mm(normalise(scores) @ p.mm(x))


def blocks(p, norm):
    x = p.x * p.mask
    for _ in range(3):
        x = x + attention(p, norm(x))
        x = x - p.mm(tf.square(relu(p.mm(norm(x)))))
    return x


def gated(p):
    gate = tf.sigmoid(p.mm(p.x))
    return (1 - gate) * p.x + gate * (tf.tanh(p.mm(p.x)) - p.x)


HARMLESS = {
    "a residual, subtracted": lambda p: p.x - p.mm(p.x),
    "an autoencoder's error": lambda p: tf.math.squared_difference(p.x, p.mm(p.mm(p.x))),
    "a norm in one pass": lambda p: one_pass_norm(p.mm(p.x)),
    "blocks with layer norms": lambda p: blocks(p, layer_norm),
    "blocks with RMS norms": lambda p: blocks(p, rms_norm),
    "a softmax, written out": lambda p: attention(p, p.x, written_out_softmax),
    "a cross-entropy, written out": lambda p: tf.math.log(written_out_softmax(p.mm(p.x))),
    "a gated unit": gated,
    "cross layers": lambda p: p.x * p.mm(p.x * p.mm(p.x) - p.x) - p.x,
    "a one-hot times weights": lambda p: p.mm(tf.one_hot(p.feed(np.arange(8), tf.int32), 8)),
    "a mask of integers times weights": lambda p: p.mm(tf.cast(p.feed(np.eye(8), tf.int32), tf.float32)),
    "a mask that pools a hidden layer": lambda p: (
        tf.cast(p.feed(np.eye(8), tf.int64), tf.float32) @ hidden(p)
    ),
    "a sine as an activation": lambda p: p.mm(tf.sin(p.mm(hidden(p)))),
    "a rounded probability": lambda p: tf.round(tf.sigmoid(p.mm(p.x))),
    "frozen weights with a mean of zero": lambda p: (
        hidden(p) @ np.linspace(-1, 1, 64, dtype="f").reshape(8, 8)
    ),
    "constant weights": lambda p: p.x - p.x @ p.random.randn(8, 8).astype("f"),
}


def planned(build, dtype="bfloat16", with_gradients=True):
    with tf.Graph().as_default() as graph:
        parts = hazard_graphs.Parts()
        y = build(parts)
        gradients = parts.gradients(y) if with_gradients and parts.weights else []
    fetches = [y, *(each for each in gradients if each is not None)]
    return castwise.rewrite(graph.as_graph_def(), fetches, graphs.MODE[dtype], target="cpu").plan


def kept(plan):
    return [op for op in plan.matrix_ops if not op.lowered]


@pytest.mark.parametrize("name", HARMLESS)
def test_ordinary_layers_are_lowered(name):
    plan = planned(HARMLESS[name])
    assert plan.matrix_ops and not kept(plan)


@pytest.mark.parametrize(
    ("reader", "words"),
    [
        (lambda y: tf.sin(30 * y, name="reader"), "periodic"),
        (lambda y: tf.floor(y, name="reader"), "integers"),
        (lambda y: tf.linalg.inv(y, name="reader"), "factorisation"),
    ],
)
def test_a_need_names_its_reader_and_ends_at_a_hidden_layer(reader, words):
    plan = planned(lambda p: reader(p.mm(relu(p.mm(hidden(p))))), with_gradients=False)
    [last] = kept(plan)
    assert last.name == "MatMul_2" and words in last.reason and "read by reader" in last.detail


def test_a_solutions_need_ends_at_the_next_layer():
    plan = planned(lambda p: p.mm(relu(p.mm(tf.linalg.qr(p.x)[0]))))
    assert [op.name for op in kept(plan)] == ["gradients/MatMul_grad/MatMul_1"]


def test_the_layer_that_gives_the_points_of_a_distance_is_lowered():
    def distances(p):
        points = p.mm(p.x)
        return program_graphs.lengths(points) - 2 * tf.matmul(
            points, points, transpose_b=True, name="products"
        )

    plan = planned(distances)
    assert {op.name.split("_grad")[0].split("/")[-1] for op in kept(plan)} == {"products"}
    assert len(kept(plan)) == 3


def test_small_counts_are_exact_in_the_type_that_holds_them():
    def counts(p):
        labels = tf.one_hot(p.feed(np.zeros(1000), tf.int32), 3)
        return tf.matmul(labels, labels, transpose_a=True)

    assert [len(kept(planned(counts, dtype))) for dtype in ("float16", "bfloat16")] == [0, 1]


@needs_tf2
@pytest.mark.parametrize("through", ["a call", "a branch", "a loop"])
def test_a_gradient_has_the_need_of_its_op_across_functions(through):
    def distances(x):
        return (
            program_graphs.lengths(x) - 2 * program_graphs.gram(x) + tf.transpose(program_graphs.lengths(x))
        )

    wrapped = {
        "a call": tf.function(distances),
        "a branch": lambda x: tf.cond(x[0, 0] > 0, lambda: distances(x), lambda: x),
        "a loop": lambda x: tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, distances(y)), (0, x))[1],
    }[through]

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = wrapped(x)
        return tf.stack([y, tape.gradient(y, x)])

    x = tf.constant(10 + 0.1 * np.random.RandomState(0).randn(8, 8), tf.float32)
    wanted = list(tf.function(gradient)(x).numpy())
    got = castwise.function(gradient, precision_mode=graphs.MODE["bfloat16"])(x)
    assert hazard_graphs.error(list(got.numpy()), wanted) < 0.01
    with tf.Graph().as_default():
        given = v1.placeholder(tf.float32, x.shape)
        got = graphs.run_mixed(gradient(given), {given: x.numpy()}, "bfloat16").values
    assert hazard_graphs.error(list(got), wanted) < 0.01
