"""The adapter's ops and scopes, in stock TensorFlow."""

from __future__ import annotations

import math
from typing import Any, ContextManager

import tensorflow as tf

from castwise.entry.keep_dtype import keep_dtype_scope


def dropout(
    x: Any, keep_prob: Any, noise_shape: Any = None, seed: int | None = None, name: str | None = None
) -> tf.Tensor:
    if isinstance(keep_prob, (int, float)) and not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, not {keep_prob!r}")
    x = tf.convert_to_tensor(x)
    rate = 1.0 - keep_prob if isinstance(keep_prob, (int, float)) else 1 - tf.cast(keep_prob, x.dtype)
    return tf.compat.v2.nn.dropout(x, rate, noise_shape, seed, name)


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
