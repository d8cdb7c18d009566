"""The CastwiseFused kernel, on programs written out here."""

import math

import numpy as np
import pytest
import tensorflow as tf

from castwise.ops import loader
from support import v1


def fused(inputs, text, results, types=None):
    words = text.split()
    steps = [word for word in words if word[0].isalpha()]
    operands = [int(word) for word in words if not word[0].isalpha()]
    module = loader.fusion()
    types = types or [tf.float32] * len(results)
    return module.castwise_fused(inputs, types, steps, steps, operands, [], results)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize(
    ("step", "function", "reach"),
    [
        ("Exp", math.exp, 88.7),
        ("Sigmoid", sigmoid, 87),
        ("Tanh", math.tanh, 12),
        ("Erf", math.erf, 5),
        ("Erfc", math.erfc, 9.1),
    ],
)
def test_functions_are_accurate_relative_to_their_value(session, isa, step, function, reach):
    sizes = np.concatenate([np.linspace(0, reach, 20001), np.logspace(-30, 0, 3000)])
    x = np.concatenate([sizes, -sizes[sizes < 87]]).astype(np.float32)
    [got] = session.run(fused([x], f"{step} 0", [1]))
    np.testing.assert_allclose(got, [function(float(value)) for value in x], rtol=6e-7)


def test_the_logarithm(session, isa):
    x = np.float32([*np.logspace(-37, 38, 20001), *np.linspace(0.5, 2, 20001), 0, -0.0, -1, np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(session.run(fused([x], "Log 0", [1]))[0], np.log(np.float64(x)), rtol=6e-7)


def test_functions_reach_their_limits(session, isa):
    x = np.float32([-np.inf, -1e30, -120, 120, 1e30, np.inf, np.nan])
    got = session.run(fused([x], "Exp 0 Sigmoid 0 Tanh 0 Erf 0 Erfc 0", [1, 2, 3, 4, 5]))
    for values, (low, high) in zip(got, [(0, np.inf), (0, 1), (-1, 1), (-1, 1), (2, 0)]):
        np.testing.assert_array_equal(values, [low] * 3 + [high] * 3 + [np.nan])


@pytest.mark.parametrize("shape", [(3000, 100), (7, 50001), (40, 9, 31, 33)])
def test_sums_have_the_same_bits_on_any_threads_and_instructions(shape, monkeypatch):
    x = np.random.RandomState(0).rand(*shape).astype(np.float32)
    all_axes = [(0,), (len(shape) - 1,), tuple(range(1, len(shape), 2)), tuple(range(len(shape)))]
    outcomes = []
    for threads, isa in ((1, "avx512"), (5, "avx2"), (3, "portable")):
        monkeypatch.setenv("CASTWISE_CPU_ISA", isa)
        monkeypatch.setenv("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
        config = v1.ConfigProto(intra_op_parallelism_threads=threads)
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            inputs = [v1.placeholder_with_default(x, shape), *map(np.int32, all_axes)]
            outcomes.append(session.run(fused(inputs, "Sum 0 1 Sum 0 2 Sum 0 3 Sum 0 4", [5, 6, 7, 8])))
    for axes, first, *others in zip(all_axes, *outcomes):
        np.testing.assert_allclose(first, x.sum(axes, np.float64), rtol=2e-6)
        for other in others:
            np.testing.assert_array_equal(other, first)


def test_result_does_not_overwrite_an_input_that_is_still_to_be_read(session):
    x = v1.placeholder(tf.float32, [4096])
    values = np.arange(4096, dtype=np.float32)
    got = session.run(fused([x + 1], "Neg 0 Mul 1 0 Add 2 0", [1, 2, 3]), {x: values - 1})
    np.testing.assert_array_equal(got, [-values, -values * values, values - values * values])


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("Cosine 0", [2]),
        ("Product", [2]),
        ("OneHot 0 0", [2]),
        ("Add 0", [2]),
        ("Neg 2", [2]),
        ("Neg -1", [2]),
        ("Neg 1", [2]),
        ("Sum 0 0", [2]),
        ("Shape 0 Neg 2", [3]),
        ("Read 0", [2]),
        ("Write 0 0", [2]),
        ("Reshape 0 0", [2]),
        ("Constant", [2]),
        ("Neg 0", [3]),
        ("Neg 0", [1]),
        ("Shape 0", [2]),
    ],
)
def test_malformed_program_is_refused(session, text, results):
    with pytest.raises(tf.errors.InvalidArgumentError, match="not a valid fused program"):
        session.run(fused([np.ones(4, np.float32), np.int32([0])], text, results))
