"""Reads and converts the tensors held by Const nodes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.tensor_pb2 import TensorProto

from . import precision
from .view import Tensor

_STORAGE = {
    types_pb2.DT_FLOAT: ("float_val", "float32"),
    types_pb2.DT_DOUBLE: ("double_val", "float64"),
    types_pb2.DT_INT32: ("int_val", "int32"),
    types_pb2.DT_INT64: ("int64_val", "int64"),
    types_pb2.DT_HALF: ("half_val", "uint16"),
    types_pb2.DT_BFLOAT16: ("half_val", "uint16"),
}
_SAMPLE_SIZE = 1 << 14
_ABRIDGED = "castwise:"


class Origin(NamedTuple):
    """Which value an abridged constant stands for, and the types that it has been rounded to since."""

    key: int
    roundings: tuple[str, ...]


def abridge(tensor: TensorProto, value: np.ndarray, key: int) -> None:
    """Gives the tensor the value's shape, its extremes and a sample. It can be planned for, but not run."""
    sample = flat = value.ravel()
    if flat.size > _SAMPLE_SIZE:
        # NumPy cannot compare the bfloat16 of older releases.
        wide = flat.astype(np.float32) if flat.itemsize == 2 else flat
        finite = wide if np.isfinite(wide).all() else np.append(wide[np.isfinite(wide)], wide[:1])
        extremes = np.array([pick(part) for part in (wide, finite) for pick in (np.nanmin, np.nanmax)])
        drawn = flat[np.random.RandomState(0).randint(flat.size, size=_SAMPLE_SIZE)]
        sample = np.concatenate([drawn, extremes.astype(flat.dtype)])
    tensor.tensor_content = sample.tobytes()
    for size in value.shape:
        tensor.tensor_shape.dim.add(size=size)
    # It goes wherever the tensor is copied to.
    tensor.tensor_shape.dim[0].name = f"{_ABRIDGED}{key}"


def origin(tensor: TensorProto) -> Origin | None:
    """None unless the tensor is abridged."""
    dims = tensor.tensor_shape.dim
    if not (dims and dims[0].name.startswith(_ABRIDGED)):
        return None
    _, key, *roundings = dims[0].name.split(":")
    return Origin(int(key), tuple(dict.fromkeys(roundings)))


def stored_numbers(tensor: TensorProto) -> np.ndarray | None:
    """The numbers as stored, flat: a tensor filled with one value has one. None for other types."""
    if tensor.dtype not in _STORAGE:
        return None
    field, storage = _STORAGE[tensor.dtype]
    content = tensor.tensor_content
    if content:
        numbers = np.frombuffer(content, storage)
    else:
        numbers = np.array(list(getattr(tensor, field)) or [0], storage)
    return precision.from_bits(numbers, precision.NAME[tensor.dtype]) if field == "half_val" else numbers


def numbers_of(tensor: Tensor) -> tuple[int, ...] | None:
    """The elements of a small constant, such as an axis."""
    if tensor.node.op != "Const":
        return None
    return tuple(tf.make_ndarray(tensor.node.attr("value").tensor).ravel().tolist())


def look_trained(numbers: np.ndarray) -> bool:
    """Whether they may be a frozen variable's: many, varied, and of ordinary size."""
    return bool(
        numbers.size >= 16 and np.unique(numbers[:64]).size > 8 and 2.0**-10 < np.abs(numbers).max() < 2.0**10
    )


def convert(tensor: TensorProto, dtype: str, keep_storage: bool) -> None:
    """Rounds a float32 tensor to `dtype` in place; with `keep_storage` it remains a float32 tensor."""
    numbers = stored_numbers(tensor)
    assert numbers is not None
    if origin(tensor):
        tensor.tensor_shape.dim[0].name += f":{dtype}"
    stored = precision.to_bits(numbers, dtype)
    if keep_storage:
        stored = precision.from_bits(stored, dtype)
    else:
        tensor.dtype = precision.ENUM[dtype]
    if tensor.tensor_content:
        tensor.tensor_content = stored.tobytes()
    else:
        del tensor.float_val[:]
        (tensor.float_val if keep_storage else tensor.half_val).extend(stored.tolist())
