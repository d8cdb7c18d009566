"""float16 training is never unscaled in silence."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite import history
from support import TF1, needs_tf2, probes, v1
from support.probes import MODE, X

HALF = "allow_mix_precision"
each_keras = pytest.mark.parametrize("keras", probes.kerases())


@each_keras
@pytest.mark.parametrize("by_name", [False, True])
def test_an_initialized_model_wraps_whatever_it_is_compiled_with(keras, by_name, caplog):
    model, first = castwise.initialize(probes.model(keras), keras.optimizers.SGD(), HALF)
    model.compile(first.inner_optimizer, "mse")
    assert model.optimizer is first
    model.compile("sgd" if by_name else keras.optimizers.SGD(), "mse")
    model.optimizer.learning_rate = 1e8
    model.train_on_batch(X, X + 2, sample_weight=np.full(4, 1e-9, "f"))
    assert model.get_weights()[0].item() == pytest.approx(1.4, abs=0.01)
    assert "no loss scale" not in caplog.text
    castwise.initialize(model, precision_mode=MODE).compile("sgd", "mse")
    assert not isinstance(model.optimizer, castwise.LossScaleOptimizer)


@needs_tf2
@each_keras
def test_compiling_again_keeps_the_masters_and_a_wrapper_of_keras(keras):
    model = probes.model(keras)
    model.set_weights([X[:1]])
    castwise.initialize(model, keras.optimizers.SGD(), opt_level="O2")
    model.compile(keras.optimizers.Adam(), "mse")
    assert probes.precision_of(model.optimizer.get_master_weights(model.weights)[0]) == "float32"
    wrapper = type(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD()))
    for kind in (wrapper, type("Logged", (wrapper,), {})):
        theirs = kind(keras.optimizers.SGD())
        model.compile(theirs, "mse")
        assert model.optimizer is theirs


def by_hand(loss, weight, divide=lambda grad: grad):
    return weight.assign_sub(0.1 * divide(tf.gradients(loss, weight)[0]))


def scaled_by_hand(loss, weight):
    return v1.train.AdamOptimizer().apply_gradients([(tf.gradients(loss * 128, weight)[0] / 128, weight)])


def wrapped(loss, weight, manager=None):
    return castwise.LossScaleOptimizer(v1.train.AdamOptimizer(), manager).minimize(loss, var_list=[weight])


STEPS = {
    "an optimizer": (lambda loss, w: v1.train.AdamOptimizer().minimize(loss), True),
    "by hand": (by_hand, True),
    "clipped": (
        lambda *given: by_hand(*given, divide=lambda g: tf.clip_by_global_norm([g], 1.0)[0][0]),
        True,
    ),
    "averaged": (lambda *given: by_hand(*given, divide=lambda grad: grad / 2), True),
    "scaled by hand": (scaled_by_hand, False),
    "dynamic": (wrapped, False),
    "fixed": (lambda *given: wrapped(*given, castwise.FixedLossScaleManager(128)), False),
    "forward only": (lambda loss, w: loss, False),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_session_warns_of_an_update_with_no_scale(name, caplog):
    build, warns = STEPS[name]
    with tf.Graph().as_default():
        x, weight = v1.placeholder(tf.float32, [4, 1]), v1.Variable([[1.0]])
        step = build(tf.reduce_sum(tf.tanh(x @ weight)), weight)
        for mode in (MODE, HALF, HALF):
            assert mode == HALF or "no loss scale" not in caplog.text
            with v1.Session(config=castwise.session_config(mode)) as session:
                session.run(v1.global_variables_initializer())
                session.run(step, {x: X})
    assert caplog.text.count("no loss scale") == warns
    assert ("optimizer = castwise.LossScaleOptimizer(optimizer)" in caplog.text) == warns


@each_keras
@pytest.mark.parametrize("wrapper", ["none", "castwise", *["keras"] * (not TF1)])
def test_fit_under_enable_warns_unless_something_scales(keras, wrapper, caplog):
    castwise.enable(HALF)
    optimizer, model = keras.optimizers.Adam(), probes.model(keras)
    if wrapper != "none":
        optimizer = (castwise if wrapper == "castwise" else keras.mixed_precision).LossScaleOptimizer(
            optimizer
        )
    model.compile(optimizer, "mse")
    model.train_on_batch(X, X + 1)
    assert ("reach an update with no loss scale" in caplog.text) == (wrapper == "none")


@needs_tf2
def test_gradients_that_leave_a_function_get_a_warning_if_nothing_could_scale_them(caplog, monkeypatch):
    weight = tf.Variable([[1.0]])

    def differentiate():
        with tf.GradientTape() as tape:
            y = castwise.function(lambda x: x @ weight, HALF)(X)
        tape.gradient(y, weight)

    optimizer = castwise.LossScaleOptimizer(tf.keras.optimizers.SGD())
    differentiate()
    assert "no loss scale" not in caplog.text
    # Other tests' optimizers may still be alive.
    monkeypatch.setattr(history.gc, "get_objects", lambda: [optimizer.inner_optimizer])
    differentiate()
    assert "leave this graph with no loss scale" in caplog.text
