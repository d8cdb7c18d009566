"""The changes that the checks stage makes."""

from __future__ import annotations

from typing import NamedTuple


class Check(NamedTuple):
    """What reads the op's result waits for a test, which fails with `message`."""

    name: str
    reason: str
    # The tensors that its operands are made from, before any cast.
    sources: tuple[str, ...]
    # The type that its result is yet to be rounded to, if it is emulated.
    rounded_to: str
    message: str
