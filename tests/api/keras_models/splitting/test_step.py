"""A model under `memory_limit` against its twin without one."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import RELEASE, needs_compiled_keras, needs_tf2, probes, seed

# Splitting takes many traces, so tf_keras is left to the environment whose own Keras it is.
pytestmark = [needs_tf2, pytest.mark.parametrize("keras", probes.kerases()[:1])]
once = pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="the same in Keras 2; checked with Keras 3")
RANDOM = np.random.RandomState(0)
EXAMPLES = 23
X = RANDOM.randn(EXAMPLES, 4).astype("float32")
Y = RANDOM.rand(EXAMPLES, 2).astype("float32")
WEIGHTS = RANDOM.rand(EXAMPLES).astype("float32")
# A few examples' worth of `wide`.
LIMIT = "200kB"


@pytest.fixture(autouse=True)
def _an_untouched_allocator(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "")


def wide(keras, sizes):
    """A layer that takes 8 kB and more per example, and records each batch size that it sees in training."""

    class Wide(keras.layers.Layer):
        def call(self, x, training=False):
            if training:
                sizes.see(tf.shape(x)[0])
            spread = np.linspace(0, 1, x.shape[-1] * 2048, dtype="float32").reshape(-1, 2048)
            return tf.matmul(tf.sin(tf.matmul(x, spread)), spread.T / 512)

        def compute_mask(self, x, mask=None):
            return mask

    return Wide()


class Sizes:
    def __init__(self):
        self.largest, self.total = tf.Variable(0.0), tf.Variable(0.0)

    def see(self, size):
        self.largest.assign(tf.maximum(self.largest, tf.cast(size, tf.float32)))
        self.total.assign_add(tf.cast(size, tf.float32))


def simple(keras, sizes, base=None, between=()):
    hidden = inputs = keras.Input((4,))
    l2 = keras.regularizers.l2(0.01)
    first = keras.layers.Dense(8, kernel_regularizer=l2, activity_regularizer=l2)
    for layer in (first, *between, wide(keras, sizes), keras.layers.Dense(2)):
        hidden = layer(hidden)
    return (base or keras.Model)(inputs, hidden)


def twins(keras, build, settings, limit=LIMIT, mode="force_fp32", strategy=None, **options):
    """The same model with and without a limit, and the batch sizes that the first has trained on."""
    sizes, others = Sizes(), Sizes()
    seed(keras)
    with (strategy or tf.distribute.get_strategy()).scope():
        split, whole = build(keras, sizes), build(keras, others)
        whole.set_weights(split.get_weights())
        for model in (split, whole):
            model.compile(
                **{"optimizer": keras.optimizers.SGD(0.1, momentum=0.5), "loss": "mse", **settings()}
            )
        castwise.initialize(split, precision_mode=mode, memory_limit=limit, **options)
        castwise.initialize(whole, precision_mode=mode, **options)
    return split, whole, sizes


def assert_trains_alike(split, whole, sizes, *data, tolerance=1e-5, **options):
    before = whole.get_weights()
    options = {"batch_size": EXAMPLES, "shuffle": False, "verbose": 0, **options}
    logs, expected = (model.fit(*data, **options).history for model in (split, whole))
    assert 0 < float(sizes.largest) < 12
    assert list(logs) == list(expected)
    for key in expected:
        np.testing.assert_allclose(logs[key], expected[key], rtol=tolerance, err_msg=key)
    assert np.abs(whole.get_weights()[0] - before[0]).max() > 1e-3
    for actual, wanted in zip(split.get_weights(), whole.get_weights()):
        np.testing.assert_allclose(actual, wanted, atol=tolerance)
    assert split.optimizer.iterations.numpy() == whole.optimizer.iterations.numpy()


@pytest.mark.slow
def test_uneven_parts_with_weights_regularisers_clipping_and_metrics(keras):
    def settings():
        optimizer = keras.optimizers.SGD(0.1, global_clipnorm=0.1)
        return {"optimizer": optimizer, "weighted_metrics": ["mae"]}

    split, whole, sizes = twins(keras, simple, settings)
    assert_trains_alike(split, whole, sizes, X, Y, sample_weight=WEIGHTS, epochs=2, validation_data=(X, Y))
    assert float(sizes.total) == 2 * EXAMPLES


@pytest.mark.slow
@once
@pytest.mark.parametrize(
    "how", [pytest.param({"jit_compile": True}, marks=needs_compiled_keras), {"run_eagerly": True}], ids=str
)
def test_batches_of_several_sizes(keras, how):
    def settings():
        return {"metrics": [keras.metrics.RootMeanSquaredError(name="rmse")], **how}

    assert_trains_alike(*twins(keras, simple, settings), X, Y, batch_size=20)


@pytest.mark.slow
def test_masks_and_several_inputs_and_outputs(keras):
    def build(keras, sizes):
        layers = keras.layers
        tokens, features = keras.Input((3,), dtype="int32"), keras.Input((4,))
        hidden = wide(keras, sizes)(layers.Embedding(6, 3, mask_zero=True)(tokens))
        outputs = [layers.Dense(6, name="tags")(hidden), *(layers.Dense(2, name=n)(features) for n in "ab")]
        return keras.Model({"tokens": tokens, "features": features}, outputs)

    def settings():
        ignored = {"ignore_class": 5} if RELEASE >= (2, 10) else {}
        tags = keras.losses.SparseCategoricalCrossentropy(from_logits=True, **ignored)
        by_weight = "mean_with_sample_weight" if hasattr(keras, "ops") else "auto"
        others = [keras.losses.MeanSquaredError(reduction=reduction) for reduction in ("sum", by_weight)]
        return {"loss": [tags, *others], "loss_weights": [1.0, 0.1, 2.0]}

    tokens, tags = RANDOM.randint(0, 6, (2, EXAMPLES, 3))
    # Whole parts have nothing to learn from.
    tokens[:12] = 0
    inputs, weights = {"tokens": tokens, "features": X}, [RANDOM.rand(EXAMPLES, 3), WEIGHTS, WEIGHTS**4]
    assert_trains_alike(*twins(keras, build, settings), inputs, [tags, Y, Y], sample_weight=weights)


@pytest.mark.slow
@once
def test_lengths_that_are_known_only_at_run_time(keras):
    def build(keras, sizes):
        layers = keras.layers
        return keras.Sequential([keras.Input((None, 4)), layers.Dense(2), wide(keras, sizes)])

    batches = [(np.repeat(X[:, None], n, 1), np.repeat(Y[:, None], n, 1)) for n in (4, 5, 12)]
    signature = (tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None, 2)))
    data = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=signature)
    assert_trains_alike(*twins(keras, build, dict, limit="600kB"), data, batch_size=None)


@pytest.mark.slow
def test_float16_with_a_loss_scale_under_a_strategy(keras):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    split, whole, sizes = twins(keras, simple, dict, LIMIT, "allow_mix_precision", strategy, loss_scale=256)
    assert_trains_alike(split, whole, sizes, X, Y, tolerance=1e-3)
    before, overflowing = split.get_weights(), Y.copy()
    overflowing[10] = 1e6
    split.fit(X, overflowing, batch_size=EXAMPLES, verbose=0)
    assert int(split.optimizer.skipped_steps) == 1
    assert all(map(np.array_equal, split.get_weights(), before))


@pytest.mark.slow
@once
def test_a_custom_train_step(keras):
    class Custom(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.abs(self(data[0], training=True) - data[1]))
            variables = self.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
            return {"error": loss}

    assert_trains_alike(*twins(keras, lambda *given: simple(*given, Custom), dict), X, Y)


def test_a_step_that_bypasses_its_optimizer_is_refused(keras):
    class Bypassing(keras.Model):
        def train_step(self, data):
            self.trainable_variables[0].assign_sub(self.trainable_variables[0])
            return {}

    model = simple(keras, Sizes(), Bypassing)
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"one call of self\.optimizer"):
        castwise.initialize(model, memory_limit=LIMIT).train_on_batch(X, Y)
    assert model.get_weights()[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_compiled_keras)])
def test_a_coupled_batch_is_refused_only_once_it_does_not_fit(keras, compiled):
    def build(keras, sizes):
        return simple(keras, sizes, between=[keras.layers.BatchNormalization(name="norm")])

    def batches(*sizes):
        signature = (tf.TensorSpec((None, 4)), tf.TensorSpec((None, 2)))
        return tf.data.Dataset.from_generator(
            lambda: ((X[:n], Y[:n]) for n in sizes), output_signature=signature
        )

    split, whole, sizes = twins(keras, build, lambda: {"jit_compile": True} if compiled else {})
    assert_trains_alike(split, whole, sizes, batches(3, 2), batch_size=None)
    before, steps = split.get_weights(), int(split.optimizer.iterations.numpy())
    with pytest.raises(ValueError, match=r"memory_limit.*norm.*batch_norm_per_part=True"):
        split.fit(batches(EXAMPLES), verbose=0)
    assert all(map(np.array_equal, split.get_weights(), before))
    assert int(split.optimizer.iterations.numpy()) == steps


@pytest.mark.slow
@once
def test_an_ample_limit_and_a_lifted_one_leave_the_batch_whole(keras):
    sizes = Sizes()
    model = simple(keras, sizes, between=[keras.layers.BatchNormalization()])
    model.compile("sgd", "mse")
    castwise.initialize(model, memory_limit=LIMIT)
    for limit in ("1 GiB", None):
        sizes.largest.assign(0)
        castwise.initialize(model, memory_limit=limit).train_on_batch(X, Y)
        assert float(sizes.largest) == EXAMPLES


def test_the_need_of_one_example_follows_the_weights_shapes(keras):
    layers = keras.layers
    model = keras.Sequential([keras.Input((4,)), layers.Dense(25_000, activation="tanh"), layers.Dense(2)])
    model.compile("sgd", "mse")
    # The hidden layer and its gradient take 100 kB each.
    with pytest.raises(ValueError, match=r"memory_limit is 2 kB, but one example needs about [12]\d\d kB"):
        castwise.initialize(model, opt_level="O0", memory_limit=2000).train_on_batch(X, Y)


def test_a_stateful_layer_is_refused(keras):
    model = keras.Sequential([keras.Input((2, 4), batch_size=8), keras.layers.SimpleRNN(2, stateful=True)])
    with pytest.raises(ValueError, match="keeps a state for each example"):
        castwise.initialize(model, memory_limit=LIMIT)
