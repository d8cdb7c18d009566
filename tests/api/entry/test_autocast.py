"""Eager code under `autocast`. On 1.15, tests/scale/test_processes.py runs these with eager execution."""

import contextlib
import importlib
import threading

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.base.tf import eager_context, eager_ops, patches
from support import ROOT, TF1, needs_tf2, since

pytestmark = [
    pytest.mark.skipif(not tf.executing_eagerly(), reason="needs eager execution"),
    pytest.mark.usefixtures("clean_process"),
]
HALF, BF16 = "allow_mix_precision", "allow_mix_precision_bf16"
AUTO = {"precision_mode": "auto", "target": "cpu-bf16"}
SETTINGS = [{"precision_mode": HALF}, {"precision_mode": BF16}, *([] if TF1 else [AUTO])]
needs_own_op = since(9, "bfloat16 kernels")


def normal(*shape):
    return tf.constant(np.random.RandomState(sum(shape)).randn(*shape).astype("f"))


def error(got, wanted):
    return np.linalg.norm(np.array(got) - np.array(wanted)) / np.linalg.norm(wanted)


def product(weights=None):
    return tf.matmul(normal(9, 32), tf.Variable(normal(32, 24)) if weights is None else weights)


def is_lowered(compute=product):
    with castwise.keep_dtype_scope():
        wanted = product()
    return error(compute(), wanted) > 1e-5


LAYERS = {
    "matmul": (lambda x, w: x @ w, (40, 32), (32, 24)),
    "batched": (lambda x, w: tf.matmul(x, w, transpose_b=True), (3, 20, 32), (24, 32)),
    "einsum": (lambda x, w: tf.einsum("abc,cde->abde", x, w), (3, 20, 32), (32, 2, 16)),
    "tensordot": (lambda x, w: tf.tensordot(x, w, 2), (40, 4, 8), (4, 8, 24)),
    "convolution": (lambda x, w: tf.nn.conv2d(x, w, strides=2, padding="SAME"), (2, 9, 9, 8), (3, 3, 8, 16)),
}


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["precision_mode"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_tiny_gradients_are_lowered_and_stay_float32(name, settings):
    layer, *shapes = LAYERS[name]
    x, w = normal(*shapes[0]), tf.Variable(normal(*shapes[1]))

    def step(scope):
        with tf.GradientTape() as tape, scope:
            tape.watch(x)
            y = layer(x, w)
            loss = tf.reduce_sum(y * normal(*y.shape.as_list())) * 1e-12
        return [y, *tape.gradient(loss, [x, w])]

    for got, wanted in zip(step(castwise.autocast(**settings)), step(contextlib.nullcontext())):
        assert got.dtype == tf.float32 and 1e-5 < error(got, wanted) < 0.015


@needs_own_op
def test_auto_lowers_only_weights_and_does_not_round_the_result():
    with castwise.autocast(**AUTO):
        assert is_lowered() and not is_lowered(lambda: product(normal(32, 24)))
        assert (product().numpy().view(np.uint32) & 0xFFFF != 0).mean() > 0.9
    with castwise.autocast("auto", target="cpu"):
        assert not is_lowered()


def test_it_nests_is_local_to_its_thread_and_leaves_nothing_behind():
    [(owner, name)] = patches.find(patches.EAGER_FAST_PATH)
    stock, elsewhere = getattr(owner, name), []
    with castwise.autocast(HALF):
        thread = threading.Thread(target=lambda: elsewhere.append(is_lowered()))
        thread.start()
        thread.join()
        with castwise.autocast("force_fp32"):
            assert not is_lowered()
        with castwise.keep_dtype_scope():
            assert not is_lowered()
        with castwise.autocast(policy={"nodes": {"head/*": "float32"}}):
            assert is_lowered()
            with tf.compat.v2.name_scope("head"):
                assert not is_lowered()
        with pytest.raises(tf.errors.InvalidArgumentError):
            product(tf.Variable(normal(5, 5)))
        assert is_lowered()
    assert elsewhere == [False] and not is_lowered() and getattr(owner, name) is stock


def test_the_gradient_of_a_kept_op_stays_float32_within_the_scope():
    x, w = normal(9, 32), tf.Variable(normal(32, 24))
    with castwise.autocast(HALF):
        with tf.GradientTape() as tape, castwise.keep_dtype_scope():
            tape.watch(x)
            y = x @ w
        got = tape.gradient(y, x, normal(9, 24) * 1e-9)
    assert error(got, normal(9, 24).numpy() @ w.numpy().T * 1e-9) < 1e-5


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["precision_mode"])
def test_a_gradient_penalty(settings):
    x, w = normal(40, 32), tf.Variable(normal(32, 24) / 6)

    def step(scope):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner, scope:
                inner.watch(x)
                y = tf.tanh(x @ w)
            penalty = tf.reduce_sum(tf.square(inner.gradient(y, x)))
        return outer.gradient(penalty, w)

    assert 1e-5 < error(step(castwise.autocast(**settings)), step(contextlib.nullcontext())) < 0.02


def test_a_loss_scale_optimizer_makes_float32s_update():
    w, optimizer = tf.Variable(normal(32, 24)), castwise.LossScaleOptimizer(tf.keras.optimizers.SGD(1.0))
    with tf.GradientTape() as tape, castwise.autocast(HALF):
        loss = optimizer.scale_loss(tf.reduce_sum(product(w)))
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])
    assert error(normal(32, 24) - w, normal(9, 32).numpy().T @ np.ones((9, 24))) < 0.01


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["precision_mode"])
def test_data_that_loses_too_much_keeps_its_product_in_float32(settings, caplog):
    x, w = normal(64, 32) + 3000, tf.Variable(normal(32, 24) / 100)
    with castwise.autocast(**settings):
        results = [x @ w for _ in range(3)]
    assert max(error(got, x @ w) for got in results) == 0 and caplog.text.count("stays in float32") == 1


def test_a_product_whose_error_is_magnified_gives_and_keeps_float32s_result():
    x, w = normal(64, 32) * 100, tf.Variable(normal(32, 24))
    with castwise.autocast(BF16):
        results = [tf.sin(x @ w + 1) for _ in range(3)]
    assert max(error(got, tf.sin(x @ w + 1)) for got in results) == 0


def test_a_layer_norms_mean_near_zero_is_no_magnification():
    x, w = normal(64, 32), tf.Variable(normal(32, 24) - tf.reduce_mean(normal(32, 24), -1, keepdims=True))

    def normalised():
        y = x @ w
        return tf.nn.batch_normalization(y, *tf.nn.moments(y, [-1], keepdims=True), None, None, 1e-3)

    with castwise.autocast(BF16):
        results = [normalised() for _ in range(3)]
    assert all(1e-4 < error(got, normalised()) < 0.01 for got in results)


def test_an_overflow_between_two_checks_is_cured_or_under_a_rule_raises():
    w = tf.Variable(normal(32, 24))
    with castwise.autocast(HALF):
        results = [(normal(9, 32) * size) @ w for size in (1, 1, 1e6)]
    assert error(results[-1], (normal(9, 32) * 1e6) @ w) == 0
    with castwise.autocast(HALF, policy={"ops": {"MatMul": "float16"}}), pytest.raises(
        tf.errors.InvalidArgumentError, match="gives inf or NaN in float16"
    ):
        (normal(9, 32) * 1e6) @ w


@needs_tf2
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["precision_mode"])
def test_a_weight_is_cast_once_until_it_changes(settings, monkeypatch):
    w, casts, cast = tf.Variable(tf.ones([32, 24])), [], eager_ops.cast
    monkeypatch.setattr(eager_ops, "cast", lambda x, to: casts.append((x.shape, x.dtype)) or cast(x, to))
    for value in (1, 2, 3):
        for _ in range(3):
            with castwise.autocast(**settings):
                np.testing.assert_array_equal(tf.ones([2, 32]) @ w, np.full((2, 24), 32 * value))
        w.assign_add(tf.ones_like(w))
    assert casts.count(((32, 24), tf.float32)) <= 3


@pytest.mark.parametrize("jit_compile", [False] if TF1 else [False, True])
def test_a_function_that_is_called_inside_gets_the_setting_and_only_there(jit_compile):
    w = tf.Variable(normal(32, 24))
    step = tf.function(lambda: product(w), **({"jit_compile": True} if jit_compile else {}))
    own = castwise.function(lambda: product(w), "force_fp32")
    for _ in range(2):
        assert not is_lowered(step)
        with castwise.autocast(HALF):
            assert is_lowered(step) and is_lowered(castwise.function(lambda: product(w)))
            assert not is_lowered(own)


def test_within_a_function_it_covers_its_own_ops():
    w = tf.Variable(normal(32, 24))

    @tf.function
    def step(x):
        with castwise.autocast(HALF):
            inside = x @ w
        return inside, tf.matmul(-x, w)

    inside, outside = step(normal(9, 32))
    assert is_lowered(lambda: inside) and not is_lowered(lambda: -outside)


@needs_tf2
def test_enable_names_the_scope_but_not_for_the_call_that_builds_a_model(caplog):
    model = tf.keras.Sequential([tf.keras.layers.Dense(8) for _ in range(3)])
    castwise.enable(HALF)
    model(normal(4, 8))
    with tf.GradientTape() as tape, castwise.autocast():
        y = model(normal(4, 8))
    tape.gradient(y, model.trainable_variables)
    assert "ran eagerly" not in caplog.text
    model(normal(4, 8))
    assert "castwise.autocast" in caplog.text


def test_wrappers_of_eager_ops_may_end_in_any_order():
    seen = []
    stops = [
        eager_context.wrap_fast_path(lambda run, *args, n=n: seen.append(n) or run(*args)) for n in (0, 1)
    ]
    x = tf.ones(2)
    for stop, wanted in zip(stops, ([1], [])):
        stop()
        seen.clear()
        tf.negative(x)
        assert seen == wanted


@pytest.mark.slow
@needs_tf2
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["precision_mode"])
def test_the_hazard_graphs_stay_near_float32(settings, monkeypatch):
    monkeypatch.syspath_prepend(str(ROOT / "benchmarks"))
    hazard_graphs = importlib.import_module("hazard_graphs")

    def run(hazard, scope):
        with tf.GradientTape(persistent=True) as tape, scope:

            def feed(_, value, dtype=tf.float32):
                tensor = tf.cast(value, dtype)
                tape.watch([tensor] * dtype.is_floating)
                return tensor

            monkeypatch.setattr(hazard_graphs.Parts, "feed", feed)

            def gradients(y, variables):
                return [tape.gradient(y, x) for x in tf.nest.flatten(variables)]

            monkeypatch.setattr(hazard_graphs.tf, "gradients", gradients)
            return tf.nest.map_structure(np.array, hazard.build(hazard_graphs.Parts()))

    # These are written for a graph, or hide a step in a function, which only `auto` leaves alone.
    unseen = ("pixels", "one-hot", *["a function"] * (settings is not AUTO))
    errors = {
        name: hazard_graphs.error(
            run(hazard, castwise.autocast(**settings)), run(hazard, contextlib.nullcontext())
        )
        for name, hazard in hazard_graphs.ALL.items()
        if name not in hazard_graphs.PROGRAMS or not any(words in name for words in unseen)
    }
    assert {name: error for name, error in errors.items() if not error < 0.03} == {}
