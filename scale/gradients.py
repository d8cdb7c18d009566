"""Small operations on gradients that may be dense, sparse or None."""

from __future__ import annotations

import collections
from typing import Any, Callable, Sequence

import tensorflow as tf

from castwise.base.tf import tf_compat


def map_values(function: Callable[[tf.Tensor], tf.Tensor], grad: Any) -> Any:
    if grad is None:
        return None
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(function(grad.values), grad.indices, grad.dense_shape)
    return function(tf.convert_to_tensor(grad))


def values_of(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def local(grad: Any) -> tf.Tensor | None:
    """The gradient's values, captured by the function that is being traced, if one is."""
    tensor = None if grad is None else tf.convert_to_tensor(values_of(grad))
    is_foreign = tensor is not None and tf_compat.in_function() and not tf_compat.is_from_here(tensor)
    return tf.identity(tensor) if is_foreign else tensor


def distinct(grads: Sequence[Any]) -> list[Any]:
    """Copies each eager gradient that several sources share, since a tape never frees that."""
    counts = collections.Counter(map(id, grads)) if tf.executing_eagerly() else collections.Counter()
    return [map_values(tf.identity, grad) if counts[id(grad)] > 1 else grad for grad in grads]


def cast(grad: Any, dtype: tf.DType) -> Any:
    return map_values(lambda values: values if values.dtype == dtype else tf.cast(values, dtype), grad)


def widen(grad: Any) -> Any:
    """`grad` in float32, if it is in 16 bits."""
    return map_values(lambda values: tf.cast(values, wide_type(values.dtype)), grad)


def wide_type(dtype: tf.DType) -> tf.DType:
    return tf.float32 if is_16_bit(dtype) else dtype.base_dtype


def is_16_bit(dtype: tf.DType) -> bool:
    return dtype.base_dtype in (tf.float16, tf.bfloat16)


def dense(grad: Any, variable: Any) -> tf.Tensor:
    """Densifies a gradient. Unlike `tf.convert_to_tensor`, it needs no `dense_shape` and never warns."""
    if not isinstance(grad, tf.IndexedSlices):
        return grad
    return tf.math.unsorted_segment_sum(grad.values, grad.indices, int(variable.shape[0]))
