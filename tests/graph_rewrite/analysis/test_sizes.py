"""The sizes that the pass plans for: unknown batches, loops, and the `input_shapes` option."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import graphs, needs_tf2, since, v1
from support.control_flow import control_flow

WIDTH = 512
ROW = 2 * WIDTH * WIDTH


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def feed(*shape, name="x"):
    return v1.placeholder(tf.float32, shape, name)


def weights():
    return v1.Variable(tf.zeros([WIDTH, WIDTH]), use_resource=True)


def rewrite(outputs, mode="allow_mix_precision", target="gpu-7.0", **options):
    graph_def = v1.get_default_graph().as_graph_def()
    return castwise.rewrite(graph_def, tf.nest.flatten(outputs), mode, target=target, **options)


def rows(result):
    return sorted(op.flops // ROW for op in result.plan.matrix_ops)


def types(result):
    return set(graphs.matrix_types(result.graph_def.node))


def repeat(condition, step, start, x, w):
    return tf.while_loop(lambda i, _: condition(i), lambda i, h: (i + step, tf.tanh(h @ w)), (start, x))[1]


def by_heads(x):
    batch, length = tf.unstack(tf.shape(x)[:2])
    return tf.reshape(tf.transpose(tf.reshape(x, [batch, length, 8, -1]), [0, 2, 1, 3]), [-1, WIDTH])


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: tf.tensordot(x, w, [[2], [0]]),
        lambda x, w: tf.reshape(x, [-1, WIDTH]) @ w,
        lambda x, w: tf.reshape(x, [tf.size(x) // WIDTH, WIDTH]) @ w,
        lambda x, w: by_heads(x) @ w,
        lambda x, w: tf.function(by_heads)(x) @ w,
        lambda x, w: tf.concat(tf.unstack(x + feed(None, 1, WIDTH, name="other"), axis=1), 0) @ w,
    ],
)
def test_each_example_keeps_its_rows_through_reshapes_and_gradients(product):
    x, w = feed(None, 20, WIDTH), weights()
    result = rewrite(tf.gradients(tf.reduce_sum(tf.square(product(x, w) + x[0, 0])), [x, w]))
    assert rows(result) == [128 * 20] * 3
    assert dict(result.plan.assumed_shapes)["x"] == (128, 20, WIDTH)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("condition", "step", "start", "trips"),
    [
        (lambda i: i < 7, 1, 0, 7),
        (lambda i: i <= 100, 25, 0, 5),
        (lambda i: i > 0, -1, 9, 9),
        (lambda i: (i < 50) & (i < 6), 1, 2, 4),
        (lambda i: tf.random.uniform([]) < 0.9, 1, 0, 32),
    ],
)
def test_a_loop_and_its_gradient_count_each_trip(version, condition, step, start, trips):
    x, w = feed(None, WIDTH), weights()
    with control_flow(version):
        gradients = tf.gradients(repeat(condition, step, start, x, w), [x, w])
    assert rows(rewrite(gradients, input_shapes={"x": [3, WIDTH]})) == [3 * trips] * 3


@pytest.mark.parametrize("version", [1, 2])
def test_nested_loops_multiply_and_a_bound_may_come_from_a_shape(version):
    x, w = feed(None, WIDTH), weights()
    with control_flow(version):
        inner = lambda i, h: (i + 1, repeat(lambda j: j < 5, 1, 0, h, w))  # noqa: E731
        y = tf.while_loop(lambda i, _: i < tf.shape(x)[0], inner, (0, x))[1]
    assert rows(rewrite(y, input_shapes={"x": [3, WIDTH]})) == [3 * 3 * 5]


@needs_tf2
@pytest.mark.parametrize(("trips", "dtype"), [(1, "float32"), (200, "bfloat16")])
def test_weights_that_are_cast_before_a_loop_are_paid_for_once(trips, dtype):
    x, w = feed(2, 2048), feed(2048, 2048, name="w")
    with control_flow(1):
        y = repeat(lambda i: i < trips, 1, 0, x, w) @ feed(2048, 1, name="head")
    assert types(rewrite(y, "auto", "cpu-bf16")) == {dtype, "float32"}


@needs_tf2
@pytest.mark.parametrize("target", ["cpu-bf16", pytest.param("gpu-8.0", marks=since(12, "bfloat16 on GPUs"))])
def test_large_weights_are_lowered_unless_the_batch_is_known_to_be_tiny(target):
    y = tf.nn.relu(feed(None, 4096) @ feed(4096, 4096, name="w")) @ feed(4096, 1, name="head")
    assert types(rewrite(y, "auto", target)) == {"bfloat16", "float32"}
    assert types(rewrite(y, "auto", target, input_shapes={"x": (1, 4096)})) == {"float32"}


@pytest.mark.parametrize(
    "given",
    [
        {"x": [4, 6, WIDTH]},
        {"x:0": np.array([4, 6, WIDTH])},
        f"x:4,6,{WIDTH}",
        f" x:0: [4, 6, {WIDTH}] ;",
        f"x:4x6x{WIDTH}",
        f'{{"x": [4, 6, {WIDTH}]}}',
    ],
)
def test_one_inputs_shape_also_gives_the_others_their_batch(given, tmp_path):
    w = weights()
    outputs = [tf.tensordot(feed(None, None, WIDTH), w, 1), feed(None, WIDTH, name="other") @ w]
    result = rewrite(outputs, input_shapes=given)
    assert rows(result) == [4, 24]
    assert f"x [4, 6, {WIDTH}], other [4, {WIDTH}]" in str(result.plan)
    result.plan.save(tmp_path / "plan.json")
    assert castwise.Plan.load(tmp_path / "plan.json") == result.plan


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"input": [1, 8]}, ValueError, "names 'input', which is not an input.*'inputs'"),
        ({"zzz": [1, 8]}, ValueError, "sizes are open in inputs"),
        ({"inputs": [1, 9]}, ValueError, r"gives 'inputs' \[1, 9\], but its shape is \[None, 8\]"),
        ({"inputs": [8]}, ValueError, "but its shape is"),
        ({"inputs": [None, 8]}, ValueError, "sizes from 1"),
        ({"inputs": 8}, ValueError, "sizes from 1"),
        ("inputs:-1,8", ValueError, "sizes from 1"),
        ("inputs=1,8", ValueError, "cannot read input_shapes"),
        ("inputs:1,8;inputs:2,8", ValueError, "twice"),
        ([1, 8], TypeError, "must map names to shapes"),
    ],
)
def test_input_shapes_that_do_not_fit_are_named(given, error, message):
    with pytest.raises(error, match=message):
        rewrite(feed(None, 8, name="inputs") @ tf.ones([8, 8]), input_shapes=given)


def test_a_session_plans_for_the_given_shapes_but_runs_any(caplog):
    x = feed(None, WIDTH)
    shapes = {"x": [4, WIDTH], "elsewhere": [4]}
    ran = graphs.run_mixed(x @ weights(), {x: np.ones((9, WIDTH))}, input_shapes=shapes)
    assert ran.values.shape == (9, WIDTH)
    assert [op.flops for op in castwise.plans()[-1].matrix_ops] == [4 * ROW]
    assert "names 'elsewhere', which is not an input" in caplog.text


def test_a_guess_that_the_graph_rejects_does_no_harm():
    x = feed(None, 3)
    y = tf.reshape(x, [-1, 7]) @ tf.ones([7, 2])
    assert graphs.run_mixed(y, {x: np.ones((7, 3))}).values.tolist() == [[7, 7]] * 3
    assert castwise.plans()[-1].flops_lowered == 1
