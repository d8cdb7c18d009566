"""What a plan says of the device's own behaviour, where that changes the numbers."""

from __future__ import annotations

from typing import AbstractSet, Iterator

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.precision import FLOAT32

from .device import Device


def about(ops: AbstractSet[tuple[str, str]], device: Device) -> Iterator[str]:
    """`ops` holds each op's name with the type that it computes in."""
    if device.rounds_float32 and any(op in opinfo.ALLOW and dtype == FLOAT32 for op, dtype in ops):
        yield (
            "the matrix ops that stay in float32 still round their inputs to 11 bits on this GPU (TF32). "
            "tf.config.experimental.enable_tensor_float_32_execution(False) stops that."
        )
