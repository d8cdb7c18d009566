"""Random graphs with control flow, gradients and mixed types, through every stage.

`make fuzz` runs thousands.
"""

import collections
import dataclasses
import os

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, example, given, reject, settings
from hypothesis import strategies as st

import castwise
from castwise.graph_rewrite import bridge, pipeline
from castwise.graph_rewrite.graph import sizes
from castwise.graph_rewrite.options import checked, table
from castwise.graph_rewrite.stages import memory, weights
from castwise.graph_rewrite.stages.fusion import extents
from support import RELEASE, graphs, v1
from support.control_flow import control_flow

pytestmark = pytest.mark.slow

SHAPE = (4, 4)
KERNEL = np.random.RandomState(9).uniform(-1, 1, SHAPE).astype("f")
# Older releases cannot run what is planned for another device.
_ONLY_EMULATES = RELEASE < (2, 15)


def normalized(x):
    mean, variance = tf.nn.moments(x, [0, 1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.1)


def batch_normed(a, b):
    image = tf.nn.bias_add(tf.nn.conv2d(a[None, None], b[None, None], 1, "SAME"), KERNEL[0] * 100)
    return v1.nn.fused_batch_norm(image, tf.ones([4]), tf.zeros([4]), epsilon=0.5)[0][0, 0]


def through_array(a, b):
    return tf.TensorArray(tf.float32, 2, element_shape=SHAPE).write(0, a).write(1, b).read(1) + a


# Each takes two tensors, and is smooth: at a kink, any rounding changes a gradient outright.
SMOOTH = {
    "matmul": lambda a, b: tf.matmul(a, b) * 0.5,
    "transposed matmul": lambda a, b: tf.matmul(tf.transpose(a), b, transpose_b=True) * 0.5,
    "einsum": lambda a, b: tf.einsum("ij,kj->ik", a, b) * 0.5,
    "convolution": lambda a, b: tf.nn.conv2d(a[None, None], b[None, None] * 0.5, 1, "SAME")[0, 0],
    "shared weights": lambda a, b: tf.reduce_mean(tf.matmul(tf.stack([a, -b]), b), 0) * 0.5,
    "dense": lambda a, b: tf.tanh(tf.nn.bias_add(tf.matmul(a, b), b[0])),
    "dense with constants": lambda a, b: tf.tanh(tf.nn.bias_add(tf.matmul(a, KERNEL), KERNEL[0])),
    "batch norm": batch_normed,
    "noise": lambda a, b: a + tf.random.stateless_uniform(SHAPE, tf.shape(b)),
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
    "attention": lambda a, b: tf.nn.softmax(tf.matmul(a, b, transpose_b=True) * 0.5 + np.triu(KERNEL)) @ b,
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
        "target": draw(st.sampled_from(["cpu"] if _ONLY_EMULATES else ["cpu", "cpu-bf16", "gpu-8.0"])),
        "xla": draw(st.booleans()),
        "also_fetch": draw(index),
        "seed": draw(st.integers(0, 3)),
    }


@pytest.fixture
def reached(monkeypatch, tmp_path):
    """Lets every stage work on small tensors, replays every plan from a file, and counts the stages' work."""
    monkeypatch.setattr(extents, "LARGE", 2)
    monkeypatch.setattr(sizes, "LARGE", 2)
    monkeypatch.setattr(memory, "WORTHWHILE_BYTES", 1)
    monkeypatch.setattr(memory, "_SMALLEST_BYTES", 16)
    monkeypatch.setattr(memory, "_costs_speed", lambda context: False)
    monkeypatch.setattr(weights, "_FEWEST_ELEMENTS", 16)
    counts, rewrite_graph = collections.Counter(), pipeline.rewrite_graph

    def replaying(graph_def, *args, **keywords):
        result = rewrite_graph(graph_def, *args, **keywords)
        result.plan.save(tmp_path / "plan.json")
        again = castwise.apply_plan(graph_def, castwise.Plan.load(tmp_path / "plan.json"))
        assert as_bytes(again) == as_bytes(result.graph_def)
        counts.update({edit.stage for edit in result.plan.edits} | {"precision" for _ in result.plan.lowered})
        return result

    for module in (pipeline, bridge):
        monkeypatch.setattr(module, "rewrite_graph", replaying)
    return counts


def as_bytes(graph_def):
    return graph_def.SerializeToString(deterministic=True)


def fixed_case(ops, target, xla):
    given = {
        "program": [(name, 0, 1) for name in ops],
        "target": "cpu" if _ONLY_EMULATES else target,
        "xla": xla,
    }
    return {**given, "gradients": True, "functional": True, "dtype": "bfloat16", "also_fetch": 0, "seed": 0}


def test_random_graphs(reached):
    @settings(
        max_examples=int(os.environ.get("CASTWISE_FUZZ_GRAPHS", 40)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases())
    # Hypothesis draws other cases in each of its releases, so these go through all the stages.
    @example(
        fixed_case(
            ["dense with constants", "offset norm", "convolution", "shared weights"] * 2,
            "cpu-bf16",
            xla=False,
        )
    )
    @example(fixed_case(["attention", "add"] * 2, "cpu", xla=False))
    @example(fixed_case(["noise", "batch norm"], "gpu-8.0", xla=True))
    def fuzz(case):
        with control_flow(2 if case["functional"] else 1), tf.Graph().as_default() as graph:
            check(graph, **case)

    fuzz()
    assert set(reached) == set(table.STAGES) - (
        {"norms", "products", "matmuls"} if _ONLY_EMULATES else set()
    ), reached


def run_with_hand_written_entry(names, feeds, mode, target):
    """The remapper then runs first, which gives the unfuse stage its work."""
    config = v1.ConfigProto()
    entry = config.graph_options.rewrite_options.custom_optimizers.add(name="CastwiseOptimizer")
    entry.parameter_map["precision_mode"].s = mode.encode()
    entry.parameter_map["target"].s = target.encode()
    return graphs.run(names, feeds, config).values


def check(graph, program, gradients, functional, dtype, target, xla, also_fetch, seed):
    random = np.random.RandomState(seed)
    values = [random.uniform(-1, 1, SHAPE).astype("f") for _ in range(3)]
    x, flag = v1.placeholder(tf.float32, SHAPE, "x"), v1.placeholder(tf.bool, [], "flag")
    variable = tf.convert_to_tensor(v1.Variable(values[1], use_resource=functional))
    feeds = {"x:0": values[0], "flag:0": True}
    try:
        pool = build(program, [tf.constant(values[2]), variable, x], flag)
        fetches = [tf.matmul(pool[-1], variable), pool[-1 - also_fetch % (len(pool) - 3)]]
        if gradients:
            fetches += [g for g in tf.gradients(fetches[0], [x, variable]) if g is not None]
        names = [tf.convert_to_tensor(tensor).name for tensor in fetches]
        v1.global_variables_initializer()
        original = graph.as_graph_def()
        reference = graphs.run_graph_def(original, names, feeds)
        graphs.run(names, feeds)
    except (ValueError, TypeError, LookupError, AssertionError, AttributeError, tf.errors.OpError):
        # TensorFlow itself cannot build or run every nesting, above all in 1.15.
        reject()

    mode = graphs.MODE[dtype]
    rewritten = castwise.rewrite(original, names, mode, target=target, xla=xla).graph_def
    assert castwise.rewrite(rewritten, names, mode, target=target, xla=xla).graph_def == rewritten
    assert rewritten != original
    options = checked.from_keywords({"precision_mode": mode, "target": target})
    stored = pipeline.rewrite_graph(
        original, dataclasses.replace(options, stored_weights=dtype), fetches=names
    )

    watched = castwise.rewrite(original, names, mode, target=target, check_finite=True).graph_def

    # Random programs amplify errors as they please, so measure against the largest values in this one.
    scale = max(1.0, *(np.abs(value).max() for value in reference))
    tolerance = {"float16": 0.02, "bfloat16": 0.15}[dtype] * scale
    for results in (
        graphs.run_graph_def(rewritten, names, feeds),
        graphs.run_graph_def(stored.graph_def, names, feeds),
        graphs.run_graph_def(watched, names, feeds),
        graphs.run_mixed(names, feeds, dtype, verify=True).values,
        run_with_hand_written_entry(names, feeds, mode, target),
    ):
        for result, expected in zip(results, reference):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert np.abs(result - expected).max() <= tolerance
