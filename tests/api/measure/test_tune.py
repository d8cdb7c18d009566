"""Times come from a stand-in for the clock here. benchmarks/tuning.py has the real ones."""

import contextlib
import json
import os
import signal

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import castwise
from castwise.cli import main
from castwise.measure import batches, timing
from support import TF1, graphs, needs_cpu_clusters, needs_tf2, v1

FP16, BF16 = "allow_mix_precision", "allow_mix_precision_bf16"
keras = tf.keras
X = np.random.RandomState(0).rand(24, 8).astype(np.float32)
Y = X[:, :2]


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """A runner's seconds, from its plan."""
    cost = {"of": lambda plan: 1 - plan.flops_lowered / 2}
    monkeypatch.setattr(timing.Runner, "seconds", lambda runner: cost["of"](runner.plan))
    with tf.Graph().as_default() if TF1 else contextlib.nullcontext():
        yield cost
    castwise.disable()


def overflowing():
    """The second of three unnamed layers gives values near 1e5."""
    inputs = keras.Input((8,))
    hidden = keras.layers.Dense(8, kernel_initializer="ones")(inputs)
    hidden = keras.layers.Dense(8, kernel_initializer=keras.initializers.Constant(4000.0))(hidden)
    hidden = keras.layers.Lambda(lambda each: each / tf.reduce_max(each))(hidden)
    model = keras.Model(inputs, keras.layers.Dense(2, kernel_initializer="ones")(hidden))
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model


def product(x):
    return tf.matmul(x, tf.cast(np.arange(64).reshape(8, 8) % 7, tf.float32) / 7)


@pytest.mark.slow
def test_ranges_mend_float16_without_a_search_and_hold_for_a_model_built_again(tmp_path, capsys, caplog):
    result = castwise.tune(overflowing(), X, FP16, batch_size=10, xla=False)
    policy = result.options["policy"]
    assert result.ok and not policy.nodes and len(policy.ranges) == 1 and policy.shapes == {"input": (10, 8)}
    assert str(result) in capsys.readouterr().out
    result.save(tmp_path / "tuned.json")

    keras.layers.Dense(1)
    for options in (result.options, {"policy": tmp_path / "tuned.json"}):
        model = overflowing()
        exact = model.predict(X, verbose=0)
        mixed = castwise.initialize(model, **options).predict(X, verbose=0)
        assert 0 < np.abs(mixed - exact).max() < 0.01 * exact.max()
    assert "matches no node" not in caplog.text

    other = keras.Sequential([keras.layers.Dense(2, input_shape=(8,))])
    castwise.initialize(other, policy=tmp_path / "tuned.json").predict(X, verbose=0)
    assert "the measured range matches no node for 'dense" in caplog.text


@pytest.mark.slow
def test_a_training_step_changes_no_state_and_its_options_train():
    model = overflowing()
    start = model.get_weights()
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    result = castwise.tune(model, data, FP16, xla=False, quiet=True)
    assert result.ok and "training step" in str(result)
    np.testing.assert_equal(model.get_weights(), start)
    losses = (
        castwise.initialize(model, **result.options)
        .fit(X, Y, batch_size=24, epochs=12, verbose=0)
        .history["loss"]
    )
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("cost", "mode", "xla"),
    [
        (lambda plan: 1 + plan.flops_lowered + plan.xla, "must_keep_origin_dtype", False),
        (lambda plan: 2 - plan.flops_lowered + plan.xla, BF16, False),
        pytest.param(lambda plan: 3 - plan.flops_lowered - plan.xla, BF16, True, marks=needs_cpu_clusters),
        (lambda plan: 1 - plan.flops_lowered / 100, "must_keep_origin_dtype", False),
    ],
)
def test_the_fastest_wins_if_it_is_clearly_so(costs, cost, mode, xla):
    costs["of"] = cost
    result = castwise.tune(product, [X, X[:5]], target="cpu-bf16", quiet=True)
    assert (result.options["precision_mode"], result.options["xla"]) == (mode, xla)
    assert {"float32", "bfloat16"} <= {each.label for each in result.candidates}


@needs_tf2
def test_a_stage_that_costs_time_is_switched_off_and_a_given_mode_is_kept(costs):
    costs["of"] = lambda plan: 1 + plan.flops_lowered + any(edit.stage == "fusion" for edit in plan.edits)
    x = np.tile(X, (512, 1))
    result = castwise.tune(lambda x: tf.exp(tf.tanh(product(x)) * x + 1), x, FP16, xla=False, quiet=True)
    assert result.options["skip_stages"] == ["fusion"] and result.options["precision_mode"] == FP16
    assert result.speedup == 0.5


@needs_tf2
@pytest.mark.parametrize("trains", [False, True])
def test_what_is_timed_is_fused_as_keras_s_own_step_is(monkeypatch, trains):
    timed = {}

    def seconds(runner):
        box, metadata = runner.sandbox, v1.RunMetadata()
        feeds = {**box._subject.feeds[0], box._subject.endpoints.scale: 1.0}
        box._session.run(runner._fetches, feeds, v1.RunOptions(output_partition_graphs=True), metadata)
        timed["fusion" in runner.stages] = metadata.partition_graphs[0].node
        return 1 if "fusion" in runner.stages else 2

    def fused(nodes):
        op = "CastwiseFusedUpdate" if trains else "Castwise"
        return sorted(list(node.attr["steps"].list.s) for node in nodes if node.op.startswith(op))

    monkeypatch.setattr(timing.Runner, "seconds", seconds)
    model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(256, "tanh")])
    model.compile("adam", "mse")
    x = np.tile(X, (1, 32))
    result = castwise.tune(model, x, BF16, targets=x if trains else None, xla=False, quiet=True)
    castwise.enable(**result.options)
    step = tf.function(lambda x: model.train_step((x, x)) if trains else model(x))
    assert fused(timed[True]) == fused(graphs.ran_in(lambda: step(x))) != []


def test_tensors_of_a_graph_and_a_file_for_its_session(tmp_path):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [None, 8], name="x")
        y = product(tf.tanh(product(x) / 1e6))
        castwise.tune(y, [{x: X}, {x: X * 1e5}], FP16, xla=False, quiet=True).save(tmp_path / "tuned.json")
        ran = graphs.run(
            y, {x: X * 1e5}, castwise.session_config(policy=tmp_path / "tuned.json", verify=False)
        )
        assert np.isfinite(ran.values).all() and castwise.plans()[-1].assumed_shapes == (("x", (24, 8)),)
        # A keyword beats the file.
        ran = graphs.run(y, {x: X}, castwise.session_config("force_fp32", policy=tmp_path / "tuned.json"))
        assert set(graphs.matrix_types(ran.nodes)) == {"float32"}


def test_settings_that_cannot_be_mended_are_not_called_good(caplog):
    result = castwise.tune(
        product, X * 1e6, FP16, policy={"nodes": {"MatMul": "float16"}}, xla=False, quiet=True
    )
    assert not result.ok and "NOT within tolerance" in str(result) and "found no settings" in caplog.text


def test_ctrl_c_gives_the_best_so_far(costs):
    pressed = []

    def cost(plan):
        if plan.lowered and not pressed:
            pressed.append(os.kill(os.getpid(), signal.SIGINT))
        return 1 - plan.flops_lowered / 2

    costs["of"] = cost
    # A job in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    result = castwise.tune(product, X, target="cpu-bf16", quiet=True)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert result.best.label == "float32" and result.ok and "Interrupted" in str(result)
    assert [each.label for each in result.candidates] == ["float32", "bfloat16"]


def test_the_budget_ends_the_search_once_there_is_an_answer():
    free, given = (castwise.tune(product, X, mode, budget=1e-3) for mode in (None, FP16))
    assert free.best.label == "float32" and "budget" in str(free)
    assert given.ok and given.options["precision_mode"] == FP16 and given.speedup is None


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        ([], {}, "the data is empty"),
        (X[:0], {}, r"the data is empty: batch 1 is float32\[0, 8\]"),
        (X[:, :5], {}, r"cannot be traced on float32\[24, 5\]"),
        ([X, X[:, :5]], {"precision_mode": FP16}, r"fails on batch 2, float32\[24, 5\]"),
        ([X, X[0]], {}, r"batch 2 is float32\[8\], but the first is float32\[24, 8\]"),
        (X, {"judge": lambda expected, actual: 1 / 0}, "the judge <lambda> raised ZeroDivisionError"),
        (X, {"judge": lambda expected, actual: actual}, "must return one number"),
        (X, {"judge": "top-1"}, "did you mean 'top1'"),
        (X, {"judge": "top1", "tolerance": 0.98}, "0.02 asks for 98% agreement"),
        (X, {"budget": 0}, "budget must be"),
        (X, {"policy": {"options": {"xlaa": True}}}, "did you mean 'xla'"),
    ],
)
def test_bad_input_is_named(data, keywords, message):
    with pytest.raises((TypeError, ValueError), match=f"(?i){message}"):
        castwise.tune(product, data, quiet=True, **keywords)


def test_an_endless_dataset_is_cut_short_with_a_warning(caplog):
    assert len(batches.read(tf.data.Dataset.from_tensors(X).repeat(), None)) == batches.MOST_BATCHES
    assert "only the first 100 batches" in caplog.text


@pytest.fixture
def files(tmp_path):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 8], name="x")
        y = tf.identity(product(tf.tanh(tf.matmul(x, v1.Variable(X[:8]), name="large") / 1e3)), name="y")
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "served" / "1"), {"features": x}, {"y": y})
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    tf.io.write_graph(frozen, str(tmp_path), "frozen.pb", as_text=False)
    np.savez(tmp_path / "data.npz", np.float64(X) * 1e5)
    return tmp_path


@pytest.mark.parametrize("model", ["served/1", "frozen.pb"])
def test_the_command_writes_a_file_that_convert_takes(files, model, capsys):
    tuned, source = str(files / "tuned.json"), str(files / model)
    options = ["--precision-mode", FP16, "--xla", "off", "--batch-size", "16"]
    assert main(["tune", source, "--data", str(files / "data.npz"), "-o", tuned, *options]) == 0
    assert f"of {model} on 2 batches" in capsys.readouterr().out
    assert (
        main(["convert", source, str(files / "out"), "--policy", tuned, "--report", str(files / "plan.json")])
        == 0
    )
    plan = castwise.Plan.load(files / "plan.json")
    assert "on your data" in plan["large"].reason and plan["MatMul"].dtype == "float16"
    assert "skip_stages" not in json.loads((files / "tuned.json").read_text())["options"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "cannot be read"),
        (lambda path: np.savez(path, features=np.array([{}])), "'features' does not fit the input"),
        (lambda path: np.savez(path, feature=X, other=X), "no array for the input 'features'"),
        (lambda path: np.savez(path, X[:, :3]), "has the shape [None, 8], not [24, 3]"),
        (lambda path: np.savez(path, X[:0]), "'arr_0' has 0"),
        (lambda path: np.savez(path, ["a"]), "takes float32"),
    ],
)
def test_a_bad_data_file_gets_one_line(files, write, message, capsys):
    write(files / "data.npz")
    assert main(["tune", str(files / "served" / "1"), "--data", str(files / "data.npz")]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_weights_over_the_limit_are_refused_before_they_are_read(files, capsys):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [None, 8])
        table = v1.get_variable("table", [8, 2**27], initializer=v1.zeros_initializer())
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": tf.matmul(x, table)})
        meta_graph = v1.train.Saver().export_meta_graph()
    meta_graph.signature_def["serving_default"].CopyFrom(signature)
    # There is no checkpoint, so reading one would give another error.
    (files / "saved_model.pb").write_bytes(SavedModel(meta_graphs=[meta_graph]).SerializeToString())
    assert main(["tune", str(files / "saved_model.pb"), "--data", str(files / "data.npz")]) == 1
    assert "with its weights, the graph takes 4.0 GB" in capsys.readouterr().err
