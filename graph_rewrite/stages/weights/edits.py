"""The changes that the weights stage makes."""

from __future__ import annotations

from typing import NamedTuple


class Share(NamedTuple):
    """A rounded copy of a constant becomes a cast of that constant."""

    name: str
    reason: str
    source: str
    dtype: str


class Weight(NamedTuple):
    name: str
    reason: str
    # The type that it is stored in. If that is float32, only the reason is of interest.
    dtype: str
