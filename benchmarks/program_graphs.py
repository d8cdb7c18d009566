"""Matrix ops that are no neural layer, and that 16 bits get wrong. Each is a function of a `Parts`."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

Build = Callable[[Any], Any]
FREQUENCIES = (1 / 10000 ** (np.arange(0, 16, 2) / 16)).astype("f")


def gram(x: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, x, transpose_b=True)


def angles(p: Any) -> tf.Tensor:
    return tf.matmul(tf.cast(p.feed(np.arange(4000, 4008), tf.int32), tf.float32)[:, None], FREQUENCIES[None])


def rotary(p: Any) -> list[tf.Tensor]:
    h, turn = p.mm(p.x), tf.matmul(p.feed(np.arange(4001.0, 4009)[:, None]), p.held(FREQUENCIES[None]))
    y = p.mm(h * tf.cos(turn) + tf.concat([-h[:, 4:], h[:, :4]], 1) * tf.sin(turn))
    return [y, *p.gradients(y)]


def phases(p: Any) -> tf.Tensor:
    turn = tf.matmul(p.feed(3000 * p.random.rand(8, 1)), p.held(FREQUENCIES[None]))
    return tf.real(tf.exp(tf.complex(0.0, turn)))


def sine_in_a_function(p: Any) -> tf.Tensor:
    return tf.function(lambda turn: tf.sin(turn))(tf.matmul(p.feed(3000 * p.random.rand(8, 8)), p.x))


def sine_after_a_loop(p: Any) -> tf.Tensor:
    speed = p.feed(100 * p.random.rand(8, 8))
    step = lambda i, turn: (i + 1, turn + tf.matmul(speed, p.x))  # noqa: E731
    return tf.sin(tf.while_loop(lambda i, _: i < 5, step, (0, tf.zeros([8, 8])))[1])


def correlated(p: Any, rows: int = 64) -> tf.Tensor:
    return p.feed(p.random.randn(rows, 1) + 0.02 * p.random.randn(rows, 8))


def least_squares(p: Any) -> tf.Tensor:
    return tf.linalg.lstsq(correlated(p), p.feed(p.random.randn(64, 1)))


def kernel_factor(p: Any) -> list[tf.Tensor]:
    x = p.feed(p.random.randn(32, 8))
    factor = tf.linalg.cholesky(gram(x) + 1e-2 * tf.eye(32))
    return [factor, *tf.gradients(tf.reduce_sum(tf.log(tf.linalg.diag_part(factor))), x)]


def process_mean(p: Any) -> tf.Tensor:
    x = p.random.randn(32, 8)
    kernel = p.feed(x @ x.T)
    return tf.matmul(kernel, tf.linalg.solve(kernel + 1e-2 * tf.eye(32), p.feed(p.random.randn(32, 1))))


def chained_inverse(p: Any) -> tf.Tensor:
    h, covariance = p.held(p.random.randn(8, 8)), p.feed(1 + 0.003 * np.eye(8))
    return tf.linalg.inv(tf.matmul(tf.matmul(h, covariance), h, transpose_b=True))


def pictures(p: Any) -> tuple[tf.Tensor, tf.Tensor]:
    first = 0.8 + 0.02 * p.random.randn(1, 24, 24, 3)
    return p.feed(first), p.feed(first + 0.02 * p.random.randn(*first.shape))


def ssim(p: Any) -> list[tf.Tensor]:
    a, b = pictures(p)
    value = tf.image.ssim(a, b, 1.0)
    return [value, *tf.gradients(value, b)]


def local_covariance(p: Any) -> tf.Tensor:
    window = p.held(np.full((3, 3, 3, 1), 1 / 9))
    mean = tf.function(lambda x: tf.nn.depthwise_conv2d(x, window, [1] * 4, "VALID"))
    a, b = pictures(p)
    return mean(a * b) - mean(a) * mean(b)


def sharpened(p: Any) -> tf.Tensor:
    image = pictures(p)[0]
    blurred = tf.nn.depthwise_conv2d(image, np.full((3, 3, 3, 1), 1 / 9, "f"), [1] * 4, "VALID")
    return image[:, 1:-1, 1:-1] - blurred


def points(p: Any) -> np.ndarray:
    return 10 + 0.1 * p.random.randn(8, 8)


def lengths(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x * x, 1, keepdims=True)


def distances(p: Any) -> list[tf.Tensor]:
    x, y = p.feed(points(p)), p.feed(points(p))
    squared = lengths(x) - 2 * tf.matmul(x, y, transpose_b=True) + tf.transpose(lengths(y))
    return [squared, *tf.gradients(squared, x)]


def distances_to_codes(p: Any) -> tf.Tensor:
    x, codes = p.feed(points(p)), p.held(points(p))
    return tf.matmul(-2 * x, codes, transpose_b=True) + lengths(x) + tf.transpose(lengths(codes))


def distances_from_a_gram_matrix(p: Any) -> tf.Tensor:
    products = gram(p.feed(points(p)))
    own = tf.linalg.diag_part(products)
    return own[:, None] - 2 * products + own[None]


def covariance(p: Any) -> tf.Tensor:
    x = p.feed(points(p))
    mean = tf.reduce_mean(x, 0, keepdims=True)
    return tf.matmul(x, x, transpose_a=True) / 8 - tf.matmul(mean, mean, transpose_a=True)


def projection_residual(p: Any) -> tf.Tensor:
    x, direction = p.feed(points(p)), p.held(np.full((8, 1), 8**-0.5))
    return x - tf.matmul(tf.matmul(x, direction), direction, transpose_b=True)


def gathered_ids(p: Any) -> tf.Tensor:
    ids = tf.cast(p.feed(p.random.randint(0, 50000, (8, 8)), tf.int32), tf.float32)
    return tf.matmul(tf.one_hot(p.feed(np.arange(8), tf.int32), 8), ids) - p.held(
        p.feeds[ids.op.inputs[0]] - 1
    )


def ids_in_floats(p: Any) -> tf.Tensor:
    picked = tf.matmul(p.feed(np.eye(8)), p.feed(p.random.randint(0, 50000, (8, 8))))
    return tf.cast(tf.cast(picked, tf.int32) % 10, tf.float32)


def counts(p: Any) -> tf.Tensor:
    labels = tf.one_hot(p.feed(np.arange(12303) % 3, tf.int32), 3)
    return tf.matmul(labels, labels, transpose_a=True) - 4100 * tf.eye(3)


def arc_of_similar_vectors(p: Any) -> tf.Tensor:
    x, y = (tf.nn.l2_normalize(p.feed(points(p)), 1) for _ in range(2))
    return tf.acos(tf.minimum(tf.matmul(x, y, transpose_b=True), 1.0))


def style(p: Any, rows: int | None) -> tf.Tensor:
    pixels = tf.placeholder(tf.float32, [rows, 2])
    p.feeds[pixels] = p.random.randn(262144, 2)
    return tf.matmul(tf.nn.relu(pixels), tf.nn.relu(pixels), transpose_a=True) / 262144


def mel_energy(p: Any) -> tf.Tensor:
    spectrum = tf.signal.rfft(p.feed(np.sin(np.arange(2048) / 3)[None]), [2048])
    return tf.matmul(tf.abs(spectrum) ** 2, p.feed(p.random.rand(1025, 4)))


# Wrong in either type.
IMPRECISE: dict[str, Build] = {
    "a table of sines": lambda p: tf.sin(angles(p)),
    "rotary positions": rotary,
    "complex phases": phases,
    "a sine in a function": sine_in_a_function,
    "a sine after a loop": sine_after_a_loop,
    "the arc between similar vectors": arc_of_similar_vectors,
    "least squares": least_squares,
    "a Cholesky factor and its gradient": kernel_factor,
    "a product with a solution": process_mean,
    "the inverse of a chain of products": chained_inverse,
    "SSIM and its gradient": ssim,
    "a local covariance, through a function": local_covariance,
    "an image less its blur": sharpened,
    "distances and their gradient": distances,
    "distances to learned codes": distances_to_codes,
    "distances from a Gram matrix": distances_from_a_gram_matrix,
    "a covariance in one pass": covariance,
    "what a projection leaves": projection_residual,
    "ids picked by a one-hot": gathered_ids,
    "ids that are fed as floats": ids_in_floats,
    "counts": counts,
}
# Beyond the range of float16.
TOO_LARGE: dict[str, Build] = {
    "a Gram matrix over 262,144 pixels": lambda p: style(p, 262144),
    "a Gram matrix over any number of pixels": lambda p: style(p, None),
    "a filter bank on a power spectrum": mel_energy,
}
