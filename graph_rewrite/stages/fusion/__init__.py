"""Fuses chains of cheap ops on the CPU. Start at stage.py."""

from .decide import apply

__all__ = ["apply"]
