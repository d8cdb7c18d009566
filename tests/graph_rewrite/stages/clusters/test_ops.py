"""Each op that may enter a cluster gives the same with XLA and without, at the edges of its domain too."""

import numpy as np
import pytest
import tensorflow as tf

from castwise.base.tf import gpus, internals
from castwise.graph_rewrite.graph import xla_ops as ops
from support import since

pytestmark = [pytest.mark.slow, since(15, "today's kernels")]
RANDOM = np.random.RandomState(0)
SIZES = [0, 1e-20, 1e-4, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 6, 7.3, 20, 100, 1e4, 1e15, np.inf]
FLOATS = np.array([*SIZES, *np.negative(SIZES), np.nan], "f")
INTEGERS = np.array([-(2**31) + 1, -7, -2, -1, 1, 2, 3, 7, 2**31 - 1], "i")
raw = tf.raw_ops
# Given an inf or a NaN, these may pass it on one way and drop it the other.
DIFFER_ON_NAN = ("Maximum", "Minimum", "Max", "Min", "ReluGrad", "Relu6Grad", "EluGrad")


def normal(*shape):
    return RANDOM.randn(*shape).astype("f")


def both_ways(function, *arguments):
    arguments = [tf.constant(each) for each in arguments]
    with gpus.without_tf32():
        results = [
            tf.function(function, jit_compile=xla, autograph=False)(*arguments) for xla in (False, True)
        ]
    return [[np.asarray(each) for each in tf.nest.flatten(result)] for result in results]


def assert_same(kernel, compiled):
    for wanted, got in zip(kernel, compiled):
        assert wanted.shape == got.shape
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=2e-4, atol=1e-4)


@pytest.mark.parametrize("op", sorted(ops.ELEMENTWISE))
def test_an_elementwise_op(op):
    definition = internals.op_def(op)
    names = [argument.name for argument in definition.input_arg]
    types = [list(attr.allowed_values.list.type) for attr in definition.attr if attr.name == "T"]
    domains = [FLOATS] * (tf.float32.as_datatype_enum in types[0]) if types else [np.array([False, True])]
    if types and tf.int32.as_datatype_enum in types[0] and internals.has_kernel(op, "CPU", (("T", 3),)):
        domains += [np.arange(6, dtype="i") if op == "Pow" else INTEGERS] * (op not in ("RealDiv", "Round"))
    for values in domains:
        operands = [each.ravel() for each in np.meshgrid(*[values] * len(names))]
        kernel, compiled = both_ways(lambda *given: getattr(raw, op)(**dict(zip(names, given))), *operands)
        same = np.isclose(kernel[0].astype(float), compiled[0].astype(float), 2e-4, 1e-5, equal_nan=True)
        if op in DIFFER_ON_NAN or op in ops.INFINITE_SLOPES:
            same |= ~np.isfinite(operands).all(0)
        if op in ops.INFINITE_SLOPES:
            # test_programs.py shows the guard. Beyond 1e12, a cube overflows in one order and not the other.
            same |= (operands[1] == 0) | (abs(operands[0]) > 1e12)
        assert same.all(), np.stack([*operands, *kernel, *compiled], 1)[~same].tolist()


@pytest.mark.parametrize("op", sorted(ops.REDUCTIONS))
def test_a_reduction(op):
    rows = np.array([[1, 2, 3], [0, -0.0, 0], [1, np.nan, 3], [np.inf, 1, 2], [-np.inf] * 3], "f")
    rows = rows[~np.isnan(rows).any(1)] if op in DIFFER_ON_NAN else rows
    rows = rows > 0 if op in ("All", "Any") else rows
    reduce = lambda x: getattr(raw, op)(input=x, axis=[1])  # noqa: E731
    assert_same(*both_ways(lambda x: [reduce(x), reduce(x[:, :0])], rows))


def with_gradients(function):
    def step(*given):
        with tf.GradientTape() as tape:
            tape.watch(given)
            results = tf.nest.flatten(function(*given))
            loss = sum(tf.reduce_sum(tf.sin(each)) for each in results)
        return results, tape.gradient(loss, given, unconnected_gradients="zero")

    return step


def moves(x):
    first, second = tf.split(x, 2, 1)
    grid = tf.range(tf.size(x), dtype=tf.float32) / tf.cast(tf.rank(x), tf.float32)
    return [
        tf.concat([second, *tf.split(first, [1, 1], 1)], 1) + tf.reshape(grid, tf.shape(x)),
        tf.stack(tf.unstack(tf.transpose(x, [3, 0, 1, 2]))[::-1]),
        tf.squeeze(tf.tile(x[:1, None, -3:9:2], [1, 1, 2, 1, 1]), 0) * tf.broadcast_to(x[0, 0, 0], [4, 4]),
        tf.slice(x, [0, 1, 0, 0], [1, 2, -1, 2]),
        *(tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 0]], *how) for how in ((), ("REFLECT",), ("CONSTANT", 3))),
        tf.reverse(tf.cumsum(x, 1, True, True), [2]) + tf.linalg.band_part(x, 1, 0),
        tf.nn.depth_to_space(tf.nn.space_to_depth(x, 2) + 1, 2),
        tf.add_n([tf.identity_n([x])[0], tf.stop_gradient(x), raw.Snapshot(input=tf.stop_gradient(x))]),
        tf.where(x > 0, tf.zeros_like(x), x)
        + tf.compat.v1.where(x > 1, tf.ones_like(x), tf.fill(x.shape, 2.0)),
        tf.math.cumprod(x, 1) + tf.cast(tf.bitcast(x, tf.int32) < 0, tf.float32),
        tf.nn.l2_loss(x) + tf.reduce_max(x, 1) + tf.gather(x, 2, axis=1),
    ]


def layers(x, kernel):
    volume, window = x[..., None, :], [1, 2, 2, 1]
    normed = tf.compat.v1.nn.fused_batch_norm(x, kernel[0, 0, 0], kernel[0, 0, 1])
    return [
        tf.nn.bias_add(tf.nn.conv2d(x, kernel, 2, "SAME"), kernel[0, 0, 0]),
        tf.nn.atrous_conv2d(x, kernel, 2, "SAME"),
        tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME"),
        tf.nn.conv3d(volume, kernel[:, :, None], [1] * 5, "SAME"),
        # A ReLU leaves ties, of which one gets the gradient.
        *(pool(tf.nn.relu(x), 3, window, "SAME") for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)),
        *(pool(volume, [1, 2, 2, 1, 1], 1, "VALID") for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d)),
        normed[0] + tf.stop_gradient(normed[1] + normed[2]),
        tf.einsum("bijc,cd->bijd", x @ x, kernel[0, 0] @ kernel[1, 1]),
    ]


def losses(logits):
    labels = tf.constant([0, 2, 1])
    return [
        tf.nn.softmax(logits),
        tf.exp(tf.nn.log_softmax(logits)),
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits),
        tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 3), tf.maximum(logits, -1e9)),
    ]


def strays(x, ids):
    """An id that is out of range is dropped, or gives a row of zeros."""
    return tf.one_hot(ids, 3), tf.math.unsorted_segment_sum(x, tf.minimum(ids, 2), 3)


def updates(gradient):
    def step(*state):
        handles = [each.handle for each in state]
        return [
            raw.ResourceApplyGradientDescent(var=handles[0], alpha=0.1, delta=gradient),
            *(
                op(var=handles[0], accum=handles[1], lr=0.1, grad=gradient, momentum=0.9, use_nesterov=True)
                for op in (raw.ResourceApplyMomentum, raw.ResourceApplyKerasMomentum)
            ),
            raw.ResourceApplyAdam(
                **dict(zip(("var", "m", "v"), handles)),
                **{"beta1_power": 0.9, "beta2_power": 0.99, "beta1": 0.9, "beta2": 0.99},
                **{"lr": 0.1, "epsilon": 1e-3, "grad": gradient},
            ),
            raw.ResourceApplyRMSProp(
                **dict(zip(("var", "mom", "ms"), handles)),
                lr=0.1,
                rho=0.9,
                momentum=0.5,
                epsilon=1e-3,
                grad=gradient,
            ),
            state[0].assign_add(gradient),
            state[1].assign_sub(state[0]),
            state[2].assign(state[1] * state[2]),
        ][-3:]

    return step


PROGRAMS = [
    (with_gradients(moves), normal(2, 4, 4, 4)),
    (with_gradients(layers), normal(2, 4, 4, 4), normal(3, 3, 4, 4)),
    (with_gradients(losses), np.array([[1, 2, 3], [-np.inf, 50, 60], [-1e9, 1e4, -1e9]], "f")),
    (strays, normal(4, 2), np.array([-1, 2, 7, 2], "i")),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_other_ops_and_their_gradients(program):
    assert_same(*both_ways(*program))


def test_the_updates():
    step, results = updates(normal(5)), []
    for xla in (False, True):
        state = [tf.Variable(np.linspace(0.5, 2, 5, dtype="f")) for _ in range(3)]
        results.append([each.numpy() for each in tf.function(step, jit_compile=xla)(*state)])
    assert_same(*results)
