"""`LossScaleOptimizer` in hand-written `GradientTape` loops."""

import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import ExponentialUpdateLossScaleManager as Exponential
from castwise.scale import FixedLossScaleManager, FusedSGD, LossScaleOptimizer
from support import needs_tf2, v1

X = (1.0, 2.0)
MODES = {
    "eager": lambda step: step,
    "function": tf.function,
    "xla": lambda step: tf.function(step, jit_compile=True),
}
any_mode = pytest.mark.parametrize("mode", ["eager", "function", pytest.param("xla", marks=needs_tf2)])


def weight(dtype=tf.float32, name="w"):
    return tf.Variable(tf.ones([2], dtype), name=name)


def gradient(w, scale=lambda loss: loss, x=X):
    """`x`, times whatever `scale` does to the loss."""
    with tf.GradientTape() as tape:
        loss = scale(tf.reduce_sum(tf.cast(w, tf.float32) * x))
    return tape.gradient(loss, [w])


def step(optimizer, w, x=X):
    optimizer.apply_gradients(zip(gradient(w, optimizer.scale_loss, x), [w]))


@any_mode
@pytest.mark.parametrize("style", ["keras3", "keras2", "forgetful"])
def test_every_style_of_loop_makes_the_right_updates(eager, mode, style, caplog):
    w, optimizer = weight(), eager.wrap()

    def train():
        if style == "keras2":
            grads = optimizer.get_unscaled_gradients(gradient(w, optimizer.get_scaled_loss))
        else:
            grads = gradient(w, optimizer.scale_loss) if style == "keras3" else gradient(w)
        optimizer.apply_gradients(zip(grads, [w]))

    train = MODES[mode](train)
    for _ in range(5):
        train()
    assert list(w.numpy()) == [-1.5, -4] and float(optimizer.loss_scale) == 2048
    assert "castwise" not in [record.name for record in caplog.records]


def test_a_loss_that_is_never_scaled_is_an_error_only_for_float16_variables(eager):
    half, full = weight(tf.float16), weight(tf.float32)
    with pytest.raises(RuntimeError, match="scale_loss"):
        eager.wrap().apply_gradients(zip(gradient(half), [half]))
    assert list(half.numpy()) == list(full.numpy())
    eager.wrap().apply_gradients(zip(gradient(full), [full]))
    assert list(full.numpy()) == [0.5, 0]


def test_gradients_from_one_function_applied_outside_it(eager):
    w, optimizer = weight(), eager.wrap()
    step(optimizer, w)
    scaled_gradient = tf.function(lambda: gradient(w, optimizer.scale_loss))
    for _ in range(5):
        optimizer.apply_gradients(zip(scaled_gradient(), [w]))
    assert list(w.numpy()) == [-2, -5]


def test_misuse_that_would_shrink_updates_is_an_error(eager):
    w, optimizer = weight(), eager.wrap()
    with pytest.raises(RuntimeError, match="was not scaled"):
        optimizer.get_unscaled_gradients(gradient(w))
    step(optimizer, w)
    with pytest.raises(RuntimeError, match="on every step"):
        optimizer.apply_gradients([(tf.constant(X), w)])
    grads = optimizer.get_unscaled_gradients(gradient(w, optimizer.scale_loss))
    with pytest.raises(RuntimeError, match="already unscaled"):
        optimizer.get_unscaled_gradients(grads)
    assert list(w.numpy()) == [0.5, 0]


def test_two_optimizers_on_one_manager_unscale_by_the_scale_they_used(eager):
    manager = Exponential(1024, 1)
    pairs = [(LossScaleOptimizer(eager.optimizers.SGD(0.5), manager), weight()) for _ in range(2)]
    grads = [gradient(w, optimizer.scale_loss) for optimizer, w in pairs]
    for (optimizer, w), grad in zip(pairs, grads):
        optimizer.apply_gradients(zip(grad, [w]))
        assert list(w.numpy()) == [0.5, 0]
    assert float(manager.get_loss_scale()) == 4096


@pytest.mark.every_family
def test_minimize_and_a_v1_optimizer(eager):
    for inner in (v1.train.MomentumOptimizer(0.5, 0.0), eager.optimizers.SGD(0.5)):
        w, optimizer = weight(), eager.wrap(inner)
        if hasattr(inner, "minimize"):
            optimizer.minimize(lambda w=w: tf.reduce_sum(w * X), var_list=[w])
        else:
            optimizer.build([w])
            optimizer.apply(gradient(w, optimizer.scale_loss))
        assert list(w.numpy()) == [0.5, 0]


@pytest.mark.every_family
def test_clipping_sees_unscaled_gradients(eager):
    w, optimizer = weight(), eager.wrap(eager.optimizers.SGD(0.5, clipvalue=1.5))
    step(optimizer, w)
    assert list(w.numpy()) == [0.5, 0.25]


@pytest.mark.parametrize("steps", [1, 2])
def test_none_and_sparse_gradients(eager, steps):
    table, unused = tf.Variable(tf.ones([4, 1])), weight()
    optimizer = eager.wrap(accumulation_steps=steps)
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(tf.gather(table, [1, 1, 3])))
        grads = optimizer.get_unscaled_gradients(tape.gradient(loss, [table, unused]))
        assert isinstance(grads[0], tf.IndexedSlices) and grads[1] is None
        optimizer.apply_gradients(zip(grads, [table, unused]))
    assert list(table.numpy().ravel()) == [1, 0, 1, 0.5] and list(unused.numpy()) == [1, 1]


@pytest.fixture(params=["stock", "fused"])
def sgd(request, eager):
    return FusedSGD(0.5, keras=eager.keras) if request.param == "fused" else eager.optimizers.SGD(0.5)


def test_training_goes_on_at_the_ceiling(sgd):
    w, optimizer = weight(), LossScaleOptimizer(sgd, Exponential(2**120, 1, 1, decr_ratio=0.5))
    for _ in range(20):
        step(optimizer, w, x=(0.0, 0.0))
    assert 2**126 <= float(optimizer.loss_scale) <= 2**127
    skipped = int(optimizer.skipped_steps)
    for _ in range(4):
        step(optimizer, w, x=(0.5, 0.5))
    applied = 4 - (int(optimizer.skipped_steps) - skipped)
    assert applied >= 2 and list(w.numpy()) == [1 - applied / 4] * 2


def test_a_gradient_that_overflows_only_when_unscaled_is_caught(sgd):
    w, optimizer = weight(), LossScaleOptimizer(sgd, Exponential(2**-4, 10, min_loss_scale=2**-8))
    optimizer.scale_loss(0.0)
    optimizer.apply_gradients([(tf.constant([1e38, 1]), w)])
    assert list(w.numpy()) == [1, 1] and not optimizer.last_step_finite


def test_a_float16_loss_is_scaled_in_float32(eager):
    scaled = eager.wrap(scale=2**32).scale_loss(tf.constant(3, tf.float16))
    assert scaled.dtype == tf.float32 and float(scaled) == 3 * 2**32


def test_scaling_rescues_gradients_that_underflow_in_float16(eager):
    def trained(scale):
        w, optimizer = (
            weight(),
            LossScaleOptimizer(eager.optimizers.SGD(2.0**29), FixedLossScaleManager(scale)),
        )
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.cast(tf.reduce_sum(tf.cast(w, tf.float16)), tf.float32) * 2.0**-30)
        optimizer.apply_gradients(zip(tape.gradient(loss, [w]), [w]))
        return list(w.numpy())

    assert trained(1) == [1, 1] and trained(2**15) == [0.5, 0.5]


@any_mode
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_masters_add_up_updates_too_small_for_16_bits(eager, mode, dtype):
    w, inner = weight(dtype), eager.optimizers.SGD(2**-14, momentum=1e-30)
    optimizer = LossScaleOptimizer(inner, FixedLossScaleManager(8))
    train = MODES[mode](lambda: step(optimizer, w))
    for _ in range(65):
        train()
    (master,) = optimizer.get_master_weights([w])
    assert list(master.numpy()) == [1 - 65 * 2**-14, 1 - 130 * 2**-14]
    assert list(w.numpy()) == list(tf.cast(master, dtype).numpy()) and float(w[1]) < 1
    assert [value.dtype for value in eager.state(inner) if value.shape] == [np.float32]


def test_without_masters_small_updates_are_lost(eager):
    w = weight(tf.float16)
    optimizer = eager.wrap(eager.optimizers.SGD(2**-14), master_weights=False)
    for _ in range(8):
        step(optimizer, w)
    assert list(w.numpy()) == [1, 1] and optimizer.get_master_weights([w])[0].dtype == tf.float16
    step(optimizer, w, x=(0.0, 16.0 - 2**-7))
    assert float(optimizer.loss_scale) == 4096 and list(w.numpy()) == [1, 1 - 2**-10]


def test_seeded_masters_come_back_exactly_and_give_way_to_new_weights(sgd):
    variables, optimizer = [weight(tf.float16), weight()], LossScaleOptimizer(sgd, FixedLossScaleManager(8))
    exact = np.array([np.pi, 1e-9], "float32")
    optimizer.set_master_weights(variables, [exact, exact])
    assert list(variables[0].numpy()) == list(exact.astype("float16"))
    step(optimizer, variables[0], x=(0.0, 0.0))
    np.testing.assert_equal([m.numpy() for m in optimizer.get_master_weights(variables)], [exact, exact])
    variables[0].assign([4, 4])
    step(optimizer, variables[0])
    assert list(variables[0].numpy()) == [3.5, 3]
    with pytest.raises(ValueError, match="shape"):
        optimizer.set_master_weights(variables[:1], [np.ones(3)])


def test_masters_follow_decay_exclusions_constraints_and_moving_averages(modern):
    def trained(dtype):
        variables = [weight(dtype, name) for name in ("kernel", "bias", "gain")]
        variables.append(tf.Variable(tf.ones([2], dtype), constraint=lambda value: tf.maximum(value, 0.75)))
        optimizer = modern.wrap(modern.optimizers.SGD(0.25, weight_decay=0.5, use_ema=True, ema_momentum=0.5))
        optimizer.exclude_from_weight_decay(var_list=[variables[2]], var_names=["bias"])
        for _ in range(2):
            grads = [gradient(variable, optimizer.scale_loss)[0] for variable in variables]
            optimizer.apply_gradients(zip(grads, variables))
        optimizer.finalize_variable_values(variables)
        return [variable.numpy() for variable in variables]

    np.testing.assert_array_equal(trained(tf.float16), trained(tf.float32))
