"""The changes that the memory stage makes."""

from __future__ import annotations

from typing import NamedTuple


class Recompute(NamedTuple):
    """The node gets a copy, for some of its readers."""

    name: str
    reason: str
    copy: str
    # Each is a node, which may be a copy too, and the index of its input.
    readers: tuple[tuple[str, int], ...]


class Drop(NamedTuple):
    name: str
    reason: str


class Wait(NamedTuple):
    name: str
    reason: str
    gate: str
