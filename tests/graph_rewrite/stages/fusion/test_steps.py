"""Each op's spelling against TensorFlow's own kernel, on ordinary and special values, and on bad shapes."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from castwise.graph_rewrite.stages.fusion import steps
from support import RELEASE, TF1, fusing, since, v1

pytestmark = pytest.mark.usefixtures("everything_is_large")
raw = tf.raw_ops

VALUES = (
    np.nan,
    np.inf,
    -np.inf,
    0.0,
    6.0,
    -200.0,
    300.0,
    1e-3,
    0.37,
    -0.81,
    1.0,
    2.7,
    -3.3,
    7.5,
    1e30,
    -1e30,
)
A, B = np.array(list(itertools.product(VALUES, VALUES)), np.float32).T
OPS_BY_ARGUMENTS = {
    "x": "Neg Abs Square Tanh Sigmoid Erf Erfc Exp Sqrt Rsqrt Reciprocal",
    "features": "Relu Relu6 LeakyRelu",
    "x y": """Add AddV2 Sub Mul Div RealDiv SquaredDifference Maximum Minimum
        Less LessEqual Greater GreaterEqual Equal""",
    "gradients features": "ReluGrad Relu6Grad LeakyReluGrad",
    "y dy": "TanhGrad SigmoidGrad",
}
ARGUMENTS = {op: arguments for arguments, ops in OPS_BY_ARGUMENTS.items() for op in ops.split()}


@pytest.mark.parametrize(
    "dtype",
    ["float32"] if TF1 else ["float32", "float16", pytest.param("bfloat16", marks=since(15, "every kernel"))],
)
def test_every_op_matches_its_stock_kernel(dtype):
    a, b = v1.placeholder(tf.float32, A.shape), v1.placeholder(tf.float32, A.shape)
    results = []
    for op, arguments in ARGUMENTS.items():
        if dtype == "float32" or op in steps._IN_16_BITS:
            operands = (-tf.cast(-a, dtype), tf.cast(b, dtype))
            # The vector kernels of older releases take the root of infinity to be NaN.
            if RELEASE < (2, 8) and "qrt" in op:
                operands = (tf.minimum(operands[0], 1e30),)
            results.append(getattr(raw, op)(**dict(zip(arguments.split(), operands)), name=op))
    # The stock 16-bit sigmoid also rounds on the way.
    coarse = [result for result in results if result.op.type == "Sigmoid" and dtype != "float32"]
    if coarse:
        fusing.assert_same(coarse, {a: A, b: B}, rtol=2**-6, atol=1e-7)
    results = [result for result in results if result.op.type != "Sigmoid" or not coarse]
    fused = fusing.assert_same(results, {a: A, b: B}, rtol=1e-6, atol=2e-7)
    assert {result.op.name for result in results} <= set().union(*fusing.absorbed(fused))


def test_composition_of_unary_ops_is_spelled_out():
    x = v1.placeholder(tf.float32, A.shape)
    composed = v1.NodeDef(name="composed", op="_UnaryOpsComposition", input=[x.op.name], device=x.device)
    composed.attr["T"].type = tf.float32.as_datatype_enum
    composed.attr["op_names"].list.s.extend([b"Square", b"Neg", b"Exp"])
    with tf.Graph().as_default(), tf.device(x.device):
        graph_def = v1.GraphDef(node=[x.op.node_def, composed])
        x, y = tf.import_graph_def(graph_def, return_elements=[x.name, "composed:0"], name="")
        fused = fusing.assert_same([y * 2], {x: A}, rtol=1e-6)
    assert fusing.absorbed(fused) == [{"composed", "mul"}]


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (), (1, 1), (700, 130)])
def test_sums_and_means(shape):
    x = v1.placeholder(tf.float32, None)
    sized = v1.placeholder(tf.float32, [8])
    values = np.asarray(np.random.RandomState(0).randn(*shape), np.float32)
    if values.size > 100:
        values[3, 5], values[4, 6], values[4, 7], values[9, 9] = np.inf, np.inf, -np.inf, np.nan
    all_axes = [[], [0], [-1], [0, 1]] if shape else [[]]
    results = [
        reduce(x * 2, tf.constant(axes, tf.int32), keepdims=keep)
        for reduce, axes, keep in itertools.product((tf.reduce_sum, tf.reduce_mean), all_axes, (True, False))
    ]
    fused = fusing.assert_same(results, {x: values, sized: np.zeros(8)}, rtol=1e-5, atol=1e-4)
    assert not {"Sum", "Mean"} & {node.op for node in fused.node}


@pytest.mark.parametrize("multiples", [(1, 1, 1), (2, 3, 1), (1, 4, 2), (3, 1, 0)])
def test_tile_that_turns_out_to_repeat(multiples):
    x, given = v1.placeholder(tf.float32, [None, None, 5]), v1.placeholder(tf.int32, [3])
    fused = fusing.assert_same([-tf.tile(x, given)], {x: np.arange(10).reshape(2, 1, 5), given: multiples})
    assert fusing.absorbed(fused) == [{"Tile", "Neg"}]


@pytest.mark.parametrize(
    ("build", "shapes", "message"),
    [
        (tf.add, [(2, 3), (4,)], r"Incompatible shapes: \[2,3\] vs. \[4\]|broadcastable"),
        (lambda a, b: tf.add_n([a, b]), [(2, 3), (3,)], "same size and shape"),
        (lambda a, b: raw.ReluGrad(gradients=a, features=b), [(2, 3), (1, 3)], "same size"),
        (tf.nn.bias_add, [(2, 3), (1,)], "as many biases"),
        (tf.nn.bias_add, [(2, 3), (1, 3)], "Biases must be 1D"),
        (tf.nn.bias_add, [(3,), (3,)], "at least 2D"),
        (lambda a, b: raw.BiasAddGrad(out_backprop=a), [(3,), ()], "at least 2D"),
        (lambda a, b: tf.reduce_sum(a, 2), [(2, 3), ()], "Invalid reduction dimension"),
        (lambda a, b: tf.broadcast_to(a, [2, 1]), [(2, 3), ()], "Incompatible shapes|Unable to broadcast"),
        (lambda a, b: tf.tile(b, [2]) + a, [(), (2, 3)], "Expected multiples"),
    ],
)
def test_mismatched_shapes_raise_as_they_do_unfused(build, shapes, message):
    a, b = v1.placeholder(tf.float32, None), v1.placeholder(tf.float32, None)
    v1.placeholder(tf.float32, [8])
    result = build(-a, b)
    feeds = {a: np.ones(shapes[0]), b: np.ones(shapes[1])}
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        fusing.run(v1.get_default_graph().as_graph_def(), [result], feeds)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"({message}).*which castwise fused"):
        fusing.run(fusing.fuse([result], feeds).graph_def, [result], feeds)
