"""`LossScaleOptimizer` under `compile` and `fit`."""

import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import FixedLossScaleManager, LossScaleLogger, LossScaleOptimizer
from support import compiled, needs_compiled_keras, needs_tf2


def assert_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def elaborate_adam(family):
    rate = family.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.7)
    if not family.modern:
        return family.optimizers.Adam(rate, clipnorm=0.1)
    return family.optimizers.Adam(rate, global_clipnorm=0.1, weight_decay=0.1, use_ema=True, ema_momentum=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=needs_compiled_keras)])
@pytest.mark.every_family
def test_training_is_the_inner_optimizers_without_the_skipped_steps(family, xla):
    plain, optimizer = elaborate_adam(family), family.wrap(elaborate_adam(family))
    expected = family.train(family.model(plain), [1, 2, 3])
    model = family.model(optimizer, **compiled(xla))
    assert model.optimizer is optimizer

    before = family.train(model, [1, 2]), family.state(optimizer.inner_optimizer)
    np.testing.assert_equal((family.train(model, [None]), family.state(optimizer.inner_optimizer)), before)
    assert not family.value(optimizer.last_step_finite)

    assert_close(family.train(model, [3]), expected)
    assert_close(family.state(optimizer.inner_optimizer), family.state(plain))
    status = [optimizer.loss_scale, optimizer.skipped_steps, optimizer.last_step_finite, optimizer.iterations]
    assert [family.value(item) for item in status] == [512, 1, True, 3]


def test_clipping_by_value_does_not_hide_an_overflow(family):
    optimizer = family.wrap(family.optimizers.SGD(0.5, clipvalue=0.1), scale=2**126)
    model = family.model(optimizer)
    before = model.get_weights()
    x, y = family.batch(1)
    model.train_on_batch(x, y + 100)
    np.testing.assert_equal(model.get_weights(), before)
    assert family.value(optimizer.skipped_steps) == 1


def test_the_default_manager(family):
    config = LossScaleOptimizer(family.optimizers.SGD()).loss_scale_manager.get_config()
    assert list(config.values())[:5] == [2**15, 2000, 1, 2, 0.5]


def test_callbacks_set_the_inner_optimizers_rate(family):
    optimizer = family.wrap()
    plateau = family.keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=100)
    family.model(optimizer).fit(*family.batch(1), epochs=3, callbacks=[plateau], verbose=0)
    assert family.value(optimizer.inner_optimizer.learning_rate) == 0.125
    optimizer.learning_rate = 0.25
    assert (
        family.value(optimizer.inner_optimizer.learning_rate) == family.value(optimizer.learning_rate) == 0.25
    )


@pytest.mark.slow
def test_fit_ends_on_the_moving_average(modern):
    models = [modern.model(elaborate_adam(modern)), modern.model(modern.wrap(elaborate_adam(modern)))]
    for model in models:
        model.fit(*modern.batch(1), batch_size=2, shuffle=False, verbose=0)
    assert_close(models[1].get_weights(), models[0].get_weights())


@needs_tf2
@pytest.mark.every_family
def test_compile_does_not_wrap_it_again(family):
    family.keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        optimizer = family.wrap()
        assert family.model(optimizer).optimizer is optimizer
    finally:
        family.keras.mixed_precision.set_global_policy("float32")


@pytest.mark.slow
@needs_tf2
def test_scaling_twice_is_an_error_or_gives_the_right_updates(family):
    theirs = getattr(family.keras.mixed_precision, "LossScaleOptimizer")  # noqa: B009
    for inner in (family.wrap(), theirs(family.optimizers.SGD())):
        with pytest.raises(ValueError, match="LossScaleOptimizer"):
            family.wrap(inner)
    if family.name == "keras3":
        with pytest.raises(ValueError, match="loss_scale_factor"):
            family.wrap(family.optimizers.SGD(loss_scale_factor=8.0))
    if family.name != "legacy":
        expected = family.train(family.model(family.optimizers.SGD(0.5)), [1, 2])
        assert_close(family.train(family.model(theirs(family.wrap())), [1, 2]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=needs_compiled_keras)])
def test_the_scale_stops_at_its_floor_with_a_warning_and_training_resumes(family, xla, caplog, capfd):
    optimizer = family.wrap()
    model = family.model(optimizer, **compiled(xla))
    model.fit(*family.batch(None, size=1600), batch_size=8, verbose=0)
    assert [family.value(optimizer.loss_scale), family.value(optimizer.skipped_steps)] == [1, 200]
    said = caplog.text + capfd.readouterr().err
    assert said.count("overflow is in the forward pass") == 1 and "check_finite=True" in said
    assert "hidden/kernel" not in said and "lower scale" not in said
    assert_close(family.train(model, [1]), family.train(family.model(family.optimizers.SGD(0.5)), [1]))


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=needs_compiled_keras)])
def test_a_finite_loss_leaves_the_gradient_to_blame(family, xla, caplog, capfd):
    model = family.model()
    options = compiled(xla)
    model.compile(family.wrap(scale=4), lambda y, predicted: tf.sqrt(predicted - predicted), **options)
    model.fit(*family.batch(1, size=64), batch_size=8, verbose=0)
    if xla and not family.modern:
        # `fit` does not call a legacy optimizer when it ends.
        assert family.value(model.optimizer.skipped_steps) == 8
    said = caplog.text + capfd.readouterr().err
    assert said.count("that of hidden/kernel. The loss is finite") == 1 and "forward pass" not in said


@pytest.mark.slow
def test_accumulation_equals_one_large_batch_and_clips_the_total(family):
    x, y = family.batch(1, size=24)
    whole = family.model(family.optimizers.SGD(0.5, momentum=0.5, clipnorm=0.3))
    whole.fit(x, y, batch_size=12, shuffle=False, verbose=0)
    inner = family.optimizers.SGD(0.5, momentum=0.5, clipnorm=0.3)
    parts = family.model(LossScaleOptimizer(inner, FixedLossScaleManager(1), accumulation_steps=3))
    parts.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert_close(parts.get_weights(), whole.get_weights())
    assert family.value(inner.iterations) == 2


@pytest.mark.slow
@needs_compiled_keras
def test_accumulation_under_xla_skips_the_whole_update(family):
    optimizer = family.wrap(accumulation_steps=2)
    model = family.model(optimizer, jit_compile=True)
    start = model.get_weights()
    family.train(model, [None])
    assert optimizer.loss_scale == 1024
    np.testing.assert_equal(family.train(model, [2]), start)
    assert optimizer.loss_scale == 512
    assert_close(family.train(model, [1, 1]), family.train(family.model(family.optimizers.SGD(0.5)), [1]))


@pytest.mark.every_family
def test_the_logger_shows_the_latest_values(family, capsys):
    x, y = family.batch(1, size=32)
    y[-1] = np.nan
    logger = LossScaleLogger(keras=family.keras)
    history = family.model(family.wrap(scale=64)).fit(x, y, 8, epochs=2, shuffle=False, callbacks=[logger])
    assert history.history["loss_scale"] == [32, 16] and history.history["skipped_steps"] == [1, 2]
    shown = capsys.readouterr().out
    assert shown.count("Epoch 2/2") == 1
    assert "loss_scale: 16.0000 - skipped_steps: 2.0000" in shown.strip().splitlines()[-1]


def test_the_logger_reaches_tensorboard(family, tmp_path):
    board = family.keras.callbacks.TensorBoard(str(tmp_path), write_graph=False, profile_batch=0)
    callbacks = [LossScaleLogger(keras=family.keras), board]
    family.model(family.wrap()).fit(*family.batch(None), callbacks=callbacks, verbose=0)
    written = {
        value.tag: value.simple_value or tf.make_ndarray(value.tensor)
        for path in tmp_path.rglob("events.*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
    }
    assert (written["epoch_loss_scale"], written["epoch_skipped_steps"]) == (512, 1)


@pytest.mark.slow
def test_a_float32_model_is_fine_tuned_in_16_bits_and_comes_back(eager):
    full, optimizer = eager.model(eager.optimizers.SGD(1e-5)), eager.wrap(eager.optimizers.SGD(1e-5))
    half, start = eager.model(optimizer, dtype="float16"), full.get_weights()
    optimizer.set_master_weights(half.trainable_variables, full.trainable_variables)

    def masters():
        return [master.numpy() for master in optimizer.get_master_weights(half.trainable_variables)]

    np.testing.assert_equal(masters(), start)
    eager.train(half, [1, 2, 3])
    for master, expected, before in zip(masters(), eager.train(full, [1, 2, 3]), start):
        np.testing.assert_allclose(master - before, expected - before, rtol=0.05, atol=2e-7)
