"""Random graphs with control flow, gradients and mixed types. `make fuzz` runs thousands."""

import os

import numpy as np
import tensorflow as tf
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from tensorflow.python.ops import control_flow_util

import castwise
from support import TF1, graphs, v1

SHAPE = (4, 4)


def normalized(x):
    mean, variance = tf.nn.moments(x, [0, 1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.1)


def through_array(a, b):
    return tf.TensorArray(tf.float32, 2, element_shape=SHAPE).write(0, a).write(1, b).read(1) + a


# Each takes two tensors, and is smooth: at a kink, any rounding changes a gradient outright.
SMOOTH = {
    "matmul": lambda a, b: tf.matmul(a, b) * 0.5,
    "transposed matmul": lambda a, b: tf.matmul(tf.transpose(a), b, transpose_b=True) * 0.5,
    "einsum": lambda a, b: tf.einsum("ij,kj->ik", a, b) * 0.5,
    "convolution": lambda a, b: tf.nn.conv2d(a[None, None], b[None, None] * 0.5, 1, "SAME")[0, 0],
    "dense": lambda a, b: tf.tanh(tf.nn.bias_add(tf.matmul(a, b), b[0])),
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - 0.5 * b,
    "add_n": lambda a, b: tf.add_n([a, b, a]) / 3,
    "gate": lambda a, b: a * tf.sigmoid(b),
    "product": lambda a, b: a * b,
    "softplus": lambda a, b: tf.nn.softplus(a),
    "split": lambda a, b: tf.concat([tf.split(a, 2)[1], b[:2]], 0),
    "reshape": lambda a, b: tf.reshape(tf.reshape(a, [-1])[::-1], SHAPE),
    "select": lambda a, b: tf.where(np.eye(4, dtype=bool), a, b),
    "masked softmax": lambda a, b: tf.nn.softmax(a + np.triu(np.full(SHAPE, -1e9, "f"), 1)),
    "offset norm": lambda a, b: normalized(a + 200),
    "huge and back": lambda a, b: tf.identity(a * 1e8) * 1e-8,
    "tiny and back": lambda a, b: tf.transpose(a * 1e-9) * 1e9,
    "guarded root": lambda a, b: tf.sqrt(a * a + 0.1),
    "row sums": lambda a, b: b + tf.reduce_mean(a, 1, keepdims=True),
    "float64": lambda a, b: tf.cast(tf.tanh(tf.cast(a, tf.float64)), tf.float32),
    "float16": lambda a, b: tf.cast(tf.cast(a, tf.float16), tf.float32),
    "shape": lambda a, b: a * tf.cast(tf.shape(b)[0], tf.float32) * 0.25,
    "array": through_array,
}
KINKED = {
    "relu": lambda a, b: tf.nn.relu(a),
    "maximum": tf.maximum,
    "max pool": lambda a, b: tf.nn.max_pool2d(a[None, :, :, None], 2, 1, "SAME")[0, :, :, 0],
    "leaky relu": lambda a, b: tf.nn.leaky_relu(a),
}
OPS = {**SMOOTH, **KINKED}
index = st.integers(0, 20)


def programs(names):
    step = st.tuples(st.sampled_from(["matmul"] * 5 + list(names)), index, index)

    def nest(inner):
        block = st.lists(inner, min_size=1, max_size=3)
        return st.tuples(st.sampled_from(["cond", "while", "call"]), index, index, block, block)

    return st.lists(st.recursive(step, nest, max_leaves=4), min_size=1, max_size=6)


def build(program, pool, flag):
    """Returns the pool with each step's result added; an index counts back from the latest."""
    pool = list(pool)
    for name, first, second, *blocks in program:
        a, b = pool[-1 - first % len(pool)], pool[-1 - second % len(pool)]
        runs = [lambda x=a, block=block: build(block, [*pool, x], flag)[-1] for block in blocks]
        if name == "cond":
            result = tf.cond(flag if second % 2 else ~flag, *runs)
        elif name == "while":
            step = lambda i, x, run=runs[0]: (i + 1, tf.reshape(tf.tanh(run(x)), SHAPE))  # noqa: E731
            result = tf.while_loop(lambda i, _, n=second % 3: i < n, step, (0, a))[1]
        elif name == "call":
            run = lambda x, y, flag, block=blocks[0]: build(block, [y, x], flag)[-1]  # noqa: E731
            result = tf.function(run, autograph=False)(a, b, flag)
        else:
            result = OPS[name](a, b)
        pool.append(tf.ensure_shape(result, SHAPE))
    return pool


@st.composite
def cases(draw):
    gradients = draw(st.booleans())
    return {
        "program": draw(programs(SMOOTH if gradients else OPS)),
        "gradients": gradients,
        "functional": draw(st.booleans()),
        "dtype": draw(st.sampled_from(list(graphs.MODE))),
        "target": draw(st.sampled_from(["cpu"] if TF1 else ["cpu", "gpu-8.0"])),
        "also_fetch": draw(index),
        "seed": draw(st.integers(0, 3)),
    }


@settings(
    max_examples=int(os.environ.get("CASTWISE_FUZZ_GRAPHS", 40)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(cases())
def test_random_graphs(case):
    before = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = case["functional"]
    try:
        with tf.Graph().as_default() as graph:
            check(graph, **case)
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


def check(graph, program, gradients, functional, dtype, target, also_fetch, seed):
    random = np.random.RandomState(seed)
    values = [random.uniform(-1, 1, SHAPE).astype("f") for _ in range(3)]
    x, flag = v1.placeholder(tf.float32, SHAPE, "x"), v1.placeholder(tf.bool, [], "flag")
    weights = tf.convert_to_tensor(v1.Variable(values[1], use_resource=functional))
    feeds = {"x:0": values[0], "flag:0": True}
    try:
        pool = build(program, [tf.constant(values[2]), weights, x], flag)
        fetches = [tf.matmul(pool[-1], weights), pool[-1 - also_fetch % (len(pool) - 3)]]
        if gradients:
            fetches += [g for g in tf.gradients(fetches[0], [x, weights]) if g is not None]
        names = [tf.convert_to_tensor(tensor).name for tensor in fetches]
        v1.global_variables_initializer()
        original = graph.as_graph_def()
        reference = graphs.run_graph_def(original, names, feeds)
        graphs.run(names, feeds)
    except (ValueError, TypeError, LookupError, AssertionError, AttributeError, tf.errors.OpError):
        # TensorFlow itself cannot build or run every nesting, above all in 1.15.
        reject()

    mode = graphs.MODE[dtype]
    rewritten = castwise.rewrite(original, names, mode, target=target).graph_def
    assert castwise.rewrite(rewritten, names, mode, target=target).graph_def == rewritten
    assert rewritten != original

    # Random programs amplify errors as they please, so measure against the largest values in this one.
    scale = max(1.0, *(np.abs(value).max() for value in reference))
    tolerance = {"float16": 0.02, "bfloat16": 0.15}[dtype] * scale
    for results in (
        graphs.run_graph_def(rewritten, names, feeds),
        graphs.run_mixed(names, feeds, dtype).values,
    ):
        for result, expected in zip(results, reference):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert np.abs(result - expected).max() <= tolerance
