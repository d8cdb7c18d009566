"""Amounts of memory, durations and percentages, as people write them."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

_PREFIXES = "kmgt"
_AMOUNT = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*(?:b|([{_PREFIXES}])(i?)b)?\s*", re.IGNORECASE)


def to_bytes(limit: Any) -> int:
    """Parses a memory limit. A megabyte, "MB", is 10**6 bytes, and "MiB" is 2**20."""
    problem = f'memory_limit must be a positive number of bytes, or like "300MB" or "1.5 GiB", not {limit!r}'
    if isinstance(limit, bool) or not isinstance(limit, (str, numbers.Real)):
        raise TypeError(problem)
    if isinstance(limit, str):
        match = _AMOUNT.fullmatch(limit)
        if not match:
            raise ValueError(problem)
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        limit = float(number) * (1024 if binary else 1000) ** power
    if not 1 <= limit < math.inf:
        raise ValueError(problem)
    return int(limit)


def to_text(amount: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} TB"


def duration(seconds: float) -> str:
    amount = seconds * 1e6
    for unit in ("µs", "ms"):
        if amount < 999.5:
            return f"{round(amount, 2):.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} s" if amount < 999.5 else f"{amount:,.0f} s"


def percent(share: float) -> str:
    return "not finite" if math.isinf(share) else f"{float(f'{share * 100:.2g}'):g}%"
