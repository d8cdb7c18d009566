"""`enable` and `initialize` with every way that Keras runs a model, proven by the numbers."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import TF1, needs_compiled_keras, needs_tf2, probes, run_script, seed
from support.probes import MODE, X, precision_of, precision_of_update

pytestmark = pytest.mark.parametrize("keras", probes.kerases())
xla = pytest.param({"jit_compile": True}, id="xla", marks=needs_compiled_keras)


@pytest.fixture(params=["enable", "initialize"])
def lower(request):
    def apply(model, mode=MODE, **options):
        if request.param == "enable":
            castwise.enable(mode, **options)
        else:
            castwise.initialize(model, precision_mode=mode, **options)
        return model

    return apply


def compiled(keras, model, **settings):
    model.compile(keras.optimizers.SGD(1.0), probes.sum_of_outputs, **settings)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, xla])
def test_fit_evaluate_and_predict(keras, lower, settings):
    model = compiled(keras, lower(probes.model(keras)), **settings)
    assert precision_of(model.predict(X, verbose=0)) == "lowered"
    assert precision_of(model.evaluate(X, X, verbose=0)) == "lowered"
    model.fit(X, X, verbose=0)
    assert precision_of_update(model) == "lowered"


def test_on_batch_calls_of_a_model_that_has_already_run(keras, lower):
    model = compiled(keras, probes.model(keras))
    assert precision_of(model.predict_on_batch(X)) == precision_of(model.test_on_batch(X, X)) == "float32"
    lower(model)
    model.reset_metrics()
    assert precision_of(model.predict_on_batch(X)) == precision_of(model.test_on_batch(X, X)) == "lowered"
    model.train_on_batch(X, X)
    assert precision_of_update(model) == "lowered"


@needs_tf2
def test_steps_per_execution(keras, lower):
    model = compiled(keras, lower(probes.model(keras)), steps_per_execution=2)
    model.fit(X, X, batch_size=1, verbose=0)
    assert precision_of_update(model, steps=4) == "lowered"


@needs_tf2
def test_an_overridden_train_step_that_never_calls_the_model(keras, lower):
    class Custom(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.layers[-1](data[0]))
            self.optimizer.apply_gradients(zip(tape.gradient(loss, self.weights[:1]), self.weights[:1]))
            return {"loss": loss}

    model = compiled(keras, lower(probes.model(keras, Custom)))
    model.fit(X, X, verbose=0)
    assert precision_of_update(model) == "lowered"


@needs_tf2
@pytest.mark.parametrize("settings", [{}, xla])
def test_a_custom_loop(keras, lower, settings):
    model = lower(probes.model(keras))

    @tf.function(**settings)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x))
        return loss, tape.gradient(loss, model.trainable_weights)[0]

    assert [precision_of(value) for value in step(X)] == ["lowered"] * 2


def test_initialize_leaves_other_models_alone(keras):
    ours, other = probes.model(keras), probes.model(keras)
    assert castwise.initialize(ours, precision_mode=MODE) is ours
    assert [precision_of(m.predict(X, verbose=0)) for m in (ours, other)] == ["lowered", "float32"]
    if not TF1:
        both = tf.function(lambda x: (ours(x), other(x)))(X)
        assert [precision_of(value) for value in both] == ["lowered", "float32"]


def test_disable(keras):
    model = probes.model(keras)
    castwise.enable(MODE)
    assert precision_of(model.predict(X, verbose=0)) == "lowered"
    castwise.disable()
    assert precision_of(model.predict(X, verbose=0)) == "float32"


def test_a_model_from_a_file_and_back(keras, tmp_path):
    path = str(tmp_path / ("model.h5" if TF1 else "model.keras"))
    probes.model(keras).save(path)
    model = castwise.initialize(keras.models.load_model(path), precision_mode=MODE)
    assert precision_of(model.predict(X, verbose=0)) == "lowered"
    model.save(path)
    if TF1:
        keras.backend.clear_session()
    assert precision_of(keras.models.load_model(path).predict(X, verbose=0)) == "float32"


def test_initialize_adds_loss_scaling_only_for_float16(keras):
    plain = keras.optimizers.SGD(1.0)
    assert castwise.initialize(probes.model(keras), plain, MODE)[1] is plain
    model, optimizer = castwise.initialize(probes.model(keras), plain, "allow_mix_precision")
    assert isinstance(optimizer, castwise.LossScaleOptimizer)
    assert castwise.initialize(model, optimizer, "allow_mix_precision")[1] is optimizer


@pytest.mark.slow
def test_gradients_that_would_underflow_are_scaled_with_or_without_initialize(keras):
    """The tiny factor arrives as data, where no analysis can see it."""
    targets, weights = np.full((4, 1), 3.0, "f"), np.full(4, 1e-9, "f")
    learned = {}
    for scaled in (False, True):
        model = probes.model(keras)
        model.compile(keras.optimizers.SGD(1e8), "mse")
        if scaled:
            castwise.initialize(model, precision_mode="allow_mix_precision")
        else:
            castwise.enable("allow_mix_precision")
        for _ in range(30):
            model.train_on_batch(X, targets, sample_weight=weights)
        learned[scaled] = model.get_weights()[0].item()
        castwise.disable()
    assert list(learned.values()) == pytest.approx([3, 3], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, xla])
@pytest.mark.parametrize("shape", [(4,), (2, 2, 4)])
def test_batch_norm_survives_an_unchecked_overflow_in_the_forward_pass(keras, lower, shape, settings):
    layers = [
        keras.Input(shape),
        keras.layers.Dense(4),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(1),
    ]
    model = lower(keras.Sequential(layers), "allow_mix_precision", verify=False)
    model.compile(castwise.LossScaleOptimizer(keras.optimizers.SGD(0.01)), "mse", **settings)
    x = np.random.RandomState(0).randn(8, *shape).astype("f")
    before = model.get_weights()
    assert not np.isfinite(model.train_on_batch(x * 1e7, x[..., :1]))
    assert all(np.array_equal(a, b) for a, b in zip(before, model.get_weights()))
    model.train_on_batch(x, x[..., :1])
    assert not np.array_equal(before[4], model.get_weights()[4])
    assert np.isfinite(model.evaluate(x, x[..., :1], verbose=0))


@pytest.mark.slow
def test_a_recurrent_layer(keras, lower):
    seed(keras)
    model = keras.Sequential([keras.Input((5, 4)), keras.layers.LSTM(8)])
    x = np.random.RandomState(0).randn(4, 5, 4).astype("f")
    start, results = model.get_weights(), []
    for prepare in (lambda model: model, lower):
        model.set_weights(start)
        compiled(keras, prepare(model)).train_on_batch(x, np.zeros((4, 8), "f"))
        results.append(model.get_weights()[1] - start[1])
    assert 1e-5 < np.abs(results[1] - results[0]).max() / np.abs(results[0]).max() < 0.05


@pytest.mark.slow
@needs_tf2
@pytest.mark.parametrize("settings", [{}, xla])
def test_initialize_fuses_large_steps_but_not_compiled_ones(keras, settings):
    seed(keras)
    layers = [keras.Input((512,)), keras.layers.Dense(512), keras.layers.LayerNormalization(epsilon=1e-6)]
    model = keras.Sequential([*layers, keras.layers.Dense(4)])
    x = np.random.RandomState(0).randn(256, 512).astype("f")
    start, updates = model.get_weights(), []
    for mode in ("force_fp32", MODE):
        model.set_weights(start)
        compiled(keras, castwise.initialize(model, precision_mode=mode), **settings).train_on_batch(
            x, x[:, :4]
        )
        updates.append(model.get_weights()[0] - start[0])
    assert any(edit.kind == "fuse" for edit in castwise.plans()[-1].edits) == (not settings)
    assert 1e-5 < np.abs(updates[1] - updates[0]).max() / np.abs(updates[0]).max() < 0.05


@needs_tf2
def test_run_eagerly_gets_a_warning(keras, lower, caplog):
    model = compiled(keras, lower(probes.model(keras)), run_eagerly=True)
    model.fit(X, X, verbose=0)
    assert precision_of_update(model) == "float32"
    assert "eagerly, so in float32" in caplog.text


@pytest.mark.slow
@needs_tf2
def test_mirrored_strategy(keras):
    run_script(
        f"""
        import sys
        import tensorflow as tf
        sys.path.insert(0, {str(probes.__file__).rsplit("support", 1)[0]!r})
        import castwise
        from support import probes

        keras = {"__import__('tf_keras')" if keras.__name__ == "tf_keras" else "tf.keras"}
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        for entry_point in ("initialize", "enable"):
            with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
                model, optimizer = probes.model(keras), keras.optimizers.SGD(1.0)
                if entry_point == "enable":
                    castwise.enable(probes.MODE)
                else:
                    model, optimizer = castwise.initialize(model, optimizer, "allow_mix_precision")
                model.compile(optimizer, probes.sum_of_outputs)
            model.fit(probes.X, probes.X, verbose=0)
            assert probes.precision_of_update(model) == "lowered", entry_point
        """
    )
