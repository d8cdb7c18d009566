"""How far results are from float32's, added up over batches. Large arrays are taken in pieces."""

from __future__ import annotations

import math
from typing import Iterable, Iterator

import numpy as np

_PIECE = 1 << 18
# How many standard errors a share that is measured on a sample may be off by.
_MARGIN = 2
# A spread below this share of the values' size may be no more than float32's own rounding.
_NO_SPREAD = 2.0**-19
# A column is also judged alone if its mean is this many times its spread, and it has this many rows.
_OFFSET, _ENOUGH_ROWS = 8, 32


class _Columns:
    """Sums for each position along the last axis, over the examples and their other positions."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self.deviations, self.errors = np.zeros((4, width))
        self.low, self.high = np.full(width, np.inf), np.full(width, -np.inf)
        self.largest_error = 0.0

    def add(self, wanted: np.ndarray, error: np.ndarray) -> None:
        counts = np.isfinite(wanted)
        count = counts.sum(0)
        values = np.where(counts, wanted, 0)
        mean = values.sum(0) / np.maximum(count, 1)
        # Squares about each piece's own mean stay exact beside a large offset.
        share, step = count / np.maximum(self.count + count, 1), mean - self.mean
        self.deviations += np.square((values - mean) * counts).sum(0) + np.square(step) * self.count * share
        self.mean += step * share
        self.count += count
        self.errors += np.square(error).sum(0)
        self.low = np.minimum(self.low, np.where(counts, wanted, np.inf).min(0))
        self.high = np.maximum(self.high, np.where(counts, wanted, -np.inf).max(0))
        self.largest_error = max(self.largest_error, float(np.abs(error).max(initial=0)))

    @property
    def squares(self) -> float:
        return float(np.sum(self.deviations + self.count * np.square(self.mean)))

    @property
    def by_size(self) -> float:
        return ratio(self.largest_error, float(np.maximum(self.high, -self.low).max(initial=0)))

    @property
    def by_spread(self) -> float:
        mean, spread = self.mean, float(self.deviations.sum())
        if spread <= _NO_SPREAD**2 * self.squares:
            # The examples are all the same, or there is only one. Its elements may still differ.
            mean = np.full_like(mean, np.sum(mean * self.count) / max(self.count.sum(), 1))
            spread = float(np.sum(self.count * np.square(self.mean - mean)))
        if spread <= _NO_SPREAD**2 * self.squares:
            return self.by_size
        reach = float(np.maximum(self.high - mean, mean - self.low).max())
        # A target with a large offset must not hide behind one that varies more.
        offsets = self.count * np.square(self.mean)
        alone = (self.count >= _ENOUGH_ROWS) & (offsets * _OFFSET**-2 > self.deviations)
        alone &= self.deviations > _NO_SPREAD**2 * offsets
        squared = max(
            self.errors.sum() / spread, (self.errors[alone] / self.deviations[alone]).max(initial=0)
        )
        return max(math.sqrt(squared), self.largest_error / reach)


class Difference:
    """One tensor's error against float32, summed over batches.

    It is infinite if a value is not finite where float32's is. Other such values do not count.
    """

    def __init__(self) -> None:
        # By the length of the last axis, which may change from batch to batch.
        self._columns: dict[int, _Columns] = {}
        self._count = self._unequal = 0
        self.is_finite = True

    def add(self, expected: np.ndarray, actual: np.ndarray, scale: float = 1.0) -> None:
        """`actual` is `scale` times too large."""
        expected, actual = np.asarray(expected), np.asarray(actual)
        if expected.shape != actual.shape or expected.dtype.kind in "biuOSU":
            size = max(expected.size, actual.size)
            self._count += size
            self._unequal += int(np.sum(expected != actual)) if expected.shape == actual.shape else size
            return
        if np.iscomplexobj(expected):
            expected, actual = (np.stack([array.real, array.imag], -1) for array in (expected, actual))
        width = expected.shape[-1] if expected.ndim > 1 else 1
        for pieces in _pieces(expected, actual, width) if expected.size else ():
            wanted, got = (piece.astype(np.float64) for piece in pieces)
            with np.errstate(invalid="ignore"):
                error = np.where(np.isfinite(wanted), got / scale - wanted, 0)
            if not np.isfinite(error).all():
                self.is_finite = False
                return
            if width not in self._columns:
                self._columns[width] = _Columns(width)
            self._columns[width].add(wanted, error)

    @property
    def squares(self) -> float:
        return sum(columns.squares for columns in self._columns.values())

    @property
    def squared_errors(self) -> float:
        return (
            sum(float(columns.errors.sum()) for columns in self._columns.values())
            if self.is_finite
            else math.inf
        )

    @property
    def by_spread(self) -> float:
        """The error over the spread across examples: by norm, or at its largest, whichever is more.

        For what is not a float, it is the share that differs.
        """
        return self._worst(columns.by_spread for columns in self._columns.values())

    @property
    def by_size(self) -> float:
        """The largest difference over the largest value."""
        return self._worst(columns.by_size for columns in self._columns.values())

    @property
    def by_norm(self) -> float:
        return math.sqrt(ratio(self.squared_errors, self.squares))

    def _worst(self, errors: Iterable[float]) -> float:
        return max([ratio(self._unequal, self._count), *errors]) if self.is_finite else math.inf


class Agreement:
    """Top-1 agreement and KL divergence, summed over batches.

    Each row of logits or probabilities is a distribution along the last axis. An integer is a choice.
    """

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
        """A lower bound on that share. One changed choice may be a near tie, however few rows there are."""
        return max(self.changed - self._spread, 0.0) if self._changed > 1 else 0.0

    @property
    def divergence(self) -> float | None:
        return None if self._divergence is None else max(self._divergence / self.rows, 0.0)

    @property
    def _spread(self) -> float:
        return _MARGIN * math.sqrt(self.changed * (1 - self.changed) / max(self.rows, 1))


def spread_error(expected: np.ndarray, actual: np.ndarray) -> float | None:
    """The spread of the error over that of `expected`, from row to row. None if the rows are all the same.

    Columns in which `expected` is not finite do not count.
    """
    finite = np.isfinite(expected).all(0)
    wanted, got = (matrix[:, finite].astype(np.float64) for matrix in (expected, actual))
    if not np.isfinite(got).all():
        return math.inf
    spread = float(wanted.var(0).sum()) if wanted.size else 0.0
    if spread * len(wanted) <= _NO_SPREAD**2 * np.square(wanted).sum():
        return None
    return math.sqrt(float((got - wanted).var(0).sum()) / spread)


def norm_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """`Difference.by_norm` for one pair of small arrays."""
    finite = np.isfinite(expected)
    wanted, got = (values[finite].astype(np.float64) for values in (expected, actual))
    return math.sqrt(ratio(float(np.square(got - wanted).sum()), float(np.square(wanted).sum())))


def extent(values: np.ndarray) -> tuple[float, int]:
    """The largest finite magnitude, and how many values are not finite. Mostly that takes no copy."""
    with np.errstate(invalid="ignore"):
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if math.isfinite(low + high):
        return max(high, -low), 0
    finite = values[np.isfinite(values)]
    return extent(finite)[0], values.size - finite.size


def ratio(difference: float, size: float) -> float:
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else float(difference > 0)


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
