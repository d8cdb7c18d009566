"""The three float types that the pass moves between, and what each can hold."""

from __future__ import annotations

import numpy as np
from tensorflow.core.framework import types_pb2

FLOAT32 = "float32"
FLOAT16 = "float16"
BFLOAT16 = "bfloat16"

ENUM = {FLOAT32: types_pb2.DT_FLOAT, FLOAT16: types_pb2.DT_HALF, BFLOAT16: types_pb2.DT_BFLOAT16}
NAME = {enum: name for name, enum in ENUM.items()}

LARGEST = {FLOAT16: 65504.0, BFLOAT16: 3.38e38}
# Below this, rounding alone costs a value half a percent: seven bits above the least subnormal.
SMALLEST = {FLOAT16: 2.0**-17, BFLOAT16: 2.0**-126}
SIGNIFICANT_BITS = {FLOAT16: 11, BFLOAT16: 8}


def to_bits(values: np.ndarray, dtype: str) -> np.ndarray:
    """Rounds float32 values to the nearest of a 16-bit type, and returns their bit patterns."""
    if dtype == FLOAT16:
        with np.errstate(over="ignore"):
            return values.astype(np.float16).view(np.uint16)
    # NumPy has no bfloat16, and the one in older TensorFlow truncates.
    bits = values.view(np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest).astype(np.uint16)


def from_bits(bits: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == FLOAT16:
        return bits.view(np.float16).astype(np.float32)
    return (bits.astype(np.uint32) << 16).view(np.float32)
