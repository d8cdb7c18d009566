"""The CastwiseMatMul kernel against stock float32 ops on rounded operands."""

import numpy as np
import pytest
import tensorflow as tf

from castwise.graph_rewrite.graph import precision
from castwise.ops import loader
from support import v1

SIZES = (0, 1, 2, 5, 16, 17, 63, 64, 65, 130, 257)


@pytest.fixture(params=["avx512-own", "avx512-onednn", "avx2-own", "portable-own"])
def engine(request, monkeypatch):
    """Where a CPU or a release lacks one, the next best runs."""
    for name, value in zip(("CASTWISE_CPU_ISA", "CASTWISE_MATMUL"), request.param.split("-")):
        monkeypatch.setenv(name, value)


def rounded(values):
    return precision.from_bits(precision.to_bits(values, "bfloat16"), "bfloat16")


class Cases:
    """Gathers pairs of our op and what it should give, to run them at once."""

    def __init__(self):
        self.random, self.pairs = np.random.RandomState(0), []

    def operand(self, *shape):
        """For our op in either type, and for the stock one."""
        values = self.random.randn(*shape).astype("f")
        exact = tf.constant(rounded(values))
        return tf.cast(exact, tf.bfloat16) if self.random.rand() < 0.5 else tf.constant(values), exact

    def add(self, inputs, wanted, **attributes):
        """The product alone, and with a program that reduces its rows and its columns."""
        count = len(inputs)
        self.pairs.append((own(inputs, ["Product"], [], [count], **attributes)[0], wanted))
        if min(wanted.shape.as_list(), default=0) > 0:
            steps = ["Product", "RowMax", "Sub", "Sum"]
            operands = [count + 1, count + 1, count + 2, count + 3, count]
            results = own([*inputs, np.int32([0])], steps, operands, [count + 3, count + 4], **attributes)
            shifted = wanted - tf.reduce_max(wanted, -1, keepdims=True)
            self.pairs += zip(results, (shifted, tf.reduce_sum(shifted, 0)))

    def check(self):
        config = v1.ConfigProto(intra_op_parallelism_threads=3, device_count={"GPU": 0})
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        with v1.Session(config=config) as session:
            for got, wanted in session.run(self.pairs):
                assert got.shape == wanted.shape
                np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max(initial=1))


def own(inputs, steps, operands, results, **attributes):
    types = [tf.float32] * len(results)
    return loader.fusion().castwise_mat_mul(inputs, types, steps, steps, operands, [], results, **attributes)


@pytest.fixture
def cases(engine):
    with tf.Graph().as_default():
        yield Cases()


def test_matmuls(cases):
    shapes = [cases.random.choice(SIZES, 3) for _ in range(30)]
    for rows, depth, columns in [*shapes, (7, 2051, 70), (700, 1100, 40), (200, 40, 1500)]:
        flips = cases.random.rand(2) < 0.5
        a, exact_a = cases.operand(*(rows, depth)[:: -1 if flips[0] else 1])
        b, exact_b = cases.operand(*(depth, columns)[:: -1 if flips[1] else 1])
        cases.add([a, b], tf.matmul(exact_a, exact_b, *flips.tolist()), transposes=flips.tolist())
    cases.check()


def test_convolutions_and_their_gradients(cases):
    def pick(*choices):
        return int(cases.random.choice(choices))

    for _ in range(14):
        window, strides = [pick(1, 2, 3, 5), pick(1, 3, 4)], [pick(1, 1, 2, 3), pick(1, 1, 2)]
        dilations = [pick(1, 2), pick(1, 2)] if strides == [1, 1] else [1, 1]
        image, channels = (pick(0, 1, 3, 3), pick(9, 14), pick(8, 13)), pick(1, 3, 20, 75, 150)
        paddings = [[], [0] * 4, [pick(0, 1, 3) for _ in range(4)]][pick(0, 1, 2)]
        x, exact_x = cases.operand(*image, channels)
        w, exact_w = cases.operand(*window, channels, pick(1, 17, 70))
        padded = tf.pad(exact_x, [[0, 0], paddings[:2], paddings[2:], [0, 0]]) if paddings else exact_x
        y = tf.nn.convolution(
            padded, exact_w, strides=strides, dilations=dilations, padding="VALID" if paddings else "SAME"
        )
        # oneDNN gives an empty batch the wrong shape.
        y = y if image[0] else tf.zeros(y.shape) + tf.reduce_sum(exact_x) * tf.reduce_sum(exact_w)
        dy, exact_dy = cases.operand(*y.shape.as_list())
        dx, dw = tf.gradients(y, [exact_x, exact_w], exact_dy)
        settings = {"strides": strides, "dilations": dilations, "paddings": paddings}
        cases.add([x, w], y, form="convolution", **settings)
        cases.add([w, dy, tf.shape(x)], tf.reshape(dx, x.shape), form="input_gradient", **settings)
        cases.add([x, dy, tf.shape(w)], tf.reshape(dw, w.shape), form="filter_gradient", **settings)
    cases.check()


def test_a_bad_value_stays_in_its_row_and_column(cases):
    a, b = np.ones((5, 7), "f"), np.ones((7, 3), "f")
    a[2, 0], b[6, 1] = np.nan, np.inf
    cases.pairs.append((own([tf.cast(a, tf.bfloat16), b], ["Product"], [], [2])[0], tf.constant(a @ b)))
    with v1.Session() as session:
        np.testing.assert_array_equal(*session.run(cases.pairs[0]))


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(2, 3), (4, 5)], {}, r"Matrix size-incompatible: In\[0\]: \[2,3\], In\[1\]: \[4,5\]"),
        ([(2, 2, 3), (3, 5)], {}, "Matrix size-incompatible"),
        ([(1, 4, 4, 3), (2, 2, 2, 5)], {"form": "convolution"}, "do not fit"),
        ([(1, 1, 1, 3), (4, 4, 3, 5)], {"form": "convolution", "paddings": [0] * 4}, "do not fit"),
        ([(1, 4, 4, 3), (2, 2, 3, 5)], {"form": "convolution", "strides": [0, 1]}, "not a valid matmul"),
        ([(1, 4, 4, 3), (2, 2, 3, 5)], {"form": "filter_gradient"}, "not a valid matmul"),
    ],
)
def test_what_does_not_fit_is_refused(session, shapes, attributes, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        session.run(own([np.ones(shape, "f") for shape in shapes], ["Product"], [], [2], **attributes))
