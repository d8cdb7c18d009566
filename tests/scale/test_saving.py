"""Saved models and checkpoints of Keras optimizers."""

import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import ExponentialUpdateLossScaleManager as Exponential
from castwise.scale import FixedLossScaleManager, FusedAdam, FusedSGD, LossScaleOptimizer
from support import TF1, needs_tf2

FIRST, REST = [1, 2, None, 3, 4], [5, None, 6, 7, 8, 9, 10]


def unusual(inner):
    manager = Exponential(96, 2, 3, incr_ratio=3, decr_ratio=0.25, min_loss_scale=0.5, max_loss_scale=4096)
    return LossScaleOptimizer(inner, manager, accumulation_steps=2)


def adam(family):
    return family.optimizers.Adam(0.125, beta_1=0.75, name="adam")


def through_file(suffix):
    def reload(family, model, folder, fresh):
        if (suffix == ".keras" and not family.modern) or (suffix == ".h5" and family.name == "keras3"):
            pytest.skip("Keras does not keep this optimizer's state in this format")
        model.save(str(folder / f"model{suffix}"))
        return family.keras.models.load_model(str(folder / f"model{suffix}"))

    return reload


def through_checkpoint(family, model, folder, fresh):
    if not tf.executing_eagerly():
        model.save_weights(str(folder / "weights"))
        restored = fresh()
        family.train(restored, [11])
        restored.load_weights(str(folder / "weights"))
        return restored
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(str(folder / "checkpoint"))
    restored = fresh()
    tf.train.Checkpoint(model=restored, optimizer=restored.optimizer).restore(path).expect_partial()
    return restored


def through_weights(family, model, folder, fresh):
    if not family.modern:
        pytest.skip("Keras does not keep this optimizer's state in this format")
    model.save_weights(str(folder / "model.weights.h5"))
    restored = fresh()
    restored.optimizer.build(restored.trainable_variables)
    restored.load_weights(str(folder / "model.weights.h5"))
    return restored


FORMATS = {
    "keras": through_file(".keras"),
    "h5": through_file(".h5"),
    "checkpoint": through_checkpoint,
    "weights": through_weights,
}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["keras", "h5", "checkpoint"])
def test_training_resumes_bit_for_bit_with_masters_and_half_an_accumulation(family, how, tmp_path):
    def fresh():
        return family.model(unusual(adam(family)), dtype="float16")

    model = fresh()
    family.train(model, FIRST)
    restored = FORMATS[how](family, model, tmp_path, fresh)
    np.testing.assert_equal(family.train(restored, REST), family.train(model, REST))
    assert restored.optimizer.get_config() == model.optimizer.get_config()
    np.testing.assert_equal(family.state(restored.optimizer), family.state(model.optimizer))
    assert family.value(restored.optimizer.skipped_steps) == 2
    assert family.value(restored.optimizer.loss_scale) == 288


@pytest.mark.slow
@pytest.mark.parametrize("how", ["checkpoint", "weights"])
@pytest.mark.parametrize("wrapped_first", [False, True])
def test_state_moves_between_plain_and_wrapped_optimizers(family, how, wrapped_first, tmp_path):
    def build(wrapped):
        return family.model(family.wrap(adam(family)) if wrapped else adam(family))

    model = build(wrapped_first)
    family.train(model, [1, 2, 3, 4])
    restored = FORMATS[how](family, model, tmp_path, lambda: build(not wrapped_first))
    np.testing.assert_equal(family.train(restored, [5]), family.train(model, [5]))
    wrapper = (model if wrapped_first else restored).optimizer
    assert family.value(wrapper.loss_scale) == (2048 if wrapped_first else 1024)


def test_the_public_classes_rebuild_from_a_config():
    inner = FusedAdam(0.125, weight_decay=0.25)
    for kind, optimizer in ((FusedAdam, inner), (LossScaleOptimizer, unusual(inner))):
        assert kind.from_config(optimizer.get_config()).get_config() == optimizer.get_config()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
@pytest.mark.every_family
def test_fused_optimizers_resume(family, kind, tmp_path):
    options = {"momentum": 0.5, "nesterov": True} if kind is FusedSGD else {"beta_2": 0.75}
    inner = kind(0.125, weight_decay=0.25, keras=family.keras, **options)
    model = family.model(LossScaleOptimizer(inner, FixedLossScaleManager(8, False), master_weights=False))
    family.train(model, [1, 2])
    restored = FORMATS["keras" if family.modern else "h5"](family, model, tmp_path, None)
    assert isinstance(restored.optimizer.inner_optimizer, kind)
    assert restored.optimizer.get_config() == model.optimizer.get_config()
    np.testing.assert_equal(family.train(restored, [3]), family.train(model, [3]))


@pytest.mark.slow
@needs_tf2
def test_a_saved_model_goes_on_training(family, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(tf.ones([2], tf.float16))
    module.optimizer = optimizer = unusual(adam(family))

    def train(x):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(tf.cast(module.w, tf.float32) ** 2 * x))
        optimizer.apply_gradients(zip(tape.gradient(loss, [module.w]), [module.w]))
        return tf.concat([optimizer.get_master_weights([module.w])[0], [optimizer.loss_scale]], 0)

    module.train = tf.function(train, input_signature=[tf.TensorSpec([])])
    for x in (1, np.nan, 2):
        module.train(x)
    tf.saved_model.save(module, str(tmp_path))
    assert b"Castwise" not in (tmp_path / "saved_model.pb").read_bytes()
    restored = tf.saved_model.load(str(tmp_path))
    for x in (3.0, 4.0, 5.0):
        np.testing.assert_array_equal(restored.train(x), module.train(x))
    assert optimizer.loss_scale == 288


@needs_tf2
def test_a_keras_2_saved_model_keeps_the_wrapper(family, tmp_path):
    if family.name == "keras3":
        pytest.skip("Keras 3 exports SavedModels for inference only")
    model = family.model(unusual(adam(family)))
    family.train(model, FIRST)
    model.save(str(tmp_path))
    restored = family.keras.models.load_model(str(tmp_path))
    assert restored.optimizer.get_config() == model.optimizer.get_config()
    np.testing.assert_equal(restored.get_weights(), model.get_weights())
    # Keras compiles the loaded model with a new optimizer, but the state is in the folder.
    restored.load_weights(str(tmp_path)).expect_partial()
    np.testing.assert_equal(family.train(restored, REST), family.train(model, REST))


@pytest.mark.slow
def test_the_stored_names_never_change(family, tmp_path):
    model = family.model(unusual(adam(family)), dtype="float16")
    family.train(model, [1])
    if TF1:
        model.save_weights(str(tmp_path / "a"))
    else:
        tf.train.Checkpoint(optimizer=model.optimizer).write(str(tmp_path / "a"))
    keys = [key.split("/") for key, _ in tf.train.list_variables(str(tmp_path / "a"))]
    assert {key[2] for key in keys if key[:2] == ["optimizer", "loss_scaling"]} >= {
        *("loss_scale", "good_steps", "bad_steps", "skipped_steps", "skipped_in_a_row", "stuck_gradient"),
        *("accumulated_steps", "accumulator_0", "accumulator_3"),
    }
    stored = family.keras.optimizers.serialize(family.wrap(FusedSGD(keras=family.keras)))
    assert stored["class_name"] == "CastwiseLossScaleOptimizer"
    assert stored["config"].pop("optimizer")["class_name"] == "CastwiseFusedSGD"
    assert stored["config"] == {
        "accumulation_steps": 1,
        "master_weights": True,
        "loss_scale_manager": {
            "kind": "exponential",
            "init_loss_scale": 1024,
            "incr_every_n_steps": 4,
            "decr_every_n_nan_or_inf": 1,
            "incr_ratio": 2,
            "decr_ratio": 0.5,
            "min_loss_scale": 1,
            "max_loss_scale": None,
        },
    }
