"""The changes that the fusion stage makes."""

from __future__ import annotations

from typing import NamedTuple


class Fuse(NamedTuple):
    """A new op of this name does the work of `nodes`, which come producers first."""

    name: str
    reason: str
    nodes: tuple[str, ...]
    device: str
    # Those whose results it gives, under their old names.
    stored: tuple[str, ...]
    # Its control inputs.
    waits: tuple[str, ...]
    # Those that others only wait for. Each becomes a NoOp, with these control inputs.
    stand_ins: tuple[tuple[str, tuple[str, ...]], ...]
