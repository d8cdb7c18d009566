"""The power of the loss scale that a value carries, and what each op makes of it.

It works as units do in physics. A scaled gradient `g` has power 1, `g * g` has 2, and `g / norm(g)` has 0.
`g + weight` has no power at all, so no division gives its true size.
"""

from __future__ import annotations

import dataclasses
import enum
import re
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from castwise.base.tf import internals

# ZERO, which includes inf and NaN, fits any power. UNKNOWN is a variable or an argument that may be zero.
# WEIGHT is a variable that has been differentiated, and SCALE the manager's. NONZERO is the test `norm > 0`,
# and INFINITE the test `is_inf(x)`: a select on either has one branch that only avoids a NaN.
Kind = enum.Enum("Kind", "VALUE ZERO UNKNOWN WEIGHT SCALE NONZERO INFINITE")


@dataclasses.dataclass(frozen=True)
class ScaleUnit:
    power: float = 0
    # Which scale: the number itself, or in a graph its manager and how many updates came before.
    reading: Any = None
    # Whether it comes from `scale_loss` or a gradient. Any other value may have been scaled in NumPy.
    is_followed: bool = False
    kind: Kind = Kind.VALUE
    # Why it has no power. That is raised only if the value is trained with, since it may be for a log.
    error: str = ""
    manager: Any = dataclasses.field(default=None, compare=False)
    # The graph's tensor that holds the reading.
    scale: Any = dataclasses.field(default=None, compare=False)

    def but(self, **changes: Any) -> ScaleUnit:
        return dataclasses.replace(self, **changes)

    def checked(self) -> ScaleUnit:
        if self.error:
            raise RuntimeError(self.error)
        return self


PLAIN, UNSCALED = ScaleUnit(), ScaleUnit(is_followed=True)
ZERO, UNKNOWN, WEIGHT = ScaleUnit(kind=Kind.ZERO), ScaleUnit(kind=Kind.UNKNOWN), ScaleUnit(kind=Kind.WEIGHT)
# For each test, the input of a select whose unit the result has.
TESTS = {Kind.NONZERO: 1, Kind.INFINITE: 2}

TOO_LARGE = (
    "These gradients still carry the loss scale, so this update would be far too large. Apply them with a "
    "LossScaleOptimizer, or call its get_unscaled_gradients first."
)
_ADVICE = (
    " Call optimizer.scale_loss once, on the loss with all its terms, and call "
    "optimizer.get_unscaled_gradients on gradients before you clip, compare or add to them."
)
# The largest constant that may be added to a norm, as in `g / (norm + 1e-12)`, whatever its power.
_EPSILON = float(np.float32(1e-7))

_ZEROS = ("ZerosLike", "EmptyTensorList", "TensorListReserve", "TensorArrayV3")
_SUMS = ("Add", "AddV2", "AddN", "Sub", "Merge")
_EXPONENTS = {"Square": 2, "L2Loss": 2, "Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1, "Inv": -1}
_PRODUCTS = re.compile(r"Mul(NoNan)?|(Batch)?MatMul(V\d)?|Einsum|Conv\dD|\w+(Grad|Backprop)\w*")
_COMPARISONS = re.compile("(Less|Greater)(Equal)?|(Not|Approximate)?Equal")
# Scaling all the operands of one of these scales its result alike.
_HOMOGENEOUS = re.compile(
    r"(Add|Sub|AddN|AccumulateN|BiasAdd|Neg|Abs|Relu|Maximum|Minimum|ClipByValue|Select|Cast|Identity|"
    r"IdentityN|Snapshot|DeepCopy|StopGradient|CheckNumerics|EnsureShape|Print|ReadVariableOp|Sum|Mean|Max|"
    r"Min|Cumsum|EuclideanNorm|TopK|NthElement|Reshape|Squeeze|ExpandDims|Transpose|Reverse|Roll|Tile|Fill|"
    r"BroadcastTo|Pad|MirrorPad|Concat|Pack|Unpack|Split|SplitV|Slice|StridedSlice|Gather|GatherNd|OneHot|"
    r"ResourceGather|ScatterNd|SparseToDense|DynamicStitch|DynamicPartition|Complex|ComplexAbs|Real|Imag|"
    r"Conj|Exit|\w*Segment(Sum|Mean|Max|Min)|Matrix\w*(Diag|Part)|"
    r"Tensor(List|Array|Scatter)\w+|(Collective|Nccl|Horovod|CrossReplica)\w+)(V\d)?"
)
# Their first input is a variable.
WRITES = re.compile(r"Assign\w*|\w*SliceAssign|(Resource)?(Scatter(?!Nd$)|(Sparse)?Apply)\w+")


def of_result(op: str, inputs: Sequence[Any], units: Sequence[ScaleUnit]) -> ScaleUnit:
    """The unit of an op's results, given those of its inputs. A constant is its own input."""
    if op in _ZEROS or (op == "Sub" and inputs[0] is inputs[1]) or (op == "Const" and _fits(inputs[0])):
        return ZERO
    if op.startswith("Select") and units[0].kind in TESTS:
        return units[TESTS[units[0].kind]]
    if op == "IsInf" and units[0].power:
        return ScaleUnit(kind=Kind.INFINITE)
    inputs, units = [x for x in inputs if can_carry(x)], [u for x, u in zip(inputs, units) if can_carry(x)]
    if all(unit is PLAIN for unit in units):
        return PLAIN
    if _HOMOGENEOUS.fullmatch(op):
        return joined(op, units, inputs)
    if _PRODUCTS.fullmatch(op):
        is_multiple = UNKNOWN in units and any(_constant(tensor) is not None for tensor in inputs)
        return UNKNOWN if is_multiple and ZERO not in units else product(op, *units)
    if op in ("RealDiv", "Div", "DivNoNan", "Xdivy"):
        return product(op, units[0], _raised(units[1], -1))
    if _COMPARISONS.fullmatch(op):
        return _compared(op, inputs, units)
    exponent = _constant(inputs[1]) if op == "Pow" else _EXPONENTS.get(op)
    if exponent is not None and np.size(exponent) == 1:
        return _raised(units[0], float(np.ravel(exponent)[0]))
    is_lost = op not in ("Sign", "OnesLike") and any(unit.power for unit in units)
    return _powerless(units, f"The loss scale cannot be divided out of a scaled value's {op}." * is_lost)


def of_variable(op: str, inputs: Sequence[Any], units: Sequence[ScaleUnit]) -> ScaleUnit:
    """The unit of a variable after an op that writes to it."""
    before, value = units[0], units[-1]
    if (before == WEIGHT or "Apply" in op) and any(unit.checked().power for unit in units):
        raise RuntimeError(TOO_LARGE)
    if before.kind in (Kind.WEIGHT, Kind.SCALE) or "Apply" in op:
        return before
    # What a checkpoint has put into a sum is taken to be like that which is added to it.
    if op in ("Assign", "AssignVariableOp") or (before == PLAIN and value.power):
        return joined(op, [value])
    return joined("Add", [before, value], [inputs[0], inputs[-1]])


def product(op: str, *units: ScaleUnit) -> ScaleUnit:
    if ZERO in units:
        return ZERO
    scaled = [unit for unit in units if unit.reading]
    differ = len({unit.reading for unit in scaled}) > 1
    result = _powerless(units, f"{op} combines values with different scales." * differ)
    power = round(sum(unit.power for unit in units), 4)
    if result.error or not power:
        return result
    return scaled[0].but(power=power, is_followed=result.is_followed, kind=Kind.VALUE)


def joined(op: str, units: Sequence[ScaleUnit], inputs: Sequence[Any] = ()) -> ScaleUnit:
    """The one unit that operands must share. Those of `inputs` that are constants may fit by their value."""
    if all(unit in (ZERO, UNKNOWN) for unit in units):
        return UNKNOWN if UNKNOWN in units else ZERO
    power = next((unit.power for unit in units if unit.power), 0)
    for unit, tensor in zip(units, inputs or [None] * len(units)):
        if unit.power == power or unit == ZERO or (unit == UNKNOWN and op in _SUMS):
            continue
        is_guard = op in ("Add", "AddV2", "Maximum") and all(map(_is_single, inputs))
        if unit.power or unit.error or not _fits(tensor, _EPSILON * is_guard):
            return _powerless(units, f"{op} combines both scaled and unscaled values.")
    common = product(op, *(unit for unit in units if unit != ZERO))
    return common.but(power=power) if common.power else common


def can_carry(tensor: Any) -> bool:
    """Whether this type can carry a scale. A variant is a TensorList, and a resource a variable."""
    dtype = tensor.dtype if isinstance(tensor, tf.Tensor) else tf.bool
    return dtype.is_floating or dtype.is_complex or dtype in (tf.variant, tf.resource)


def _compared(op: str, inputs: Sequence[Any], units: Sequence[ScaleUnit]) -> ScaleUnit:
    """The unit of a comparison."""
    # It raises at once, since Python may branch on the result. The bare scale may be compared.
    common = joined(op, units, inputs)
    if common.is_followed:
        common.checked()
    is_norm = common.power == 2 or (common.power and _is_single(inputs[0]))
    return ScaleUnit(kind=Kind.NONZERO) if op == "Greater" and is_norm and not units[1].power else PLAIN


def _raised(unit: ScaleUnit, exponent: float) -> ScaleUnit:
    return product("Pow", unit.but(power=unit.power * exponent))


def _powerless(units: Sequence[ScaleUnit], reason: str) -> ScaleUnit:
    """A unit with no power of the scale. It has its operands' first error, or else `reason`, if any."""
    error = next((unit.error for unit in units if unit.error), reason and reason + _ADVICE)
    return ScaleUnit(is_followed=any(unit.is_followed for unit in units), error=error)


def _fits(tensor: Any, epsilon: float = 0) -> bool:
    value = _constant(tensor)
    return value is not None and not np.any(np.isfinite(value) & (np.abs(value) > epsilon))


def _constant(tensor: Any) -> Any:
    """A term that a tape has recorded may be zero and yet have a gradient."""
    is_float = tensor is not None and tensor.dtype.is_floating
    return internals.static_value(tensor) if is_float and not internals.is_recorded(tensor) else None


def _is_single(tensor: Any) -> bool:
    return bool(tensor.shape.num_elements() == 1)
