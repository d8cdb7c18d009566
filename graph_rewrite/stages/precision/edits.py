"""The changes that the precision stage makes."""

from __future__ import annotations

from typing import NamedTuple

# The ops' types are the plan's decisions. These come on top.


class Guard(NamedTuple):
    """A write leaves the elements alone for which it has no finite value."""

    name: str
    reason: str


class Scale(NamedTuple):
    """A matrix op gets these inputs times a power of two, and its result is divided by that."""

    name: str
    reason: str
    operands: tuple[int, ...]
    # Of all its inputs; -1 where unknown.
    ranks: tuple[int, ...]
    # Whether each example, along the first axis of the gradient and of the result, has a scale of its own.
    per_example: bool


class Order(NamedTuple):
    """The node gets casts of its own for these inputs, which wait for all that it waits for."""

    name: str
    reason: str
    inputs: tuple[int, ...]


class Hoist(NamedTuple):
    """The tensor of this name, which is the same in every iteration, is cast before its loop."""

    name: str
    reason: str
    # The Enter that brings it in, or else the handle of the variable that it is read from.
    enter: str
    is_read: bool


class Narrow(NamedTuple):
    """The Enter of an empty list gets one that holds 16 bits."""

    name: str
    reason: str
    dtype: str


class Detach(NamedTuple):
    """The function of this op becomes a clone without alternatives, which Grappler may inline."""

    name: str
    reason: str


class Round(NamedTuple):
    """Throughout the body, CastwiseRound takes the place of a cast there and back. It has no name."""

    name: str
    reason: str
