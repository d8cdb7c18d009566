"""Finds what a misspelt name was meant to be."""

from __future__ import annotations

import difflib
from typing import Iterable


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "did you mean" clause to end an error message with; empty if no name is close."""
    match = nearest(name, known)
    return f"; did you mean {match!r}?" if match else ""
