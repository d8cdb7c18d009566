"""The changes that the precision stage makes."""

from __future__ import annotations

import dataclasses

from castwise.graph_rewrite.rewrite.patch import Patch

# The ops' types are the plan's decisions. These come on top, and `apply` writes them with the casts.


class Guard(Patch):
    """A write leaves the elements alone for which it has no finite value."""


@dataclasses.dataclass
class Scale(Patch):
    """A matrix op gets these inputs times a power of two, and its result is divided by that."""

    operands: tuple[int, ...]
    # Of all its inputs; -1 where unknown.
    ranks: tuple[int, ...]
    # Whether each example, along the first axis of the gradient and of the result, has a scale of its own.
    per_example: bool


@dataclasses.dataclass
class Order(Patch):
    """The node gets casts of its own for these inputs, which wait for all that it waits for."""

    inputs: tuple[int, ...]


@dataclasses.dataclass
class Hoist(Patch):
    """The tensor of this name, which is the same in every iteration, is cast before its loop."""

    # The Enter that brings it in, or else the handle of the variable that it is read from.
    enter: str
    is_read: bool


@dataclasses.dataclass
class Narrow(Patch):
    """The Enter of an empty list gets one that holds 16 bits."""

    dtype: str


class Detach(Patch):
    """The function of this op becomes a clone without alternatives, which Grappler may inline."""


class Round(Patch):
    """Throughout the body, CastwiseRound takes the place of a cast there and back. It has no name."""
