"""Each pattern that TensorFlow's remapper fuses, against float32 without Grappler.

Most of them need oneDNN, so `make test` runs these with it on and off.
"""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

import castwise
from castwise.base.tf import internals
from support import TF1, graphs, needs_tf2, v1

nn = tf.nn


class Parts:
    def __init__(self):
        self.random = np.random.RandomState(0)
        self.feeds = {}

    def __call__(self, *shape, scale=1.0):
        x = v1.placeholder(tf.float32, shape)
        self.feeds[x] = self.random.randn(*shape) * scale
        return x

    def constant(self, *shape):
        return tf.constant(self.random.uniform(0.5, 1.5, shape), tf.float32)

    def matmul(self):
        return tf.matmul(self(12, 16), self(8, 16, scale=0.25), transpose_b=True)

    def conv2d(self, image=None, padding="SAME"):
        return nn.conv2d(
            self(2, 6, 6, 4) if image is None else image, self(3, 3, 4, 8, scale=0.2), 1, padding
        )

    def conv3d(self, volume=None, padding="SAME"):
        volume = self(2, 4, 4, 4, 4) if volume is None else volume
        return nn.conv3d(volume, self(3, 3, 3, 4, 8, scale=0.1), [1] * 5, padding)

    def depthwise(self):
        return nn.depthwise_conv2d(self(2, 6, 6, 8), self(3, 3, 8, 1, scale=0.3), [1] * 4, "SAME")

    def scores(self):
        return tf.matmul(self(2, 3, 5, 8), self(2, 3, 5, 8, scale=0.3), transpose_b=True)

    def biased(self, x):
        return nn.bias_add(x, self(8))

    def norm(self, x, training=False):
        moments = (None, None) if training else (self.constant(8), self.constant(8))
        scale, offset = self.constant(8), self.constant(8)
        return v1.nn.fused_batch_norm(x, scale, offset, *moments, epsilon=0.3, is_training=training)[0]


def exact_gelu(x):
    return 0.5 * x * (1.0 + tf.math.erf(x / 1.4142135623730951))


def tanh_gelu(x):
    return 0.5 * x * (1.0 + tf.tanh(0.7978845608028654 * (x + 0.044715 * tf.pow(x, 3))))


ACTIVATIONS = {
    "none": tf.identity,
    "relu": nn.relu,
    "relu6": nn.relu6,
    "elu": nn.elu,
    "leaky": lambda x: nn.leaky_relu(x, 0.4),
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
    "exact gelu": exact_gelu,
    "tanh gelu": tanh_gelu,
    "erfc gelu": lambda x: 0.5 * x * tf.math.erfc(-x * 0.7071067811865476),
    "swish": lambda x: x * tf.sigmoid(x),
    "mish": lambda x: x * tf.tanh(nn.softplus(x)),
    "hard swish": lambda x: x * nn.relu6(x + 3.0) * (1 / 6),
    "maximum": lambda x: tf.maximum(x, x * 0.4),
}
PRODUCTS = ("matmul", "conv2d", "conv3d", "depthwise")


def activated(product):
    return lambda p: [f(p.biased(getattr(p, product)())) for f in ACTIVATIONS.values()]


def with_residual(product):
    def build(p):
        results = []
        for add in (tf.add, lambda a, b: tf.add_n([b, a])):
            for name in ("none", "relu", "leaky", "elu"):
                x = p.biased(getattr(p, product)())
                results.append(ACTIVATIONS[name](add(x, p(*x.shape.as_list()))))
        return results

    return build


def with_added_bias(product):
    """An Add whose operand the remapper takes for a bias, and some that only look like one."""

    def build(p):
        rank = len(getattr(p, product)().shape)
        shapes = [(8,), (1, 8), (1,) * (rank - 1) + (8,), (1,), (1, 1)]
        return [nn.relu(getattr(p, product)() + p(*shape)) for shape in shapes] + [
            p(*shape) + getattr(p, product)() for shape in shapes
        ]

    return build


def padded(p):
    image = tf.pad(p(2, 6, 6, 4), [[0, 0], [1, 2], [2, 1], [0, 0]])
    volumes = [tf.pad(p(2, 4, 4, 4, 4), [[0, 0], [1, 1], [1, 2], [2, 1], [0, 0]]) for _ in range(3)]
    first, second, third = (p.conv3d(volume, "VALID") for volume in volumes)
    return [p.biased(p.conv2d(image, "VALID")), first, p.biased(second), nn.relu(p.biased(third))]


def squeezed(p):
    return [
        p.biased(tf.squeeze(p.conv2d(p(2, 1, 6, 4)), [1])),
        p.biased(tf.squeeze(p.conv3d(p(2, 1, 4, 4, 4)), [1])),
    ]


def batch_norms(p):
    results = [ACTIVATIONS[name](p.norm(p.conv2d())) for name in ("none", "relu", "elu", "leaky", "swish")]
    trained = nn.relu(p.norm(p.conv2d(), training=True) + p(2, 6, 6, 8))
    return [*results, trained, nn.relu(p.norm(p.conv2d() * 2)), p.norm(p.conv2d() * 2)]


def batch_norm_gradient(p):
    x = p.conv2d()
    return tf.gradients(nn.relu(p.norm(x, training=True) + 4), x, p(2, 6, 6, 8))


def scaled_scores(p):
    query = p(2, 3, 5, 8) * 0.3
    return [
        p.scores() * 0.5,
        p.scores() * 0.5 + p(2, 1, 5, 5),
        p(1, 1, 1, 5) + 0.5 * p.scores(),
        tf.matmul(query, p(2, 3, 8, 5)) + p(2, 1, 5, 5),
    ]


def moment_norms(p):
    def normalised(x, axes, shape):
        mean, variance = v1.nn.moments(x, axes, keep_dims=True)
        return nn.batch_normalization(x, mean, variance, p.constant(*shape), p.constant(*shape), 1e-3)

    instance = [
        ACTIVATIONS[f](normalised(p.conv2d(), [1, 2], (1, 1, 1, 8))) for f in ("none", "relu", "leaky")
    ]
    return [normalised(p.matmul(), [1], (8,)), *instance]


def hash_bucket(p):
    buckets = tf.strings.to_hash_bucket_fast(tf.as_string(tf.cast(p(12, 8) * 9, tf.int32)), 4)
    return [p.matmul() + tf.cast(buckets, tf.float32)]


PATTERNS = {
    **{f"{name}, bias, activation": activated(name) for name in PRODUCTS},
    **{f"{name}, bias, residual": with_residual(name) for name in PRODUCTS},
    **{f"{name}, added bias": with_added_bias(name) for name in PRODUCTS},
    "activations alone": lambda p: [f(p.matmul()) for f in ACTIVATIONS.values()],
    **{f.__name__: f for f in (padded, squeezed, batch_norms, batch_norm_gradient, scaled_scores)},
    **{f.__name__: f for f in (moment_norms, hash_bucket)},
}


def _error(got, wanted):
    return np.abs(got - wanted).max() / np.abs(wanted).max()


def hand_written(mode):
    config = v1.ConfigProto()
    entry = config.graph_options.rewrite_options.custom_optimizers.add(name="CastwiseOptimizer")
    entry.parameter_map["precision_mode"].s = mode.encode()
    return config


@pytest.mark.slow
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_keeps_its_meaning(name):
    with tf.Graph().as_default() as graph:
        p = Parts()
        # The remapper leaves a fetched node's pattern alone.
        results = [tf.identity(result) for result in PATTERNS[name](p)]
        feeds = {tensor.name: value for tensor, value in p.feeds.items()}
        reference = graphs.run_graph_def(graph.as_graph_def(), [result.name for result in results], feeds)
        plain = graphs.run(results, p.feeds).values
        for dtype, mode in graphs.MODE.items():
            for make_config in (castwise.session_config, hand_written):
                values = graphs.run(results, p.feeds, make_config(mode)).values
                for index, (got, wanted) in enumerate(zip(values, reference)):
                    where = (dtype, make_config.__name__, index)
                    assert got.shape == wanted.shape, where
                    error = _error(got, wanted)
                    # With no castwise at all, oneDNN's fused convolution, bias and residual loses the slope
                    # of a LeakyRelu. Such a result has to be either the true one or TensorFlow's.
                    if "residual" in name and _error(plain[index], wanted) > 0.03:
                        error = min(error, _error(got, plain[index]))
                    assert error < 0.03, where
                    # Where the remapper has not run first, every product is lowered.
                    assert error > 1e-6 or make_config is hand_written, where


def test_the_remapper_still_runs_after_the_pass_unless_it_was_off():
    def fuses(base):
        with tf.Graph().as_default():
            p = Parts()
            result = tf.identity(nn.relu(p.biased(p.matmul())))
            config = castwise.session_config("force_fp32", base)
            return any("FusedMatMul" in node.op for node in graphs.run(result, p.feeds, config).nodes)

    off = v1.ConfigProto()
    off.graph_options.rewrite_options.remapping = RewriterConfig.OFF
    assert fuses(None)
    assert fuses(castwise.session_config("auto"))
    assert not fuses(off)
    assert not fuses(castwise.session_config("auto", off))


def test_a_config_names_each_late_pass_once_and_after_ours():
    base = v1.ConfigProto()
    base.graph_options.rewrite_options.layout_optimizer = RewriterConfig.ON
    once = castwise.session_config("auto", base)
    names = [entry.name for entry in once.graph_options.rewrite_options.custom_optimizers]
    assert names == ["CastwiseOptimizer", "layout", "remap"]
    assert castwise.session_config("auto", once) == once


@needs_tf2
def test_enable_respects_a_switch_that_is_set_later():
    from tensorflow.python.eager import context

    def fuses():
        step = tf.function(lambda x: tf.identity(nn.relu(nn.bias_add(x @ x, x[0]))))
        context.enable_run_metadata()
        step(tf.ones([8, 8]))
        ran = context.export_run_metadata()
        context.disable_run_metadata()
        nodes = [n for f in ran.function_graphs for graph in f.partition_graphs for n in graph.node]
        return any("FusedMatMul" in node.op for node in nodes)

    optimizer = tf.config.optimizer
    before = optimizer.get_experimental_options()
    castwise.enable("force_fp32")
    try:
        assert optimizer.get_experimental_options() == before
        assert fuses()
        optimizer.set_experimental_options({"remapping": False})
        assert not fuses()
    finally:
        optimizer.set_experimental_options({"remapping": None})
        castwise.disable()


@pytest.mark.skipif(TF1 or not internals.onednn_enabled(), reason="needs oneDNN")
def test_a_fused_op_with_an_attribute_that_no_part_takes_stays_whole_and_says_so():
    with tf.Graph().as_default():
        p = Parts()
        results = [tf.identity(padded(p)[1]), tf.identity(p.biased(p.conv3d()))]
        graphs.run(results, p.feeds, hand_written("allow_mix_precision_bf16"))
    whole, split = sorted(castwise.plans()[-1].matrix_ops, key=lambda decision: decision.lowered)
    assert (whole.op, whole.dtype, split.op, split.dtype) == ("_FusedConv3D", "float32", "Conv3D", "bfloat16")
    assert "remapper" in whole.reason
