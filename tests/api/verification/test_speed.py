"""`auto` plans from real sizes, and goes by timings. These are scripted, so any CPU will do."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.devices import device
from castwise.verification import speed
from support import checking, needs_tf2
from support.checking import WIDTH, entries, error, runner, types

pytestmark = needs_tf2
_RANDOM = np.random.RandomState(0)
SIZES = {"first": (WIDTH, 256), "second": (256, 384), "third": (384, 256), "last": (256, 2)}
LAYERS = {name: (_RANDOM.randn(*size) / size[0] ** 0.5).astype("float32") for name, size in SIZES.items()}
DATA = _RANDOM.randn(1024, WIDTH).astype("float32")
MEASURE, CPU = speed._seconds, device.Machine("cpu-bf16").device()
EVERY_WAY = entries("session", "enable", "function")


def network(x):
    for name, weights in LAYERS.items():
        x = tf.nn.relu(tf.matmul(x, weights, name=name))
    return x


def expected(x):
    for weights in LAYERS.values():
        x = np.maximum(x @ weights, 0)
    return x


def lowered():
    return [name for name, dtype in types().items() if dtype == "bfloat16"]


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """For each layer, its time in bfloat16, where float32 takes 1."""
    for module in (device, speed):
        monkeypatch.setattr(module, "local_cpu", lambda: CPU)
    times = dict.fromkeys(SIZES, 0.5)
    monkeypatch.setattr(speed, "_seconds", lambda node, dtype: (1.0, times[node.name]))
    return times


@EVERY_WAY
def test_an_op_that_is_slower_goes_back_alone(entry, seconds):
    seconds["third"] = 1.6
    with runner(entry, network, "auto") as run:
        assert 1e-5 < error(run(DATA), expected(DATA)) < 0.02
    plan = castwise.plans()[-1]
    assert "second" in lowered() and "third" not in lowered()
    assert "1.6 times as long" in str(plan) and plan.speedup > 1


@EVERY_WAY
@pytest.mark.parametrize(("speedup", "is_kept"), [(0.9, False), (1.2, True)])
def test_in_doubt_a_rehearsal_decides_and_changes_nothing(entry, speedup, is_kept, seconds, monkeypatch):
    seconds.update(dict.fromkeys(SIZES, 1.0))
    monkeypatch.setattr(speed, "time_pair", lambda plain, mixed, *_: (plain() + mixed(), speedup))
    counters = [] if entry == "session" else [tf.Variable(0)]

    def counted(x):
        counters[:] = counters or [tf.Variable(0)]
        return network(x), tf.identity(counters[0].assign_add(1))

    with runner(entry, counted, "auto") as run:
        results, counts = zip(run(DATA), run(DATA))
    assert counts == (1, 2) and (results[0] == results[1]).all()
    assert (error(results[0], expected(DATA)) > 1e-5) == is_kept == bool(lowered())
    assert castwise.plans()[-1].speedup == speedup


@pytest.mark.parametrize("why", ["target", "determinism", "mode"])
def test_no_timing_decides_where_plans_must_be_reproducible(why, seconds, monkeypatch):
    seconds.clear()
    if why == "determinism":
        monkeypatch.setenv("TF_DETERMINISTIC_OPS", "1")
    mode, target = checking.BF16 if why == "mode" else "auto", "cpu-bf16" if why == "target" else None
    with runner("function", network, mode, target=target) as run:
        run(DATA)
    assert "third" in lowered() and castwise.plans()[-1].speedup is None


@EVERY_WAY
def test_the_plan_follows_the_sizes_of_the_calls(entry):
    def is_rounded(rows):
        return error(run(DATA[:rows]), expected(DATA[:rows])) > 1e-5

    with runner(entry, network, "auto") as run:
        assert not is_rounded(2)
        assert is_rounded(1024)
        # The last batch of an epoch.
        assert is_rounded(2) and is_rounded(1024)


def test_keras_is_planned_for_its_batches(monkeypatch):
    monkeypatch.setattr(speed, "_seconds", lambda node, dtype: (1.0, 0.5))
    castwise.enable("auto")
    layers = [tf.keras.layers.Dense(size[1], "relu", name=name) for name, size in SIZES.items()]
    model = tf.keras.Sequential([tf.keras.Input([WIDTH]), *layers])
    model.compile(loss="mse")
    model.evaluate(DATA, DATA[:, :2], batch_size=512, verbose=0)
    assert max(op.flops for op in castwise.plans()[-1].matrix_ops) == 2 * 512 * 256 * 384


def test_each_kind_of_matrix_op_can_be_timed(monkeypatch):
    found = {}

    def timing(node, dtype):
        found[node.op] = MEASURE(node, "float32")
        return 1.0, 0.5

    monkeypatch.setattr(speed, "_seconds", timing)
    kernel, weights = tf.Variable(tf.random.normal([3, 3, 64, 64])), tf.Variable(tf.random.normal([64, 64]))

    def gradients(image):
        hidden = tf.nn.relu(
            tf.nn.conv2d(tf.nn.relu(tf.nn.conv2d(image, kernel, 1, "SAME")), kernel, 1, "SAME")
        )
        hidden = tf.nn.relu(tf.einsum("bhwc,cd->bhwd", hidden, weights))
        return tf.gradients(tf.reduce_mean(tf.nn.relu(hidden @ weights) ** 2), [kernel, weights])

    castwise.function(gradients, "auto", autograph=False)(tf.random.normal([8, 16, 16, 64]))
    assert {"Conv2D", "Einsum"} <= found.keys() and all(min(pair) > 0 for pair in found.values())
