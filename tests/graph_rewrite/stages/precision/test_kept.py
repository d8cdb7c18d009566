"""Plans for a compiled step on a GPU, against Keras's policy. The steps are traced, and never run."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.base.tf import internals
from castwise.graph_rewrite.graph import functions, naming, opinfo, sizes
from support import TF1, graphs, v1
from support.analysis import analysed_graph
from support.virtual_gpu import TARGET

pytestmark = pytest.mark.skipif(TF1 or not hasattr(tf.keras, "ops"), reason="needs the latest TensorFlow")


def traced(name, wrap):
    """The view of the function that XLA would be given."""
    import gpu_workloads

    model, inputs, labels = gpu_workloads.BY_NAME[name]()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
        return [tf.convert_to_tensor(each) for each in tape.gradient(loss, model.trainable_variables)]

    function = wrap(step, jit_compile=True, autograph=False).get_concrete_function(inputs, labels)
    arguments = [internals.argument_shape(tensor) for tensor in function.inputs]
    return analysed_graph(functions.to_nodes(function.function_def, {}), arguments)


def kept_bytes(graph):
    """Of the forward pass's tensors that the gradients read. A view or a widening cast stores nothing."""
    needed = {node for node in graph if node.op == "_Retval"}
    for node in reversed(graph.nodes):
        needed.update(tensor.node for tensor in node.inputs if node in needed)
    backward, kept = set(), set()
    for node in (node for node in graph if node in needed and node.op != "Const"):
        if naming.gradient_scope(node.name) or not backward.isdisjoint(
            (*node.controls, *(t.node for t in node.inputs))
        ):
            backward.add(node)
            reads = () if node.op in opinfo.IGNORE_VALUES else node.inputs
            kept.update(stored(tensor) for tensor in reads if tensor.node not in backward)
    return sum(sizes.elements(tensor.shape_hint) * width(tensor) for tensor in kept if tensor.shape_hint)


def width(tensor):
    return tf.as_dtype(tensor.slot.dtype).size


def stored(tensor):
    node = tensor.node
    is_free = node.op in opinfo.VIEWS or (node.op == "Cast" and width(node.inputs[0]) < width(tensor))
    return stored(node.inputs[0]) if is_free else tensor


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpu-resnet", "gpu-mbconv", "gpu-bert", "gpu-gpt"])
def test_a_compiled_step_keeps_no_more_than_under_keras_policy(name):
    ours = traced(name, lambda step, **settings: castwise.function(step, target=TARGET, **settings))
    tf.keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        theirs = traced(name, tf.function)
    finally:
        tf.keras.mixed_precision.set_global_policy("float32")
    flops = [(sizes.flops(node), min(map(width, node.inputs))) for node in ours if node.op in opinfo.ALLOW]
    assert sum(count for count, size in flops if size == 2) >= 0.99 * sum(count for count, _ in flops)
    assert 100e6 < kept_bytes(ours) <= 1.05 * kept_bytes(theirs)


def batch_norm(h):
    return tf.nn.batch_normalization(h, *tf.nn.moments(h, [0]), None, None, 1e-3)


@pytest.mark.parametrize("offset", [0, 300])
@pytest.mark.parametrize("activation", ["gelu", "silu", "softmax"])
def test_the_gradients_stay_right_and_the_forward_pass_the_same(activation, offset):
    random = np.random.RandomState(0)
    with tf.Graph().as_default() as graph:
        shapes = ([512, 32], [32, 128], [128], [128, 8], [512, 8])
        x, first, bias, second, probe = given = [v1.placeholder(tf.float32, shape) for shape in shapes]
        y = getattr(tf.nn, activation)(batch_norm(x @ first + bias)) @ second
        names = [tf.identity(each).name for each in (y, *tf.gradients(y, [first, second], probe))]
    feeds = {each.name: random.randn(*each.shape) + offset * (each is bias) for each in given}
    original = graph.as_graph_def()
    plain, compiled = (
        castwise.rewrite(original, names, "allow_mix_precision_bf16", target=TARGET, xla=xla).graph_def
        for xla in (False, True)
    )
    narrow_products = [
        sum(node.op == "Mul" and graphs.type_of(node) == "bfloat16" for node in each.node)
        for each in (plain, compiled)
    ]
    assert narrow_products[0] < narrow_products[1]
    wanted, before, got = (graphs.run_graph_def(each, names, feeds) for each in (original, plain, compiled))
    np.testing.assert_array_equal(got[0], before[0])
    for ours, theirs in zip(got, wanted):
        assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)
