"""Asks NVIDIA's driver itself. That opens no context, and so takes none of a GPU's memory."""

from __future__ import annotations

import ctypes

_LIBRARY = "libcuda.so.1"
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


def _ask(function: str, *arguments: int) -> int | None:
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    answer = ctypes.c_int()
    failed = driver.cuInit(0) or getattr(driver, function)(ctypes.byref(answer), *arguments)
    return None if failed else answer.value
