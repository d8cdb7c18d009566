"""Chooses between a fused op and its stock-op form, device by device."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Iterator, Sequence

import tensorflow as tf

from castwise.base.tf import tracing
from castwise.ops import loader, selfcheck

# Not thread-local, because tf.distribute traces each replica in a thread of its own.
_open_stock_scopes: list[None] = []


@contextlib.contextmanager
def stock_ops() -> Iterator[None]:
    """Builds castwise's ops from TensorFlow's own, for a graph that must load without castwise."""
    _open_stock_scopes.append(None)
    try:
        yield
    finally:
        _open_stock_scopes.pop()


def fused_ops(device: str) -> Any | None:
    """The module of raw fused ops if they can run on `device` in the graph being built, else None.

    An empty `device` means that TensorFlow has yet to choose one.
    """
    if _open_stock_scopes or tracing.needs_stock_ops():
        return None
    spec = tf.DeviceSpec.from_string(device)
    kind = spec.device_type or ("GPU" if loader.gpus() else "CPU")
    # A parameter server builds no graph, so it never loads the kernels.
    if kind not in ("CPU", "GPU") or spec.job == "ps":
        return None
    instead = f"using TensorFlow's slower stock ops in place of the fused {kind} ops"
    return loader.or_warn(_proven_gpu_kernels if kind == "GPU" else loader.kernels, instead)


def _proven_gpu_kernels() -> Any:
    module = loader.gpu_kernels()
    selfcheck.prove_gpu_kernels()
    return module


def by_device(tensors: Sequence[tf.Tensor]) -> dict[str, list[int]]:
    """The positions of `tensors`, grouped by device, so that no op has to pull a tensor from another."""
    groups: dict[str, list[int]] = {}
    for position, tensor in enumerate(tensors):
        groups.setdefault(tensor.device or "", []).append(position)
    return groups


def on(device: str) -> ContextManager[Any]:
    return tf.device(device) if device else contextlib.nullcontext()
