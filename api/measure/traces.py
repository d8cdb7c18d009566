"""Summaries of each op's values in a run, small enough to keep."""

from __future__ import annotations

import collections
import functools
import math
from typing import NamedTuple, Sequence

import numpy as np

from castwise.graph_rewrite.graph import precision
from castwise.verification.distances import extent, norm_error

from .probes import Site

# Keeping every value would take more memory than the step does, and a loop multiplies that.
_SAMPLE = 2048
_SAMPLE_IN_LONG_LOOP = 64
_LONG_LOOP = 32


class Sketch(NamedTuple):
    """A summary of one tensor's value in one execution of its op."""

    size: int
    non_finite: int
    # The largest finite magnitude.
    peak: float
    sample: np.ndarray


class Peaks:
    """A listener for probes: the largest finite magnitude of each op's results, and then of its inputs."""

    def __init__(self) -> None:
        self.of: dict[Site, list[float]] = {}

    def __call__(self, site: Site, results: Sequence[np.ndarray], inputs: Sequence[np.ndarray]) -> None:
        peaks = [extent(np.asarray(array, np.float32))[0] for array in (*results, *inputs)]
        self.of[site] = list(map(max, peaks, self.of.get(site, peaks)))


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
        self.order.append((site, len(runs)))
        runs.append([_sketch(np.ravel(array), limit, dtype) for array in (*results, *inputs)])


def _sketch(values: np.ndarray, limit: int, rounded_to: str | None) -> Sketch:
    values = values.astype(np.float32, copy=False)
    peak, non_finite = extent(values)
    sample = values[_positions(values.size, limit)] if values.size > limit else values.copy()
    if rounded_to:
        sample = precision.from_bits(precision.to_bits(sample, rounded_to), rounded_to)
        non_finite += peak > precision.LARGEST[rounded_to]
    return Sketch(values.size, non_finite, peak, sample)


@functools.lru_cache(maxsize=256)
def _positions(size: int, count: int) -> np.ndarray:
    # A fixed stride could fall on one channel every time.
    return np.random.RandomState(0).randint(size, size=count)


def sketch_error(expected: Sketch, actual: Sketch) -> float:
    if actual.non_finite > expected.non_finite:
        return math.inf
    if actual.size != expected.size:
        return 1.0
    return norm_error(expected.sample, actual.sample)
