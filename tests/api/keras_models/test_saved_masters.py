"""Every file of an O2 model holds its float32 master weights."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import RELEASE, needs_tf2, probes, seed, since

pytestmark = [needs_tf2, pytest.mark.slow, pytest.mark.parametrize("keras", probes.kerases())]
X = np.random.RandomState(0).randn(8, 4).astype("float32")


def plain(keras):
    layers = keras.layers
    return keras.Sequential(
        [keras.Input((4,)), layers.Dense(4), layers.LayerNormalization(), layers.Dense(4)]
    )


def trained(keras, steps=2):
    seed(keras)
    model, optimizer = castwise.initialize(
        plain(keras), keras.optimizers.Adam(1e-4), probes.MODE, opt_level="O2"
    )
    model.compile(optimizer, "mse")
    for _ in range(steps):
        model.train_on_batch(X, X)
    return model


def masters(model):
    return [master.numpy() for master in model.optimizer.get_master_weights(model.weights)]


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected):
        assert one.dtype == np.float32
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize(
    "name", [pytest.param("model.keras", marks=since(13, ".keras files")), "model.h5", "folder"]
)
def test_a_whole_model_loads_in_float32_and_the_saved_one_is_unchanged(keras, name, tmp_path):
    if name == "folder" and hasattr(keras, "ops"):
        pytest.skip("Keras 3 only exports a SavedModel")
    model, path = trained(keras), str(tmp_path / name)
    model.fit(X, X, verbose=0, shuffle=False, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    assert_same(keras.models.load_model(path, compile=False).get_weights(), masters(model))
    assert tf.as_dtype(model.weights[0].dtype) == tf.bfloat16
    before = masters(model)
    model.train_on_batch(X, X)
    assert 0 < np.abs(masters(model)[0] - before[0]).max() < 1e-3


@since(13, "pickles that hold a .keras file")
def test_a_pickle(keras):
    model = trained(keras)
    assert_same(pickle.loads(pickle.dumps(model)).get_weights(), masters(model))


def test_a_weights_file_fills_either_kind_of_model(keras, tmp_path):
    model, path = trained(keras), str(tmp_path / "model.weights.h5")
    model.save_weights(path)
    full, half = plain(keras), trained(keras, steps=1)
    full.load_weights(path)
    half.load_weights(path)
    assert_same(full.get_weights(), masters(model))
    assert_same(masters(half), masters(model))


@pytest.mark.parametrize("is_async", [False, pytest.param(True, marks=since(15, "asynchronous checkpoints"))])
def test_a_checkpoint_fills_either_kind_of_model_and_training_resumes(keras, is_async, tmp_path):
    model, full, half = trained(keras), plain(keras), trained(keras, steps=1)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    options = tf.train.CheckpointOptions(**({"enable_async": True} if is_async else {}))
    path = checkpoint.save(str(tmp_path / "state"), options)
    if is_async:
        checkpoint.sync()
    tf.train.Checkpoint(model=full).restore(path).expect_partial()
    assert_same(full.get_weights(), masters(model))
    tf.train.Checkpoint(model=half, optimizer=half.optimizer).restore(path).expect_partial()
    for resumed in (model, half):
        resumed.train_on_batch(X, X)
    assert_same(masters(half), masters(model))


def test_a_checkpoint_of_a_model_that_is_trained_in_a_loop_of_ones_own(keras, tmp_path):
    full = plain(keras)
    exact = full.get_weights()
    model, _ = castwise.initialize(full, keras.optimizers.SGD(), opt_level="O2")
    checkpoint = tf.train.Checkpoint(model=model)
    tf.function(lambda: checkpoint.write(str(tmp_path / "state")))()
    half, optimizer = castwise.initialize(plain(keras), keras.optimizers.SGD(), opt_level="O2")
    tf.train.Checkpoint(model=half).read(str(tmp_path / "state")).expect_partial()
    assert_same([master.numpy() for master in optimizer.get_master_weights(half.weights)], exact)


def test_a_checkpoint_with_rounded_weights_and_the_masters_in_its_optimizer(keras, tmp_path, monkeypatch):
    model, resumed = trained(keras), trained(keras, steps=1)
    with monkeypatch.context() as patch:
        patch.setattr("castwise.keras_models.saved_masters._models", set())
        path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(tmp_path / "state"))
    assert tf.bfloat16 in tf.train.load_checkpoint(path).get_variable_to_dtype_map().values()
    tf.train.Checkpoint(model=resumed, optimizer=resumed.optimizer).read(path).expect_partial()
    assert_same(masters(resumed), masters(model))


def test_an_export_computes_from_the_masters_each_time(keras, tmp_path):
    model, full = trained(keras), plain(keras)
    module = tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in model.weights]
    module.serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 4])])

    def archive(folder):
        made = keras.export.ExportArchive()
        made.track(model)
        made.add_endpoint("serve", model.call, [tf.TensorSpec([None, 4])])
        made.write_out(folder)

    savers = [lambda folder: tf.saved_model.save(module, folder)] * 2
    for index, save in enumerate([*savers, *([model.export, archive] if RELEASE >= (2, 13) else [])]):
        model.train_on_batch(X, X)
        full.set_weights(masters(model))
        save(str(tmp_path / str(index)))
        loaded = tf.saved_model.load(str(tmp_path / str(index)))
        np.testing.assert_allclose(loaded.serve(X), full(X), atol=1e-5)
    with pytest.raises(ValueError, match="masters"):
        tf.saved_model.save(module, str(tmp_path / "traced"), module.serve.get_concrete_function())


def test_a_failed_save_leaves_the_model_as_it_was(keras, tmp_path):
    model = trained(keras)
    before = masters(model)
    (tmp_path / "file").touch()
    with pytest.raises(tf.errors.OpError):
        tf.train.Checkpoint(model=model).write(str(tmp_path / "file" / "state"))
    assert tf.as_dtype(model.weights[0].dtype) == tf.bfloat16
    assert_same(masters(model), before)


def test_a_mirrored_model(keras, tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model, half = trained(keras), trained(keras, steps=1)
    path = tf.train.Checkpoint(model=model).write(str(tmp_path / "state"))
    full = plain(keras)
    tf.train.Checkpoint(model=full).read(path).expect_partial()
    tf.train.Checkpoint(model=half).read(path).expect_partial()
    assert_same(full.get_weights(), masters(model))
    assert_same(masters(half), masters(model))
