"""Has the C library hand the memory of a freed tensor back to the system."""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALLEST, _LARGEST = 128 << 10, 32 << 20


def return_large_blocks(limit: int) -> None:
    """glibc keeps freed blocks of up to 32 MiB in a heap for each thread, which can double a step's memory.

    The setting is the whole process's, so one that the user has made stands.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # Each block that goes back costs page faults the next time, so the heaps keep a share of the limit.
        for setting, size in ((_M_MMAP_THRESHOLD, limit // 128), (_M_TRIM_THRESHOLD, limit // 32)):
            ctypes.CDLL(None).mallopt(setting, min(max(size, _SMALLEST), _LARGEST))
