import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import TF1, graphs, v1

RANDOM = np.random.RandomState(0)
X, PROBE = RANDOM.randn(2, 16, 6, 6, 8).astype("f")
KERNEL = RANDOM.randn(1, 1, 8, 8).astype("f") / 3
# Rounding a sum with this would leave nothing of the other term.
BIAS = np.linspace(-900, 900, 8).astype("f")


@pytest.fixture
def biased():
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, X.shape, name="x")
        yield tf.nn.bias_add(
            tf.nn.conv2d(x, tf.identity(KERNEL, name="kernel"), 1, "SAME"), BIAS, name="biased"
        )


def normed(biased, is_training=True, **settings):
    given = {} if is_training and not settings else {"mean": BIAS + 0.5, "variance": tf.ones([8]) * 2}
    y, mean, variance = v1.nn.fused_batch_norm(
        biased, tf.ones([8], name="gain"), tf.zeros([8]), is_training=is_training, **given, **settings
    )
    return [tf.nn.conv2d(y, KERNEL, 1, "SAME"), mean - BIAS, variance][: 3 if is_training else 1]


def with_gradients(results):
    graph = results[0].graph
    sources = [graph.get_tensor_by_name(f"{name}:0") for name in ("x", "kernel", "gain")]
    return results + tf.gradients(results[0], sources, PROBE * graphs.loss_scale())


def rewritten(results, **options):
    """The nodes, which must give float32's results."""
    names = [tf.identity(result).name for result in results]
    original = v1.get_default_graph().as_graph_def()
    mixed = castwise.rewrite(original, names, "allow_mix_precision", target="gpu-8.0", **options).graph_def
    assert (
        castwise.rewrite(mixed, names, "allow_mix_precision", target="gpu-8.0", **options).graph_def == mixed
    )
    for got, wanted in zip(*(graphs.run_graph_def(each, names, {"x:0": X}) for each in (mixed, original))):
        np.testing.assert_allclose(got, wanted, atol=0.01 * max(1, np.abs(wanted).max()))
    return mixed.node


def norm_types(nodes):
    return [graphs.type_of(node) for node in nodes if node.op.startswith("FusedBatchNorm")]


@pytest.mark.parametrize(
    "settings", [{}, {"is_training": False}, *([] if TF1 else [{"exponential_avg_factor": 0.25}])]
)
def test_the_norm_and_its_gradient_read_16_bits_whatever_the_bias(biased, settings):
    nodes = rewritten(with_gradients(normed(biased, **settings)))
    assert norm_types(nodes) == ["float16"] * 2
    assert "BiasAdd" not in {node.op for node in nodes}


def test_without_the_stage_both_stay_in_float32(biased):
    assert norm_types(rewritten(with_gradients(normed(biased)), skip_stages=["norms"])) == ["float32"] * 2


@pytest.mark.parametrize("other", ["sum", "saved mean"])
def test_a_bias_stays_if_anything_else_sees_it(biased, other):
    results = normed(biased)
    norm = biased.consumers()[0]
    nodes = rewritten([*results, tf.reduce_mean(biased, [0, 1, 2]) if other == "sum" else norm.outputs[3]])
    assert norm_types(nodes) == ["float32"]
