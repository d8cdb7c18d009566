"""Shortens the lives of float32 activations."""

from .draft import Draft


def apply(draft: Draft) -> None:
    return
