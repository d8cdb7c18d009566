"""cuDNN's ops and their gradients share a buffer, and so get one type. Nothing here can run without a GPU."""

import pytest
import tensorflow as tf

import castwise
from support import graphs, v1
from support.virtual_gpu import TARGET, needs_gpu_kernels

pytestmark = needs_gpu_kernels
MODE = "allow_mix_precision"


@pytest.fixture(autouse=True)
def _graph():
    with tf.Graph().as_default():
        yield


def recurrent(op="CudnnRNNV3", hand_on=lambda buffer: buffer, scale=graphs.loss_scale):
    x, state = v1.placeholder(tf.float32, [20, 64, 128]), v1.placeholder(tf.float32, [1, 64, 128])
    given = {"input": x, "input_h": state, "input_c": state, "params": v1.placeholder(tf.float32, [132096])}
    if op.endswith("V3"):
        given["sequence_lengths"] = v1.placeholder(tf.int32, [64])
    y, h, c, buffer, *host = getattr(tf.raw_ops, op)(**given, name="forward")
    given.update(output=y, output_h=h, output_c=c, reserve_space=hand_on(buffer))
    given.update(output_backprop=tf.exp(y) * scale(), output_h_backprop=state, output_c_backprop=state)
    given.update({"host_reserved": host[0]} if host else {})
    return [tf.identity(each) for each in getattr(tf.raw_ops, op.replace("RNN", "RNNBackprop"))(**given)]


def types_and_buffer(results, mode=MODE, **options):
    """The types of the two ops, and the ops between the buffer's writer and its reader."""
    graph_def = castwise.rewrite(results[0].graph.as_graph_def(), results, mode, **options).graph_def
    nodes = {node.name: node for node in graph_def.node}
    gradient = next(node for node in graph_def.node if "Backprop" in node.op)
    source, between = gradient.input[11 if gradient.op.endswith("V3") else 10], []
    while source != "forward:3":
        between.append(nodes[source.split(":")[0]].op)
        source = nodes[source.split(":")[0]].input[0]
    return graphs.type_of(nodes["forward"]), graphs.type_of(gradient), between


@pytest.mark.parametrize("op", ["CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"])
def test_a_recurrent_op_is_lowered_with_its_gradient(op):
    assert types_and_buffer(recurrent(op), target=TARGET) == ("float16", "float16", [])
    assert castwise.plans()[-1]["forward"].flops == 2 * 20 * 64 * 132096


def test_without_a_loss_scale_both_stay_float32_and_the_plan_says_why():
    assert types_and_buffer(recurrent(scale=lambda: 1), target=TARGET) == ("float32", "float32", [])
    assert "no loss scale" in str(castwise.plans()[-1])


@pytest.mark.parametrize("mode", ["auto", "force_fp16", "allow_fp32_to_fp16"])
def test_an_identity_between_them_takes_their_type(mode):
    results = recurrent(hand_on=tf.identity)
    assert types_and_buffer(results, mode, target="gpu-7.0") == ("float16", "float16", ["Identity"])


@pytest.mark.parametrize(
    "options",
    [
        {"policy": {"nodes": {"forward": "float32"}}},
        {"policy": {"ops": {"CudnnRNNBackpropV3": "float32"}}},
        {"policy": {"ops": {"CudnnRNNBackpropV3": "bfloat16"}}},
        {"mode": "allow_mix_precision_bf16", "target": "gpu-7.0"},
        {"target": "cpu"},
    ],
)
def test_if_one_of_them_cannot_be_lowered_neither_is_and_nothing_is_rounded(options):
    results = recurrent(hand_on=tf.identity)
    assert types_and_buffer(results, **{"target": TARGET, **options}) == ("float32", "float32", ["Identity"])


def test_a_buffer_that_goes_through_anything_else_keeps_both_in_float32():
    results = recurrent(hand_on=lambda buffer: tf.raw_ops.Switch(data=buffer, pred=True)[1])
    assert types_and_buffer(results, target=TARGET) == ("float32", "float32", ["Switch"])


@pytest.mark.parametrize("mode", ["auto", graphs.MODE["bfloat16"]])
def test_bfloat16_would_only_add_rounding(mode):
    assert types_and_buffer(recurrent(), mode, target=TARGET) == ("float32", "float32", [])


@pytest.mark.parametrize("policy", [{}, {"FusedBatchNormGradV3": "float32"}, {"FusedBatchNormV3": "float32"}])
def test_a_norm_and_its_gradient_get_one_type(policy):
    x, kernel = v1.placeholder(tf.float32, [8, 4, 4, 8]), v1.placeholder(tf.float32, [1, 1, 8, 8])
    gain = v1.placeholder(tf.float32, [8])
    y = v1.nn.fused_batch_norm(tf.nn.conv2d(x, kernel, 1, "SAME"), gain, gain)[0]
    # The gradient's own neighbours are float32.
    results = [tf.nn.conv2d(y, kernel, 1, "SAME"), tf.identity(tf.gradients(y, gain, tf.exp(x))[0])]
    mixed = castwise.rewrite(x.graph.as_graph_def(), results, MODE, target=TARGET, policy={"ops": policy})
    types = [graphs.type_of(node) for node in mixed.graph_def.node if node.op.startswith("FusedBatchNorm")]
    assert types == ["float32" if policy else "float16"] * 2
