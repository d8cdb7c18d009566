"""Spells TensorFlow's cheap ops as steps of a fused program (see ops/csrc/fusion/program.h)."""

from __future__ import annotations

from typing import Callable, NamedTuple

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_BOOL, DT_FLOAT, DT_HALF, DT_INT32

from castwise.base.tf import TF1
from castwise.graph_rewrite.graph.view import Node

BYTES = {DT_FLOAT: 4, DT_HALF: 2, DT_BFLOAT16: 2, DT_BOOL: 1}
ROUNDING = {DT_HALF: "RoundHalf", DT_BFLOAT16: "RoundBfloat16"}
REDUCTIONS = frozenset(("Sum", "Mean", "BiasAddGrad"))
WRITES = frozenset(("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"))
ON_VARIABLES = WRITES | {"ReadVariableOp"}
BROADCASTS = frozenset(("Tile", "BroadcastTo"))

# The time of a step, where a multiplication takes 1.
_COSTS = {
    **dict.fromkeys(("Constant", "Match", "Bias", "Tile", "BroadcastTo", "Reshape", "Sum", "SumKeepDims"), 0),
    **dict.fromkeys(("Div", "Sqrt", *ROUNDING.values()), 2),
    **{"Exp": 8, "Sigmoid": 9, "Tanh": 12, "Erfc": 16, "Erf": 19},
}


class Step(NamedTuple):
    kind: str
    operands: tuple[int, ...]
    origin: str
    constant: float = 0.0


class Speller:
    """Appends one node's steps to a program whose first `inputs` values are its inputs."""

    def __init__(self, node: Node, steps: list[Step], inputs: int) -> None:
        self.node = node
        self._steps = steps
        self._inputs = inputs

    def spell(self, operands: list[int]) -> int:
        """Returns the number of the node's result."""
        return _RECIPES[self.node.op](self, *operands)

    def exact(self, kind: str, *operands: int, constant: float = 0.0) -> int:
        self._steps.append(Step(kind, operands, self.node.name, constant))
        return self._inputs + len(self._steps) - 1

    def rounded(self, kind: str, *operands: int, constant: float = 0.0) -> int:
        """A 16-bit kernel computes in float32 too, and rounds after each operation."""
        return self.round_to(self.node.outputs[0].slot.dtype, self.exact(kind, *operands, constant=constant))

    def round_to(self, dtype: int, x: int) -> int:
        return self.exact(ROUNDING[dtype], x) if dtype in ROUNDING else x

    def number(self, value: float) -> int:
        return self.exact("Constant", constant=value)


def is_known(node: Node) -> bool:
    """Whether the node, with its types and attributes, has a spelling."""
    if node.op in ON_VARIABLES:
        return bool(node.attr("dtype").type == DT_FLOAT)
    if node.op not in _RECIPES or not node.slots or node.slots[0].dtype not in BYTES:
        return False
    source, result = node.slots[0].dtype, node.outputs[0].slot.dtype
    if node.op == "Shape":
        return bool(result == DT_INT32)
    if node.op == "Cast":
        # 1.15 truncates to bfloat16 whatever the attribute says.
        truncates = node.attr("Truncate").b or (TF1 and result == DT_BFLOAT16)
        return result in BYTES and result not in (DT_BOOL, source) and not truncates
    if node.op in ("BiasAdd", "BiasAddGrad") and node.attr("data_format").s != b"NHWC":
        return False
    if node.op == "Equal" and not _demands_broadcast(node):
        return False
    if node.op == "_UnaryOpsComposition":
        return result == DT_FLOAT and all(name in _RECIPES for name in _composed(node))
    types = {slot.dtype for slot in (*node.slots, node.outputs[0].slot) if slot.attribute == "T"}
    if types <= {DT_FLOAT} or node.op in BROADCASTS or node.op == "Reshape":
        return True
    return not TF1 and types <= ROUNDING.keys() and node.op in _IN_16_BITS


def is_final(node: Node) -> bool:
    """Whether a program does best to end with this node, because its readers could not go tile by tile."""
    if node.op not in REDUCTIONS:
        return node.op == "Shape"
    # Where a size is unknown, a gradient has a sum for each operand that might have been broadcast.
    return node.outputs[0].shape_hint is None or node.outputs[0].shape_hint != node.inputs[0].shape_hint


def _demands_broadcast(equal: Node) -> bool:
    demand = equal.attr("incompatible_shape_error")
    return demand is None or bool(demand.b)


def cost(node: Node) -> int:
    steps: list[Step] = []
    Speller(node, steps, 1).spell([0] * len(node.inputs))
    return sum(_COSTS.get(step.kind, 1) for step in steps)


def _exact(kind: str) -> Callable[..., int]:
    return lambda s, *operands: s.exact(kind, *operands)


def _rounded(kind: str) -> Callable[..., int]:
    return lambda s, *operands: s.rounded(kind, *operands)


def _reduction(s: Speller, x: int, axes: int) -> int:
    return s.exact(s.node.op + "KeepDims" * s.node.attr("keep_dims").b, x, axes)


def _add_n(s: Speller, first: int, *others: int) -> int:
    total = first
    for other in others:
        total = s.rounded("Add", total, s.exact("Match", other, first))
    return total


def _maximum(s: Speller, a: int, b: int) -> int:
    # 1.15 ignores a NaN in the second operand.
    return s.exact("Select", s.exact("Less", a, b), b, a) if TF1 else s.exact("Maximum", a, b)


def _minimum(s: Speller, a: int, b: int) -> int:
    return s.exact("Select", s.exact("Less", b, a), b, a) if TF1 else s.exact("Minimum", a, b)


def _is_positive(s: Speller, x: int) -> int:
    return s.exact("Less", s.number(0), x)


def _relu_grad(s: Speller, dy: int, x: int) -> int:
    # A product, as in TensorFlow, so that an infinite gradient gives NaN where the unit is off.
    return s.exact("Mul", s.exact("Match", dy, x), _is_positive(s, x))


def _relu6_grad(s: Speller, dy: int, x: int) -> int:
    return s.exact("Mul", _relu_grad(s, dy, x), s.exact("Less", x, s.number(6)))


def _leaky(s: Speller, y: int, x: int) -> int:
    slope = s.rounded("Constant", constant=s.node.attr("alpha").f)
    return s.exact("Select", _is_positive(s, x), s.exact("Match", y, x), s.rounded("Mul", y, slope))


def _tanh_grad(s: Speller, y: int, dy: int) -> int:
    return s.rounded("Mul", s.exact("Match", dy, y), s.rounded("Sub", s.number(1), s.rounded("Mul", y, y)))


def _sigmoid_grad(s: Speller, y: int, dy: int) -> int:
    return s.rounded("Mul", s.exact("Match", dy, y), s.rounded("Mul", y, s.rounded("Sub", s.number(1), y)))


def _square(s: Speller, x: int) -> int:
    return s.rounded("Mul", x, x)


def _adjust(kind: str) -> Callable[..., int]:
    def recipe(s: Speller, variable: int, change: int) -> int:
        old = s.exact("Read", variable)
        return s.exact("Write", variable, s.exact(kind, old, s.exact("Match", change, old)))

    return recipe


def _assign(s: Speller, variable: int, value: int) -> int:
    validates = s.node.attr("validate_shape")
    if validates and validates.b:
        value = s.exact("Match", value, s.exact("Read", variable))
    return s.exact("Write", variable, value)


def _composed(node: Node) -> list[str]:
    return [name.decode() for name in node.attr("op_names").list.s]


def _composition(s: Speller, x: int) -> int:
    for name in _composed(s.node):
        x = _RECIPES[name](s, x)
    return x


# The ops whose 16-bit kernels round where these recipes do.
_IN_16_BITS: dict[str, Callable[..., int]] = {
    **{op: _exact(op) for op in ("Neg", "Abs", "Relu", "Less", "LessEqual", "Equal")},
    **{op: _rounded(op) for op in ("Add", "Sub", "Mul", "Tanh", "Erf", "Erfc")},
    "AddV2": _rounded("Add"),
    "AddN": _add_n,
    "BiasAdd": lambda s, x, bias: s.rounded("Add", x, s.exact("Bias", bias, x)),
    "Square": _square,
    "Maximum": _maximum,
    "Minimum": _minimum,
    "Greater": lambda s, a, b: s.exact("Less", b, a),
    "GreaterEqual": lambda s, a, b: s.exact("LessEqual", b, a),
    "SelectV2": _exact("Select"),
    "Relu6": lambda s, x: s.exact("Minimum", s.exact("Relu", x), s.number(6)),
    "LeakyRelu": lambda s, x: _leaky(s, x, x),
    "ReluGrad": _relu_grad,
    "Relu6Grad": _relu6_grad,
    "LeakyReluGrad": _leaky,
    "TanhGrad": _tanh_grad,
    "SigmoidGrad": _sigmoid_grad,
}
_RECIPES: dict[str, Callable[..., int]] = {
    **_IN_16_BITS,
    **{op: _exact(op) for op in ("Exp", "Sigmoid", "Sqrt", "Div", "Shape", "Reshape", *BROADCASTS)},
    "RealDiv": _exact("Div"),
    "Reciprocal": lambda s, x: s.exact("Div", s.number(1), x),
    "Rsqrt": lambda s, x: s.exact("Div", s.number(1), s.exact("Sqrt", x)),
    "SquaredDifference": lambda s, a, b: _square(s, s.exact("Sub", a, b)),
    "_UnaryOpsComposition": _composition,
    "Cast": lambda s, x: s.round_to(s.node.outputs[0].slot.dtype, x),
    "CastwiseRound": lambda s, x: s.round_to(s.node.attr("to").type, x),
    "ReadVariableOp": _exact("Read"),
    "AssignVariableOp": _assign,
    "AssignAddVariableOp": _adjust("Add"),
    "AssignSubVariableOp": _adjust("Sub"),
    "Sum": _reduction,
    "Mean": _reduction,
    "BiasAddGrad": _exact("BiasGradient"),
}
