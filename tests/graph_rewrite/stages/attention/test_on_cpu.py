"""Attention on a CPU, proven from the graph that ran and from its numbers."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import castwise
from castwise.ops import loader
from support import TF1, attention, graphs, needs_tf2, v1
from support.attention import SCALE, assert_near, scores, where


@pytest.fixture(autouse=True)
def _graph():
    with tf.Graph().as_default():
        yield


def build(form, data, open_axes=(), scale=lambda dy: dy):
    def placeholder(array):
        shape = [None if axis in open_axes else size for axis, size in enumerate(array.shape)]
        return v1.placeholder(tf.as_dtype(array.dtype), shape)

    q, k, v, dy, kept = inputs = list(map(placeholder, data))
    out = form(q, k, v, kept)
    return [out, *tf.gradients(out, [q, k, v], scale(dy))], dict(zip(inputs, data))


def loss_scaled(dy):
    return dy * graphs.loss_scale()


def own_ops(ran):
    return sorted(node.op for node in ran.nodes if "Attention" in node.op or "Softmax" in node.op)


def assert_fused(fetches, feeds, dtype="bfloat16", tolerance=0.01):
    ran = graphs.run_mixed(fetches, feeds, dtype)
    assert own_ops(ran) == ["CastwiseAttention", "CastwiseAttentionGrad"][: len(fetches)], castwise.plans()[
        -1
    ].notes
    assert_near(ran.values, graphs.run(fetches, feeds).values, tolerance)
    return ran


@pytest.mark.parametrize("name", attention.FORMS)
@pytest.mark.parametrize("open_axes", [(), (0,), (0, 2)])
def test_each_form_is_fused_and_keeps_its_numbers(name, open_axes):
    if TF1 and name in attention.BY_EINSUM:
        pytest.skip("1.15 spells an einsum as reshapes")
    ran = assert_fused(*build(attention.FORMS[name][0], attention.given(), open_axes))
    assert not [node.name for node in ran.nodes if "MatMul" in node.op or node.op == "Einsum"]
    assert [edit.kind for edit in castwise.plans()[-1].edits].count("attention") == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512"])
def test_long_ragged_cross_attention(monkeypatch, isa, dtype):
    monkeypatch.setenv("CASTWISE_CPU_ISA", isa)
    data = attention.given(queries=531, keys=147, width=21, batch=1)
    assert_fused(*build(attention.FORMS["selected"][0], data, scale=loss_scaled), dtype)


def test_float16_gradients_without_a_loss_scale_are_not_fused():
    fetches, feeds = build(attention.FORMS["added"][0], attention.given(), scale=lambda dy: dy * 1e-9)
    ran = graphs.run_mixed(fetches, feeds)
    assert "CastwiseAttention" not in own_ops(ran) and "LossScaleOptimizer" in str(castwise.plans()[-1])
    assert_near(ran.values, graphs.run(fetches, feeds).values)


def test_inference_and_a_gradient_of_only_some_operands():
    fetches, feeds = build(attention.FORMS["added"][0], attention.given())
    assert_fused(fetches[:1], feeds)
    for gradient in fetches[1:]:
        assert_fused([fetches[0], gradient], feeds)


def test_a_mask_with_a_larger_batch_than_the_scores():
    data = attention.given()
    data = data._replace(q=data.q[:1], k=data.k[:1], v=data.v[:1])
    assert_fused(*build(attention.FORMS["added"][0], data, open_axes=(0,)))


def test_inf_and_nan_arrive_where_they_do_in_float32():
    data = attention.given()
    data.q[1, 1, 2, 0] = np.inf
    fetches, feeds = build(attention.masked(lambda s, q, k, kept: where(kept, s, -np.inf)), data)
    ours, theirs = graphs.run_mixed(fetches, feeds, "bfloat16").values, graphs.run(fetches, feeds).values
    assert np.isnan(theirs[0][0, :, -1]).all() and np.array_equal(
        np.isfinite(ours[0]), np.isfinite(theirs[0])
    )
    assert [np.isfinite(each).all() for each in ours] == [False] * 4


def test_in_a_loop_and_in_a_branch_with_an_assertion():
    data, form = attention.given(), attention.FORMS["selected"][0]
    inputs = [v1.placeholder(tf.as_dtype(array.dtype), array.shape) for array in data]
    (q, k, v, _, kept), feeds = inputs, dict(zip(inputs, data))
    looped = tf.while_loop(lambda h: True, lambda h: form(h, k, v, kept), [q], maximum_iterations=2)
    assert_fused([tf.identity(tf.nest.flatten(looped)[0])], feeds)

    def checked():
        logits = scores(q, k) * SCALE
        with tf.control_dependencies([tf.Assert(k[0, 0, 0, 0] < 100, ["keys are too large"])]):
            weights = tf.nn.softmax(logits)
        return weights @ v

    out = tf.cond(q[0, 0, 0, 0] > 0, checked, lambda: q)
    assert_fused([out], feeds)
    assert np.array_equal(graphs.run_mixed(out, {**feeds, q: -data.q}, "bfloat16").values, -data.q)
    with pytest.raises(tf.errors.InvalidArgumentError, match="keys are too large"):
        graphs.run_mixed(out, {**feeds, k: data.k + 200}, "bfloat16")


@pytest.mark.parametrize("open_axes", [(), (0, 2)])
def test_dropout_keeps_the_mask_of_its_seed(open_axes):
    def form(q, k, v, kept):
        return tf.nn.dropout(tf.nn.softmax(scores(q, k) * SCALE), rate=0.2, seed=1) @ v

    assert_fused(*build(form, attention.given(), open_axes))


CAUSAL = {
    "selected": lambda s, kept: where(kept, s, -1e9),
    "added": lambda s, kept: s + (1 - tf.cast(kept, tf.float32)) * -1e9,
    "multiplied": lambda s, kept: s * tf.cast(kept, tf.float32) - 1e4 * (1 - tf.cast(kept, tf.float32)),
    "weak": lambda s, kept: where(kept, s, -1.0),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_keys_that_a_causal_mask_hides_are_skipped_without_a_trace(name):
    """One row is masked as a whole, and so weighs every key."""
    kept = np.tri(203, dtype=bool) & (np.arange(203) != 70)[:, None]
    data = attention.given(queries=203, keys=203, batch=1)

    def form(q, k, v, _):
        return tf.nn.softmax(CAUSAL[name](scores(q, k) * SCALE, tf.constant(kept))) @ v

    assert_fused(*build(form, data))
    data.v[0, 0, -1, 0] = np.nan
    fetches, feeds = build(form, data)
    ours, theirs = graphs.run_mixed(fetches[0], feeds, "bfloat16"), graphs.run(fetches[0], feeds)
    np.testing.assert_array_equal(np.isnan(ours.values), np.isnan(theirs.values))


def test_queries_that_are_scaled_after_their_transposition_are_read_in_place():
    inputs = [v1.placeholder(tf.float32, [3, 20, 2, 16]) for _ in range(3)]
    q, k, v = (tf.transpose(tf.tanh(x @ tf.eye(16)), [0, 2, 1, 3]) for x in inputs)
    out = tf.transpose(tf.nn.softmax(scores(q * 0.25, k)) @ v, [0, 2, 1, 3])
    feeds = {x: np.random.RandomState(i).randn(*x.shape.as_list()) for i, x in enumerate(inputs)}
    ran = graphs.run_mixed(tf.abs(out), feeds, "bfloat16", target="cpu-bf16")
    assert_near([ran.values], [graphs.run(tf.abs(out), feeds).values])
    assert TF1 or not any("Transpose" in node.op for node in ran.nodes)


def second_reader(q, k, v, kept):
    weights = tf.nn.softmax(scores(q, k) * SCALE)
    return weights @ v + tf.reduce_sum(tf.square(weights), -1, keepdims=True)


def learned_bias(q, k, v, kept):
    return tf.nn.softmax(scores(q, k) * SCALE + tf.reduce_sum(v, -1)[:, :, None] * 0.1) @ v


def in_scope(q, k, v, kept):
    with castwise.keep_dtype_scope():
        logits = scores(q, k)
    return tf.nn.softmax(logits * SCALE) @ v


NEAR_MISSES = {
    "over the queries": (lambda q, k, v, _: tf.nn.softmax(scores(q, k) * SCALE, -2) @ v, "not over the keys"),
    "over the heads": (lambda q, k, v, _: tf.nn.softmax(scores(q, k) * SCALE, 1) @ v, "not over the keys"),
    "capped": (attention.masked(lambda s, *_: tf.tanh(s)), "neither a scale nor a mask"),
    "a second reader": (second_reader, "something else reads"),
    "a learned bias": (learned_bias, "needs a gradient"),
    "in a scope": (in_scope, "has decided the type"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_its_reason(name):
    form, reason = NEAR_MISSES[name]
    fetches, feeds = build(form, attention.given())
    ran = graphs.run_mixed(fetches, feeds, "bfloat16")
    assert not any("Attention" in op for op in own_ops(ran))
    assert reason in str(castwise.plans()[-1])
    assert_near(ran.values, graphs.run(fetches, feeds).values, 0.02)


def test_fetched_probabilities_the_switch_and_a_graph_for_export():
    q, k, v = inputs = [v1.placeholder(tf.float32, [3, 2, 20, 16]) for _ in range(3)]
    weights = tf.nn.softmax(scores(q, k))
    out, feeds = tf.identity(weights @ v), dict(zip(inputs, attention.given()))
    assert "CastwiseAttention" not in own_ops(graphs.run_mixed([out, weights], feeds, "bfloat16"))
    assert "CastwiseAttention" not in own_ops(graphs.run_mixed(out, feeds, skip_stages=["attention"]))
    result = castwise.rewrite(out.graph.as_graph_def(), [out], "allow_mix_precision_bf16")
    assert b"Castwise" not in result.graph_def.SerializeToString() and "may be exported" in str(result.plan)


@needs_tf2
def test_a_transposed_operand_that_is_fed():
    data = attention.given()
    q = tf.transpose(v1.placeholder(tf.float32, [3, 20, 2, 16]), [0, 2, 1, 3])
    assert_fused(
        [tf.identity(attention.FORMS["plain"][0](q, *map(tf.constant, data[1:3]), None))], {q: data.q}
    )


def test_a_classifier_gets_no_note():
    x, w = v1.placeholder(tf.float32, [4, 8]), v1.Variable(tf.ones([8, 8]))
    graphs.run_mixed(tf.gradients(tf.math.log(tf.nn.softmax(x @ w)), w), {x: np.ones((4, 8))})
    assert not castwise.plans()[-1].notes


def test_the_kernel_names_shapes_that_do_not_fit():
    q, k = tf.ones([2, 3, 4]), tf.ones([2, 5, 3])
    out = loader.fusion().castwise_attention(q, k, k, [], steps=[], phases=[], operands=[], constants=[])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"do not fit: \[2,3,4\] \[2,5,3\]"):
        graphs.run(out)


STEPS = {
    "times": lambda s, kept: 0.7 * s,
    "over": lambda s, kept: s / 1.5,
    "plus": lambda s, kept: s + 0.5 * attention.as_float(kept),
    "minus": lambda s, kept: s - 1e9 * attention.as_float(~kept[:, :, :1]),
    "keep": lambda s, kept: where(kept, s, -1e9),
    "drop": lambda s, kept: where(~kept[0, 0], -30.0, s),
}
# The axes of the batch along which the keys and the values are shared.
SHARED = [(), (), (1,), (0,), (0, 1)]


@pytest.mark.parametrize("dtype", graphs.MODE)
@pytest.mark.parametrize("length", [13, 32, 100])
def test_a_nan_in_a_masked_key_stays_out(length, dtype):
    data = attention.with_a_masked_nan(attention.given(length, length))
    fetches, feeds = build(attention.FORMS["infinite, and zeroed again"][0], data, scale=loss_scaled)
    ran = graphs.run_mixed(fetches, feeds, dtype)
    assert own_ops(ran) == ["CastwiseAttention", "CastwiseAttentionGrad"]
    attention.assert_near_where_finite(ran.values, graphs.run(fetches, feeds).values)


@needs_tf2
@pytest.mark.parametrize(("heads", "queries"), [(16, 256), (256, 16)])
def test_heads_that_share_keys_take_less_memory_than_their_scores(heads, queries):
    q, k, v = inputs = [
        v1.placeholder(tf.float32, each) for each in ([1, queries, heads, 32], *[[1, 512, 32]] * 2)
    ]
    out = tf.einsum("bhqk,bkd->bqhd", tf.nn.softmax(tf.einsum("bqhd,bkd->bhqk", q, k) / 6), v)
    fetches = [out, *tf.gradients(out, inputs, q)]
    feeds = {each: np.random.RandomState(0).randn(*each.shape) for each in inputs}
    assert_fused(fetches, feeds)
    metadata = v1.RunMetadata()
    with v1.Session(config=castwise.session_config(graphs.MODE["bfloat16"])) as session:
        session.run(fetches, feeds, v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), metadata)
    nodes = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
    used = [each.peak_bytes for node in nodes if "AttentionGrad" in node.node_name for each in node.memory]
    assert 0 < sum(used) < 4 * heads * queries * 512


@pytest.mark.slow
@needs_tf2
def test_a_jacobian_is_lowered_without_this_stage():
    x, w = v1.placeholder(tf.float32, [None, None, 16]), tf.constant(attention.given().q[0, 0, :16] / 4)
    with tf.GradientTape() as tape:
        tape.watch(w)
        y = tf.reduce_sum(tf.nn.softmax(scores(tf.einsum("btd,de->bte", x, w), x) / 4) @ x, [0, 1])[:3]
    jacobian, feeds = tape.jacobian(y, w), {x: attention.given().k[:, 0]}
    ran = graphs.run_mixed(jacobian, feeds, "bfloat16")
    assert set(graphs.matrix_types(ran.nodes)) == {"bfloat16"} and "CastwiseAttention" not in own_ops(ran)
    assert_near([ran.values], [graphs.run(jacobian, feeds).values], 0.05)


@pytest.mark.slow
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    orders=st.lists(st.permutations(range(4)), min_size=4, max_size=4),
    steps=st.lists(st.sampled_from(sorted(STEPS)), max_size=3),
    scaled=st.integers(0, 2),
    swaps=st.tuples(st.booleans(), st.booleans()),
    sizes=st.tuples(st.integers(2, 70), st.integers(4, 70), st.integers(2, 40)),
    open_axes=st.sampled_from([(), (0,), (0, 2)]),
    is_infinite=st.booleans(),
    shared=st.sampled_from(SHARED),
)
def test_random_forms(orders, steps, scaled, swaps, sizes, open_axes, is_infinite, shared):
    def product(left, right, terms, orders, swap):
        """An einsum with its operands' axes in any order; on 1.15, the transposed BatchMatMul."""
        if TF1:
            flips = terms[1][-1] == terms[0][-1]
            if swap:
                return tf.linalg.matrix_transpose(tf.matmul(right, left, not flips, True))
            return tf.matmul(left, right, transpose_b=flips)
        kept = [axis for axis in range(4) if axis not in shared]
        right = tf.squeeze(right, shared) if shared else right
        places = [kept.index(axis) for axis in orders[1] if axis in kept]
        pairs = [
            (tf.transpose(left, orders[0]), "".join(terms[0][axis] for axis in orders[0])),
            (tf.transpose(right, places), "".join(terms[1][axis] for axis in orders[1] if axis in kept)),
        ][:: -1 if swap else 1]
        return tf.einsum(f"{pairs[0][1]},{pairs[1][1]}->{terms[2]}", pairs[0][0], pairs[1][0])

    def form(q, k, v, kept):
        k, v = (x[tuple(slice(1 if axis in shared else None) for axis in range(2))] for x in (k, v))
        factors = [sizes[2] ** -0.5 if place == scaled else 1.0 for place in range(3)]
        logits = product(q * factors[0], k * factors[1], ("bhqd", "bhkd", "bhqk"), orders, swaps[0])
        logits = functools.reduce(lambda s, name: STEPS[name](s, kept), steps, logits * factors[2])
        weights = (
            where(kept, tf.nn.softmax(where(kept, logits, -np.inf)), 0.0)
            if is_infinite
            else tf.nn.softmax(logits)
        )
        return product(weights, v, ("bhqk", "bhkd", "bhqd"), orders[2:], swaps[1])

    with tf.Graph().as_default():
        assert_fused(*build(form, attention.given(*sizes), open_axes))
    json.loads(castwise.plans()[-1].to_json(), parse_constant=pytest.fail)
