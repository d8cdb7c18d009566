"""Structures that mixed-precision passes get wrong. Each must run, lowered, and match float32."""

import hazard_graphs
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import function as legacy_function
from tensorflow.python.ops import control_flow_util, list_ops

import castwise
from support import TF1, graphs, needs_tf2, v1


@pytest.fixture
def p():
    with tf.Graph().as_default():
        yield hazard_graphs.Parts()


@pytest.fixture(params=["v1", "v2"])
def control_flow(request, monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", request.param == "v2")


def weights(p, resource=True):
    return v1.Variable(p.random.randn(8, 8) / 8**0.5, dtype=tf.float32, use_resource=resource)


def check(fetches, p, steps=1, in_functions=False):
    reference = graphs.run(fetches, p.feeds, steps=steps).values
    for dtype, tolerance in (("bfloat16", 0.03), ("float16", 0.005)):
        mixed = graphs.run_mixed(fetches, p.feeds, dtype, steps)
        assert 1e-6 < hazard_graphs.error(mixed.values, reference) < tolerance, dtype
        assert in_functions or set(graphs.matrix_types(mixed.nodes)) == {dtype}
    return mixed


def repeat(count, body, *state):
    return tf.while_loop(lambda i, *_: i < count, lambda i, *s: (i + 1, *body(i, *s)), (0, *state))[1:]


@pytest.mark.parametrize("resource", [True, False])
def test_nested_loops_and_branches_with_gradients(p, control_flow, resource):
    if not resource and control_flow_util.ENABLE_CONTROL_FLOW_V2:
        pytest.skip("functional loops cannot capture reference variables")
    if resource and TF1 and not control_flow_util.ENABLE_CONTROL_FLOW_V2:
        pytest.skip("1.15 cannot differentiate this graph")
    w, u = weights(p, resource), weights(p, resource)

    def inner(j, h):
        return [tf.cond(tf.equal(j, 0), lambda: tf.tanh(tf.matmul(h, w)), lambda: tf.matmul(h, u) * 0.5 + h)]

    (y,) = repeat(2, lambda i, h: repeat(2, inner, h), p.x)
    check([y, tf.gradients(tf.reduce_sum(y * y), [w, u, p.x])], p)


def test_tensor_array_with_gradients(p, control_flow):
    w = weights(p)

    def step(i, h, array):
        h = tf.tanh(tf.matmul(h, w))
        return h, array.write(i, h)

    y = repeat(3, step, p.x, tf.TensorArray(tf.float32, 3, element_shape=[8, 8]))[1].stack()
    check([y, tf.gradients(tf.reduce_sum(y * y), w)], p)


def test_tensor_list_across_a_function_boundary(p):
    w = weights(p)
    push = tf.function(lambda items, x: list_ops.tensor_list_push_back(items, tf.matmul(x, w)))
    items = push(push(list_ops.empty_tensor_list([8, 8], tf.float32), p.x), -p.x)
    check(p.mm(list_ops.tensor_list_pop_back(items, tf.float32)[1]), p)


def test_a_product_that_goes_straight_to_the_next_iteration(p, control_flow):
    w = weights(p)
    check(repeat(3, lambda i, h: [tf.matmul(h, w)], p.x), p)


def test_a_loop_whose_product_has_only_invariant_inputs_ends(p, control_flow):
    w, u = weights(p), weights(p)
    check(repeat(3, lambda i, h: [tf.matmul(tf.transpose(u), w)], p.x), p)


def test_weights_are_cast_once_before_a_loop(p, control_flow):
    w = weights(p)
    (y,) = repeat(5, lambda i, h: [tf.tanh(tf.matmul(h, w))], p.x)
    nodes = {node.name: node for node in check(y, p).nodes}
    source = nodes[next(node for node in nodes.values() if "MatMul" in node.op).input[1]]
    while source.op == "Identity":
        source = nodes[source.input[0]]
    assert source.op == "Enter" and source.attr["is_constant"].b
    assert nodes[source.input[0]].op in ("Cast", "CastwiseRound")


@pytest.mark.parametrize("resource", [True, False])
def test_training_inside_a_loop(p, resource, monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
    w = weights(p, resource)
    target = p.feed(p.random.randn(8, 8))

    def step(i):
        with tf.control_dependencies([i]):
            residual = tf.matmul(tf.identity(p.x), w) - target
            update = v1.assign_sub(w, 0.03 * tf.matmul(p.x, residual, transpose_a=True))
        with tf.control_dependencies([update]):
            return i + 1

    done = tf.while_loop(lambda i: i < 30, step, [0], parallel_iterations=1)
    with tf.control_dependencies(tf.nest.flatten(done)):
        trained = w.read_value() + 0
    check(trained, p)


def test_a_read_ordered_after_a_write(p):
    w = weights(p, resource=False)
    before = tf.matmul(p.x, w)
    with tf.control_dependencies([before]):
        write = v1.assign_add(w, tf.ones([8, 8]))
    with tf.control_dependencies([write]):
        after = tf.matmul(p.x, w, transpose_a=True)
    check([before, after], p)


def test_convolution_batch_norm_and_pooling_with_gradients(p):
    kernels = [
        tf.convert_to_tensor(tf.Variable(p.random.randn(3, 3, 4, 4) / 6, dtype=tf.float32)) for _ in "ab"
    ]
    h = tf.nn.conv2d(p.feed(p.random.randn(4, 6, 6, 4)), kernels[0], 1, "SAME")
    h, _, variance = v1.nn.fused_batch_norm(h, p.held(np.ones(4)), p.held(np.zeros(4)))
    y = tf.nn.conv2d(tf.tanh(h), kernels[1], 1, "SAME")
    nodes = check([y, variance, tf.gradients(tf.reduce_sum(y * y), kernels)], p).nodes
    for node in nodes:
        if "FusedBatchNormV3" in node.op:
            assert graphs.type_of(node, "U") == "float32"


def test_list_inputs_and_several_outputs(p):
    left, right = tf.split(p.mm(p.x), 2, axis=1)
    rows = tf.unstack(tf.concat([right, tf.nn.relu(left)], axis=1))
    check([p.mm(tf.add_n([tf.stack(rows[::-1]), p.mm(p.x)])), rows[3], left], p)


@pytest.mark.parametrize("inlined", [True, False])
def test_function_calls(p, inlined):
    @legacy_function.Defun(tf.float32, tf.float32, noinline=not inlined)
    def layer(x, w):
        return tf.tanh(tf.matmul(x, w))

    check(layer(layer(p.x, weights(p)), weights(p)), p, in_functions=True)


def test_custom_gradient(p):
    @tf.custom_gradient
    def reversed_gradient(h):
        return tf.identity(h), lambda dy: -3 * dy

    check(p.gradients(p.mm(reversed_gradient(p.mm(p.x)))), p)


@needs_tf2
def test_recompute_grad(p):
    block = tf.recompute_grad(lambda x, w: tf.tanh(tf.matmul(x, w)))
    w = tf.convert_to_tensor(weights(p))
    check(tf.gradients(tf.reduce_sum(p.mm(block(p.x, w)) ** 2), w), p)


def test_py_func_sees_float32(p):
    seen = []
    h = v1.py_func(lambda a: seen.append(a.dtype) or a, [p.mm(p.x)], tf.float32)
    check(p.mm(tf.reshape(h, [8, 8])), p)
    assert set(seen) == {np.dtype("float32")}


def test_tf_data_functions_are_left_alone(p):
    data = v1.data.Dataset.from_tensors(p.random.randn(8, 8).astype("f")).map(lambda a: tf.matmul(a, a))
    item = v1.data.make_one_shot_iterator(data.repeat().prefetch(1)).get_next()
    fetches = [item, p.mm(item)]
    (exact, product), (mixed_item, mixed_product) = (
        graphs.run(fetches).values,
        graphs.run_mixed(fetches).values,
    )
    assert np.array_equal(mixed_item, exact)
    assert not np.array_equal(mixed_product, product)


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: tf.einsum("bij,bkj->bik", a, b),
        lambda a, b: tf.raw_ops.BatchMatMul(x=a, y=b),
        lambda a, b: tf.raw_ops.BatchMatMulV2(x=a, y=b),
        pytest.param(lambda a, b: tf.raw_ops.BatchMatMulV3(x=a, y=b, Tout=tf.float32), marks=needs_tf2),
        lambda a, b: tf.nn.depthwise_conv2d(a[None], tf.reshape(b, [2, 2, 8, 4]), [1] * 4, "SAME"),
        lambda a, b: tf.nn.conv3d(a[None, None], tf.reshape(b, [1, 2, 2, 8, 4]), [1] * 5, "SAME"),
        lambda a, b: tf.nn.conv2d_transpose(a[None], tf.reshape(b, [2, 2, 4, 8]), [1, 2, 8, 4], 1),
    ],
)
def test_matrix_ops_that_lists_forget(p, product):
    check(product(p.feed(p.random.randn(2, 8, 8)), p.feed(p.random.randn(2, 8, 8))), p)


def test_ops_that_the_remapper_has_fused(p):
    dense = tf.nn.relu(tf.nn.bias_add(p.mm(p.x), p.held(p.random.randn(8))))
    image = tf.nn.conv2d(tf.reshape(dense, [1, 4, 4, 4]), p.held(p.random.randn(3, 3, 4, 4)), 1, "SAME")
    y = tf.identity(tf.nn.elu(tf.nn.bias_add(image, p.held(p.random.randn(4)))))
    assert any("Fused" in node.op for node in graphs.run(y, p.feeds).nodes)
    check(y, p)


def test_a_tensor_fed_or_fetched_mid_graph(p):
    first = p.mm(p.x)
    fed = tf.nn.relu(p.mm(first))
    third = p.mm(fed)
    p.feeds[fed] = p.random.randn(8, 8)
    values = check([first, third, p.mm(third)], p).values
    assert {value.dtype for value in values} == {np.dtype("float32")}


def test_a_fed_constant_is_neither_converted_nor_believed(p):
    constant = tf.constant(1e9, shape=[8, 8])
    p.feeds[constant] = p.random.randn(8, 8)
    check(p.mm(constant), p)


def test_parts_that_are_not_float32_stay_as_they_are(p):
    wide = tf.matmul(*[tf.cast(p.x, tf.float64)] * 2)
    narrow = tf.tanh(tf.cast(p.x, tf.float16))
    fetches = [wide, narrow, p.mm(tf.cast(wide, tf.float32)), p.mm(tf.cast(narrow, tf.float32))]
    reference, mixed = graphs.run(fetches, p.feeds).values, graphs.run_mixed(fetches, p.feeds).values
    assert all(np.array_equal(a, b) for a, b in zip(mixed[:2], reference))
    assert 0 < hazard_graphs.error(mixed[2:], reference[2:]) < 0.005


def test_colocation_and_several_devices(p):
    with tf.device("/cpu:1"):
        h = p.mm(p.x)
    with v1.colocate_with(h):
        y = p.mm(tf.nn.relu(h))
    fetches = [h, p.mm(y)]
    config = v1.ConfigProto(device_count={"CPU": 2})
    reference = graphs.run(fetches, p.feeds, config).values
    mixed = graphs.run_mixed(fetches, p.feeds, base=config)
    assert 0 < hazard_graphs.error(mixed.values, reference) < 0.005
    assert next(node for node in mixed.nodes if node.name == y.op.name).device.endswith("CPU:1")


def test_names_that_collide_with_those_of_new_nodes(p):
    x = tf.sin(p.x, name="x")
    y = tf.matmul(x, weights(p), name="y")
    taken = ["x/castwise_float16", "x/castwise_float32", "x/castwise_round_float16", "y/castwise"]
    check([y, [tf.add(p.x, float(i), name=name) for i, name in enumerate(taken, 1)]], p)


def test_a_seeded_dropout_mask_is_the_same(p):
    dropped = v1.nn.dropout(tf.sigmoid(p.mm(p.x)), rate=0.5, seed=7)
    fetches = [tf.equal(dropped, 0), p.mm(dropped)]
    reference = graphs.run(fetches, p.feeds).values
    for dtype in graphs.MODE:
        assert np.array_equal(graphs.run_mixed(fetches, p.feeds, dtype).values[0], reference[0])
    check(fetches[1], p)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("resource", [True, False])
def test_moving_statistics_survive_an_overflow(p, fused, resource):
    h = tf.reshape(p.mm(p.x), [8, 1, 1, 8])
    statistics = (
        v1.nn.fused_batch_norm(h, tf.ones([8]), tf.zeros([8]))[1:] if fused else tf.nn.moments(h, [0, 1, 2])
    )
    mean, variance = (v1.Variable(tf.ones([8]), use_resource=resource) for _ in "mv")
    updates = [
        mean.assign_sub((mean - statistics[0]) * 0.1),
        variance.assign(variance * 0.9 + statistics[1] * 0.1),
    ]
    check(updates, p)
    overflowing = {p.x: np.full((8, 8), 1e6)}
    assert not np.isfinite(graphs.run_mixed(h, overflowing).values).any()
    assert np.array_equal(graphs.run_mixed(updates, overflowing).values, np.ones((2, 8)))


@pytest.mark.skipif(TF1, reason="1.15 has no Case op that lowers")
def test_switch_case(p, control_flow):
    w = weights(p)
    branches = [lambda: p.x, lambda: tf.matmul(p.x, w), lambda: tf.matmul(w, p.x)]
    y = tf.switch_case(p.feed(1, tf.int32), branches)
    check([y, tf.gradients(tf.reduce_sum(y * y), w)], p)


def test_keep_dtype_scope_holds_through_fusion_loops_and_gradients(p, control_flow):
    w, bias = weights(p), p.held(p.random.randn(8))
    unfed = v1.placeholder(tf.float32, [8, 8])
    with castwise.keep_dtype_scope():
        kept = tf.nn.relu(tf.nn.bias_add(tf.matmul(p.x, w), bias))
        (looped,) = repeat(2, lambda i, h: [tf.matmul(h, w)], p.x)
        tf.matmul(unfed, w)
    assert kept.op.get_attr("_keep_dtype") == 1
    fetches = [kept + 0.5, looped, tf.gradients(tf.reduce_sum(kept * kept), w)[0], p.mm(kept)]
    reference, mixed = graphs.run(fetches, p.feeds).values, graphs.run_mixed(fetches, p.feeds).values
    assert hazard_graphs.error(mixed[:3], reference[:3]) < 1e-6 < hazard_graphs.error(mixed[3], reference[3])
