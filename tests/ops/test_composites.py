"""Each kernel against its decomposition."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf

from castwise.ops import composites, loader
from castwise.ops.composites import programs
from support import TF1, v1

NARROW = (tf.float16, tf.bfloat16)
SIZES = (140_001, 3, 0)


def sources():
    return "".join(path.read_text() for path in loader.SOURCES.rglob("*.cc"))


def test_every_op_has_a_decomposition_and_a_case():
    registered = set(re.findall(r'(?:REGISTER|PROGRAM)_OP\("(\w+)"', sources()))
    assert registered == set(composites.DECOMPOSITIONS) == {case.values[0] for case in CASES}


def test_every_step_of_a_program_has_one():
    steps = re.findall(r" X\((\w+), (\d)", (loader.SOURCES / "fusion/program.h").read_text())
    known = {name: count for name, (count, _) in programs.STEPS.items()}
    assert {name: int(count) for name, count in steps} == {**known, "Constant": 0, "Product": 0}
    assert set(known) <= set(" ".join([ELEMENTWISE, SHAPES, ROWS, UPDATE]).split())


def numbers(*shape, dtype=tf.float32):
    random = np.random.RandomState(len(v1.get_default_graph().get_operations()))
    values = v1.placeholder_with_default(random.randn(*shape).astype(np.float32), shape)
    return values > 0 if dtype == tf.bool else tf.cast(values, dtype)


def variables():
    return [v1.Variable(tf.abs(numbers(size)), use_resource=True).handle for size in SIZES]


def mixed():
    return [numbers(size, dtype=dtype) for dtype in (*NARROW, tf.float32, tf.float64) for size in SIZES]


def program(op, inputs, text, types, constants=None):
    """The text has each step's name, followed by its operands. The last values are the results."""
    steps = [word for word in text.split() if word.isalnum() and not word.isdigit()]
    operands = [int(word) for word in text.split() if word.isdigit()]
    results = list(range(len(inputs) + len(steps)))[-len(types) :]
    constants = constants or [0.25 * i for i in range(1, 1 + steps.count("Constant"))]
    return op(inputs, types, steps, steps, operands, constants, results)


ELEMENTWISE = """Constant Abs 0 Sqrt 4 Copy 1 Neg 0 Relu 0 Exp 0 Tanh 0 Sigmoid 0 Erf 0 Erfc 0 Add 0 1 Sub 0 3
    Mul 0 1 Div 0 1 Maximum 0 1 Minimum 0 1 Less 0 1 LessEqual 0 0 Equal 0 4 Select 2 0 1 Match 0 4 Bias 1 0
    RoundHalf 0 RoundBfloat16 1 Log 4 MulAdd 0 1 4"""
ROWS = "RowMax 0 Sub 0 2 RowSum 3 Squeeze 4 OneHot 0 1 Mul 6 4 Constant Constant Part 0 8 9"
SHAPES = """BroadcastTo 0 1 Tile 0 2 Reshape 4 1 Sum 4 3 Mean 4 3 SumKeepDims 5 3 MeanKeepDims 5 3
    BiasGradient 5 Less 0 4 Shape 5"""
# Both handles are those of one variable.
UPDATE = "Read 0 Add 3 2 Write 0 4 Read 1 Mul 6 6 Write 1 7 Neg 3"


def elementwise(op):
    inputs = [numbers(70, 1001), numbers(1001, dtype=tf.bfloat16), numbers(70, 1, dtype=tf.bool)]
    return program(op, inputs, ELEMENTWISE, [tf.float32] * 27)


def shapes(op):
    inputs = [numbers(1, 300), np.int32([200, 300]), np.int64([3, 2]), np.int32([-2])]
    return program(op, inputs, SHAPES, [tf.float16, *[tf.float32] * 7, tf.bool, tf.int32])


def rows(op):
    return program(op, [numbers(70, 1001), np.arange(70) * 9], ROWS, [tf.float32] * 9, [2, 7])


def matmul(a, b, sizes=(), **attributes):
    """The shapes of the factors. A bias and an activation follow their product."""

    def build(op):
        inputs = [numbers(*a, dtype=tf.bfloat16), numbers(*b), *[np.int32(sizes)] * bool(sizes), numbers(1)]
        bias = len(inputs) - 1
        text = f"Product Add {bias} {bias + 1} Relu {bias + 2}"
        return program(functools.partial(op, **attributes), inputs, text, [tf.float32] * 2)

    return build


def update(op):
    return program(op, [*variables()[:1] * 2, numbers(SIZES[0])], UPDATE, [tf.float32])


def attention(dtype, tokens_first, has_gradient):
    """Three heads share their keys and values, and the phases have each kind of step."""

    def operand(heads, tokens, width):
        return numbers(2, *((tokens, heads) if tokens_first else (heads, tokens)), width, dtype=dtype)

    def build(op):
        operands = [operand(3, 70, 24), operand(1, 33, 24), operand(1, 33, 8), operand(3, 70, 8)]
        sides = [numbers(70, 33), numbers(2, 1, 1, 33, dtype=tf.bool), numbers(2, 3, 70, 33, dtype=tf.bool)]
        steps = [("div", 0, -1, 5), ("add", 0, 0, 0), ("sub", 0, -1, 1), ("keep", 0, 1, -1e9)]
        steps += [
            ("drop", 1, 2, 0),
            ("mul", 1, -1, 2),
            ("drop", 2, 2, 0),
            ("mul", 2, -1, 2),
            ("div", 3, -1, 5),
        ]
        return op(*operands[: 3 + has_gradient], sides, *map(list, zip(*steps)), tokens_first=tokens_first)

    return build


def optimizer(lists, coefficients, finite=True, **attributes):
    def build(op):
        state, grads = [variables() for _ in range(lists)], [numbers(size) for size in SIZES]
        return op(*state, grads, [0.25, 0.01, *coefficients], finite, **attributes)

    return build


def case(op, build, name="", tolerance=1e-5):
    return pytest.param(op, build, tolerance, id=f"{op}-{name}")


CASES = [
    case("CastwiseAllFinite", lambda op: [op(mixed(), factor) for factor in (1.0, 3e38)]),
    case("CastwiseUnscale", lambda op: [op(mixed(), scale) for scale in (4.0, 2.0**-20)]),
    case("CastwiseAdam", optimizer(3, [0.1, 0.1, 0.01, 1e-7])),
    case("CastwiseAdam", optimizer(3, [0.1, 0.1, 0.01, 1e-7], finite=False), "skipped"),
    case("CastwiseSgd", optimizer(1, [0.1])),
    *(case("CastwiseMomentum", optimizer(2, [0.1, 0.9], nesterov=n), f"nesterov={n}") for n in (False, True)),
    case("CastwiseRound", lambda op: op(numbers(1001), to=tf.float16), "float16", 0),
    # 1.15 truncates to bfloat16.
    case("CastwiseRound", lambda op: op(numbers(1001), to=tf.bfloat16), "bfloat16", 2**-7 * TF1),
    case("CastwiseFused", elementwise, "elementwise"),
    case("CastwiseFused", shapes, "shapes"),
    case("CastwiseFused", rows, "rows"),
    case("CastwiseFusedUpdate", update),
    # 1.15 truncates to bfloat16, and gets no such op from the pass.
    *(
        case("CastwiseMatMul", build, name, 0.05 if TF1 else 1e-5)
        for name, build in {
            "matmul": matmul((33, 70), (90, 33), transposes=[True, True]),
            "einsum": matmul((2, 5, 3, 4), (3, 4, 6, 7), ranks=[4, 4], axes=2),
            "both flipped": matmul((3, 4, 2, 5), (6, 7, 3, 4), ranks=[4, 4], axes=2, transposes=[True, True]),
            "any rank": matmul((2, 5, 4), (4, 7), ranks=[-1, 2]),
            "convolution": matmul((2, 9, 8, 3), (3, 2, 3, 5), form="convolution", strides=[2, 1]),
            "input": matmul(
                (3, 2, 3, 5), (2, 7, 7, 5), (2, 9, 8, 3), form="input_gradient", paddings=[0] * 4
            ),
            "filter": matmul((2, 9, 8, 3), (2, 9, 8, 5), (3, 2, 3, 5), form="filter_gradient"),
        }.items()
    ),
    case("CastwiseMatMul", matmul((2, 8, 4096), (4096, 16), ranks=[3, 2], T=tf.bfloat16), "long sum", 0.02),
    *(
        case(op, attention(dtype, tokens_first, op.endswith("Grad")), dtype.name, tolerance)
        for op in ("CastwiseAttention", "CastwiseAttentionGrad")
        for dtype, tokens_first, tolerance in [
            (tf.float32, True, 1e-5),
            (tf.float16, False, 2e-3),
            (tf.bfloat16, True, 2e-2),
        ]
    ),
]


def run(graph_def, fetches, state):
    config = v1.ConfigProto(intra_op_parallelism_threads=4, device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")
        session.run("init")
        return [value for value in (*session.run(fetches), *session.run(state)) if value is not None]


@pytest.mark.parametrize(("op", "build", "tolerance"), CASES)
def test_a_kernel_gives_what_its_decomposition_gives(op, build, tolerance):
    module = loader.kernels() if hasattr(loader.kernels(), _snake(op)) else loader.fusion()
    with tf.Graph().as_default() as graph:
        fetches = [result.name for result in tf.nest.flatten(build(getattr(module, _snake(op))))]
        state = [variable.read_value().name for variable in v1.global_variables()]
        v1.global_variables_initializer()
    fused, expanded = graph.as_graph_def(), graph.as_graph_def()
    assert composites.expand(expanded.library, expanded.node)
    assert not any(node.op.startswith("Castwise") for node in expanded.node)
    results = run(fused, fetches, state), run(expanded, fetches, state)
    assert results[0]
    for got, wanted in zip(*results):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = got.astype(float), wanted.astype(float)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * min(largest, 10))


def _snake(op):
    return re.sub("(?<!^)(?=[A-Z])", "_", op).lower()
