"""What is remembered of each op's values in a run, and how far two sets of values are apart."""

from __future__ import annotations

import collections
import functools
import math
from typing import NamedTuple, Sequence

import numpy as np

from castwise.graph_rewrite.graph import precision

from .probes import Site

# Keeping every value would take more memory than the step does, and a loop multiplies that.
_SAMPLE = 2048
_SAMPLE_IN_LONG_LOOP = 64
_LONG_LOOP = 32


class Sketch(NamedTuple):
    """One tensor at one time."""

    size: int
    non_finite: int
    # The largest finite magnitude.
    peak: float
    sample: np.ndarray


class Trace:
    """A listener for probes. `rounded` gives the type of each emulated op, whose rounding comes later."""

    def __init__(self, rounded: dict[tuple[str, str], str] | None = None) -> None:
        self._rounded = rounded or {}
        # For each time that the op ran, its results and then any inputs.
        self.sketches: dict[Site, list[list[Sketch]]] = collections.defaultdict(list)
        self.order: list[tuple[Site, int]] = []

    def __call__(self, site: Site, results: Sequence[np.ndarray], inputs: Sequence[np.ndarray]) -> None:
        runs, dtype = self.sketches[site], self._rounded.get(site.key)
        limit = _SAMPLE if len(runs) < _LONG_LOOP else _SAMPLE_IN_LONG_LOOP
        arrays = [np.asarray(array, np.float32).ravel() for array in (*results, *inputs)]
        if dtype:
            arrays = [precision.from_bits(precision.to_bits(array, dtype), dtype) for array in arrays]
        self.order.append((site, len(runs)))
        runs.append([_sketch(array, limit) for array in arrays])


def _sketch(values: np.ndarray, limit: int) -> Sketch:
    finite = np.isfinite(values)
    peak = float(np.abs(values if finite.all() else values[finite]).max(initial=0))
    sample = values[_positions(values.size, limit)] if values.size > limit else values.copy()
    return Sketch(values.size, values.size - int(np.count_nonzero(finite)), peak, sample)


@functools.lru_cache(maxsize=256)
def _positions(size: int, count: int) -> np.ndarray:
    # A fixed stride could fall on one channel every time.
    return np.random.RandomState(0).randint(size, size=count)


def sketch_error(expected: Sketch, actual: Sketch) -> float:
    if actual.non_finite > expected.non_finite:
        return math.inf
    if actual.size != expected.size:
        return 1.0
    return norm_error([expected.sample], [actual.sample])


def peak_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The largest difference over the largest value; for what is not a float, the share that differs."""
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        return 1.0
    if expected.dtype.kind in "biuOSU":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    wanted, difference = _where_finite(expected, actual)
    return _ratio(float(np.abs(difference).max(initial=0)), float(np.abs(wanted).max(initial=0)))


def norm_error(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """The norm of the difference over the norm of `expected`, with the arrays taken as one vector."""
    difference = size = 0.0
    for pair in zip(expected, actual):
        wanted, off = _where_finite(*pair)
        size += float(np.vdot(wanted, wanted).real)
        difference += float(np.vdot(off, off).real)
    return _ratio(math.sqrt(difference), math.sqrt(size))


def _where_finite(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    wide = np.complex128 if np.iscomplexobj(expected) else np.float64
    wanted, got = np.asarray(expected).astype(wide), np.asarray(actual).astype(wide)
    finite = np.isfinite(wanted)
    return wanted[finite], got[finite] - wanted[finite]


def _ratio(difference: float, size: float) -> float:
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else float(difference > 0)
