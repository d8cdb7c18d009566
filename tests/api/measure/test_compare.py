import contextlib
import math

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import ops

import castwise
from castwise import compare
from castwise.base.tf import gpus
from castwise.graph_rewrite.graph import precision
from castwise.measure import sandbox
from support import TF1, needs_tf1, needs_tf2, seed, v1

FP16, BF16 = "allow_mix_precision", "allow_mix_precision_bf16"
keras = tf.keras


def normal(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype(np.float32)


COUNTS = np.random.RandomState(0).randint(70_000, 100_001, (8, 8)).astype(np.int32)


@pytest.fixture(autouse=True)
def session():
    """A graph and a default session on 1.15; eager execution on 2.x."""
    if not TF1:
        yield None
        return
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def weights(count, size=1 / 3):
    made = [tf.Variable(normal(8, 8, seed=i) * size, name=f"w{i}") for i in range(count)]
    if TF1:
        v1.get_default_session().run([variable.initializer for variable in made])
    return made


def value(tensor):
    return v1.get_default_session().run(tensor) if TF1 else tf.convert_to_tensor(tensor).numpy()


def counting(counts, first, second):
    hidden = tf.nn.relu(tf.matmul(tf.cast(counts, tf.float32), first))
    return tf.matmul(hidden / tf.reduce_max(hidden), second)


def counting_model():
    seed(keras)
    inputs = keras.Input((8,))
    hidden = keras.layers.LayerNormalization()(keras.layers.Dense(8, name="counts")(inputs))
    hidden = keras.layers.Dense(16, activation="tanh", name="hidden")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(2, name="head")(hidden))
    model.compile("sgd", "mse")
    return model


def assert_mixed_but_near(mixed, exact):
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(mixed, exact)]
    assert np.isfinite(errors).all() and 0 < max(errors) < 0.01


def test_the_reported_error_is_that_of_rounding_by_hand():
    (w,), x = weights(1), normal(8, 8, seed=5)
    before = castwise.plans()
    result = compare(lambda x: tf.matmul(x, w), x.astype(np.float64), FP16)

    def half(array):
        return array.astype(np.float16).astype(np.float32)

    exact = x @ value(w)
    error, spread = half(half(x) @ half(value(w))) - exact, exact - exact.mean(0)
    by_hand = max(np.linalg.norm(error) / np.linalg.norm(spread), np.abs(error).max() / np.abs(spread).max())
    assert result.output_error == pytest.approx(by_hand, rel=0.01)
    assert 0 < result.gradient_errors["w0"] < 0.01
    assert result.ok and result.parting is None and not result.policy
    assert "stand-in loss" in str(result)
    assert castwise.plans() == before


@pytest.mark.parametrize(("target", "dtype"), [("cpu", "float16"), ("cpu-bf16", "bfloat16")])
def test_the_default_measures_a_16_bit_type_and_names_it(target, dtype):
    result = compare(lambda x: tf.matmul(x, x), normal(8, 8), target=target)
    assert result.dtype == dtype and result.output_error > 0
    assert str(result).startswith(f"Measured {dtype}")
    assert "gradients   not compared" in str(result)


def test_it_says_when_nothing_was_lowered():
    result = compare(lambda x: tf.matmul(x, x), normal(8, 8), "auto", target="cpu")
    assert result.output_error == 0
    assert "no 16-bit type was measured" in str(result)


def test_an_integer_feed_is_found_and_the_policy_mends_rewrite_and_sessions(tmp_path):
    w = weights(2)
    result = compare(lambda counts: counting(counts, *w), COUNTS, FP16)
    assert not result.ok and math.isinf(result.output_error)
    assert (result.parting.name, result.parting.op) == ("MatMul", "MatMul") and result.parting.largest > 65504
    assert result.with_policy.ok and result.with_policy.plan["MatMul_1"].lowered
    result.policy.save(tmp_path / "policy.json")

    values = [value(each) for each in w]
    with tf.Graph().as_default() as graph:
        counts, first, second = v1.placeholder(tf.int32, [8, 8]), *map(tf.constant, values)
        output = counting(counts, first, second)
        fetches = [output.name, tf.gradients(tf.reduce_sum(output), first)[0].name]
    feeds = {counts.name: COUNTS}

    def run(graph_def, config=None):
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            tf.import_graph_def(graph_def, name="")
            return session.run(fetches, feeds)

    original, options = graph.as_graph_def(), {"precision_mode": FP16, "policy": tmp_path / "policy.json"}
    assert not np.isfinite(run(original, castwise.session_config(FP16, verify=False))[0]).all()
    rewritten = castwise.rewrite(original, fetches, **options).graph_def
    for mixed in (run(rewritten), run(original, castwise.session_config(**options))):
        assert_mixed_but_near(mixed, run(original))


@needs_tf2
def test_the_policy_mends_a_function_and_its_separate_gradient():
    w = weights(2)

    def forward(counts):
        return counting(counts, *w)

    def gradient(function):
        with tf.GradientTape() as tape:
            output = function(tf.constant(COUNTS))
        return output.numpy(), tape.gradient(output, w[0]).numpy()

    # That the function is castwise's already must not spoil the float32 run.
    policy = compare(castwise.function(forward, FP16), COUNTS, FP16).policy
    assert_mixed_but_near(gradient(castwise.function(forward, FP16, policy=policy)), gradient(forward))


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["initialize", "enable"])
def test_the_policy_mends_a_later_fit(entry):
    x, y = COUNTS.astype(np.float32), normal(8, 2)
    with contextlib.ExitStack() as stack:
        if TF1:
            # Keras must own the session, for castwise to replace it.
            stack.enter_context(ops.default_session(None))
        model = counting_model()
        start = model.get_weights()
        result = compare(model, x, FP16, targets=y)
        assert list(result.policy.nodes) == ["counts/MatMul"] and result.with_policy.ok
        assert set(result.output_errors) == {"loss", "output"}
        exact = model.evaluate(x, y, verbose=0)

        model.compile("sgd", "mse")
        if entry == "enable":
            castwise.enable(FP16, policy=result.policy)
            stack.callback(castwise.disable)
        else:
            castwise.initialize(model, precision_mode=FP16, policy=result.policy)
        losses = model.fit(x, y, epochs=6, verbose=0).history["loss"]
        assert 0 < abs(losses[0] - exact) < 0.01 * exact and losses[-1] < losses[0]
        assert np.isfinite(model.get_weights()[0]).all() and not np.array_equal(
            model.get_weights()[0], start[0]
        )


def test_an_error_that_shows_only_later_is_traced_to_its_cause():
    w = weights(3)

    def centred(x, y):
        hidden = tf.matmul(x, w[0], name="cause")
        other = tf.matmul(y, w[1], name="bystander")
        return tf.matmul(
            tf.subtract(hidden, tf.reduce_mean(hidden, 0), name="centre") + other, w[2], name="last"
        )

    result = compare(centred, (normal(8, 8) + 300, normal(8, 8)), BF16)
    assert result.first_bad_op.name == "centre" and 0.03 < result.output_error < math.inf
    assert list(result.policy.nodes) == ["cause"]
    assert result.with_policy.output_error < 0.03 and "within tolerance." in str(result).splitlines()[-1]


def test_an_overflow_in_a_late_iteration_of_a_loop_is_found():
    w = weights(2)

    def looped(x, growth):
        def body(i, state):
            return i + 1, tf.matmul(state, w[0], name="inside") * growth

        state = tf.while_loop(lambda i, _: i < 5, body, (0, x))[1]
        return tf.matmul(state / tf.reduce_max(state), w[1], name="after")

    result = compare(looped, (normal(8, 8), np.array(30.0)), FP16)
    assert result.parting.name.endswith("inside") and math.isinf(result.parting.error)
    assert result.with_policy.ok and result.with_policy.plan["after"].lowered


def test_tiny_gradients_get_a_loss_scale_that_saves_them():
    w = weights(2)

    def loss(x, weight):
        return tf.reduce_sum(tf.square(tf.matmul(tf.matmul(x, w[0]), w[1]))) * weight

    tiny, plain = (compare(loss, (normal(8, 8), np.array(weight)), FP16) for weight in (1e-9, 1.0))
    assert tiny.underflow > 0.9 and tiny.scaled_underflow == 0 and tiny.loss_scale == 2**24
    assert tiny.ok and tiny.gradient_error < 0.01
    assert plain.underflow == 0 and 1 < plain.loss_scale < 2**12 and plain.ok


@pytest.mark.slow
def test_dropout_is_the_same_in_both_runs_and_the_model_is_untouched():
    layers = keras.layers
    model = keras.Sequential(
        [layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(2)]
    )
    x, y = normal(16, 8), normal(16, 2)
    model.build((None, 8))
    model.compile("adam", "mse")
    model.train_on_batch(x, y)
    slots = model.optimizer.variables
    variables = [*model.variables, *(slots() if callable(slots) else slots)]
    before = [value(variable) for variable in variables]
    assert 0 < compare(model, x, FP16, targets=y).output_error < 0.01
    for variable, expected in zip(variables, before):
        np.testing.assert_array_equal(value(variable), expected)


@needs_tf2
def test_a_whole_training_step_leaves_its_optimizer_untouched():
    w, optimizer = weights(1), keras.optimizers.Adam()

    @tf.function(jit_compile=True)
    def forward(x):
        return tf.reduce_mean(tf.matmul(x, w[0]) ** 2)

    def step(x):
        with tf.GradientTape() as tape:
            loss = forward(x)
        optimizer.apply_gradients(zip(tape.gradient(loss, w), w))
        return loss

    start = value(w[0])
    assert 0 < compare(step, normal(8, 8), FP16).gradient_error < 0.01
    assert value(optimizer.iterations) == 0 and np.array_equal(value(w[0]), start)


def test_tables_and_results_that_are_not_floats():
    (w,) = weights(1)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 1e5]), 0.0)
    if TF1:
        value(table.initializer)

    def classify(words):
        logits = tf.matmul(table.lookup(words), w)
        return {"logits": logits, "label": tf.argmax(logits, 1), "words": words}

    result = compare(classify, np.array([list("abababab")] * 2), FP16)
    assert math.isinf(result.output_errors["logits"]) and result.output_errors["words"] == 0
    assert result.with_policy.ok


def test_tensors_of_a_finalized_graph_with_reference_variables():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        counts = v1.placeholder(tf.int32, [None, 8])
        w = [
            v1.get_variable(f"w{i}", initializer=normal(8, 8, seed=i), use_resource=bool(i)) for i in range(2)
        ]
        loss = tf.reduce_mean(counting(counts, *w) ** 2)
        with pytest.raises(ValueError, match="initialize variables"):
            compare(loss, {counts: COUNTS}, FP16)
        session.run(v1.global_variables_initializer())
        graph.finalize()
        result = compare(loss, {counts: COUNTS}, FP16)
    assert graph.finalized and result.parting.name == "MatMul"
    assert set(result.gradient_errors) == {"w0", "w1"} and result.with_policy.ok
    with pytest.raises(ValueError, match="as_default"):
        compare(loss, {counts: COUNTS}, FP16)


@needs_tf1
def test_a_function_of_reference_variables(session):
    w = v1.get_variable("w", initializer=normal(8, 8), use_resource=False)
    session.run(w.initializer)
    assert 0 < compare(lambda x: tf.matmul(x, w), normal(8, 8), FP16).gradient_errors["w"] < 0.01


def test_a_policy_that_cannot_help_is_not_called_working():
    insisting = castwise.Policy({"product": "float16"})
    (w,) = weights(1)
    result = compare(lambda x: tf.matmul(x, w, name="product"), normal(8, 8) * 1e6, FP16, policy=insisting)
    assert not result.with_policy.ok and "STILL NOT" in str(result)


@pytest.mark.parametrize(
    ("given", "keywords", "message"),
    [
        (3, {}, "expected a function"),
        (lambda x: None, {}, "returns no tensor"),
        (tf.abs, {"targets": 1}, "targets are for a Keras model"),
        (tf.abs, {"tolerance": 0}, "tolerance must be"),
        (tf.abs, {"polcy": "x"}, "did you mean 'policy'"),
        (keras.Sequential(), {"targets": 1}, "compile the model"),
    ],
)
def test_misuse_is_named(given, keywords, message):
    with pytest.raises((TypeError, ValueError), match=f"(?i){message}"):
        compare(given, normal(2, 2), **keywords)


@needs_tf2
def test_only_the_reference_runs_without_tf32(monkeypatch):
    seen, run = [], sandbox.Sandbox.run
    monkeypatch.setattr(sandbox.Sandbox, "run", lambda *args: seen.append(gpus.allow_tf32()) or run(*args))
    compare(lambda x: x @ x, np.eye(4, dtype="f"), "allow_mix_precision")
    assert seen == [False, True]


def offset_head():
    """Logits near -70, as GPT-2's, which bfloat16 holds in steps of a half."""
    (w,), table = weights(1), normal(8, 64) / 4
    table[0] = -1
    offset = np.float32([70] + [0] * 7)
    return lambda x: tf.matmul(tf.tanh(tf.matmul(x, w, name="body")) + offset, table, name="head")


@pytest.mark.parametrize(("judge", "tolerance"), [(None, 0.03), ("top1", 0.02), ("kl", 1e-3)])
def test_changed_choices_fail_a_head_with_an_offset(judge, tolerance):
    head, x = offset_head(), normal(512, 8, seed=3)
    lowering = {"nodes": {}, "ops": {"MatMul": "allow"}}
    result = compare(
        head, x, BF16, judge=judge, tolerance=tolerance, gradients=False, batch_size=128, policy=lowering
    )
    assert result.output_error > 0.1 and not result.ok and result.top1_agreement < 0.8
    assert result.gradient_error is None and "top-1" in str(result)
    assert list(result.policy.nodes) == ["head"] and result.with_policy.top1_agreement > 0.98


def test_the_judges_figures_are_those_of_the_whole_data():
    (w,), x = weights(1), normal(300, 8, seed=4)
    result = compare(lambda x: tf.matmul(x, w), x, BF16, batch_size=64, gradients=False)

    def rounded(array):
        return precision.from_bits(precision.to_bits(array, "bfloat16"), "bfloat16")

    exact, mixed = x @ value(w), rounded(rounded(x) @ rounded(value(w)))
    logs = [each - np.log(np.exp(np.float64(each)).sum(1, keepdims=True)) for each in (exact, mixed)]
    assert result.top1_agreement == pytest.approx(np.mean(exact.argmax(1) == mixed.argmax(1)))
    assert result.kl_divergence == pytest.approx(
        (np.exp(logs[0]) * (logs[0] - logs[1])).sum(1).mean(), rel=0.02
    )


@pytest.mark.parametrize(
    "form", [iter, lambda each: tf.data.Dataset.from_tensor_slices(np.stack(each)), list]
)
def test_an_overflow_in_a_later_batch_is_found(form):
    w = weights(2)
    result = compare(lambda counts: counting(counts, *w), form([COUNTS % 7, COUNTS, COUNTS % 5]), FP16)
    assert not result.ok and result.parting.name == "MatMul" and result.with_policy.ok


def test_an_own_judge_gets_the_outputs_as_they_were_returned_and_the_batch():
    (w,), seen = weights(1), []

    def judge(expected, actual, batch):
        seen.append((batch[1], sorted(expected), actual["pair"][1].shape))
        return bool(np.array_equal(expected["pair"][0], actual["pair"][0]))

    def forward(x, label):
        return {"pair": (tf.matmul(x, w, name="first"), tf.matmul(x, w, name="second")), "label": label}

    result = compare(forward, (normal(8, 8), np.array(7)), FP16, judge=judge, gradients=False)
    assert seen[0] == (7, ["label", "pair"], (8, 8))
    assert not result.ok and list(result.policy.nodes) == ["first"] and "judge" in str(result)


@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("beside", [0, 1000])
def test_an_output_is_judged_by_its_spread_and_not_by_its_offset(beside, batch_size):
    """Pressures near 1013 come in steps of 4, also beside a target that varies a thousand times as much."""
    x = np.concatenate([np.ones((64, 1), "f"), np.round(normal(64, 2) * 8) / 8], 1)
    kernel = np.array([[1012.1, 0], [1, 0], [0, beside]], "f")
    result = compare(
        lambda x: tf.matmul(x, kernel, name="head"), x, BF16, gradients=False, batch_size=batch_size
    )
    assert result.output_error > 0.5 and not result.ok
    assert list(result.policy.nodes) == ["head"] and result.with_policy.ok


def test_a_loss_and_equal_examples_have_no_spread_to_go_by():
    (w,), x = weights(1), 1 + normal(64, 8) / 1000
    assert compare(lambda x: tf.reduce_mean(tf.square(x @ w)), x, BF16, batch_size=16).ok
    assert compare(lambda x: (x @ w)[:, :1], np.full((64, 8), 0.3, "f"), FP16, gradients=False).ok


@pytest.mark.parametrize("entry_point", [compare, castwise.tune])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_data_on_which_float32_is_not_finite_is_an_error(entry_point, bad):
    (w,), x = weights(1), normal(16, 8)
    x[9, 0] = bad
    with pytest.raises(ValueError, match="not finite even in float32, on batch 2"):
        entry_point(lambda x: x @ w, x, FP16, batch_size=8, quiet=True)


def test_logits_may_be_masked_with_minus_infinity():
    (w,), mask = weights(1), np.where(np.arange(8) < 6, 0, -np.inf).astype("f")
    result = compare(lambda x: x @ w + mask, normal(16, 8), FP16, gradients=False)
    assert result.ok and result.output_error > 0
