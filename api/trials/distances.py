"""How far results are from float32's, added up over batches. Large arrays are taken in pieces."""

from __future__ import annotations

import math
from typing import Iterator

import numpy as np

_PIECE = 1 << 18
# How many standard errors a share that is measured on a sample may be off by.
_MARGIN = 2


class Difference:
    """It is infinite if a value is not finite where float32's is. Other such values do not count."""

    def __init__(self) -> None:
        self._largest = self._largest_error = self.squares = self.squared_errors = 0.0
        self._count = self._unequal = 0

    def add(self, expected: np.ndarray, actual: np.ndarray, scale: float = 1.0) -> None:
        """`actual` is `scale` times too large."""
        expected, actual = np.asarray(expected), np.asarray(actual)
        if expected.shape != actual.shape or expected.dtype.kind in "biuOSU":
            size = max(expected.size, actual.size)
            self._count += size
            self._unequal += int(np.sum(expected != actual)) if expected.shape == actual.shape else size
            return
        wide = np.complex128 if np.iscomplexobj(expected) else np.float64
        for pieces in _pieces(expected, actual, 1):
            wanted, got = (each.astype(wide).ravel() for each in pieces)
            finite = np.isfinite(wanted)
            if not finite.all():
                wanted, got = wanted[finite], got[finite]
            error = got / scale - wanted
            if not np.isfinite(error).all():
                self._largest_error = self.squared_errors = math.inf
                return
            self._largest = max(self._largest, float(np.abs(wanted).max(initial=0)))
            self._largest_error = max(self._largest_error, float(np.abs(error).max(initial=0)))
            # BLAS would leave threads spinning while TensorFlow runs.
            self.squares += float(np.square(np.abs(wanted)).sum())
            self.squared_errors += float(np.square(np.abs(error)).sum())

    @property
    def by_peak(self) -> float:
        """The largest difference over the largest value; for what is not a float, the share that differs."""
        return max(ratio(self._largest_error, self._largest), ratio(self._unequal, self._count))

    @property
    def by_norm(self) -> float:
        return math.sqrt(ratio(self.squared_errors, self.squares))


class Choices:
    """Each row of logits or probabilities is a distribution along the last axis. An integer is a choice."""

    def __init__(self) -> None:
        self.rows = self._changed = 0
        self._divergence: float | None = None

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        expected, actual = np.asarray(expected), np.asarray(actual)
        is_chosen = expected.dtype.kind in "biuOSU"
        rows = expected.size if is_chosen else expected.size // max(expected.shape[-1], 1)
        self.rows += rows
        if expected.shape != actual.shape:
            self._changed += rows
        elif is_chosen:
            self._changed += int(np.sum(expected != actual))
        elif rows:
            for wanted, got in _pieces(expected, actual, expected.shape[-1]):
                # Where float32 has a tie, either choice is right.
                chosen = wanted[np.arange(len(wanted)), got.argmax(-1)]
                self._changed += int(np.sum((chosen != wanted.max(-1)) | np.isnan(got).any(-1)))
                self._divergence = (self._divergence or 0) + _divergence(wanted, got)

    @property
    def changed(self) -> float:
        return ratio(self._changed, self.rows)

    @property
    def at_most(self) -> float:
        """What the share of changed choices is unlikely to exceed on other data."""
        return min(self.changed + self._spread, 1.0)

    @property
    def at_least(self) -> float:
        """One changed choice may be a near tie, however few rows there are."""
        return max(self.changed - self._spread, 0.0) if self._changed > 1 else 0.0

    @property
    def divergence(self) -> float | None:
        return None if self._divergence is None else max(self._divergence / self.rows, 0.0)

    @property
    def _spread(self) -> float:
        return _MARGIN * math.sqrt(self.changed * (1 - self.changed) / max(self.rows, 1))


def ratio(difference: float, size: float) -> float:
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else float(difference > 0)


def percent(share: float) -> str:
    return "not finite" if math.isinf(share) else f"{float(f'{share * 100:.2g}'):g}%"


def _pieces(expected: np.ndarray, actual: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    expected, actual, step = expected.reshape(-1, width), actual.reshape(-1, width), max(_PIECE // width, 1)
    return ((expected[at : at + step], actual[at : at + step]) for at in range(0, len(expected), step))


def _divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    """The sum over the rows of KL(expected || actual)."""
    are_probabilities = expected.min() >= 0 and np.allclose(expected.sum(-1), 1, atol=1e-3)

    def logarithms(rows: np.ndarray) -> np.ndarray:
        rows = rows.astype(np.float64)
        rows = np.log(np.maximum(rows, np.finfo(np.float32).tiny)) if are_probabilities else rows
        rows -= rows.max(-1, keepdims=True)
        return rows - np.log(np.exp(rows).sum(-1, keepdims=True))

    with np.errstate(invalid="ignore"):
        wanted, got = logarithms(expected), logarithms(actual)
        total = float(np.sum(np.exp(wanted) * (wanted - got), where=np.isfinite(wanted)))
    return total if math.isfinite(total) else math.inf
