"""The adapter's ops and scopes, in stock TensorFlow."""

from __future__ import annotations

import math
from typing import Any, ContextManager

import tensorflow as tf

from castwise.entry.keep_dtype import keep_dtype_scope

_BITS = [1 << bit for bit in range(8)]


def dropout(
    x: Any, keep_prob: Any, noise_shape: Any = None, seed: int | None = None, name: str | None = None
) -> tf.Tensor:
    if isinstance(keep_prob, (int, float)) and not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, not {keep_prob!r}")
    x = tf.convert_to_tensor(x)
    rate = 1.0 - keep_prob if isinstance(keep_prob, (int, float)) else 1 - tf.cast(keep_prob, x.dtype)
    return tf.compat.v2.nn.dropout(x, rate, noise_shape, seed, name)


def drop_out_gen_mask(
    shape: Any, prob: Any, seed: int = 0, seed2: int = 0, name: str | None = None
) -> tf.Tensor:
    """One bit for each element, which is 1 with the probability `prob`, padded to 128 as on Ascend."""
    with tf.name_scope(name or "DropOutGenMask"):
        count = (tf.reduce_prod(tf.cast(shape, tf.int64)) + 127) // 128 * 16
        draws = tf.raw_ops.RandomUniform(shape=tf.stack([count, 8]), dtype=tf.float32, seed=seed, seed2=seed2)
        return tf.cast(
            tf.reduce_sum(tf.cast(draws < tf.cast(prob, tf.float32), tf.int32) * _BITS, -1), tf.uint8
        )


def drop_out_do_mask(x: Any, mask: Any, keep_prob: Any, name: str | None = None) -> tf.Tensor:
    with tf.name_scope(name or "DropOutDoMask"):
        x = tf.convert_to_tensor(x)
        bits = tf.bitwise.bitwise_and(tf.cast(tf.reshape(mask, [-1, 1]), tf.int32), _BITS)
        kept = tf.reshape(tf.reshape(bits, [-1])[: tf.size(x)], tf.shape(x)) > 0
        return tf.compat.v2.where(kept, x / tf.cast(keep_prob, x.dtype), tf.zeros([], x.dtype))


def fast_gelu(features: Any, name: str | None = None) -> tf.Tensor:
    """The sigmoid approximation."""
    with tf.name_scope(name or "FastGelu"):
        features = tf.convert_to_tensor(features)
        return features * tf.sigmoid(1.702 * features)


def prelu(x: Any, weight: Any) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    return tf.compat.v2.where(x > 0, x, x * weight)


def centralization(x: Any, axes: Any, name: str | None = None) -> tf.Tensor:
    return tf.subtract(x, tf.reduce_mean(x, axes, keepdims=True), name)


def gelu(x: Any, name: str | None = None) -> tf.Tensor:
    """The tanh approximation, which is what Ascend's Gelu computes."""
    with tf.name_scope(name or "Gelu"):
        x = tf.convert_to_tensor(x)
        # Beyond 10 the tanh is 1 anyway, while in float16 the cube would overflow and give NaN gradients.
        near = tf.clip_by_value(x, -10, 10)
        return x * (0.5 + 0.5 * tf.tanh(math.sqrt(2 / math.pi) * near * (1 + 0.044715 * tf.square(near))))


def initialize_system(name: str | None = None) -> tf.Operation:
    return tf.no_op(name or "NPUInit")


def shutdown_system(name: str | None = None) -> tf.Operation:
    return tf.no_op(name or "NPUShutdown")


def variable_initializer_in_host(var_list: Any) -> tf.Operation:
    return tf.compat.v1.variables_initializer(var_list, name="var_in_host")


def without_npu_compile_scope() -> ContextManager[None]:
    """On Ascend these ops run on the host, where no precision mode reaches them."""
    return keep_dtype_scope()
