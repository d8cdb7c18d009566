"""float16 training is never unscaled."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import compiled, needs_compiled_keras, needs_tf2, probes
from support.probes import MODE, X

HALF = "allow_mix_precision"
each_keras = pytest.mark.parametrize("keras", probes.kerases())


@each_keras
@pytest.mark.parametrize("by_name", [False, True])
def test_an_initialized_model_wraps_whatever_it_is_compiled_with(keras, by_name):
    model, first = castwise.initialize(probes.model(keras), keras.optimizers.SGD(), HALF)
    model.compile(first.inner_optimizer, "mse")
    assert model.optimizer is first
    model.compile("sgd" if by_name else keras.optimizers.SGD(), "mse")
    model.optimizer.learning_rate = 1e8
    model.train_on_batch(X, X + 2, sample_weight=np.full(4, 1e-9, "f"))
    assert model.get_weights()[0].item() == pytest.approx(1.4, abs=0.01)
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


def stepping_by_itself(keras):
    class Model(keras.Model):
        def train_step(self, data):
            x, y, weights = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.reshape(weights, [-1, 1]) * (self(x) - y) ** 2)
            self.optimizer.apply_gradients(zip(tape.gradient(loss, self.weights), self.weights))
            return {"loss": loss}

    return Model


@pytest.mark.slow
@each_keras
@pytest.mark.parametrize("size", [1e-9, 1e4])
@pytest.mark.parametrize(
    "own_step, xla",
    [
        (False, False),
        pytest.param(True, False, marks=needs_tf2),
        pytest.param(False, True, marks=needs_compiled_keras),
        pytest.param(True, True, marks=needs_compiled_keras),
    ],
)
def test_fit_makes_the_update_of_float32_with_a_plain_optimizer(keras, size, own_step, xla):
    random = np.random.RandomState(0)
    x, y = random.randn(2, 64, 32).astype("f")
    start = [random.randn(32, 32).astype("f") / 6 for _ in range(3)]

    def update():
        hidden = inputs = keras.Input((32,))
        for activation in ("relu", "tanh", None):
            hidden = keras.layers.Dense(32, activation, use_bias=False)(hidden)
        model = (stepping_by_itself(keras) if own_step else keras.Model)(inputs, hidden)
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(1e-3 / size), "mse", **compiled(xla))
        # The loss is a mean, so each output's gradient is about `size`.
        model.fit(x, y, sample_weight=np.full(64, size * y.size / 2, "f"), batch_size=64, verbose=0)
        return np.subtract(model.get_weights(), start)

    wanted = update()
    castwise.enable(HALF)
    errors = np.linalg.norm(update() - wanted, axis=(1, 2)) / np.linalg.norm(wanted, axis=(1, 2))
    # In float32 itself, the error would be far smaller.
    assert errors.min() > 5e-5 and errors.max() < 0.02
    assert castwise.plans()[-1].flops_lowered >= 0.95


@needs_tf2
def test_a_tape_around_a_function_gets_true_gradients():
    weight = tf.Variable([[1.0]])
    with tf.GradientTape() as tape:
        y = castwise.function(lambda x: x @ weight, HALF)(X)
    gradient = tape.gradient(y, weight, output_gradients=tf.fill([4, 1], 2.0**-42))
    assert probes.precision_of(gradient * 2.0**40) == "lowered"
