"""Graphs that op lists alone get wrong. The tests and `hazards.py` share them.

Each is a function of a `Parts` and returns a tensor or a list of tensors.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np
import program_graphs
import tensorflow.compat.v1 as tf


class Parts:
    """Seeded inputs and weights of unit scale."""

    def __init__(self) -> None:
        self.random = np.random.RandomState(0)
        self.feeds: dict[Any, np.ndarray] = {}
        self.weights: list[tf.Variable] = []
        self.x = self.feed(self.random.randn(8, 8))
        mask = self.random.rand(8, 8) > 0.3
        mask[2] = False
        self.keep = self.feed(mask, tf.bool)
        self.mask = self.feed(mask)

    def feed(self, value: np.ndarray, dtype: tf.DType = tf.float32) -> tf.Tensor:
        placeholder = tf.placeholder(dtype, np.shape(value))
        self.feeds[placeholder] = value
        return placeholder

    def held(self, value: Any) -> tf.Tensor:
        """A value that the graph does not reveal."""
        return tf.convert_to_tensor(tf.Variable(value, dtype=tf.float32))

    def mm(self, x: tf.Tensor) -> tf.Tensor:
        self.weights.append(tf.Variable(lambda: self.random.randn(8, 8) / 8**0.5, dtype=tf.float32))
        return tf.matmul(x, self.weights[-1])

    def gradients(self, y: tf.Tensor) -> list[tf.Tensor]:
        return tf.gradients(tf.reduce_sum(y * self.feed(self.random.randn(*y.shape.as_list()))), self.weights)

    def away_from_zero(self) -> tf.Tensor:
        """A product with both signs and nothing near 0, where any rounding would be magnified."""
        self.weights.append(tf.Variable(np.eye(8) + 0.02 * self.random.randn(8, 8), dtype=tf.float32))
        signs = np.sign(self.random.randn(8, 8))
        return tf.matmul(self.feed(signs * (1 + self.random.rand(8, 8))), self.weights[-1])


def layer_norm(h: tf.Tensor, square: Callable[[tf.Tensor], tf.Tensor] = tf.square) -> tf.Tensor:
    centred = h - tf.reduce_mean(h, -1, keepdims=True)
    return centred * tf.rsqrt(tf.reduce_mean(square(centred), -1, keepdims=True) + 1e-5)


def one_pass_norm(h: tf.Tensor) -> tf.Tensor:
    mean = tf.reduce_sum(h, -1, keepdims=True) * 0.125
    return (h - mean) / tf.sqrt(tf.reduce_sum(h * h, -1, keepdims=True) * 0.125 - mean * mean)


def clamped_norm(h: tf.Tensor) -> tf.Tensor:
    mean = tf.reduce_mean(h, -1, keepdims=True)
    variance = tf.maximum(tf.reduce_mean(h * h, -1, keepdims=True) - tf.square(mean), tf.cast(0, tf.float32))
    return (h - mean) * tf.rsqrt(variance + 1e-12)


def batch_norm(h: tf.Tensor) -> tf.Tensor:
    normed = tf.nn.fused_batch_norm(tf.reshape(h, [8, 1, 1, 8]), tf.ones([8]), tf.zeros([8]))[0]
    return tf.reshape(normed, [8, 8])


def rms_norm(h: tf.Tensor) -> tf.Tensor:
    return h * tf.rsqrt(tf.reduce_mean(h * h, -1, keepdims=True) + 1e-6)


def written_out_softmax(h: tf.Tensor) -> tf.Tensor:
    powers = tf.exp(h - tf.reduce_max(h, -1, keepdims=True))
    return powers / tf.reduce_sum(powers, -1, keepdims=True)


def guarded_ratio(h: tf.Tensor, epsilon: Any = 1e-12) -> tf.Tensor:
    return h / (h + epsilon)


def bias_gradient(p: Parts, add: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> tf.Tensor:
    bias = p.held(np.zeros(8))
    y = p.mm(tf.nn.relu(add(p.mm(p.feed(np.tile(p.random.randn(8, 8), (2000, 1)))), bias)))
    return tf.gradients(tf.reduce_sum(y * p.feed(np.ones((16000, 8)))), bias)[0]


def loop_accumulator(p: Parts) -> tf.Tensor:
    weights = p.held(p.random.randn(8, 8) / 8**0.5)
    step = lambda i, total: (i + 1, total + tf.matmul(p.x, weights))  # noqa: E731
    return p.mm(tf.while_loop(lambda i, _: i < 3000, step, (0, tf.zeros([8, 8])))[1] / 3000)


def unrolled_accumulator(p: Parts) -> tf.Tensor:
    term = total = p.mm(p.x)
    for index in range(400):
        total = tf.identity(tf.maximum(total + term, -1e3 - index))
    return p.mm(total * 0.0025)


def shared_reshape(p: Parts) -> list[tf.Tensor]:
    t = tf.reshape(p.feed(1 + 0.003 * p.random.randn(64)), [8, 8])
    return [p.mm(t), (t - 1) * 1000]


def long_average(p: Parts) -> tf.Tensor:
    image = tf.reshape(tf.nn.relu(p.mm(p.feed(p.random.randn(4096, 8)))), [1, 64, 64, 8])
    return p.mm(tf.reshape(tf.nn.avg_pool(image, 64, 64, "VALID"), [1, 8]))


def mask_through_a_branch(p: Parts) -> tf.Tensor:
    scores = p.mm(p.x)
    masked = tf.cond(p.feed(True, tf.bool), lambda: scores + (1 - p.mask) * -1e9, lambda: scores)
    return p.mm(tf.nn.softmax(masked))


def large_value_through_a_call(p: Parts) -> tf.Tensor:
    weights = p.held(p.random.randn(8, 8))
    return tf.function(lambda h: tf.matmul(h, weights))(p.x * 1e5)


class Hazard(NamedTuple):
    build: Callable[[Parts], Any]
    # The types in which a matrix op itself cannot hold its values, and must stay in float32.
    too_narrow: tuple[str, ...] = ()
    # How many matrix ops are lowered even then, at least.
    layers: int = 0


def beside_layers(build: Callable[[Parts], Any], too_narrow: tuple[str, ...]) -> Hazard:
    def both(p: Parts) -> list[tf.Tensor]:
        return [*tf.nest.flatten(build(p)), p.mm(tf.nn.relu(p.mm(p.feed(p.random.randn(8, 8)))))]

    return Hazard(both, too_narrow, layers=2)


def saturated_gradient(p: Parts, miss: Callable[[tf.Tensor], tf.Tensor], logit: float) -> list[tf.Tensor]:
    weights = p.held(np.full((8, 8), logit / 8))
    loss = tf.matmul(
        tf.log(miss(tf.matmul(p.feed(p.random.uniform(0.9, 1.1, (8, 8))), weights))), p.mask / 64
    )
    return tf.gradients(loss, weights)


FP16 = ("float16",)
relu, softmax = tf.nn.relu, tf.nn.softmax

# One of each kind.
MAIN = {
    "attention mask of -1e9": Hazard(lambda p: p.mm(softmax(p.mm(p.x) + (1 - p.mask) * -1e9))),
    "mask by tf.where": Hazard(lambda p: p.mm(softmax(tf.where(p.keep, p.mm(p.x), tf.fill([8, 8], -1e9))))),
    "log(relu(h) + 1e-12)": Hazard(lambda p: p.mm(tf.log(relu(p.away_from_zero()) + 1e-12))),
    "h / (h + 1e-12)": Hazard(lambda p: p.mm(guarded_ratio(relu(p.away_from_zero())))),
    "gradient of sqrt(h + 1e-12)": Hazard(
        lambda p: p.gradients(p.mm(tf.sqrt(relu(p.away_from_zero()) + 1e-12)))
    ),
    "log(maximum(h, 1e-12))": Hazard(lambda p: p.mm(tf.log(tf.maximum(p.away_from_zero(), 1e-12)))),
    "l2_normalize of zeros": Hazard(lambda p: p.mm(tf.nn.l2_normalize(p.mm(p.x * p.held(0.0))))),
    "RMS norm of values near 500": Hazard(lambda p: p.mm(rms_norm(p.mm(p.feed(500 * p.random.randn(8, 8)))))),
    "layer norm after + 300": Hazard(lambda p: p.mm(layer_norm(p.mm(p.x) + 300))),
    "BiasAddGrad over 16,000 rows": Hazard(lambda p: bias_gradient(p, tf.nn.bias_add)),
    "3,000 additions in a loop": Hazard(loop_accumulator),
    "a Reshape shared with (t - 1) * 1000": Hazard(shared_reshape),
    "a MatMul of x * 1e5": Hazard(lambda p: p.mm(p.x * 1e5), FP16),
}

# The same kinds with other constants, other ops, values held in variables, and gradients.
VARIANTS = {
    "mask of -1e30": Hazard(lambda p: p.mm(softmax(p.mm(p.x) - 1e30 * (1 - tf.cast(p.keep, tf.float32))))),
    "mask of -65504": Hazard(lambda p: p.mm(softmax(p.mm(p.x) - 20 + (1 - p.mask) * -65504))),
    "mask of -1e4": Hazard(lambda p: p.mm(softmax(p.mm(p.x) + (1 - p.mask) * -1e4))),
    "mask of -inf": Hazard(lambda p: p.mm(softmax(p.mm(p.x) + np.triu(np.full((8, 8), -np.inf, "f"), 1)))),
    "mask in a variable": Hazard(lambda p: p.mm(softmax(p.mm(p.x) + (1 - p.mask) * p.held(-1e9)))),
    "mask as a fed bias": Hazard(
        lambda p: p.mm(softmax(tf.nn.bias_add(p.mm(p.x), p.feed(np.full(8, -1e9)))))
    ),
    "mask by minimum": Hazard(lambda p: p.mm(softmax(tf.minimum(p.mm(p.x), (2 * p.mask - 1) * 1e9)))),
    "mask, softmax written out": Hazard(lambda p: p.mm(written_out_softmax(p.mm(p.x) + (1 - p.mask) * -1e9))),
    "mask, then relu": Hazard(lambda p: p.mm(relu(p.mm(p.x) + (1 - tf.cast(p.keep, tf.float32)) * -1e9))),
    "mask, then times zero": Hazard(
        lambda p: p.mm((p.mm(p.x) + (1 - p.mask) * p.held(-1e9)) * tf.cast(p.keep, tf.float32))
    ),
    "mask through a branch": Hazard(mask_through_a_branch),
    "gradient of a mask": Hazard(lambda p: p.gradients(p.mm(softmax(p.mm(p.x) + (1 - p.mask) * -1e9)))),
    "epsilon in a variable": Hazard(lambda p: p.mm(guarded_ratio(relu(p.away_from_zero()), p.held(1e-12)))),
    "epsilon by clipping": Hazard(lambda p: p.mm(tf.log(tf.clip_by_value(p.away_from_zero(), 1e-10, 10)))),
    "gradient of a guarded log": Hazard(
        lambda p: p.gradients(p.mm(tf.log(relu(p.away_from_zero()) + 1e-20)))
    ),
    "gradient of a clamped root": Hazard(lambda p: p.gradients(tf.maximum(p.away_from_zero(), 1e-12) ** 0.5)),
    "gradient of a clipped cross-entropy": Hazard(
        lambda p: p.gradients(tf.log(tf.clip_by_value(softmax(p.mm(p.x)), 1e-8, 1)))
    ),
    "a MatMul of 1 / (h + 1e-12)": Hazard(lambda p: p.mm(1 / (relu(p.away_from_zero()) + 1e-12)), FP16),
    "gradient of l2_normalize of 0 * x": Hazard(lambda p: p.gradients(tf.nn.l2_normalize(p.mm(0 * p.x)))),
    "RMS norm after * 500": Hazard(lambda p: p.mm(rms_norm(p.mm(p.x) * 500))),
    "gradient of an RMS norm": Hazard(lambda p: p.gradients(p.mm(rms_norm(p.mm(p.x * 500))))),
    "a square, scaled down again": Hazard(
        lambda p: p.mm((lambda h: h * h)(p.mm(p.x * p.held(500.0))) * 1e-4)
    ),
    "up and down by constants": Hazard(lambda p: p.mm(relu(p.mm(p.x) * 1e7) * 1e-7)),
    "down and up by variables": Hazard(lambda p: p.mm(relu(p.mm(p.x) * p.held(1e-9)) * p.held(1e9))),
    "offset in a bias": Hazard(lambda p: p.mm(layer_norm(tf.nn.bias_add(p.mm(p.x), p.held([300] * 8))))),
    "offset, squared by Mul": Hazard(lambda p: p.mm(layer_norm(p.mm(p.x) + p.held(300), lambda d: d * d))),
    "offset, variance in one pass": Hazard(lambda p: p.mm(one_pass_norm(p.mm(p.x) + 30))),
    "gradient of a clamped variance": Hazard(lambda p: p.gradients(p.mm(clamped_norm(p.mm(p.x))))),
    "offset before fused batch norm": Hazard(lambda p: p.mm(batch_norm(p.mm(p.x) + p.held([300] * 8)))),
    "offset added and subtracted": Hazard(
        lambda p: p.mm(relu(p.mm(p.x) + p.held([900] * 8)) - p.held([900] * 8))
    ),
    "offset through a MatMul": Hazard(lambda p: batch_norm(p.mm(p.x + 1000)), ("float16", "bfloat16")),
    "gradient of a layer norm": Hazard(lambda p: p.gradients(p.mm(layer_norm(p.mm(p.x) + 300)))),
    "one minus a saturated sigmoid": Hazard(lambda p: p.mm((1 - tf.sigmoid(p.mm(p.x) * 0.1 + 6)) * 8)),
    "broadcast gradient over 16,000 rows": Hazard(lambda p: bias_gradient(p, tf.add)),
    "average pool over 4,096 pixels": Hazard(long_average),
    "400 additions, unrolled": Hazard(unrolled_accumulator),
    "add_n of 400 terms": Hazard(lambda p: p.mm(tf.add_n([p.mm(p.x), p.mm(p.x)] * 200))),
    "a MatMul of a constant of 1e5": Hazard(lambda p: p.mm(tf.constant(1e5, shape=[8, 8])), FP16),
    "a MatMul of x * 1e-9": Hazard(lambda p: p.mm(p.x * 1e-9), FP16),
    "a MatMul of exp(h + 12)": Hazard(lambda p: p.mm(tf.exp(p.mm(p.x) * 0.1 + 12)), FP16),
    "a product of two large operands": Hazard(lambda p: tf.matmul(p.x * 300, p.x * 400), FP16),
    "a large value through a call": Hazard(large_value_through_a_call, FP16),
    "gradient of a loss times 1e-9": Hazard(lambda p: p.gradients(tf.tanh(p.mm(p.mm(p.x))) * 1e-9)),
    "gradient of log(1 - sigmoid(h))": Hazard(
        lambda p: saturated_gradient(p, lambda h: 1 - tf.sigmoid(h), 7.5)
    ),
    "gradient of log(1 - tanh(h))": Hazard(lambda p: saturated_gradient(p, lambda h: 1 - tf.tanh(h), 3.8)),
}

PROGRAMS = {
    **{
        name: beside_layers(build, ("float16", "bfloat16"))
        for name, build in program_graphs.IMPRECISE.items()
    },
    **{name: beside_layers(build, FP16) for name, build in program_graphs.TOO_LARGE.items()},
}
ALL = {**MAIN, **VARIANTS, **PROGRAMS}


def error(result: Any, reference: Any) -> float:
    """The largest difference over the largest reference value, for the worst of the tensors."""
    pairs = zip(tf.nest.flatten(result), tf.nest.flatten(reference))
    return float(np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1e-30) for a, b in pairs]))
