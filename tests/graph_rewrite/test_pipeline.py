"""The exact graphs that the pass writes, planned for described devices so that any machine gives the same."""

import collections
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from pass_time import nested

import castwise
from castwise.base.tf import gpus, internals
from castwise.graph_rewrite.graph import opinfo, precision
from support import RELEASE, graphs, needs_tf2, since, v1


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def feed(*shape, name=None):
    return v1.placeholder(tf.float32, shape, name)


def rewrite(outputs, mode="allow_mix_precision", target="gpu-7.0", **options):
    return castwise.rewrite(v1.get_default_graph().as_graph_def(), outputs, mode, target=target, **options)


def types(result):
    return {
        n.name: graphs.type_of(n) for n in result.graph_def.node if "T" in n.attr and "castwise" not in n.name
    }


def casts(result):
    return sorted((n.input[0], graphs.type_of(n, "DstT")) for n in result.graph_def.node if n.op == "Cast")


def two_layers(size=8):
    x, w, b = feed(size, size, name="x"), feed(size, size, name="w"), feed(size, name="b")
    h = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, w, name="first"), b, name="bias"), name="relu")
    return tf.nn.softmax(tf.matmul(h, w, name="second"), name="softmax")


def test_one_cast_per_tensor_and_none_between_lowered_ops():
    result = rewrite(two_layers())
    lowered = dict.fromkeys(["first", "bias", "relu", "second"], "float16")
    assert types(result) == {**lowered, "softmax": "float32"}
    assert casts(result) == [("b", "float16"), ("second", "float32"), ("w", "float16"), ("x", "float16")]
    assert result.plan.casts == 4
    assert all(decision.reason for decision in result.plan.decisions)


@pytest.mark.parametrize(
    "mode, lowered",
    [
        ("allow_mix_precision_fp16", ["first", "bias", "relu", "second"]),
        ("allow_fp32_to_fp16", ["first", "second"]),
        ("force_fp16", ["first", "bias", "relu", "second", "softmax"]),
        ("must_keep_origin_dtype", []),
        ("force_fp32", []),
        ("allow_fp32_to_bf16", []),
    ],
)
def test_modes(mode, lowered):
    result = rewrite(tf.identity(two_layers()) + 1, mode)
    found = [name for name, dtype in types(result).items() if dtype == "float16" and name != "Identity"]
    assert sorted(found) == sorted(lowered)
    assert lowered or mode in result.plan.headline()


@pytest.mark.parametrize("mode", ["allow_mix_precision", "allow_mix_precision_bf16", "force_fp16", "auto"])
@pytest.mark.parametrize("target", ["cpu", "cpu-bf16", "gpu-8.0"])
def test_a_second_pass_changes_nothing_and_the_input_is_untouched(graph, mode, target):
    y = tf.matmul(two_layers(2048) * 1e6, feed(2048, 8), name="y")
    original = graph.as_graph_def()
    once = castwise.rewrite(original, [y], mode, target=target).graph_def
    assert castwise.rewrite(once, [y], mode, target=target).graph_def == once
    assert original == graph.as_graph_def()


@pytest.mark.parametrize(
    "target, dtype",
    [
        ("gpu-6.1", "float32"),
        ("gpu-7.0", "float16"),
        ("gpu-7.5", "float16"),
        ("gpu-8.0", "float16" if RELEASE < (2, 12) else "bfloat16"),
        ("cpu", "float32"),
        pytest.param("cpu-bf16", "bfloat16", marks=needs_tf2),
        pytest.param("cpu-amx", "bfloat16", marks=needs_tf2),
    ],
)
def test_auto_picks_the_devices_type(target, dtype, caplog):
    y = tf.nn.relu(tf.matmul(feed(8192, 4096), feed(4096, 4096), name="first")) @ feed(4096, 4)
    assert types(rewrite(y, "auto", target))["first"] == dtype
    assert ("no 16-bit type is faster" in caplog.text) == (dtype == "float32")


@needs_tf2
def test_auto_lowers_only_the_regions_that_pay():
    small = tf.matmul(feed(32, 16), feed(16, 16), name="small")
    thin = tf.matmul(feed(1, 4096), feed(4096, 4096), name="thin")
    h = tf.nn.softplus(tf.matmul(feed(512, 1024), feed(1024, 1024), name="large"), name="slow")
    heads = [x @ feed(x.shape[1], 4) for x in (tf.nn.relu(small), tf.nn.relu(thin), h)]
    result = rewrite(heads, "auto", "cpu-bf16")
    found = types(result)
    assert [found[name] for name in ("small", "thin", "large", "slow")] == ["float32"] * 2 + [
        "bfloat16",
        "float32",
    ]
    assert "casts would cost more" in result.plan["small"].reason


def test_a_lone_cheap_op_gets_no_casts():
    y = tf.exp(tf.nn.relu(tf.exp(tf.matmul(feed(8, 8, name="x"), feed(8, 8, name="w"), name="product"))))
    assert casts(rewrite(y)) == [("product", "float32"), ("w", "float16"), ("x", "float16")]


@pytest.mark.parametrize("value", [np.linspace(-2, 3, 64).reshape(8, 8), 0.3])
def test_a_constant_is_converted_in_place_or_copied(value):
    x = feed(8, 8, name="x")
    alone, shared = (tf.constant(value, tf.float32, [8, 8], name=name) for name in ("alone", "shared"))
    result = rewrite([tf.exp(tf.matmul(tf.matmul(x, alone), shared)), tf.exp(shared)])
    stored = {
        n.name: tf.make_ndarray(n.attr["value"].tensor) for n in result.graph_def.node if n.op == "Const"
    }
    assert np.array_equal(stored["alone"], np.broadcast_to(np.float16(value), (8, 8)))
    assert [array.dtype for array in stored.values()].count(np.float16) == 2
    assert stored["shared"].dtype == np.float32
    assert len(casts(result)) == 2


def test_bfloat16_constants_round_to_nearest_even():
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, np.inf, np.nan, -3.4e38], np.float32)
    rounded = precision.from_bits(precision.to_bits(values, "bfloat16"), "bfloat16")
    np.testing.assert_array_equal(rounded, [1, 1 + 2**-6, 1 + 2**-7, np.inf, np.nan, -np.inf])


def test_variables_and_updates_keep_their_types():
    w = v1.get_variable("w", [8, 8])
    train = v1.train.AdamOptimizer().minimize(tf.reduce_sum(tf.matmul(tf.matmul(feed(8, 8), w), w)))
    before = {node.name: node for node in v1.get_default_graph().as_graph_def().node}
    for mode in ("allow_mix_precision", "force_fp16"):
        stateful = [
            node
            for node in rewrite([train], mode).graph_def.node
            if any(word in node.op for word in ("Var", "Apply", "Assign", "Placeholder"))
        ]
        assert len(stateful) > 8
        assert all(node.attr == before[node.name].attr for node in stateful)


def test_an_op_without_a_kernel_or_a_definition_stays(graph):
    h = tf.matmul(feed(8, 8), feed(8, 8), name="product")
    tf.matmul(tf.nn.relu(h, name="mystery"), h, name="y")
    graph_def = graph.as_graph_def()
    next(node for node in graph_def.node if node.name == "mystery").op = "SomebodysOwnOp"
    result = castwise.rewrite(graph_def, ["y"], "force_fp16", target="gpu-7.0")
    assert types(result)["mystery"] == "float32"
    assert casts(result).count(("mystery", "float16")) == casts(result).count(("product", "float32")) == 1


def test_a_missing_matrix_kernel_is_emulated_with_one_warning(caplog):
    x = np.random.RandomState(0).randn(8, 8).astype("f")
    y = tf.matmul(feed(8, 8, name="x"), x, name="y")
    for _ in range(2):
        result = rewrite(y, target="cpu")
    rounded = x.astype(np.float16).astype("f")
    value = graphs.run_graph_def(result.graph_def, "y:0", {"x:0": x})
    assert np.array_equal(value, (rounded @ rounded).astype(np.float16))
    assert [graphs.type_of(node) for node in result.graph_def.node if node.op == "MatMul"] == ["float32"]
    assert caplog.text.count('precision_mode="auto"') == 1


def test_a_chain_deeper_than_the_recursion_limit(graph):
    tf.matmul(*[feed(8, 8)] * 2, name="0")
    graph_def = graph.as_graph_def()
    depth = 3 * sys.getrecursionlimit()
    for index in range(1, depth):
        graph_def.node.add(name=str(index), op="Neg", input=[str(index - 1)]).attr["T"].type = 1
    result = castwise.rewrite(graph_def, [str(depth - 1)], "allow_mix_precision", target="gpu-7.0")
    assert collections.Counter(types(result).values())["float16"] == depth - 1


def test_flops_come_from_shapes():
    image, kernel = feed(2, 10, 10, 3), feed(3, 3, 3, 5)
    convolved = tf.nn.conv2d(image, kernel, 1, "SAME")
    outputs = [tf.gradients(convolved, [image, kernel]), tf.matmul(feed(7, 4), feed(9, 4), transpose_b=True)]
    flops = sorted(op.flops for op in rewrite(tf.nest.flatten(outputs)).plan.matrix_ops)
    assert flops == [2 * 7 * 4 * 9] + [2 * 2 * 10 * 10 * 5 * 27] * 3


def test_bad_graphs_and_names_are_named(graph):
    tf.matmul(*[feed(8, 8)] * 2, name="logits")
    with pytest.raises(ValueError, match=r"no output named 'logit'.*'logits'"):
        rewrite(["logit"])
    with pytest.raises(ValueError, match="no output named 'logits:1'"):
        rewrite("logits:1")
    with pytest.raises(TypeError, match="expected a GraphDef"):
        castwise.rewrite(graph)
    broken = graph.as_graph_def()
    broken.node[-1].input[0] = "gone"
    with pytest.raises(ValueError, match="'logits' reads 'gone'"):
        castwise.rewrite(broken)
    broken.node[-1].input[0] = "logits"
    with pytest.raises(ValueError, match="cycle"):
        castwise.rewrite(broken)


@since(16, "all the listed ops")
def test_every_listed_op_exists():
    assert [
        op for op in sorted({*opinfo.ALLOW, *opinfo.FOLLOW, *opinfo.DENY}) if not internals.op_def(op)
    ] == []


def test_each_level_of_nested_calls_goes_through_shape_inference_a_few_times(monkeypatch):
    seen, infer = [], internals.infer_shapes
    monkeypatch.setattr(internals, "infer_shapes", lambda g: seen.extend(g.library.function) or infer(g))
    mixed, plan = castwise.rewrite(nested(60), ["out"], "allow_mix_precision")
    assert [op.flops for op in plan.matrix_ops] == [2 * 64**3] * 60 and len(seen) < 60
    identity = np.eye(64)
    assert (
        graphs.run_graph_def(mixed, "out:0", {f"{mixed.node[0].name}:0": identity * (1 + 2**-12)}) == identity
    ).all()


def test_nesting_has_a_limit():
    assert castwise.rewrite(nested(150), ["out"], "allow_mix_precision").plan["product"].lowered
    with pytest.raises(ValueError, match="more than 150 calls deep"):
        castwise.rewrite(nested(5000), ["out"], "allow_mix_precision")


def test_every_op_on_tensorflows_own_lists_is_placed():
    header = Path(
        tf.sysconfig.get_include(), "tensorflow/core/grappler/optimizers/auto_mixed_precision_lists.h"
    )
    theirs = {name for name in re.findall(r'"(\w+)"', header.read_text()) if internals.op_def(name)}
    assert len(theirs) > 100
    # Lists stay float32, except where a loop saves tensors for its gradient.
    theirs = {name for name in theirs if not name.startswith(("TensorList", "TensorArray", "Stack"))}
    assert not theirs.difference(opinfo.ALLOW, opinfo.FOLLOW, opinfo.DENY, opinfo.NEVER, opinfo.CONTROL_FLOW)


@needs_tf2
def test_the_plan_says_when_tf32_rounds_an_op_that_stays_in_float32(graph):
    x = v1.placeholder(tf.float32, [8, 8])
    tf.matmul(x * 1e6, x)

    def plan_for(target):
        return str(castwise.rewrite(graph.as_graph_def(), None, "allow_mix_precision", target=target).plan)

    assert "enable_tensor_float_32_execution(False)" in plan_for("gpu-8.0")
    assert "TF32" not in plan_for("gpu-7.5")
    with gpus.without_tf32():
        assert "TF32" not in plan_for("gpu-8.0")
    assert gpus.allow_tf32()
