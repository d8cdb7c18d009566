"""What Grappler makes of keras.applications' training graphs for a GPU, beside TensorFlow's own pass."""

import pytest
import tensorflow as tf

import castwise
from castwise.base.tf import internals
from support import graphs, needs_tf2, v1, virtual_gpu

pytestmark = [needs_tf2, virtual_gpu.needs_gpu_kernels]
CHANNELS_LAST = [
    (op, "NHWC") for op in ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter", "DepthwiseConv2dNative")
]


def censuses(function):
    """Ours, and TensorFlow's."""
    graph = function.graph
    fetches = [op.name for op in (*(tensor.op for tensor in graph.outputs), *graph.control_outputs)]
    theirs = v1.ConfigProto()
    theirs.graph_options.rewrite_options.auto_mixed_precision = theirs.graph_options.rewrite_options.ON
    configs = (castwise.session_config("allow_mix_precision", target=virtual_gpu.TARGET), theirs)
    graph_def = virtual_gpu.graph_def_of(function)
    return [virtual_gpu.census(virtual_gpu.optimized(graph_def, fetches, each)) for each in configs]


def narrow_norms(census):
    return sum(count for key, count in census.items() if isinstance(key, tuple) and "BatchNorm" in key[0])


@pytest.mark.models
@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "InceptionV3"])
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_training_graph_is_no_worse_than_under_tensorflows_pass(library, name):
    build = getattr(pytest.importorskip(library).applications, name)
    model = build(weights=None, input_shape=(96, 96, 3), classes=10, classifier_activation=None)

    @tf.function(input_signature=[tf.TensorSpec([None, 96, 96, 3]), tf.TensorSpec([None], tf.int32)])
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
        return tape.gradient(loss, model.trainable_variables, tf.ones_like(loss) * graphs.loss_scale())

    ours, theirs = censuses(step.get_concrete_function())
    assert theirs["Conv2D", "NHWC"] > 30
    assert all(ours[key] >= theirs[key] for key in CHANNELS_LAST)
    assert narrow_norms(ours) >= narrow_norms(theirs) >= 50 * (library == "tf_keras")
    assert ours["_FusedBatchNormEx"] >= theirs["_FusedBatchNormEx"]
    assert ours["Cast"] + ours["Transpose"] <= 1.1 * (theirs["Cast"] + theirs["Transpose"])


def test_a_norm_takes_in_its_activation_as_under_tensorflows_pass():
    @tf.function(input_signature=[tf.TensorSpec(shape) for shape in ([8, 16, 16, 32], [3, 3, 32, 32], [32])])
    def block(x, kernel, vector):
        x = tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), vector)
        x = tf.nn.relu(v1.nn.fused_batch_norm(x, *[vector] * 4, is_training=False)[0])
        return tf.nn.conv2d(x, kernel, 1, "SAME")

    ours, theirs = censuses(block.get_concrete_function())
    assert ours["Conv2D", "NHWC"] == 2 and not ours["Transpose"]
    assert ours["_FusedBatchNormEx", "NHWC"] == theirs["_FusedBatchNormEx", "NHWC"]
    # With oneDNN on, the remapper makes none for a GPU.
    assert ours["_FusedBatchNormEx", "NHWC"] == 1 or internals.onednn_enabled()


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_keras_2_recurrent_layers_are_lowered_once_grappler_has_inlined_them(layer):
    keras = pytest.importorskip("tf_keras") if hasattr(tf.keras, "ops") else tf.keras
    model = keras.Sequential([keras.Input((20, 64)), getattr(keras.layers, layer)(64), keras.layers.Dense(4)])

    @tf.function(input_signature=[tf.TensorSpec([None, 20, 64])])
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return tape.gradient(y, model.trainable_variables, tf.ones_like(y) * graphs.loss_scale())

    graph = step.get_concrete_function().graph
    config = castwise.session_config("allow_mix_precision", target=virtual_gpu.TARGET)
    nodes = virtual_gpu.optimized(graph.as_graph_def(), [each.op.name for each in graph.outputs], config).node
    forward, gradient = sorted(
        (node for node in nodes if "CudnnRNN" in node.op), key=lambda node: len(node.op)
    )
    assert [graphs.type_of(node) for node in (forward, gradient)] == ["float16"] * 2
    assert f"{forward.name}:3" in gradient.input
