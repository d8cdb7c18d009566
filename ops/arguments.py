"""Checks and converts the arguments that the fused ops share."""

from __future__ import annotations

from typing import Any, Iterable

import tensorflow as tf

_FLOAT_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


def as_list(values: Iterable[Any], name: str) -> list[Any]:
    # Iterating over a lone tensor would quietly yield its rows.
    if tf.is_tensor(values) or isinstance(values, tf.IndexedSlices):
        raise TypeError(f"`{name}` must be a list, not a single {type(values).__name__}: wrap it in [].")
    return list(values)


def float_values(tensor: Any, name: str) -> tf.Tensor:
    """The dense values of a tensor or `IndexedSlices` of any float type."""
    values = tf.convert_to_tensor(tensor.values if isinstance(tensor, tf.IndexedSlices) else tensor)
    if values.dtype.base_dtype not in _FLOAT_TYPES:
        raise TypeError(f"`{name}` is {values.dtype.name}; it must be float16, bfloat16, float32 or float64.")
    return values


def scalar(value: Any, name: str, dtype: tf.DType = tf.float32) -> tf.Tensor:
    try:
        tensor = tf.compat.v2.convert_to_tensor(value, dtype_hint=dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be a scalar, not {value!r}.") from error
    if tensor.dtype == tf.string:
        raise TypeError(f"`{name}` must be a scalar, not {value!r}.")
    if tensor.shape.ndims not in (0, None):
        raise ValueError(f"`{name}` must be a scalar, but has shape {tensor.shape}.")
    return tf.cast(tensor, dtype)
