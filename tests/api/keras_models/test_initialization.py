"""`initialize`'s opt levels, loss scales, lists and 16-bit weights."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import TF1, needs_tf1, needs_tf2, probes, since
from support.probes import MODE, X, precision_of

# tf_keras is left to the environment whose own Keras it is.
pytestmark = pytest.mark.parametrize("keras", probes.kerases()[:1])
DATA = np.random.RandomState(0).randn(8, 4).astype("float32")


@pytest.fixture(autouse=True)
def _clean_process():
    yield
    if TF1:
        tf.keras.backend.clear_session()


def value(tensor):
    return tf.keras.backend.get_value(tensor) if TF1 else tensor.numpy()


def types(model):
    return [tf.as_dtype(variable.dtype).name for variable in model.weights]


def normalised(keras):
    layers = keras.layers
    dense = layers.Dense(4, kernel_regularizer=keras.regularizers.l2(0.1))
    return keras.Sequential([keras.Input((4,)), dense, layers.BatchNormalization(), layers.Dense(4)])


@pytest.mark.parametrize(
    ("settings", "precision", "scale"),
    [
        ({"opt_level": "O0"}, "float32", 1),
        ({"opt_level": "O1"}, "lowered", 2**15),
        ({"opt_level": "O1", "loss_scale": "128.0"}, "lowered", 128),
        ({"opt_level": "O1", "precision_mode": MODE}, "lowered", 1),
        ({"precision_mode": MODE, "loss_scale": "dynamic"}, "lowered", 2**15),
        pytest.param({"opt_level": "O2", "loss_scale": 8}, "lowered", 8, marks=needs_tf2),
    ],
)
def test_levels_and_scales(keras, settings, precision, scale):
    model, optimizer = castwise.initialize(probes.model(keras), keras.optimizers.SGD(0.5), **settings)
    model.compile(optimizer, probes.sum_of_outputs)
    assert precision_of(model.train_on_batch(X, X)) == precision
    assert model.get_weights()[0] == pytest.approx(0.5, abs=1e-3)
    assert value(optimizer.loss_scale) == scale


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"opt_level": "01"}, "letter O, not with the digit zero"),
        ({"opt_level": 1}, "must be one of 'O0', 'O1', 'O2', 'O3', not 1"),
        ({"opt_level": "O0", "precision_mode": MODE}, "conflicts with precision_mode"),
        ({"opt_level": "O1", "precision_mode": "force_fp32"}, "conflicts with precision_mode"),
        ({"loss_scale": "dinamic"}, '"dynamic" or a number'),
        ({"loss_scale": 0}, "loss_scale"),
        ({"opt_level": "O2", "memory_limit": "lots"}, "memory_limit"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(keras, settings, message):
    model = probes.model(keras)
    with pytest.raises(ValueError, match=message):
        castwise.initialize(model, keras.optimizers.SGD(), **settings)
    assert types(model) == ["float32"]


def test_a_loss_scale_that_would_be_ignored_is_refused(keras):
    with pytest.raises(ValueError, match="needs an optimizer"):
        castwise.initialize(probes.model(keras), loss_scale=8)
    with pytest.raises(ValueError, match="own manager"):
        castwise.initialize(
            probes.model(keras), castwise.LossScaleOptimizer(keras.optimizers.SGD()), loss_scale=8
        )


@needs_tf1
@pytest.mark.parametrize("settings", [{"opt_level": "O2"}, {"opt_level": "O3"}, {"memory_limit": "1GB"}])
def test_what_1_15_cannot_do(keras, settings):
    with pytest.raises(ValueError, match="TensorFlow 2"):
        castwise.initialize(probes.model(keras), keras.optimizers.SGD(), **settings)


@needs_tf2
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_each_loss_of_a_gan_has_its_own_scale(keras, opt_level):
    models, optimizers = castwise.initialize(
        [probes.model(keras), probes.model(keras)],
        (keras.optimizers.SGD(0.5), keras.optimizers.SGD(0.5)),
        opt_level=opt_level,
    )

    @tf.function
    def step():
        with tf.GradientTape(persistent=True) as tape:
            score = tf.reduce_mean(models[1](models[0](X)))
            scaled = [optimizers[0].scale_loss(score * 1e4), optimizers[1].scale_loss(score)]
        for (
            model,
            optimizer,
            loss,
        ) in zip(models, optimizers, scaled):
            variables = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    step()
    assert [float(optimizer.loss_scale) for optimizer in optimizers] == [2**14, 2**15]
    assert [model.get_weights()[0].item() for model in models] == [1, 0.5]


@needs_tf2
@pytest.mark.parametrize(("opt_level", "expected"), [("O2", 1 - 1e-3), ("O3", 1)])
def test_small_updates_add_up_only_with_masters(keras, opt_level, expected, caplog):
    model = probes.model(keras)
    model.compile(keras.optimizers.SGD(1e-4), probes.sum_of_outputs)
    castwise.initialize(model, opt_level=opt_level)
    model.fit(np.ones((10, 1)), np.ones((10, 1)), batch_size=1, verbose=0)
    assert types(model) == ["float16"]
    assert model.get_weights()[0].item() == pytest.approx(expected, abs=2e-4)
    assert ("no float32 master weights" in caplog.text) == (opt_level == "O3")


@pytest.mark.slow
@needs_tf2
@pytest.mark.parametrize(("mode", "half"), [(None, "float16"), (MODE, "bfloat16")])
def test_a_pretrained_model_is_cast_tuned_saved_and_exported(keras, mode, half, tmp_path):
    reference = normalised(keras)
    reference.compile(keras.optimizers.SGD(0.01), "mse")

    def cast():
        model = normalised(keras)
        model.set_weights(pretrained)
        scale = 128 if half == "float16" else None
        model, optimizer = castwise.initialize(
            model, keras.optimizers.SGD(0.01), mode, opt_level="O2", loss_scale=scale
        )
        model.compile(optimizer, "mse")
        return model, optimizer

    def assert_masters(model, optimizer, expected, atol=0):
        for master, weight in zip(optimizer.get_master_weights(model.weights), expected):
            np.testing.assert_allclose(master, weight, rtol=0, atol=atol)

    pretrained = reference.get_weights()
    model, optimizer = cast()
    assert types(model) == [half, half, *["float32"] * 4, half, half]
    assert_masters(model, optimizer, pretrained)

    assert model.train_on_batch(DATA, DATA) == pytest.approx(reference.train_on_batch(DATA, DATA), rel=0.02)
    assert_masters(model, optimizer, reference.get_weights(), atol=5e-4)
    tuned = [master.numpy() for master in optimizer.get_master_weights(model.weights)]
    assert np.abs(tuned[0] - pretrained[0]).max() > 1e-3

    path = tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(tmp_path / "state"))
    resumed, its_optimizer = cast()
    tf.train.Checkpoint(model=resumed, optimizer=its_optimizer).read(path).expect_partial()
    assert_masters(resumed, its_optimizer, tuned)

    exported = keras.models.clone_model(model)
    exported.set_weights(optimizer.get_master_weights(model.weights))
    assert set(types(exported)) == {"float32"}
    assert all(map(np.array_equal, exported.get_weights(), tuned))


@pytest.mark.slow
@since(13, "weights files that hold the optimizer")
def test_a_keras_file_keeps_the_masters(keras, tmp_path):
    def cast():
        model = normalised(keras)
        model.compile(keras.optimizers.Adam(), "mse")
        castwise.initialize(model, opt_level="O2", loss_scale=8).train_on_batch(DATA, DATA)
        return model

    saved, loaded = cast(), cast()
    saved.save_weights(str(tmp_path / "model.weights.h5"))
    loaded.load_weights(str(tmp_path / "model.weights.h5"))
    masters = [model.optimizer.get_master_weights(model.weights) for model in (saved, loaded)]
    assert all(map(np.array_equal, *masters))


@pytest.mark.slow
@needs_tf2
def test_layers_of_every_kind_read_16_bit_weights(keras):
    layers, tokens = keras.layers, keras.Input((3,), dtype="int32")
    hidden = layers.Conv1D(4, 1)(layers.Embedding(5, 4)(tokens))
    hidden = layers.LayerNormalization()(layers.MultiHeadAttention(1, 4)(hidden, hidden))
    model = keras.Model(tokens, layers.GRU(4)(hidden))
    x = np.arange(24).reshape(8, 3) % 5
    expected = np.mean((model(x) - DATA) ** 2)
    model.compile(keras.optimizers.SGD(0.01), "mse")
    castwise.initialize(model, opt_level="O3")
    assert set(types(model)) == {"float16"}
    losses = model.fit(x, DATA, epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(expected, rel=0.02)
    assert losses[-1] < losses[0]


@needs_tf2
def test_weights_that_are_frozen_or_too_large_stay_in_float32(keras, caplog):
    model = normalised(keras)
    model.layers[0].trainable = False
    model.layers[2].bias.assign(np.full(4, 1e5, "float32"))
    castwise.initialize(model, keras.optimizers.SGD(), opt_level="O2")
    assert types(model) == [*["float32"] * 6, "float16", "float32"]
    assert "which float16 cannot hold" in caplog.text


@needs_tf2
def test_16_bit_weights_are_refused_where_precision_would_be_lost(keras):
    model, sgd = probes.model(keras), keras.optimizers.SGD
    with pytest.raises(ValueError, match="pass one optimizer"):
        castwise.initialize(model, opt_level="O2")
    with pytest.raises(ValueError, match="build or call it first"):
        castwise.initialize(keras.Sequential([keras.layers.Dense(1)]), sgd(), opt_level="O2")
    with pytest.raises(ValueError, match="master_weights=True"):
        castwise.initialize(model, castwise.LossScaleOptimizer(sgd(), master_weights=False), opt_level="O2")
    used = keras.optimizers.Adam()
    used.apply_gradients([(tf.zeros(each.shape), each) for each in model.trainable_variables])
    with pytest.raises(ValueError, match="pass a new one"):
        castwise.initialize(model, used, opt_level="O2")
    assert types(model) == ["float32"]
    castwise.initialize(model, sgd(), opt_level="O2")
    with pytest.raises(ValueError, match="float16 already"):
        castwise.initialize(model, sgd(), opt_level="O0")
