"""What a tensor has to do with the loss scale, and what an op makes of that."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, Callable, FrozenSet, Hashable, NamedTuple, Sequence

import tensorflow as tf


class Kind(enum.Enum):
    # These come with the scale that they carry.
    LOSS = enum.auto()
    GRADIENT = enum.auto()
    # A variable whose latest value was made from a scaled gradient.
    STORED = enum.auto()
    # A gradient of its true size: one that has been unscaled, and one whose loss was never scaled.
    UNSCALED = enum.auto()
    PLAIN = enum.auto()
    UNSCALED_TWICE = enum.auto()
    # The scale as the user has read it, and one over that.
    SCALE = enum.auto()
    INVERSE = enum.auto()
    # Comes with its position among the inputs of the function that is being traced.
    ARGUMENT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Scale:
    """One reading of a manager's scale. Readings that are sure to give the same number are equal."""

    key: Hashable
    tensor: Any = dataclasses.field(compare=False)
    # Reads it anew, for a caller of the function that holds this reading.
    again: Callable[[], Scale] = dataclasses.field(compare=False)
    # Is told when a loss with this scale has been differentiated.
    on_gradients: Callable[[Scale], None] = dataclasses.field(compare=False)


class Mark(NamedTuple):
    kind: Kind
    of: Any = None


Marks = FrozenSet[Mark]
NONE: Marks = frozenset()
SCALED = (Kind.LOSS, Kind.GRADIENT, Kind.STORED)
GRADIENTS = (Kind.GRADIENT, Kind.STORED, Kind.UNSCALED, Kind.PLAIN, Kind.UNSCALED_TWICE)

# The size of their results does not depend on that of their inputs.
_SCALE_FREE = frozenset(("ZerosLike", "OnesLike", "Sign"))
_DIVISIONS = frozenset(("RealDiv", "Div", "DivNoNan"))
_PRODUCTS = _DIVISIONS | {"Mul", "MulNoNan"}
_FACTORS = (Kind.SCALE, Kind.INVERSE)
_DIVIDED = {**dict.fromkeys(SCALED, Kind.UNSCALED), Kind.UNSCALED: Kind.UNSCALED_TWICE}
_ATTRIBUTE = "_castwise_marks"


def one(kind: Kind, of: Any = None) -> Marks:
    return frozenset((Mark(kind, of),))


def among(marks: Marks, *kinds: Kind) -> Marks:
    return frozenset(mark for mark in marks if mark.kind in kinds)


def values_of(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def on(tensor: Any) -> Marks | None:
    """The marks that were put on this very tensor, if any were."""
    marks: Marks | None = getattr(tensor, _ATTRIBUTE, None)
    return marks


def put(tensor: Any, marks: Marks) -> None:
    setattr(tensor, _ATTRIBUTE, marks)


def can_carry(tensor: Any) -> bool:
    """A variant is a list of tensors."""
    dtype = tensor.dtype
    return bool(dtype.is_floating or dtype.is_complex or dtype == tf.variant)


def stored(marks: Marks) -> Marks:
    """Those of a variable that is given such a value."""
    scaled = among(marks, Kind.GRADIENT, Kind.STORED)
    return frozenset(Mark(Kind.STORED, mark.of) for mark in scaled)


def of_result(op: str, inputs: Sequence[Any], marks: Sequence[Marks]) -> Marks:
    """Those of an op's results, given those of its inputs."""
    if op in _SCALE_FREE:
        return NONE
    if op in _PRODUCTS:
        return _of_product(op in _DIVISIONS, inputs, marks)
    if op == "Reciprocal" and among(marks[0], Kind.SCALE):
        return one(Kind.INVERSE)
    return _joined(marks)


def _of_product(divides: bool, inputs: Sequence[Any], marks: Sequence[Marks]) -> Marks:
    for own, other in ((0, 1),) if divides else ((0, 1), (1, 0)):
        if among(marks[other], Kind.SCALE if divides else Kind.INVERSE):
            if not among(marks[own], Kind.LOSS, *GRADIENTS):
                return among(marks[own], Kind.ARGUMENT) | one(Kind.INVERSE)
            return frozenset(Mark(_DIVIDED[m.kind]) if m.kind in _DIVIDED else m for m in marks[own])
        # A factor, as in clipping, may well have been computed from other gradients.
        if _is_scalar(inputs[other]) and not _is_scalar(inputs[own]) and among(marks[own], *GRADIENTS):
            return marks[own] | among(marks[other], Kind.LOSS)
    return _joined(marks)


def _joined(marks: Sequence[Marks]) -> Marks:
    joined = NONE.union(*marks)
    return joined - among(joined, *_FACTORS) if among(joined, Kind.LOSS, *GRADIENTS) else joined


def _is_scalar(tensor: Any) -> bool:
    return bool(tf.TensorShape(getattr(tensor, "shape", ())).rank == 0)
