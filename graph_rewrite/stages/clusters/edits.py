"""The changes that the clusters stage makes."""

from __future__ import annotations

from typing import NamedTuple

ATTRIBUTE = "_XlaCompile"
# Set on an op that has its `Mask`.
MASKED = "_castwise_masked"


class Exclude(NamedTuple):
    name: str
    reason: str


class Mask(NamedTuple):
    """The gradient op reads a one in the place of its op's result, wherever the incoming gradient is zero."""

    name: str
    reason: str
