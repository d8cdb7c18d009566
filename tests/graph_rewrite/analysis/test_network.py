"""`auto` lowers what is inside a network, and leaves a network's last products a float32 result.

A product is named for what it must get: `inner` is lowered, and `last` and `outside` stay in float32.
"""

import numpy as np
import pytest
import tensorflow as tf
from hazard_graphs import Parts, layer_norm, relu, softmax, written_out_softmax

import castwise
from castwise.base.tf import internals
from support import graphs, needs_tf2, probes, v1

# Under XLA on a GPU, casts are free, so no cost decides.
FREE = {"target": "gpu-7.0", "xla": True}


def dense(p, x, name="inner"):
    p.weights.append(v1.Variable(p.random.randn(8, 8).astype("f") / 3))
    return tf.matmul(x, p.weights[-1], name=name)


def hidden(p, x=None):
    return relu(dense(p, p.x if x is None else x))


def head(p, x=None):
    return dense(p, hidden(p, x), "last")


def other(p):
    return p.feed(p.random.randn(8, 8))


def labels(p):
    return p.feed(np.arange(8), tf.int64)


def cross_entropy(p, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels(p), logits=logits)


def classifier(p, name, read):
    logits = dense(p, hidden(p), name)
    return [cross_entropy(p, logits), read(logits)]


def attention(p, x, normalise=softmax):
    weights = normalise(tf.matmul(dense(p, x), dense(p, x), transpose_b=True, name="inner"))
    return tf.matmul(weights, dense(p, x), name="inner")


def cached(p):
    keys = dense(p, p.x)
    weights = softmax(tf.matmul(dense(p, p.x), keys, transpose_b=True, name="inner"))
    return dense(p, tf.matmul(weights, keys, name="inner"), "last"), keys


def actor_and_critic(p):
    action = tf.tanh(head(p))
    return head(p, action), action


def encoder(p):
    x = p.x
    for name in ("inner", "last"):
        x = layer_norm(x + dense(p, attention(p, x)))
        x = layer_norm(x + dense(p, hidden(p, x), name))
    return x


def experts(p, route):
    x = p.x + dense(p, hidden(p))
    gates = route(p, x)
    return head(p, x + gates[:, :1] * dense(p, hidden(p, x)))


def noisy_router(p, x):
    return softmax(tf.math.top_k(dense(p, x, "last") + other(p) * tf.nn.softplus(dense(p, x, "last")), 2)[0])


def sigmoid_router(p, x):
    scores = tf.sigmoid(dense(p, x, "last"))
    return tf.gather(scores, tf.math.top_k(scores, 2)[1], batch_dims=1)


def two_stages(p):
    first = head(p) + 1000
    return first, head(p, first / 1000)


def shampoo(p):
    y = head(p)
    [gradient] = tf.gradients(y, p.weights[0])
    left, right = (p.held(np.eye(8)) for _ in range(2))
    step = tf.matmul(tf.matmul(left, gradient, name="outside"), right, name="outside")
    return y, step, tf.matmul(gradient, gradient, transpose_b=True, name="outside")


def adversarial(p):
    first, second = p.held(np.eye(8)), p.held(np.eye(8))

    def model(x):
        return tf.matmul(relu(tf.matmul(x, first, name="inner")), second, name="last")

    y = model(p.x)
    return model(p.x + 0.1 * tf.sign(tf.gradients(y * y, p.x)[0]))


def tied_decoder(p):
    code = hidden(p)
    with tf.name_scope("gradients"):
        return tf.matmul(code, p.weights[0], transpose_b=True, name="last")


def newton_step(p):
    error = tf.sigmoid(tf.matmul(p.x, other(p), name="outside")) - p.mask
    return tf.matmul(p.x, error, transpose_a=True, name="outside")


def recurrent(p):
    weights = p.held(np.eye(8))
    step = lambda i, h: (i + 1, tf.tanh(tf.matmul(h, weights, name="inner") + p.x))  # noqa: E731
    return dense(p, tf.while_loop(lambda i, _: i < 3, step, (0, p.mask))[1], "last")


PROGRAMS = {
    "a regressor": head,
    "a leaky ReLU, written out": lambda p: dense(
        p, (lambda h: tf.maximum(h, 0.2 * h))(dense(p, p.x)), "last"
    ),
    "a generator of noise": lambda p: head(p, tf.random.normal([8, 8])),
    "an input that is a variable": lambda p: head(p, p.held(np.eye(8))),
    "weights that are inputs": lambda p: tf.matmul(
        relu(tf.matmul(p.x, other(p), name="inner")), other(p), name="last"
    ),
    "a recurrent cell": recurrent,
    "an encoder": encoder,
    "attention, written out": lambda p: dense(p, attention(p, p.x, written_out_softmax), "last"),
    "attention whose keys are returned": cached,
    "an actor and its critic": actor_and_critic,
    "a teacher's logits": lambda p: tf.nn.softmax_cross_entropy_with_logits(
        labels=softmax(head(p)), logits=dense(p, hidden(p))
    ),
    "a tied decoder": tied_decoder,
    "a second pass, after a gradient": adversarial,
    "a head that is returned and read": two_stages,
    "a head with a target that is read": lambda p: (lambda y: tf.square(y - p.mask) + head(p, y))(head(p)),
    "two towers": lambda p: tf.matmul(head(p), head(p, other(p)), transpose_b=True, name="outside"),
    "a soft router": lambda p: experts(p, lambda p, x: softmax(dense(p, x, "last"))),
    "a noisy router": lambda p: experts(p, noisy_router),
    "a sigmoid router": lambda p: experts(p, sigmoid_router),
    "logits and an accuracy": lambda p: classifier(
        p, "inner", lambda y: tf.cast(tf.equal(tf.argmax(softmax(y), 1), labels(p)), tf.float32)
    ),
    "logits that are returned": lambda p: classifier(p, "last", tf.identity),
    "probabilities that are returned": lambda p: classifier(p, "last", softmax),
    "a choice that is returned": lambda p: classifier(p, "last", lambda y: tf.one_hot(tf.argmax(y, 1), 8)),
    "a softmax regression": lambda p: cross_entropy(p, dense(p, p.x)),
    "a linear regression": lambda p: dense(p, p.x, "outside"),
    "a linear filter": lambda p: dense(p, dense(p, p.x, "outside") + p.mask, "outside"),
    "a power iteration": lambda p: dense(p, tf.nn.l2_normalize(dense(p, p.x, "outside"), 1), "outside"),
    "a search": lambda p: tf.math.top_k(tf.matmul(p.x, other(p), name="outside"))[0],
    "a kernel smoother": lambda p: tf.matmul(
        softmax(tf.matmul(p.x, other(p), name="outside")), other(p), name="outside"
    ),
    "a logistic regression by hand": newton_step,
    "a rotation between layers": lambda p: head(p, tf.matmul(hidden(p), other(p), name="outside")),
    "a preconditioner": shampoo,
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_product_gets_the_type_that_it_is_named_for(name, trains):
    with tf.Graph().as_default() as graph:
        parts = Parts()
        results = [tf.identity(each) for each in tf.nest.flatten(PROGRAMS[name](parts))]
        if trains:
            gradients = tf.gradients(results[0] * results[0], [parts.x, *parts.weights], name="training")
            results += [each for each in gradients if each is not None]
    mixed = castwise.rewrite(graph.as_graph_def(), results, **FREE)
    nodes = {
        node.name: node
        for each in mixed.graph_def.library.function
        for node in each.node_def
        if "_castwise_" in each.signature.name
    }
    nodes.update((node.name, node) for node in mixed.graph_def.node)
    for op in mixed.plan.matrix_ops:
        kind = next(word for word in ("inner", "last", "outside") if word in op.name)
        is_lowered = kind == "inner" or (kind == "last" and "_grad" in op.name)
        node = nodes.get(f"{op.name}/castwise") or nodes[op.name]
        assert graphs.type_of(node) == ("float16" if is_lowered else "float32"), (op.name, op.reason)
        assert is_lowered or op.remedy == "allow"


def test_the_rule_that_the_plan_gives_lowers_a_product_outside():
    with tf.Graph().as_default() as graph:
        y = tf.exp(PROGRAMS["a linear regression"](Parts()))
    rule = '{"nodes": {"outside": "allow"}}'
    assert f"policy={rule}" in str(castwise.rewrite(graph.as_graph_def(), [y], **FREE).plan)
    nodes = castwise.rewrite(graph.as_graph_def(), [y], policy=rule, **FREE).graph_def.node
    assert graphs.matrix_types(nodes) == ["float16"]


@needs_tf2
@pytest.mark.parametrize("jit_compile", [False, True])
def test_values_near_90_keep_their_order(jit_compile):
    random = np.random.RandomState(0)
    first = tf.Variable(random.randn(256, 256).astype("f") / 16)
    last = tf.Variable(90 / 128 + random.randn(256, 4).astype("f") / 50)

    def values(x):
        return tf.sigmoid(x @ first) @ last

    x = random.randn(2048, 256).astype("f")
    got, wanted = (
        castwise.function(values, "auto", jit_compile, target="cpu-bf16")(x).numpy(),
        values(x).numpy(),
    )
    assert not np.array_equal(got, wanted) and len(np.unique(got)) > 0.9 * len(np.unique(wanted))
    # XLA's mixed kernel still rounds the weights.
    assert np.mean(got.argmax(1) == wanted.argmax(1)) > (0.8 if jit_compile else 0.97)


@needs_tf2
@pytest.mark.usefixtures("clean_process")
@pytest.mark.parametrize("way", ["function", "enable"])
def test_a_tape_around_a_call_has_both_its_functions_planned_as_one(way):
    random = np.random.RandomState(0)
    weights = [tf.Variable(random.randn(256, 256).astype("f") / 16) for _ in range(3)]

    def model(x):
        return relu(relu(x @ weights[0]) @ weights[1]) @ weights[2]

    def gradients(function):
        with tf.GradientTape() as tape:
            y = function(tf.constant(random.randn(2048, 256).astype("f")))
        return y, tape.gradient(y, weights)

    function = (
        castwise.function(model, "auto", target="cpu-bf16") if way == "function" else tf.function(model)
    )
    if way == "enable":
        gradients(function)
        castwise.enable("auto", target="cpu-bf16")
    y, found = gradients(function)
    is_rounded = [not np.any(each.numpy().view(np.uint32) & 0xFFFF) for each in (y, *found)]
    assert is_rounded == [False, True, True, True]
    forward = next(plan for plan in castwise.plans()[::-1] if plan.graph.startswith("forward"))
    assert [op.lowered for op in forward.matrix_ops] == [True] * 3
    assert [op.results for op in forward.matrix_ops] == ["", "", "float32"]


@pytest.mark.skipif(not internals.has_kernel("MatMul", "CPU", (("T", 19),)), reason="needs a float16 kernel")
@pytest.mark.parametrize("mode", ["auto", "allow_mix_precision"])
def test_a_float32_layer_among_16_bit_ones_is_its_authors_choice(mode):
    with tf.Graph().as_default() as graph:
        p = Parts()
        narrow = relu(tf.matmul(tf.cast(p.x, tf.float16), tf.cast(p.held(np.eye(8)), tf.float16)))
        y = tf.exp(head(p, tf.cast(narrow, tf.float32)))
    mixed = castwise.rewrite(graph.as_graph_def(), [y], mode, target="gpu-7.0")
    assert mixed.graph_def == graph.as_graph_def() and "MatMul is written in 16 bits" in str(mixed.plan)


def test_a_tapes_gradients_are_found_whatever_their_names():
    with tf.Graph().as_default() as graph, tf.GradientTape() as tape:
        p = Parts()
        weights = [v1.Variable(p.random.randn(8, 8).astype("f"), use_resource=True) for _ in range(3)]
        y = relu(relu(p.x @ weights[0]) @ weights[1]) @ weights[2]
        loss = tf.reduce_mean(cross_entropy(p, y))
        with tape.stop_recording():
            gradients = tape.gradient(loss, weights)
    plan = castwise.rewrite(graph.as_graph_def(), [y, *gradients], **FREE).plan
    assert [op.name for op in plan.matrix_ops if not op.lowered] == [y.op.name]


@pytest.mark.slow
@needs_tf2
@pytest.mark.usefixtures("clean_process")
@pytest.mark.parametrize("keras", probes.kerases())
def test_a_keras_classifiers_head_is_rounded_only_in_training(keras):
    layers = [keras.layers.Dense(512, activation) for activation in ("relu", "softmax")]
    model, x = keras.Sequential([keras.Input((512,)), *layers]), np.ones((512, 512), "f")
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    castwise.enable("auto", target="cpu-bf16")
    assert "float32" not in graphs.matrix_types(
        graphs.ran_in(lambda: model.train_on_batch(x, np.arange(512)))
    )
    assert not any(op.results for op in castwise.plans()[-1].matrix_ops)
    served = graphs.ran_in(lambda: model.predict_on_batch(x))
    assert sorted(graphs.type_of(node) for node in served if "MatMul" in node.op) == ["bfloat16", "float32"]


@needs_tf2
def test_so_it_is_once_the_remapper_has_fused_the_16_bit_one():
    with tf.Graph().as_default() as graph:
        p = Parts()
        narrow = tf.matmul(*(v1.placeholder(tf.bfloat16, [8, 8]) for _ in range(2)), name="fused")
        y = tf.exp(head(p, tf.cast(narrow, tf.float32)))
        bias = v1.placeholder(tf.bfloat16, [8])
    graph_def = graph.as_graph_def()
    fused = next(node for node in graph_def.node if node.name == "fused")
    fused.op, fused.attr["num_args"].i = "_FusedMatMul", 1
    fused.attr["fused_ops"].list.s.append(b"BiasAdd")
    fused.input.append(bias.name)
    assert not castwise.rewrite(graph_def, [y], "allow_mix_precision_bf16", target="cpu-bf16").plan.lowered
