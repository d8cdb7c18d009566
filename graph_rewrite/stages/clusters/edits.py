"""The changes that the clusters stage makes."""

from __future__ import annotations

from typing import NamedTuple

ATTRIBUTE = "_XlaCompile"


class Exclude(NamedTuple):
    name: str
    reason: str
