"""Fuses chains of cheap ops."""

from ..draft import Draft


def apply(draft: Draft) -> None:
    return
