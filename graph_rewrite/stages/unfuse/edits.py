"""The changes that the unfuse stage makes."""

from __future__ import annotations

from typing import NamedTuple


class Split(NamedTuple):
    name: str
    reason: str
    # With oneDNN, the remapper also calls it a bias when an Add has an operand like [1, n].
    bias_is_vector: bool
