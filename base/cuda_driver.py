"""Queries NVIDIA's libraries directly, which opens no CUDA context and so takes no GPU memory."""

from __future__ import annotations

import ctypes
from typing import Any

_LIBRARY = "libcuda.so.1"
_CUDNN = "libcudnn.so.9"
_CAPABILITY_ATTRIBUTES = (75, 76)


def version() -> tuple[int, int] | None:
    """The newest CUDA release that the driver knows; None without a driver."""
    number = _ask("cuDriverGetVersion")
    return None if number is None else (number // 1000, number % 1000 // 10)


def capability(ordinal: int) -> tuple[int, int] | None:
    device = _ask("cuDeviceGet", ordinal)
    if device is None:
        return None
    major, minor = (_ask("cuDeviceGetAttribute", key, device) for key in _CAPABILITY_ATTRIBUTES)
    return None if major is None or minor is None else (major, minor)


def memory(ordinal: int) -> int | None:
    device = _ask("cuDeviceGet", ordinal)
    return None if device is None else _ask("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)


def cudnn_version() -> int:
    """cuDNN's version, like 91300 for 9.13, once TensorFlow has listed its GPUs. 0 before version 9."""
    try:
        return int(ctypes.CDLL(_CUDNN).cudnnGetVersion())
    except OSError:
        return 0


def _ask(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int | None:
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    answer = kind()
    failed = driver.cuInit(0) or getattr(driver, function)(ctypes.byref(answer), *arguments)
    return None if failed else int(answer.value)
