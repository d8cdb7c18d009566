"""Takes small samples of eager tensors, where they are, and rounds tensors as a lowered op would."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from castwise.base.tf import eager_ops, internals
from castwise.graph_rewrite.graph import precision, sizes

from .distances import extent

_ELEMENTS = 2048
_ROWS = _COLUMNS = 96
_FLOAT, _INT = tf.float32.as_datatype_enum, tf.int32.as_datatype_enum


def rounded(tensor: Any, dtype: str) -> Any:
    return eager_ops.cast(eager_ops.cast(tensor, precision.ENUM[dtype]), _FLOAT)


def elements(tensor: Any) -> np.ndarray:
    """Some of them, at the same positions in every tensor of its size."""
    count = sizes.product(eager_ops.shape_of(tensor))
    return _array(taken(_reshaped(tensor, count), _positions(count, _ELEMENTS), 0))


def matrix(tensor: Any, axis: int) -> np.ndarray:
    """Some positions along `axis`, as columns, at some positions along all the other axes, as rows."""
    shape = eager_ops.shape_of(tensor) or (1,)
    axis %= len(shape)
    before, width, after = sizes.product(shape[:axis]), shape[axis], sizes.product(shape[axis + 1 :])
    rows = _positions(before * after, _ROWS)
    starts = rows // max(after, 1) * (width * after) + rows % max(after, 1)
    places = starts[:, None] + _positions(width, _COLUMNS) * after
    return _array(taken(_reshaped(tensor, before * width * after), places, 0))


def peak(tensor: Any) -> float:
    """The largest finite magnitude."""
    if "CPU" not in tensor.backing_device:
        flat = _reshaped(tensor, -1)
        ends = [float(eager_ops.call(op, flat, tf.constant(0), T=_FLOAT, Tidx=_INT)) for op in ("Min", "Max")]
        if np.isfinite(ends).all():
            return max(map(abs, ends))
    return extent(internals.viewed(tensor))[0]


def taken(tensor: Any, positions: np.ndarray, axis: int) -> Any:
    types = {"Tparams": eager_ops.type_of(tensor), "Tindices": tf.int64, "Taxis": _INT}
    return eager_ops.call("GatherV2", tensor, tf.constant(positions, tf.int64), tf.constant(axis), **types)


def _reshaped(tensor: Any, count: int) -> Any:
    shape = tf.constant([count], tf.int64)
    return eager_ops.call("Reshape", tensor, shape, T=eager_ops.type_of(tensor), Tshape=tf.int64)


def _array(tensor: Any) -> np.ndarray:
    return np.asarray(tensor.numpy())


@functools.lru_cache(maxsize=256)
def _positions(size: int, count: int) -> np.ndarray:
    # A fixed stride could fall on one channel every time.
    return np.arange(size) if size <= count else np.random.RandomState(0).randint(size, size=count)
