"""Which steps give the whole batch's result in parts, and which are refused."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.keras_models.splitting import allocator, sizing
from support import RELEASE, missing, needs_tf2, probes, seed

pytestmark = [needs_tf2, pytest.mark.slow, pytest.mark.parametrize("keras", probes.kerases()[:1])]
RANDOM = np.random.RandomState(0)
EXAMPLES, LENGTH, WIDTH, WORDS = 13, 6, 4, 7
X = RANDOM.randn(EXAMPLES, LENGTH, WIDTH).astype("float32")
Y = RANDOM.rand(EXAMPLES, LENGTH, WIDTH).astype("float32")
TOKENS = RANDOM.randint(1, WORDS, (EXAMPLES, LENGTH)) * (
    np.arange(LENGTH) <= np.arange(EXAMPLES)[:, None] // 2
)
# The first part has nothing to learn from.
LABELS = np.roll(TOKENS, 1, 0) * (np.arange(EXAMPLES) > 2)[:, None]


@pytest.fixture(autouse=True)
def _parts_of_five(monkeypatch):
    monkeypatch.setattr(sizing.Sizer, "part_size", lambda _: 5)
    monkeypatch.setattr(allocator, "return_large_blocks", lambda _: None)


def cases(**by_name):
    return pytest.mark.parametrize("case", by_name.values(), ids=list(by_name))


def applying(keras, function):
    class Applying(keras.layers.Layer):
        def call(self, x):
            return function(self, x)

        def compute_output_shape(self, shape):
            return shape

    return Applying(name="applying")


def stack(keras, *between, base=None):
    hidden = inputs = keras.Input((LENGTH, WIDTH))
    first = keras.layers.Dense(WIDTH, "tanh", kernel_regularizer=keras.regularizers.l2(0.1))
    for layer in (first, *between, keras.layers.Dense(WIDTH, "sigmoid")):
        hidden = layer(hidden)
    return (base or keras.Model)(inputs, hidden)


def tagger(keras, *between, mask_zero=False, base=None):
    hidden = inputs = keras.Input((LENGTH,), dtype="int32")
    last = keras.layers.Dense(WORDS, kernel_regularizer=keras.regularizers.l2(0.1))
    for layer in (keras.layers.Embedding(WORDS, WIDTH, mask_zero=mask_zero), *between, last):
        hidden = layer(hidden)
    return (base or keras.Model)(inputs, hidden)


def compiled(keras, model, loss="mse", metrics=list, **limit):
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=metrics() or None)
    return castwise.initialize(model, precision_mode="force_fp32", **limit)


def assert_exact(keras, build, x=X, y=Y, evaluates=False, **settings):
    seed(keras)
    split, whole = (
        compiled(keras, build(), memory_limit="1MB", **settings),
        compiled(keras, build(), **settings),
    )
    before = whole.get_weights()
    split.set_weights(before)
    options = {"batch_size": EXAMPLES, "epochs": 2, "shuffle": False, "verbose": 0}
    options["validation_data"] = (x, y) if evaluates else None
    logs, expected = (model.fit(x, y, **options).history for model in (split, whole))
    assert list(logs) == list(expected)
    for key in expected:
        np.testing.assert_allclose(logs[key], expected[key], rtol=1e-4, atol=1e-6, err_msg=key)
    assert max(np.abs(new - old).max() for new, old in zip(whole.get_weights(), before)) > 1e-3
    for actual, wanted in zip(split.get_weights(), whole.get_weights()):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


def assert_refused(keras, model, culprit, **settings):
    model = compiled(keras, model, memory_limit="1MB", **settings)
    before = model.get_weights()
    with pytest.raises(ValueError, match=f"memory_limit cannot split.*{culprit}.*raise the limit"):
        model.train_on_batch(X, Y)
    assert all(map(np.array_equal, model.get_weights(), before))
    assert int(model.optimizer.iterations.numpy()) == 0


def token_losses(labels, logits):
    labels = tf.cast(labels, tf.int32)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits), tf.cast(labels != 0, tf.float32)


def selected_tokens(labels, logits):
    labels, logits = tf.reshape(labels, [-1]), tf.reshape(logits, [-1, WORDS])
    picked = (tf.boolean_mask(tensor, tf.not_equal(labels, 0)) for tensor in (labels, logits))
    return token_losses(*picked)[0]


def padded(reduce):
    return lambda labels, logits: reduce(*token_losses(labels, logits))


def padded_accuracy(labels, logits):
    real = tf.cast(labels != 0, tf.float32)
    right = tf.cast(tf.argmax(logits, -1) == tf.cast(labels, tf.int64), tf.float32)
    return tf.reduce_sum(real * right) / tf.reduce_sum(real)


@cases(
    count=padded(lambda losses, real: tf.reduce_sum(real * losses) / tf.reduce_sum(real)),
    epsilon=padded(lambda losses, real: tf.reduce_sum(real * losses) / (tf.reduce_sum(real) + 0.5)),
    at_least=padded(lambda losses, real: tf.reduce_sum(real * losses) / tf.maximum(tf.reduce_sum(real), 20)),
    means=padded(lambda losses, real: tf.reduce_mean(real * losses) / tf.reduce_mean(real)),
    weights=padded(lambda losses, real: losses * real / tf.reduce_mean(real)),
    integers=padded(
        lambda losses, real: tf.reduce_sum(losses) / tf.cast(tf.math.count_nonzero(real), "float")
    ),
    by_example=padded(lambda losses, real: tf.reduce_sum(real * losses, 1) / (tf.reduce_sum(real, 1) + 1)),
    where=padded(lambda losses, real: tf.reduce_mean(tf.gather_nd(losses, tf.where(real > 0)))),
    selected=selected_tokens,
    mean_of_selected=lambda labels, logits: tf.reduce_mean(selected_tokens(labels, logits)),
    sum=padded(lambda losses, real: tf.reduce_sum(real * losses) / 50),
    sum_and_mean=padded(lambda losses, real: tf.reduce_sum(real * losses) / 50 + tf.reduce_mean(losses)),
)
def test_losses_over_padded_tokens(keras, case):
    assert_exact(keras, lambda: tagger(keras), TOKENS, LABELS, loss=case, metrics=lambda: [padded_accuracy])


def attention(keras):
    layer = keras.layers.MultiHeadAttention(2, 3)
    causal = {"use_causal_mask": True} if RELEASE >= (2, 10) else {}
    return lambda hidden: keras.layers.LayerNormalization()(layer(hidden, hidden, **causal))


@cases(
    lstm=lambda keras: keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True)),
    gru=lambda keras: keras.layers.GRU(3, return_sequences=True),
    attention=attention,
    dot_product=lambda keras: lambda hidden: keras.layers.Attention()([hidden, hidden]),
    time_distributed=lambda keras: keras.layers.TimeDistributed(keras.layers.Dense(3)),
)
def test_sequence_layers_with_masks(keras, case):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    settings = {"loss": loss, "metrics": lambda: ["accuracy"], "evaluates": case is attention}
    assert_exact(keras, lambda: tagger(keras, case(keras), mask_zero=True), TOKENS, LABELS, **settings)


def test_convolutions(keras):
    def build():
        layers = keras.layers
        return stack(
            keras,
            layers.Conv1D(4, 2, padding="causal", dilation_rate=2),
            layers.Reshape((LENGTH, 2, 2)),
            layers.SeparableConv2D(3, 2, padding="same"),
            layers.MaxPooling2D(),
            layers.Conv2DTranspose(2, 2, strides=2),
            layers.ZeroPadding2D(),
            layers.Cropping2D(),
            layers.UpSampling2D(),
            layers.AveragePooling2D(2),
            *([layers.GroupNormalization(2)] if hasattr(layers, "GroupNormalization") else []),
            layers.BatchNormalization(trainable=False),
            layers.Flatten(),
            layers.RepeatVector(LENGTH),
        )

    assert_exact(keras, build)


def last_token(x):
    size = tf.shape(x)[0]
    positions = tf.argmax(x[..., 0], 1, tf.int32)
    return x + tf.gather_nd(x, tf.stack([tf.range(size), positions], 1))[:, None]


def heads(x):
    size = tf.shape(x)[0]
    split = tf.reshape(tf.transpose(tf.reshape(x, [size, LENGTH, 2, 2]), [0, 2, 1, 3]), [size * 2, LENGTH, 2])
    mixed = tf.nn.softmax(tf.matmul(split, split, transpose_b=True)) @ split
    return tf.reshape(tf.transpose(tf.reshape(mixed, [-1, 2, LENGTH, 2]), [0, 2, 1, 3]), tf.shape(x))


def time_major(x):
    flat = tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, WIDTH])
    return tf.transpose(tf.cumsum(tf.reshape(tf.nn.softmax(flat), [LENGTH, -1, WIDTH])), [1, 0, 2])


def with_loss(function):
    def call(layer, x):
        layer.add_loss(function(x))
        return x

    return call


@cases(
    last_token=lambda _, x: last_token(x),
    heads=lambda _, x: heads(x),
    time_major=lambda _, x: time_major(x),
    in_a_function=lambda _, x: tf.function(heads)(x),
    siamese=lambda _, x: tf.add_n(tf.split(tf.sin(tf.concat([x, 2 * x], 0)), 2)),
    tiled=lambda _, x: x * tf.tile(tf.ones([1, 1, WIDTH]) / 2, [tf.shape(x)[0], LENGTH, 1]),
    sorted=lambda _, x: tf.gather(x, tf.argsort(x[..., 0]), batch_dims=1),
    added_mean=with_loss(lambda x: tf.reduce_mean(x**2)),
    added_sum=with_loss(lambda x: tf.reduce_sum(x**2) / 100),
)
def test_layers_that_keep_examples_apart(keras, case):
    assert_exact(keras, lambda: stack(keras, applying(keras, case)))


@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (lambda x: x - tf.reduce_mean(x, 0), r"applying.*/Mean \(Mean\)"),
        (lambda x: x / tf.reduce_max(x), r"\(Max\)"),
        (lambda x: tf.nn.softmax(x, 0), "Softmax"),
        (lambda x: x + tf.roll(x, 1, 0), "Roll"),
        (lambda x: x + x[::-1], "StridedSlice"),
        (lambda x: x + x[:1], "StridedSlice"),
        (lambda x: tf.cumsum(x), "Cumsum"),
        (lambda x: tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[0]))), "Shuffle"),
        (lambda x: x * tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None, None], "Cast"),
        (lambda x: tf.einsum("ald,bld,ble->ale", x, x, x), "Einsum"),
        (lambda x: tf.reshape(tf.transpose(x, [1, 0, 2]), tf.shape(x)), "Reshape"),
        (lambda x: tf.cond(tf.reduce_mean(x) > 0, lambda: x, lambda: -x), "condition"),
        (lambda x: tf.scan(tf.add, x), "Slice|TensorList|While"),
        (tf.function(lambda x: x / tf.norm(x)), r"\(Sum\)"),
        (lambda x: x + tf.random.stateless_normal(tf.shape(x), [1, 2]), "constant seed"),
    ],
)
def test_layers_that_mix_examples(keras, function, culprit):
    assert_refused(keras, stack(keras, applying(keras, lambda _, x: function(x))), f"({culprit})")


def contrastive(labels, outputs):
    scores = tf.matmul(outputs[:, 0], labels[:, 0], transpose_b=True)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(scores)[0]), scores)


@pytest.mark.parametrize(
    ("loss", "culprit"),
    [
        (contrastive, "MatMul"),
        (lambda a, b: tf.reduce_sum(a * b) / float(a.shape[0]), r"tf\.shape\(x\)\[0\]"),
        (lambda a, b: tf.sqrt(tf.reduce_mean((a - b) ** 2)), "Mean.*Sqrt"),
        (lambda a, b: 1 - 2 * tf.reduce_sum(a * b) / tf.reduce_sum(a + b), "Sum.*RealDiv"),
        (lambda a, b: tf.reduce_mean(tf.boolean_mask(b, b > a)), "Mean"),
        (lambda a, b: tf.nn.top_k(tf.reshape(b - a, [-1]), 3).values, "TopKV2"),
        (lambda a, b: tf.reduce_mean((b[:, 0, 0] - a[:, 0, :1]) ** 2), "Sub"),
    ],
)
def test_losses_that_mix_examples(keras, loss, culprit):
    assert_refused(keras, stack(keras), culprit, loss=loss)


def test_a_regulariser_of_the_batchs_mean_activity(keras):
    sparse = keras.layers.Dense(4, activity_regularizer=lambda x: tf.reduce_sum(tf.reduce_mean(x, 0) ** 2))
    assert_refused(keras, stack(keras, sparse), "Mean")


def test_metrics_that_add_up(keras):
    def metrics():
        kinds = keras.metrics
        made = [kinds.AUC(), kinds.Precision(thresholds=[0.3, 0.6]), kinds.RootMeanSquaredError(), kinds.Sum]
        made[-1] = kinds.BinaryIoU() if hasattr(kinds, "BinaryIoU") else kinds.TruePositives()
        return [type(m).from_config({**m.get_config(), "name": f"m{i}"}) for i, m in enumerate(made)]

    assert_exact(
        keras, lambda: stack(keras), y=Y.round(), loss="binary_crossentropy", metrics=metrics, evaluates=True
    )


def test_metrics_that_do_not_add_up(keras):
    def rmse(labels, outputs):
        return tf.sqrt(tf.reduce_mean((labels - outputs) ** 2))

    class Latest(keras.metrics.Mean):
        def update_state(self, labels, outputs, sample_weight=None):
            self.total.assign(tf.reduce_mean(outputs))

    assert_refused(keras, stack(keras), "Sqrt", metrics=lambda: [rmse])
    assert_refused(keras, stack(keras), "replaces a variable", metrics=lambda: [Latest()])


def stepping(keras, loss_of, adjust=list, after=id):
    class Custom(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(self, *data[:2])
            variables = self.trainable_variables
            self.optimizer.apply_gradients(zip(adjust(tape.gradient(loss, variables)), variables))
            after(self)
            return {"error": tf.reduce_sum(loss)}

    return Custom


def gradient_penalty(model, x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = model(x)
    return tf.reduce_mean((tf.norm(tape.gradient(outputs, x), axis=-1) - 1) ** 2)


def mean_error(model, x, y):
    return tf.reduce_mean((model(x) - y) ** 2)


@cases(
    sum=lambda model, x, y: tf.reduce_sum((model(x) - y) ** 2) / 50,
    regularised_sum=lambda model, x, y: tf.reduce_sum((model(x) - y) ** 2) / 50 + tf.add_n(model.losses),
    unreduced=lambda model, x, y: tf.reduce_mean((model(x) - y) ** 2, [1, 2]),
    own_mean=lambda model, x, y: tf.reduce_sum((model(x) - y) ** 2) / tf.cast(tf.size(y), tf.float32),
    gradient_penalty=gradient_penalty,
)
def test_a_models_own_step(keras, case):
    assert_exact(keras, lambda: stack(keras, base=stepping(keras, case)))


def test_a_step_that_clips_its_gradients_or_reads_the_updated_weights(keras):
    clipping = stepping(keras, mean_error, lambda grads: tf.clip_by_global_norm(grads, 0.1)[0])
    assert_refused(keras, stack(keras, base=clipping), "clipnorm")
    shrinking = stepping(keras, mean_error, after=lambda model: model.weights[0].assign(model.weights[0] / 2))
    assert_refused(keras, stack(keras, base=shrinking), "after its update")


def test_a_step_in_a_function_of_its_own(keras):
    decorated = stepping(keras, mean_error)
    decorated.train_step = tf.function(decorated.train_step)
    with pytest.raises(ValueError, match=r"memory_limit.*Remove its @tf\.function"):
        compiled(keras, stack(keras, base=decorated), memory_limit="1MB").train_on_batch(X, Y)


def test_a_variable_outside_the_model_counts_too(keras):
    seen, largest = tf.Variable(0), tf.Variable(0.0)

    def writing(write):
        return stack(keras, applying(keras, lambda _, x: (write(x), x)[1]))

    compiled(keras, writing(lambda x: seen.assign_add(tf.shape(x)[0])), memory_limit="1MB").train_on_batch(
        X, Y
    )
    assert int(seen) == EXAMPLES
    assert_refused(keras, writing(lambda x: largest.assign(tf.reduce_max(x))), "Max")


def test_a_schedule_moves_once_for_each_batch(keras):
    class Annealed(keras.layers.Layer):
        def build(self, shape):
            self.steps = self.add_weight(name="steps", shape=(), initializer="ones", trainable=False)
            self.rate = self.add_weight(name="rate", shape=(), initializer="ones", trainable=False)

        def call(self, x, training=False):
            x = x * self.steps * self.rate
            if training:
                self.steps.assign_add(1.0)
                self.rate.assign(self.rate * 0.75)
            return x

    assert_exact(keras, lambda: stack(keras, Annealed()))


def test_dropout_draws_another_mask_for_each_part(keras):
    seen = []

    def record(_, x):
        with tf.control_dependencies(
            [tf.numpy_function(lambda rows: seen.append(rows == 0) or 0, [x], tf.int64)]
        ):
            return tf.identity(x)

    recurrent = keras.layers.LSTM(WIDTH, dropout=0.2, recurrent_dropout=0.2, return_sequences=True)
    model = stack(keras, recurrent, keras.layers.Dropout(0.5), applying(keras, record))
    compiled(keras, model, memory_limit="1MB").train_on_batch(X, Y)
    assert [len(mask) for mask in seen] == [3, 5, 5]
    assert (seen[1] != seen[2]).any()


@pytest.mark.parametrize("shape", [(LENGTH, WIDTH), (LENGTH, 2, 2)])
def test_batch_norm_runs_on_parts_only_when_asked(keras, shape):
    def build():
        layers = keras.layers
        return stack(
            keras, layers.Reshape(shape), layers.BatchNormalization(name="norm"), layers.Reshape(X.shape[1:])
        )

    assert_refused(keras, build(), "norm.*batch_norm_per_part=True")
    split, plain = compiled(keras, build(), memory_limit="1MB", batch_norm_per_part=True), build()
    plain.set_weights(split.get_weights())
    outputs = np.concatenate([plain(part, training=True) for part in np.split(X, [3, 8])])
    expected = np.mean((outputs - Y) ** 2) + float(sum(plain.losses))
    assert split.train_on_batch(X, Y) == pytest.approx(expected, rel=1e-5)


def test_accepting_batch_norm_accepts_nothing_else(keras):
    centred = applying(keras, lambda _, x: x - tf.reduce_mean(x, 0))
    model = stack(keras, keras.layers.BatchNormalization(), centred)
    assert_refused(keras, model, "applying", batch_norm_per_part=True)
    with pytest.raises(ValueError, match="needs a memory_limit"):
        castwise.initialize(model, batch_norm_per_part=True)


@pytest.mark.parametrize("name", ["DistilBertForMaskedLM", "GPT2LMHeadModel"])
def test_hugging_faces_models_with_their_own_losses(keras, name):
    try:
        import tf_keras
        import transformers
    except ImportError:
        missing("transformers")
    kind = getattr(transformers, f"TF{name}")
    sizes = {"vocab_size": WORDS, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    rates = ("dropout", "attention_dropout", "resid_pdrop", "embd_pdrop", "attn_pdrop")
    data = {"input_ids": TOKENS, "attention_mask": np.sign(TOKENS), "labels": np.where(LABELS, LABELS, -100)}

    def build():
        model = kind(kind.config_class(**sizes, **dict.fromkeys(rates, 0.0)))
        model(model.dummy_inputs)
        return model

    assert_exact(tf_keras, build, data, None, loss="auto_with_warning")
