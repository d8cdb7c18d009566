import json
import re
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import castwise
from castwise import model_files
from castwise.cli import main
from castwise.graph_rewrite.graph import graph_state
from castwise.model_files import staging
from support import ROOT, needs_tf1, needs_tf2, run_python, run_script, since, v1

FP16 = ("--precision-mode", "allow_mix_precision")
UNGUARDED = (*FP16, "--verify", "off")


def normal(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype(np.float32) / np.float32(shape[0] ** 0.5)


X = normal(4, 128, seed=9)


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def error(actual, exact):
    return np.abs(np.asarray(actual) - np.asarray(exact)).max() / np.abs(np.asarray(exact)).max()


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stored(folder):
    """The type of each variable in a SavedModel's checkpoint."""
    found = tf.train.load_checkpoint(str(folder / "variables" / "variables")).get_variable_to_dtype_map()
    return sorted(dtype.name for dtype in found.values())


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def frozen(path, first=None):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 128], name="x")
        first = tf.constant(normal(128, 128) if first is None else first, name="first")
        hidden = tf.nn.relu(tf.matmul(x, first, name="hidden"))
        tf.matmul(hidden, tf.constant(normal(128, 128, seed=1), name="second"), name="logits")
    tf.io.write_graph(graph, str(path.parent), path.name, as_text=path.suffix == ".pbtxt")
    return path


def graph_in(path):
    if path.is_dir():
        return SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    if path.suffix == ".pbtxt":
        return text_format.Parse(path.read_text(), v1.GraphDef())
    return v1.GraphDef.FromString(path.read_bytes())


def types(path, op, attribute):
    nodes = [node for node in graph_state.all_nodes(graph_in(path)) if node.op == op]
    return {node.name: tf.as_dtype(node.attr[attribute].type).name for node in nodes}


def logits(path, x=X):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_in(path), name="")
        return session.run("logits:0", {"x:0": x})


def serve(folder, key="serving_default", times=1, **inputs):
    """The last of some calls of a signature, loaded as TensorFlow Serving does."""
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.loader.load(session, ["serve"], str(folder)).signature_def[key]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        fetches = {name: info.name for name, info in signature.outputs.items()}
        return [session.run(fetches, feeds) for _ in range(times)][-1]


@pytest.fixture(scope="module")
def session_model(tmp_path_factory):
    """A TensorFlow 1 SavedModel with both kinds of variable, a loop, a counter and an asset."""
    folder = tmp_path_factory.mktemp("session_model")
    (folder / "words.txt").write_text("a\nb\nc\n")
    with tf.Graph().as_default(), v1.Session() as session:
        words = v1.placeholder(tf.string, [None])
        table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1), 0
        )
        embedding = v1.get_variable("embedding", initializer=normal(3, 128), use_resource=True)
        kernel = v1.get_variable("kernel", initializer=normal(128, 128), use_resource=False)
        recurrent = v1.get_variable("recurrent", initializer=normal(128, 128, seed=1), use_resource=True)
        calls = v1.get_variable("calls", initializer=40, use_resource=True)
        start = tf.matmul(tf.gather(embedding, table.lookup(words)), kernel)
        y = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.matmul(h, recurrent)), (0, start))[1]
        outputs = {"y": y, "calls": tf.identity(calls.assign_add(1))}
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, str(folder / "model"), {"words": words}, outputs, v1.tables_initializer()
        )
    (folder / "words.txt").unlink()
    return folder / "model"


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
def test_a_frozen_graph_is_converted_for_its_target(tmp_path, suffix):
    source, output = frozen(tmp_path / f"in{suffix}"), tmp_path / f"out{suffix}"
    assert cli("convert", source, output, *UNGUARDED, "--target", "gpu-7.0") == 0
    assert 0 < error(logits(output), logits(source)) < 0.01
    assert len(types(output, "MatMul", "T")) == 2
    assert sorted(tmp_path.iterdir()) == [source, output]
    assert (
        set(types(output, "MatMul", "T").values())
        == set(types(output, "Const", "dtype").values())
        == {"float16"}
    )


def test_a_session_model_keeps_its_signature_assets_and_state(session_model, tmp_path):
    before, words = tree(session_model), ["c", "b"]
    assert cli("convert", session_model, tmp_path / "out", *FP16) == 0
    (tmp_path / "out").rename(tmp_path / "moved")
    exact, mixed = (serve(folder, times=2, words=words) for folder in (session_model, tmp_path / "moved"))
    assert 0 < error(mixed["y"], exact["y"]) < 0.01
    assert mixed["calls"] == exact["calls"] == 42
    assert len(stored(tmp_path / "moved")) == 2 and "calls" in types(
        tmp_path / "moved", "VarHandleOp", "dtype"
    )
    assert not types(tmp_path / "moved", "VariableV2", "dtype")
    assert tree(session_model) == before


@pytest.mark.slow
def test_plain_tensorflow_runs_the_result(session_model, tmp_path):
    assert cli("convert", session_model, tmp_path / "out", *FP16, "--weights", "bfloat16") == 0
    script = """
        import json, sys
        import tensorflow as tf
        tf.compat.v1.enable_eager_execution()
        model = tf.compat.v2.saved_model.load(sys.argv[1], ["serve"])
        print(json.dumps(model.signatures["serving_default"](words=tf.constant(["b"]))["y"].numpy().tolist()))
        assert "castwise" not in sys.modules
    """
    mixed = json.loads(run_script(script, tmp_path / "out").stdout.splitlines()[-1])
    assert 0 < error(mixed, serve(session_model, words=["b"])["y"]) < 0.03


@pytest.mark.slow
def test_the_loader_of_tensorflow_serving_runs_the_result(tmp_path):
    source, output = layered(tmp_path / "in"), tmp_path / "out"
    assert cli("convert", source, output, *FP16, "--target", "gpu-7.0", "--weights", "float16") == 0
    ends = (
        SavedModel.FromString((output / "saved_model.pb").read_bytes()).meta_graphs[0].signature_def["rows"]
    )
    names = ends.inputs["x"].name, ends.outputs["y"].name
    done = run_python(ROOT / "tests/support/c_loader.py", output, *names, 512)
    exact = serve(source, "rows", x=np.ones((1, 512)))["y"]
    assert 0 < error(json.loads(done.stdout), exact) < 0.01


@pytest.mark.slow
@needs_tf2
def test_a_module_keeps_every_signature_and_stores_a_weight_once_for_each_type(tmp_path):
    (tmp_path / "note.txt").write_text("kept")
    module = tf.Module()
    module.kernel, module.note = (
        tf.Variable(normal(128, 128)),
        tf.saved_model.Asset(str(tmp_path / "note.txt")),
    )
    module.gains = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    module.gains.insert(["twice"], [2.0])
    product = tf.function(lambda x: tf.matmul(x, module.kernel), jit_compile=True)

    @tf.function(input_signature=[tf.TensorSpec([None, 128])])
    def branching(x):
        y = tf.cond(x[0, 0] > -9, lambda: product(x), lambda: x)
        return {"y": y * module.gains.lookup(tf.constant(["twice"])), "note": tf.io.read_file(module.note)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def rows(ids):
        return {"y": tf.matmul(tf.gather(module.kernel, ids), module.kernel)}

    tf.saved_model.save(module, str(tmp_path / "in"), {"branching": branching, "rows": rows})
    assert cli("convert", tmp_path / "in", tmp_path / "out", *FP16, "--target", "gpu-7.0") == 0
    shutil.rmtree(tmp_path / "in")
    (tmp_path / "note.txt").unlink()
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    assert set(loaded.signatures) == {"branching", "rows"}
    for mixed in (
        loaded.signatures["branching"](x=tf.constant(X)),
        serve(tmp_path / "out", "branching", x=X),
    ):
        assert 0 < error(mixed["y"], 2 * X @ module.kernel.numpy()) < 0.01 and mixed["note"] == b"kept"
    assert 0 < error(loaded.signatures["rows"](ids=tf.constant([5, 1]))["y"], rows([5, 1])["y"]) < 0.01
    assert stored(tmp_path / "out") == ["float16", "float32"]
    assert (tmp_path / "out" / "saved_model.pb").stat().st_size < module.kernel.numpy().nbytes / 3


@pytest.mark.slow
@since(13, ".keras files")
def test_a_keras_file_becomes_a_saved_model_of_half_the_size(tmp_path):
    layers, ids = tf.keras.layers, np.array([[3, 1999, 0], [7, 8, 9]], np.int32)
    inputs = tf.keras.Input((3,), dtype="int32", name="ids")
    hidden = layers.LSTM(128, dropout=0.1)(layers.Embedding(2000, 128, mask_zero=True)(inputs))
    model = tf.keras.Model(inputs, layers.Dense(4)(layers.BatchNormalization()(hidden)))
    model.save(str(tmp_path / "in.keras"))
    assert cli("convert", tmp_path / "in.keras", tmp_path / "out", *FP16, "--weights", "float16") == 0
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    (mixed,) = loaded.signatures["serving_default"](ids=tf.constant(ids)).values()
    assert 0 < error(mixed, model(ids)) < 0.01
    assert size(tmp_path / "out") < 0.65 * 4 * model.count_params()
    assert not [
        node for node in graph_state.all_nodes(graph_in(tmp_path / "out")) if re.match("_|Castwise", node.op)
    ]


@pytest.mark.parametrize(
    ("first", "dtype", "fits"),
    [
        (normal(128, 128), "float16", True),
        (normal(128, 128) * 1e7, "bfloat16", True),
        (normal(128, 128) * 1e7, "float16", False),
        (normal(128, 128) * 1e-7, "float16", False),
        (normal(128, 128) + 100, "bfloat16", False),
    ],
    ids=["ordinary", "large-bfloat16", "large", "tiny", "offset"],
)
def test_weights_are_halved_where_they_fit(tmp_path, capsys, first, dtype, fits):
    source, output = frozen(tmp_path / "in.pb", first), tmp_path / "out.pb"
    assert cli("convert", source, output, "--weights", dtype, "--target", "cpu") == 0
    assert output.stat().st_size / source.stat().st_size == pytest.approx(0.5 if fits else 0.75, abs=0.01)
    assert ("a weight stays float32" in capsys.readouterr().out) != fits
    assert 0 < error(logits(output), logits(source)) < 0.01


@pytest.mark.parametrize("target", ["cpu", "gpu-7.0"])
def test_a_weight_that_is_read_in_two_types_is_stored_once(tmp_path, target):
    with tf.Graph().as_default() as graph:
        x, tied = v1.placeholder(tf.float32, [None, 128], name="x"), tf.constant(normal(128, 128))
        tf.add(tf.matmul(x, tied), tf.reduce_mean(tf.square(tied), 0), name="logits")
    source, output = tmp_path / "in.pb", tmp_path / "out.pb"
    source.write_bytes(graph.as_graph_def().SerializeToString())
    assert cli("convert", source, output, *UNGUARDED, "--target", target) == 0
    assert output.stat().st_size < 1.05 * source.stat().st_size
    assert 0 < error(logits(output), logits(source)) < 0.01


def layered(folder, outlier=0.0):
    """An embedding and three products, in two signatures with inputs of their own."""
    with tf.Graph().as_default(), v1.Session() as session:
        values = [normal(512, 512, seed=seed) for seed in range(4)]
        values[3][417, 33] += outlier
        table, *kernels = (v1.Variable(each, use_resource=True) for each in values)
        ids, x = v1.placeholder(tf.int32, [None]), v1.placeholder(tf.float32, [None, 512])
        signatures = {}
        for key, given, hidden in (("serving_default", ids, tf.gather(table, ids)), ("rows", x, x)):
            for kernel in kernels:
                hidden = tf.tanh(tf.matmul(hidden, tf.transpose(kernel)))
            signatures[key] = v1.saved_model.predict_signature_def({"x": given}, {"y": hidden})
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return folder


@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        (("--target", "cpu"), ["float32"] * 4),
        (("--target", "cpu", "--weights", "bfloat16"), ["bfloat16"] * 4),
        (("--target", "gpu-7.0", *FP16, "--weights", "float16"), ["float16"] * 4),
    ],
)
def test_weights_stay_variables(tmp_path, options, dtypes):
    source, output, again = layered(tmp_path / "in"), tmp_path / "out", tmp_path / "again"
    assert cli("convert", source, output, *options) == cli("convert", output, again, *options) == 0
    assert stored(output) == dtypes
    assert (output / "saved_model.pb").stat().st_size < 50_000
    for key, x in (("serving_default", [3, 511]), ("rows", normal(2, 512))):
        exact, mixed = (serve(folder, key, x=x)["y"] for folder in (source, output))
        assert error(mixed, exact) <= (0 if "float32" in dtypes else 0.02)
        assert error(serve(again, key, x=x)["y"], mixed) < 0.01


def test_one_weight_that_is_too_large_is_found_among_many(tmp_path):
    source = layered(tmp_path / "in", outlier=1e5)
    assert cli("convert", source, tmp_path / "out", "--target", "cpu", "--weights", "float16") == 0
    assert stored(tmp_path / "out") == ["float16"] * 3 + ["float32"]


def test_halved_weights_are_widened_one_at_a_time(tmp_path, capsys):
    source, options = layered(tmp_path / "in"), ("--target", "cpu", "--weights", "float16")
    assert cli("convert", source, tmp_path / "out", *options) == 0
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.loader.load(session, ["serve"], str(tmp_path / "out")).signature_def
        ends, trace = signature["serving_default"], v1.RunMetadata()
        traced = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
        session.run(ends.outputs["y"].name, {ends.inputs["x"].name: [1]}, traced, trace)
    steps = [each for device in trace.step_stats.dev_stats for each in device.node_stats]
    steps.sort(key=lambda each: each.all_start_nanos)
    ops = re.findall(r"= \w*(Cast|MatMul)\(", " ".join(each.timeline_label for each in steps))
    assert ops == ["Cast"] + ["Cast", "MatMul"] * 3
    assert cli("explain", source, *options, "--batch-size", 1) == 0
    before, after = re.search(r"([\d.]+) MB in float32, ([\d.]+) MB mixed", capsys.readouterr().out).groups()
    assert float(after) / float(before) < 0.75


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gbk"])
def test_a_text_graph_opens_in_any_encoding(tmp_path, encoding):
    source, saved = frozen(tmp_path / "in.pbtxt"), tmp_path / "saved.pbtxt"
    saved.write_bytes(f"# 模型\n{source.read_text()}".replace("\n", "\r\n").encode(encoding))
    assert cli("convert", saved, tmp_path / "out.pb", "--target", "cpu") == 0
    assert graph_in(tmp_path / "out.pb").node == graph_in(source).node


def test_a_string_in_a_code_page_is_not_guessed_at(tmp_path, capsys):
    text = 'node { name: "x" op: "NoOp" attr { key: "_note" value { s: "#1 café" } } }'
    (tmp_path / "in.pbtxt").write_bytes(text.encode("cp1252"))
    assert cli("convert", tmp_path / "in.pbtxt", tmp_path / "out.pb", "--target", "cpu") == 1
    assert "save the file as UTF-8" in capsys.readouterr().err


@pytest.mark.slow
def test_a_second_run_clears_what_a_killed_one_left(tmp_path):
    source = frozen(tmp_path / "in.pb")
    script = """
        import os, sys
        from castwise.cli import main
        from castwise.model_files import staging
        staging.publish = lambda *_: os._exit(0)
        main(sys.argv[1:])
    """
    run_script(script, "convert", source, tmp_path / "out.pb", "--target", "cpu")
    assert list(tmp_path.glob(".*/out.pb"))
    with staging.scratch_in(tmp_path) as in_use:
        assert cli("convert", source, tmp_path / "out.pb", "--target", "cpu") == 0
        assert sorted(tmp_path.iterdir()) == [in_use, source, tmp_path / "out.pb"]


def test_the_weights_of_an_op_that_a_policy_keeps_are_kept_too(tmp_path):
    castwise.Policy({"hidden": "float32"}).save(tmp_path / "policy.json")
    options = (*UNGUARDED, "--policy", tmp_path / "policy.json", "--weights", "float16")
    assert cli("convert", frozen(tmp_path / "in.pb"), tmp_path / "out.pb", *options) == 0
    assert types(tmp_path / "out.pb", "Const", "dtype") == {"first": "float32", "second/float16": "float16"}


def test_a_model_with_nothing_lowered_says_so(tmp_path, caplog):
    assert cli("convert", frozen(tmp_path / "in.pb"), tmp_path / "out.pb", "--target", "cpu") == 0
    assert re.search("WARNING.*out.pb.*nothing was lowered: no 16-bit type is faster", caplog.text)


def test_explain_gives_reasons_memory_and_reports(tmp_path, capsys):
    source = frozen(tmp_path / "in.pb")

    def peaks(*more):
        assert cli("explain", source, *UNGUARDED, "--target", "gpu-7.0", *more) == 0
        text = capsys.readouterr().out
        assert "100% of matrix FLOPs" in text and "Kept in float32" in text
        return [
            float(each) for each in re.search(r"([\d.]+) kB in float32, ([\d.]+) kB mixed", text).groups()
        ]

    one = peaks("--batch-size", 1, "--report", tmp_path / "plan.json")
    assert one == pytest.approx([2 * 128 * 128 * 4 / 1000, 2 * 128 * 128 * 2 / 1000], rel=0.03)
    assert peaks("--batch-size", 100, "--report", tmp_path / "plan.html")[0] > one[0] + 100
    assert castwise.Plan.load(tmp_path / "plan.json")["hidden"].dtype == "float16"
    assert "<script" in (tmp_path / "plan.html").read_text()


def test_outputs_choose_the_part_of_a_frozen_graph(tmp_path):
    assert cli("convert", frozen(tmp_path / "in.pb"), tmp_path / "out.pb", *FP16, "--outputs", "Relu:0") == 0
    assert list(types(tmp_path / "out.pb", "MatMul", "T")) == ["hidden"]
    assert types(tmp_path / "out.pb", "Identity", "T") == {"Relu": "float32"}


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def enlarge(path):
    with path.open("r+b") as file:
        file.truncate(2**31)


DATA = "model/variables/variables.data-00000-of-00001"
MISTAKES = [
    ("missing.pb out", None, None, "missing.pb: no such file"),
    ("in.pb out", cut, "in.pb", "in.pb: it is truncated"),
    ("in.pbtxt out", cut, "in.pbtxt", "in.pbtxt: it is truncated"),
    ("in.pb out", lambda p: p.write_bytes(b""), "in.pb", "in.pb: it is truncated, or is not"),
    ("in.pb out", lambda p: p.write_bytes(b"\x89HDF\r\n"), "in.pb", "in.pb: this is an HDF5 file"),
    ("x.keras out", lambda p: p.write_bytes(b"PK\x03\x04"), "x.keras", "x.keras: it is truncated"),
    ("model/assets out", None, None, "holds no saved_model.pb"),
    ("model out", cut, "model/saved_model.pb", "model: saved_model.pb is truncated"),
    ("model out", cut, DATA, "model: its variables cannot be restored"),
    ("model out", lambda p: p.unlink(), "model/assets/words.txt", "asset 'words.txt' is missing"),
    ("in.pbtxt out", lambda p: edit(p, 'op: "Relu"', 'op: "Mystery"'), "in.pbtxt", "op 'Mystery'"),
    ("in.pbtxt out", lambda p: edit(p, 'input: "x"', 'input: "gone"'), "in.pbtxt", "rejects.*'gone'"),
    ("in.pbtxt out", lambda p: edit(p, 'input: "x"', ""), "in.pbtxt", "rejects.*inputs"),
    ("in.pb out --outputs logit", None, None, "no output named 'logit'.*'logits'"),
    ("in.pb out --outputs logits:3", None, None, "no output named 'logits:3'"),
    ("model out --outputs y", None, None, "output 'y' cannot be chosen"),
    ("in.pb out --target tpu", None, None, "unknown target 'tpu'"),
    ("in.pb in.pb", None, None, "in.pb is the input"),
    ("in.pb link", lambda p: p.symlink_to("in.pb"), "link", "link is the input"),
    ("model/saved_model.pb model/out", None, None, "lies inside it"),
    ("in.pb out --report in.pb", None, None, "in.pb is the input"),
    ("in.pb in.pbtxt", None, None, "in.pbtxt exists already"),
    ("in.pb nowhere/out", None, None, "no folder nowhere"),
    ("model out.keras", None, None, "must not end in .keras"),
    ("model out", lambda p: p.symlink_to("gone"), "model/assets/broken", "cannot write out"),
]


@pytest.mark.parametrize(("arguments", "damage", "victim", "message"), MISTAKES, ids=[m[3] for m in MISTAKES])
def test_a_mistake_gets_one_line_and_changes_nothing(
    session_model, tmp_path, monkeypatch, capsys, arguments, damage, victim, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(session_model, tmp_path / "model")
    for name in {"in.pb", "in.pbtxt"}.intersection(arguments.split()):
        frozen(tmp_path / name)
    if damage:
        damage(tmp_path / victim)
    before = tree(tmp_path)
    assert cli("convert", *arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(f"castwise: error: .*{message}", line)
    assert tree(tmp_path) == before


def test_a_file_over_the_limit_is_refused(tmp_path, capsys):
    enlarge(frozen(tmp_path / "in.pb"))
    assert cli("explain", tmp_path / "in.pb") == 1
    assert "limit of 2 GB" in capsys.readouterr().err
    (tmp_path / "in.pb").unlink()


@since(13, ".keras files")
def test_a_keras_file_that_holds_code_is_refused_with_advice(tmp_path, capsys):
    model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Lambda(lambda x: x * 2)])
    model.save(str(tmp_path / "in.keras"))
    assert cli("explain", tmp_path / "in.keras") == 1
    assert re.search("in.keras: Keras cannot load it: .*Lambda.*model.export", capsys.readouterr().err)


@needs_tf1
def test_a_keras_file_needs_a_later_keras(tmp_path, capsys):
    (tmp_path / "metadata.json").write_text('{"keras_version": "3.1.0"}')
    shutil.move(shutil.make_archive(tmp_path / "in", "zip", tmp_path, "metadata.json"), tmp_path / "in.keras")
    assert cli("explain", tmp_path / "in.keras") == 1
    assert "Keras 3.1.0 wrote it" in capsys.readouterr().err


@needs_tf2
@pytest.mark.parametrize(("offset", "dtype"), [(None, "float32"), (0, "bfloat16"), (40, "float32")])
def test_auto_lowers_a_product_of_raw_inputs_only_if_data_shows_it_to_be_safe(
    offset, dtype, tmp_path, capsys
):
    source, output = frozen(tmp_path / "in.pb"), tmp_path / "out.pb"
    np.savez(tmp_path / "data.npz", (offset or 0) + normal(8192, 128))
    given = ("--input-shapes", "x:4096,128") if offset is None else ("--data", tmp_path / "data.npz")
    assert cli("convert", source, output, "--target", "cpu-bf16", "--batch-size", 4096, *given) == 0
    assert types(output, "MatMul", "T")["hidden"] == dtype
    assert ("unchecked" if offset is None else "Checked on") in capsys.readouterr().out


def test_a_float16_model_raises_on_an_overflow_unless_data_has_shown_it(tmp_path):
    source = frozen(tmp_path / "in.pb")
    np.savez(tmp_path / "data.npz", np.r_[normal(64, 128), X * 1e6])
    assert cli("convert", source, tmp_path / "blind.pb", *FP16) == 0
    assert cli("convert", source, tmp_path / "seen.pb", *FP16, "--data", tmp_path / "data.npz") == 0
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"hidden .* gives inf or NaN"):
        logits(tmp_path / "blind.pb", X * 1e6)
    assert error(logits(tmp_path / "seen.pb", X * 1e6), logits(source, X * 1e6)) < 0.01


@needs_tf2
def test_input_shapes_decide_what_pays(tmp_path, capsys):
    source = frozen(tmp_path / "in.pb")
    options = ("--target", "cpu-bf16", "--verify", "off")
    for rows, dtypes in ((1, {"float32"}), (4096, {"bfloat16", "float32"})):
        output = tmp_path / f"{rows}.pb"
        assert cli("convert", source, output, *options, "--input-shapes", f"x:{rows},128") == 0
        assert set(types(output, "MatMul", "T").values()) == dtypes
        assert f"x [{rows}, 128]" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["explain", "convert", "tune"])
@pytest.mark.parametrize("report", [".", "missing/plan.json", "/proc/plan.json", "p" * 300])
def test_a_bad_report_path_is_refused_before_the_model_is_read(
    command, report, tmp_path, capsys, monkeypatch
):
    source = frozen(tmp_path / "in.pb")
    np.savez(tmp_path / "data.npz", X)
    monkeypatch.setattr(model_files, "read", None)
    more = {"explain": (), "convert": (tmp_path / "out.pb",), "tune": ("--data", tmp_path / "data.npz")}
    assert cli(command, source, *more[command], "--report", tmp_path / report) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1 and len(list(tmp_path.iterdir())) == 2


def test_ctrl_c_ends_convert_with_one_line_and_no_output(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(staging, "publish", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert cli("convert", frozen(tmp_path / "in.pb"), tmp_path / "out.pb", *FP16) == 130
    assert capsys.readouterr().err.endswith("castwise: interrupted\n") and len(list(tmp_path.iterdir())) == 1


def test_input_shapes_take_a_signatures_names(session_model, capsys):
    assert cli("explain", session_model, *FP16, "--input-shapes", "words:7") == 0
    printed = capsys.readouterr().out
    assert "Placeholder [7]" in printed and "batch size 7" in printed
    assert cli("explain", session_model, "--input-shapes", "wrods:7") != 0
    assert "'wrods', which is not an input" in capsys.readouterr().err


@pytest.mark.parametrize("has_hard_links", [False, True])
def test_a_file_that_appears_meanwhile_is_not_replaced(has_hard_links, tmp_path, monkeypatch, capsys):
    source, output, write = frozen(tmp_path / "in.pb"), tmp_path / "out.pb", model_files.write

    def refuse(*_):
        raise PermissionError

    def write_second(*arguments):
        output.write_bytes(b"the other model")
        write(*arguments)

    if not has_hard_links:
        monkeypatch.setattr("os.link", refuse)
    assert cli("convert", source, tmp_path / "free.pb") == 0 and (tmp_path / "free.pb").stat().st_size
    monkeypatch.setattr(model_files, "write", write_second)
    assert cli("convert", source, output) == 1 and "File exists" in capsys.readouterr().err
    assert output.read_bytes() == b"the other model"
