"""Matrix ops with 16-bit operands whose result is float32, and never rounded."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.graph import precision
from support import graphs, needs_tf2, v1

RANDOM = np.random.RandomState(0)
BF16 = graphs.MODE["bfloat16"]
UNROUNDED = {"compute": "allow", "results": "float32"}
ASKED = {
    "the mode": {"precision_mode": "cube_fp16in_fp32out"},
    "a rule": {"precision_mode": "allow_mix_precision", "policy": {"nodes": {"product": UNROUNDED}}},
}
PRODUCTS = {
    "matmul": (lambda x, w: tf.matmul(x, w, transpose_b=True, name="product"), (4, 256), (6, 256)),
    "batched": (lambda x, w: tf.matmul(x, w, transpose_a=True, name="product"), (2, 256, 4), (2, 256, 6)),
    "convolution": (
        lambda x, w: tf.nn.conv2d(x, w, 1, "SAME", name="product"),
        (1, 2, 2, 256),
        (1, 1, 256, 6),
    ),
}


def rounded(x, dtype="float16"):
    return precision.from_bits(precision.to_bits(x, dtype), dtype)


def operands(*shapes):
    """Their products add up to far more than float16 holds."""
    return [RANDOM.uniform(30, 34, shape).astype("f") for shape in shapes]


@pytest.mark.parametrize("fetched", [True, False])
@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("way", ASKED)
def test_the_operands_are_rounded_and_the_result_is_not(way, kind, fetched):
    product, *shapes = PRODUCTS[kind]
    values = operands(*shapes)
    with tf.Graph().as_default() as graph:
        given = [v1.placeholder(tf.float32, shape) for shape in shapes]
        result = product(*given) if fetched else -product(*given)
        wanted, exact = (
            graphs.run(result, dict(zip(given, x))).values for x in (map(rounded, values), values)
        )
        got = graphs.run(result, dict(zip(given, values)), castwise.session_config(**ASKED[way])).values
    np.testing.assert_allclose(got, wanted, rtol=2e-6)
    assert not np.allclose(got, exact, rtol=2e-6)
    for target in ("cpu-bf16", "gpu-8.0"):
        mixed, plan = castwise.rewrite(graph.as_graph_def(), [result], target=target, **ASKED[way])
        got = graphs.run_graph_def(mixed, result.name, {x.name: value for x, value in zip(given, values)})
        np.testing.assert_allclose(got, wanted, rtol=2e-6)
        assert "around the float32 kernel" in plan["product"].detail
        assert castwise.apply_plan(graph.as_graph_def(), plan) == mixed
        assert castwise.rewrite(mixed, [result], target=target, **ASKED[way]).graph_def == mixed


def compiled(function, *arguments, **options):
    """Its result, and the result and operand types of the products that XLA was given."""
    mixed = castwise.function(function, jit_compile=True, **options)
    result = mixed(*arguments)
    nodes = mixed.get_concrete_function(*arguments).function_def.node_def
    types = [(graphs.type_of(n, "Ta"), graphs.type_of(n, "Tout")) for n in nodes if n.op == "BatchMatMulV3"]
    return result.numpy(), types


@needs_tf2
@pytest.mark.parametrize(
    ("equation", "shapes", "is_mixed"),
    [
        ("btd,vd->btv", [(2, 3, 256), (5, 256)], True),
        ("...d,dv->...v", [(3, 256), (256, 5)], False),
        ("...td,dv->...tv", [(2, 3, 256), (256, 5)], True),
        ("bdi,bdj->bij", [(2, 256, 3), (2, 256, 3)], True),
        ("id,jd->ji", [(3, 256), (3, 256)], False),
    ],
)
def test_xla_gets_a_mixed_kernel_where_the_op_has_that_form(equation, shapes, is_mixed):
    x, w = operands(*shapes)
    got, types = compiled(lambda x, w: tf.einsum(equation, x, w), x, w, **ASKED["the mode"])
    assert types == [("float16", "float32")] * is_mixed
    # XLA may drop a rounding there and back.
    np.testing.assert_allclose(
        got, np.einsum(equation, rounded(x), rounded(w)), rtol=2e-6 if is_mixed else 1e-3
    )


@needs_tf2
@pytest.mark.parametrize(
    "reader", [tf.identity, tf.nn.softmax, lambda logits: tf.one_hot(tf.argmax(logits, 1), 512)]
)
def test_compiled_logits_keep_their_order(reader):
    table, hidden = RANDOM.normal(0, 0.1, (512, 64)).astype("f"), RANDOM.randn(256, 64).astype("f")
    table[:, 0], hidden[:, 0] = -1, 70
    table, layer = tf.Variable(table), tf.Variable(np.eye(64, dtype="f"))

    def model(x):
        return reader(tf.matmul(x @ layer, table, transpose_b=True) * 0.5)

    got, types = compiled(model, hidden, precision_mode=BF16)
    assert types == [("bfloat16", "float32")]
    assert np.mean(got.argmax(1) == model(hidden).numpy().argmax(1)) > 0.97


@needs_tf2
def test_the_scores_of_attention_are_no_logits():
    x = RANDOM.randn(8, 8).astype("f")
    assert len(compiled(lambda q, k, v: tf.nn.softmax(q @ k) @ v, x, x, x, precision_mode=BF16)[1]) == 1


@needs_tf2
def test_a_saved_compiled_function_can_still_be_differentiated(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(RANDOM.randn(8, 8).astype("f"))
    module.f = castwise.function(lambda x: x @ module.w, precision_mode=BF16, jit_compile=True)
    module.f(tf.ones([4, 8]))
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    with tf.GradientTape() as tape:
        y = loaded.f(tf.ones([4, 8]))
    np.testing.assert_array_equal(tape.gradient(y, loaded.w), np.full((8, 8), 4))
