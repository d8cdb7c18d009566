"""Which bfloat16 kernels a CPU is given: none that is broken, and one matrix product where that is faster."""

import json

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.bridge import own_ops
from castwise.graph_rewrite.devices import cost_table, device
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.options.checked import from_keywords
from castwise.graph_rewrite.pipeline import rewrite_graph
from support import RELEASE, ROOT, graphs, needs_tf2, run_python, v1
from support.control_flow import control_flow

pytestmark = needs_tf2
MODE = "allow_mix_precision_bf16"
is_native = pytest.mark.skipif(not device.local_cpu().fast, reason="needs a CPU with bfloat16, and oneDNN")


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def feed(*shape):
    return v1.placeholder(tf.float32, shape)


def depthwise(image, kernel, stride=1):
    return tf.nn.depthwise_conv2d(image, kernel, [1, stride, stride, 1], "SAME")


def grouped(image, kernel):
    return tf.nn.conv2d(image, kernel, 1, "SAME")


@pytest.mark.parametrize("mode", [MODE, "auto"])
@pytest.mark.parametrize(
    ("convolve", "channels", "kernel", "avoided"),
    [
        (depthwise, 64, (3, 3, 64, 1), []),
        (depthwise, 3, (15, 15, 3, 1), ["forward", "Input", "Filter"]),
        (depthwise, 16, (1, 31, 16, 1), ["forward", "Input", "Filter"]),
        (depthwise, 16, (None, None, 16, 1), ["forward", "Input", "Filter"]),
        (depthwise, 64, (7, 7, 64, 1), []),
        (lambda image, kernel: depthwise(image, kernel, 2), 64, (3, 3, 64, 1), ["Input"]),
        (grouped, 16, (15, 15, 1, 16), ["forward", "Input", "Filter"]),
        (grouped, 1, (15, 15, 1, 16), []),
        (grouped, 128, (3, 3, 4, 128), ["forward", "Input", "Filter"]),
        (grouped, 128, (3, 3, 32, 128), []),
    ],
)
def test_kernels_that_hang_or_crawl_are_not_chosen(graph, mode, convolve, channels, kernel, avoided):
    operands = [feed(32, 64, 64, channels), feed(*kernel)]
    y = convolve(*operands)
    outputs = [y, *tf.gradients(y, operands, feed(*y.shape))]
    nodes = castwise.rewrite(graph.as_graph_def(), outputs, mode, target="cpu-bf16").graph_def.node
    types = {
        n.op.partition("Backprop")[2] or "forward": graphs.type_of(n) for n in nodes if n.op in opinfo.ALLOW
    }
    assert {types[kind] for kind in avoided} <= {"float32"}
    # Older releases lack the bfloat16 kernels of some gradients.
    if mode == MODE and RELEASE >= (2, 15):
        assert sorted(kind for kind, dtype in types.items() if dtype == "float32") == sorted(avoided)


@pytest.mark.timeout(60, method="thread")
def test_a_wide_blur_returns_and_says_that_it_is_emulated(caplog):
    image, kernel = feed(1, 64, 64, 3), feed(15, 15, 3, 1)
    feeds = {image: np.ones((1, 64, 64, 3)), kernel: np.full((15, 15, 3, 1), 1 / 256)}
    assert graphs.run_mixed(depthwise(image, kernel), feeds, "bfloat16").values.max() == 225 / 256
    assert "emulated" in caplog.text


def restated(outputs, operands, shapes):
    """The matrix ops that ran in the graph for a bfloat16 CPU, whose results must be float32's."""
    random = np.random.RandomState(0)
    feeds = {x.name: random.randn(*shape) / 4 for x, shape in zip(operands, shapes)}
    names = [tf.identity(y).name for y in outputs]
    original = v1.get_default_graph().as_graph_def()
    options = from_keywords({"precision_mode": MODE, "target": "cpu-bf16", "skip_stages": ["matmuls"]})
    result = rewrite_graph(original, options, fetches=names, own_ops=own_ops(original.node)).graph_def
    for got, wanted in zip(*(graphs.run_graph_def(each, names, feeds) for each in (result, original))):
        assert got.shape == wanted.shape
        assert np.linalg.norm(got - wanted) <= 0.02 * np.linalg.norm(wanted)
    return sorted(node.op for node in result.node if node.op in opinfo.ALLOW)


@pytest.mark.parametrize(
    ("declared", "batch"),
    [((4,), (4,)), ((None,), (4,)), ((None,), (1,)), ((None,), (0,)), ((None, 2), (3, 2))],
)
@pytest.mark.parametrize("shared", [(), (1,)])
def test_the_gradient_of_shared_weights_is_one_product(declared, batch, shared):
    shared = shared * len(batch)
    operands = [feed(*declared, 5, 4), feed(*shared, 4, 6)]
    y = tf.raw_ops.BatchMatMulV2(x=operands[0], y=operands[1])
    gradient = tf.gradients(y * y, operands)
    assert restated(gradient, operands, [(*batch, 5, 4), (*shared, 4, 6)]) == ["BatchMatMulV2"] * 2 + [
        "Einsum"
    ]


@pytest.mark.parametrize(("left", "axis"), [((4, 5, 4), 1), ((1, 5, 4), 0)])
def test_a_sum_over_another_axis_or_a_broadcast_batch_stays(left, axis):
    operands = [feed(*left), feed(4, 5, 4)]
    total = tf.reduce_sum(tf.raw_ops.BatchMatMulV2(x=operands[0], y=operands[1], adj_x=True), axis)
    assert restated([total], operands, [left, (4, 5, 4)]) == ["BatchMatMulV2"]


def test_a_loop_saves_16_bits_for_its_gradient_and_casts_no_weights():
    x, w = feed(4, 8), v1.Variable(np.eye(8, dtype="f") / 2, use_resource=True)
    with control_flow(2):
        y = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.exp(h @ w) / 4), (0, x))[1]
        fetches, feeds = tf.gradients(y, [x, w]), {x: np.random.RandomState(0).rand(4, 8)}
    mixed = graphs.run_mixed(fetches, feeds, "bfloat16", target="cpu-bf16")
    for got, wanted in zip(mixed.values, graphs.run(fetches, feeds).values):
        np.testing.assert_allclose(got, wanted, rtol=0.03)
    pops = [node for node in mixed.nodes if node.op == "TensorListPopBack"]
    assert sorted(graphs.type_of(node, "element_dtype") for node in pops).count("bfloat16") == 2
    cast = {node.input[0].split(":")[0] for node in mixed.nodes if node.op == "Cast"}
    assert not cast & {node.name for node in pops}


def test_every_table_has_every_kind_of_op_and_names_its_source():
    kinds = {cost_table.kind_of(v1.NodeDef(op=op)) for op in (*opinfo.ALLOW, "Cast")}
    targets = ("cpu", "cpu-bf16", "cpu-amx", "gpu-6.1", "gpu-7.0", "gpu-9.0")
    for name in {device.describe(target).table for target in targets}:
        table = json.loads((ROOT / "graph_rewrite" / "devices" / "tables" / f"{name}.json").read_text())
        assert set(table["costs"]) == kinds and table["source"]


@pytest.mark.slow
@is_native
def test_the_benchmark_writes_a_table_that_the_cost_model_reads(tmp_path):
    script = (
        "import op_costs as o; o.REPEATS = 1; o.PRODUCTS = o.PRODUCTS[2:6]; o.BATCHED_PRODUCTS = ();"
        "o.CONVOLUTIONS = o.DEPTHWISE = [(2, 8, 16, 1, 3, 1)]; o.main()"
    )
    run_python("-c", script, tmp_path / "table.json", "--rounds", 1, cwd=ROOT / "benchmarks")
    costs = json.loads((tmp_path / "table.json").read_text())["costs"]
    assert len(costs) == 8
    assert 0 < cost_table.CostTable(costs).cast(1) <= cost_table.CostTable(costs).cast(10**7)
