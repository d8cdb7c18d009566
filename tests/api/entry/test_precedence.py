"""The innermost setting wins at each call site, and a flag of `castwise run` beats them all."""

import copy
import itertools

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.entry import precedence
from castwise.graph_rewrite.options.checked import from_keywords
from support import graphs, needs_tf2, probes, v1
from support.probes import MODE, X, precision_of

KEEP = "must_keep_origin_dtype"
RESULT = {KEEP: "float32", MODE: "lowered"}
opposites = pytest.mark.parametrize(("outer", "inner"), [(MODE, KEEP), (KEEP, MODE)])
each_keras = pytest.mark.parametrize("keras", probes.kerases())


def product(x):
    return tf.matmul(x, tf.ones([1, 1]))


def precisions(values):
    return [precision_of(value) for value in values]


def under(kind, mode, function, jit_compile):
    if kind == "enable":
        castwise.enable(mode)
        return tf.function(function, jit_compile=jit_compile)
    return castwise.function(function, mode, jit_compile)


@needs_tf2
@opposites
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("around", ["enable", "function"])
@pytest.mark.parametrize("within", ["function", "model"])
def test_the_inner_mode_holds_and_the_outer_one_covers_the_rest(around, within, outer, inner, jit_compile):
    helper = tf.function(product, jit_compile=jit_compile)
    if within == "model":
        part = castwise.initialize(probes.model(tf.keras), precision_mode=inner)
    else:
        part = castwise.function(lambda x: helper(x), inner)
    both = under(around, outer, lambda x: (part(x), helper(x)), jit_compile)
    assert precisions(both(tf.constant(X))) == [RESULT[inner], RESULT[outer]]


@needs_tf2
def test_a_functions_mode_holds_for_its_gradient_and_against_a_later_enable():
    w = tf.Variable([[1.0]])
    kept = castwise.function(lambda x: x @ w, KEEP)
    ruled = castwise.function(product, MODE, policy={"ops": {"MatMul": "float32"}})
    kept(tf.ones([1, 1])), ruled(X)
    castwise.enable("force_fp16")
    with tf.GradientTape() as tape:
        y = kept(tf.ones([1, 1]))
    assert precisions([tape.gradient(y, w, tf.constant(X[:1])), kept(X), ruled(X)]) == ["float32"] * 3


@needs_tf2
def test_a_setting_without_a_mode_builds_on_the_one_around_it():
    plain = castwise.function(product, target="cpu-bf16")
    for mode in (MODE, KEEP):
        assert precision_of(castwise.function(lambda x: plain(x), mode)(X)) == RESULT[mode]
    castwise.enable(MODE)
    assert precision_of(castwise.function(product)(X)) == "lowered"
    assert precision_of(castwise.function(product, policy={"ops": {"MatMul": "float32"}})(X)) == "float32"


def test_a_function_beats_its_sessions_config():
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [None, 1])
        results = [castwise.function(product, KEEP)(x), product(x)]
        with v1.Session(config=castwise.session_config(MODE)) as session:
            assert precisions(session.run(results, {x: X})) == ["float32", "lowered"]


@each_keras
@opposites
@pytest.mark.parametrize("enable_first", [False, True])
def test_a_model_beats_the_process(keras, outer, inner, enable_first):
    ours, other = probes.model(keras), probes.model(keras)
    steps = [lambda: castwise.initialize(ours, precision_mode=inner), lambda: castwise.enable(outer)]
    for step in steps[:: -1 if enable_first else 1]:
        step()
    assert precisions(model.predict_on_batch(X) for model in (ours, other)) == [RESULT[inner], RESULT[outer]]


@needs_tf2
@each_keras
@opposites
def test_a_model_inside_a_model(keras, outer, inner):
    part, x = castwise.initialize(probes.model(keras), precision_mode=inner), keras.Input((1,))
    whole = castwise.initialize(keras.Model(x, [part(x), probes.model(keras)(x)]), precision_mode=outer)
    for results in (whole.predict_on_batch(X), tf.function(whole)(X)):
        assert precisions(results) == [RESULT[inner], RESULT[outer]]


@needs_tf2
@each_keras
def test_a_models_layers_are_covered_when_called_directly(keras):
    def dense():
        return keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="encoder")

    class Lazy(keras.Model):
        def build(self, shape):
            self.encoder = dense()

        def call(self, x):
            return self.encoder(x)

    ours, other = castwise.initialize(Lazy(), precision_mode=MODE), Lazy()
    ours(X), other(X)

    @tf.function
    def calls(x):
        with tf.GradientTape() as tape:
            y = ours.encoder(x)
            loss = tf.reduce_mean(y)
        looped = tf.while_loop(lambda h: True, lambda h: [ours.encoder(h)], [x], maximum_iterations=1)[0]
        return y, tape.gradient(loss, ours.weights)[0], looped, ours.encoder.call(x), other(x), product(x)

    assert precisions(calls(X)) == ["lowered"] * 4 + ["float32"] * 2
    twin = copy.deepcopy(ours.encoder)
    twin.set_weights([np.zeros((1, 1))])
    assert not np.any(twin(X))


@needs_tf2
def test_a_shared_layer_follows_the_model_that_calls_it():
    first = probes.model(tf.keras)
    second = tf.keras.Sequential([tf.keras.Input((1,)), first.layers[-1]])
    castwise.initialize(first, precision_mode=MODE), castwise.initialize(second, precision_mode=KEEP)
    assert precisions(tf.function(lambda x: (first(x), second(x)))(X)) == ["lowered", "float32"]


@needs_tf2
@pytest.mark.parametrize("around", ["enable", "function"])
@pytest.mark.parametrize("kind", ["traced", "concrete", "lowered"])
@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_the_scope_holds_for_the_calls_inside_it_and_no_others(around, kind, order):
    callee = castwise.function(product, MODE) if kind == "lowered" else tf.function(product)
    if kind == "concrete":
        callee = callee.get_concrete_function(tf.TensorSpec([None, 1]))

    def inside(x):
        with castwise.keep_dtype_scope():
            return callee(x)

    both = under(around, MODE, lambda x: [(inside if kept else callee)(x) for kept in order], False)
    assert precisions(both(tf.constant(X))) == ["float32" if kept else "lowered" for kept in order]


@needs_tf2
def test_the_scope_around_a_call_from_eager_code(caplog):
    lowered = castwise.function(product, MODE)
    for _ in range(2):
        assert precision_of(lowered(X)) == "lowered"
        with castwise.keep_dtype_scope():
            assert precision_of(lowered(X)) == "float32"
    assert "no effect" not in caplog.text
    concrete = lowered.get_concrete_function(X)

    @tf.function
    def too_late(x):
        with castwise.keep_dtype_scope():
            return concrete(x)

    too_late(X)
    assert "cannot reach into product" in caplog.text


@pytest.mark.parametrize("pattern", ["{}/*", "*{}*/MatMul", "{}/PartitionedCall/MatMul"])
def test_a_node_rule_holds_for_the_one_call_that_it_names(pattern):
    helper = tf.function(product)

    def both(x):
        results = []
        for scope in ("body", "head"):
            with tf.name_scope(scope):
                results.append(helper(x))
        return results

    for kept, expected in (("body", ["float32", "lowered"]), ("head", ["lowered", "float32"])):
        with tf.Graph().as_default():
            x = v1.placeholder(tf.float32, [None, 1])
            results = castwise.function(both, MODE, policy={"nodes": {pattern.format(kept): "float32"}})(x)
            assert precisions(graphs.run(results, {x: X}).values) == expected


@pytest.mark.slow
def test_calls_that_no_rule_tells_apart_are_planned_once():
    function = tf.function(product)
    for _ in range(12):
        function = tf.function(lambda x, inner=function: inner(inner(x)))
    with tf.Graph().as_default() as graph:
        function(v1.placeholder(tf.float32, [1, 1]))
    plan = castwise.rewrite(graph.as_graph_def(), None, MODE, policy={"nodes": {"*/head/*": "float32"}}).plan
    assert len(plan.calls) < 100


@opposites
def test_a_flag_beats_every_entry_point_but_not_the_scope(monkeypatch, outer, inner):
    monkeypatch.setattr(precedence, "flags", from_keywords({"precision_mode": outer}))

    def both(x):
        with castwise.keep_dtype_scope():
            kept = product(x)
        return kept, product(x)

    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 1])
        product(x)
        assert bool(castwise.rewrite(graph.as_graph_def(), None, inner).plan.lowered) == (outer == MODE)
        values = graphs.run(list(castwise.function(both, inner)(x)), {x: X}).values
    model, optimizer = castwise.initialize(probes.model(tf.keras), tf.keras.optimizers.SGD(), "force_fp16")
    assert precisions(itertools.chain(values, [model.predict_on_batch(X)])) == [
        "float32",
        *[RESULT[outer]] * 2,
    ]
    assert not isinstance(optimizer, castwise.LossScaleOptimizer)
