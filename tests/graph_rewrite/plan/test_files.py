import dataclasses
import json
from pathlib import Path

import pytest
import tensorflow as tf
from google.protobuf import text_format

import castwise
from castwise import Plan
from support import graphs, v1

# Users keep plans of this version. Never regenerate it; a new version gets a file of its own.
VERSION_1 = Path(__file__).with_name("fixtures") / "plan_v1.json"
VERSION_2 = VERSION_1.with_name("plan_v2.json")
FP16 = "allow_mix_precision"


def test_a_version_1_plan_loads():
    plan = Plan.load(VERSION_1)
    assert (plan["dense/MatMul"].dtype, plan["dense/MatMul"].inputs) == ("float16", ("x", "w"))
    assert plan["logits"].detail == "mul reaches 1e+05"
    assert (plan.flops_lowered, plan.casts, plan.edits[0].kind) == (0.5, 6, "hoist")
    assert "2  a value is too large for 16 bits (Mul, MatMul)" in str(plan)


def test_a_plan_holds_the_names_of_its_ops():
    plan = Plan.load(VERSION_1)
    assert "dense/MatMul" in plan and "dense" not in plan
    assert tuple(plan[name] for name in plan) == plan.decisions


def test_the_suffix_picks_the_format(tmp_path):
    plan = Plan.load(VERSION_1)
    plan.save(tmp_path / "plan.json")
    plan.save(str(tmp_path / "plan.HTML"))
    assert Plan.load(tmp_path / "plan.json") == plan
    assert (tmp_path / "plan.HTML").read_text().startswith("<!doctype html>")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "plan.json is not a castwise plan"),
        (lambda text: json.dumps({**json.loads(text), "version": 99}), "version 99 .* upgrade"),
        (lambda text: text.replace("castwise-plan", "castwise-policy"), "'castwise-policy' file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    (tmp_path / "plan.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=message):
        Plan.load(tmp_path / "plan.json")


def product(factor=1.0):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [1, 1], name="x")
        tf.exp(tf.matmul(x, [[factor]], name="product"), name="out")
    return graph.as_graph_def()


def test_a_version_2_plan_is_applied_to_its_graph():
    graph_def = text_format.Parse(VERSION_2.with_suffix(".pbtxt").read_text(), v1.GraphDef())
    mixed = castwise.apply_plan(graph_def, Plan.load(VERSION_2))
    assert graphs.matrix_types(mixed.node) == ["float16"]


def test_a_version_3_plan_is_applied_to_its_graph():
    graph_def = text_format.Parse(VERSION_2.with_suffix(".pbtxt").read_text(), v1.GraphDef())
    plan = Plan.load(VERSION_1.with_name("plan_v3.json"))
    mixed = castwise.apply_plan(graph_def, plan)
    assert graphs.matrix_types(mixed.node) == ["float16"] and plan.measured.startswith("It is unchecked")
    assert any(node.op == "CheckNumerics" for node in mixed.node)


def test_only_what_the_plan_holds_is_done():
    plan = castwise.rewrite(product(), ["out"], "allow_mix_precision").plan
    undone = tuple(each._replace(lowered=False, settled=False) for each in plan.decisions)
    assert castwise.apply_plan(product(), dataclasses.replace(plan, decisions=undone, edits=())) == product()


def test_a_plan_that_cannot_be_applied_says_why():
    plan = castwise.rewrite(product(), ["out"], "allow_mix_precision").plan
    renamed = tuple(each._replace(name="other") for each in plan.decisions)
    for graph_def, given, message in (
        (product(2.0), plan, "made for another graph"),
        (product(), Plan.load(VERSION_1), "version 1"),
        (product(), dataclasses.replace(plan, decisions=renamed), "has been changed"),
    ):
        with pytest.raises(ValueError, match=message):
            castwise.apply_plan(graph_def, given)


def test_the_text_leads_with_the_largest_float32_ops_and_each_rule_lowers_its_own():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [4096, 4096])
        tf.sin(tf.matmul(x, tf.tile(x, [1, 5])))
        with tf.name_scope("inner"):
            tf.sin(tf.matmul(x, tf.tile(x, [1, 3])))
        with castwise.keep_dtype_scope():
            tf.matmul(x, x, name="kept")
        tf.matmul(x, x, name="lowered")

    def plan(**options):
        return castwise.rewrite(graph.as_graph_def(), None, FP16, target="gpu-8.0", **options).plan

    lines = str(plan()).splitlines()[4:10]
    assert lines[0].startswith("  50.0%  MatMul: ") and lines[2].startswith("  30.0%  inner/")
    assert lines[4] == "  10.0%  kept: it was built in keep_dtype_scope" and "policy=" not in lines[5]
    for line, name in ((lines[1], "MatMul"), (lines[3], "inner/MatMul")):
        mended = plan(policy=json.loads(line.partition("policy=")[2]))
        assert {op.name for op in mended.matrix_ops if op.lowered} == {name, "lowered"}


def dense(x):
    return tf.matmul(x, v1.placeholder(tf.float32, [x.shape[1]] * 2))


def grouped(x):
    return tf.nn.conv2d(tf.reshape(x, [64, 64, 64, 64]), tf.ones([3, 3, 4, 64]), [1] * 4, "SAME")


FUTILE = {
    "a tiny op": (lambda x: [dense(x), tf.sin(tf.matmul(x[:1, :1], x[:1, :1]))], FP16, "gpu-8.0"),
    "an overflow": (lambda x: dense(x * 1e6), FP16, "gpu-8.0"),
    "no kernel": (lambda x: tf.sin(dense(x)), FP16, "cpu"),
    "a ruinous kernel": (lambda x: grouped(tf.nn.relu(grouped(x))), "auto", "cpu-bf16"),
    "costly casts": (lambda x: dense(tf.nn.relu(dense(x[:1, :64]))), "auto", "gpu-8.0"),
}


@pytest.mark.parametrize("case", FUTILE)
def test_no_rule_is_advised_that_would_not_help(case):
    build, mode, target = FUTILE[case]
    with tf.Graph().as_default() as graph:
        result = build(v1.placeholder(tf.float32, [4096, 4096]))
    plan = castwise.rewrite(
        graph.as_graph_def(), tf.nest.flatten(result), mode, target=target, verify=False
    ).plan
    assert any(op.dtype == "float32" for op in plan.matrix_ops)
    assert "policy=" not in str(plan) and "0.0%" not in str(plan).split()
    assert "No rule would make it faster." in str(plan)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("casts", "6", "casts must be a whole number, not text"),
        ("xla", 1, "xla must be true or false"),
        ("notes", "text", "notes must be a list"),
        ("graph", None, "graph must be text, not null"),
        ("decisions", [[1]], r"decisions\[0\] must be an object"),
        ("decisions", [{"name": "a"}], r"decisions\[0\].dtype is missing"),
        ("calls", [{"function": "", "path": "", "callees": [["a"]]}], r"callees\[0\] must have 2 items"),
        ("assumed_shapes", [["x", [1.5]]], r"assumed_shapes\[0\]\[1\]\[0\] must be a whole number"),
        ("colour", 1, "the field colour is unknown"),
    ],
)
def test_a_field_of_the_wrong_type_is_named(tmp_path, field, value, message):
    (tmp_path / "plan.json").write_text(json.dumps({**json.loads(VERSION_2.read_text()), field: value}))
    with pytest.raises(ValueError, match=f"plan.json is not a castwise plan: .*{message}"):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize("depth", [100_000, 13])
def test_a_plan_that_is_nested_too_deeply_is_refused(tmp_path, depth):
    change = '"change": {"a": ' + "[" * depth + "]" * depth + "}"
    text = VERSION_1.read_text().replace('"kind": "hoist"', f'{change}, "kind": "hoist"')
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=r"plan\.json is nested more than 16 levels"):
        Plan.load(tmp_path / "plan.json")


def test_a_plan_that_is_too_large_is_refused(tmp_path):
    with (tmp_path / "plan.json").open("wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(ValueError, match=r"plan\.json is larger than 256 MiB"):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-be", "gbk"])
def test_a_plan_opens_in_any_encoding(tmp_path, encoding):
    (tmp_path / "plan.json").write_bytes(VERSION_1.read_text(encoding="utf-8").encode(encoding))
    assert Plan.load(tmp_path / "plan.json") == Plan.load(VERSION_1)
