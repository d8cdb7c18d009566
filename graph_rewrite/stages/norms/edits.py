"""The changes that the norms stage makes."""

from __future__ import annotations

from typing import NamedTuple


class Absorb(NamedTuple):
    """The norm of this name takes in the BiasAdd that it reads, which becomes an Identity."""

    name: str
    reason: str
    # The norm and the gradients that are given a mean, and must get it without the bias.
    given_mean: tuple[str, ...]
