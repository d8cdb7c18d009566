"""How a tensor that is computed on one part of a batch relates to the same tensor on the whole batch.

A part's `share` is its fraction of the examples. A value of `degree` d is `share**d` times what it would be
at the whole batch's scale: a mean over examples has degree 0, and a sum or the batch size has degree 1.
`sources` are the variables, random draws and batch statistics that the value depends on.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Hashable, Iterable, NamedTuple

import tensorflow as tf


class Read(NamedTuple):
    """A source: the variable whose handle has this id, before or after the step has written to it."""

    variable: int
    is_written: bool = False


class Statistic(NamedTuple):
    """A source: a total of the data alone, such as a count of tokens, which an earlier pass computes."""

    number: int


RANDOM = "random"


class Selection(NamedTuple):
    """A mask that has picked some of the rows: how it is computed, and from what."""

    expression: Hashable
    sources: frozenset


class Layout(NamedTuple):
    """How examples lie along an axis: all of them in order, `repeats` times, with `rows` rows each in all.

    None is unknown for `rows`, and fits any number for `repeats`.
    """

    rows: int | None = 1
    repeats: int | None = 1
    selection: Selection | None = None

    @property
    def sources(self) -> frozenset:
        """What the number of rows depends on."""
        return self.selection.sources if self.selection else frozenset()

    def matches(self, other: Layout) -> bool:
        pairs = ((self.rows, other.rows), (self.repeats, other.repeats))
        return self.selection == other.selection and all(None in pair or pair[0] == pair[1] for pair in pairs)


@dataclasses.dataclass(frozen=True)
class Relation:
    sources: frozenset = frozenset()
    degree: int = 0

    def but(self, **changes: Any) -> Any:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Shared(Relation):
    """The whole batch's value, in every part. Zero has every degree."""

    is_zero: bool = False


@dataclasses.dataclass(frozen=True)
class Rows(Relation):
    """The part's own rows, along `axis`, of the whole batch's value. For a TensorList, of each element."""

    axis: int = 0
    layout: Layout = dataclasses.field(default_factory=Layout)


@dataclasses.dataclass(frozen=True)
class Indices(Rows):
    """Rows that hold their own example's position: everywhere, or in this `column` of the last axis."""

    column: int | None = None


@dataclasses.dataclass(frozen=True)
class Sizes(Relation):
    """A shape, or one size. Each entry is the length of an axis of examples, or None if it is shared."""

    entries: tuple[Layout | None, ...] = ()


@dataclasses.dataclass(frozen=True)
class Total(Relation):
    """The parts' values, each times `share**(1 - degree)`, add up to the whole batch's."""

    origin: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(frozen=True)
class Coupled(Relation):
    """The parts' values do not give the whole batch's."""

    reason: str = dataclasses.field(default="", compare=False)


class Counted(Coupled):
    """A non-linear function of the number of examples."""


def named(op: tf.Operation) -> str:
    return f"{op.name} ({op.type})"


def mixed_by(op: tf.Operation) -> Coupled:
    return Coupled(reason=f"{named(op)} may mix the examples of a batch, or depend on their number or order")


def sources_of(values: Iterable[Relation]) -> frozenset:
    return frozenset().union(*(value.sources for value in values))


def join(op: tf.Operation, first: Relation, second: Relation) -> Relation:
    """What describes both, as after a branch or around a loop."""
    first, second = sorted((first, second), key=lambda value: not isinstance(value, Coupled))
    if isinstance(first, Coupled):
        return first
    if isinstance(first, Shared) and (first.is_zero or not isinstance(second, Shared)):
        first, second = second, first
    if isinstance(second, Shared):
        fits = not isinstance(first, (Sizes, Indices)) and (second.is_zero or first.degree == second.degree)
    elif type(first) is Rows and type(second) is Rows:
        fits = (first.axis, first.degree) == (second.axis, second.degree) and first.layout.matches(
            second.layout
        )
        first = first if first.layout.repeats else second.but(sources=sources_of((first, second)))
    else:
        fits = first.but(sources=second.sources) == second
    return first.but(sources=sources_of((first, second))) if fits else mixed_by(op)
