"""The changes that the products stage makes."""

from __future__ import annotations

from typing import NamedTuple


class Restate(NamedTuple):
    """A convolution, or one of its gradients, becomes a matrix product."""

    name: str
    reason: str
    # The height and width of its filter.
    window: tuple[int, ...]


class Contract(NamedTuple):
    """A batch of products, with the cast and the sum that follow it, becomes one product and the cast."""

    name: str
    reason: str
    batch_axes: int
    cast: str
    total: str
