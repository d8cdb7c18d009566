"""Lowers TensorFlow's cheap ops to the steps of a fused program (see ops/csrc/fusion/program.h)."""

from __future__ import annotations

from typing import Callable, NamedTuple

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_BOOL, DT_FLOAT, DT_HALF, DT_INT32

from castwise.base.tf import TF1
from castwise.graph_rewrite.graph import constants, opinfo, own_matmul, sizes
from castwise.graph_rewrite.graph.view import Node, Tensor

BYTES = {DT_FLOAT: 4, DT_HALF: 2, DT_BFLOAT16: 2, DT_BOOL: 1}
ROUNDING = {DT_HALF: "RoundHalf", DT_BFLOAT16: "RoundBfloat16"}
REDUCTIONS = frozenset(("Sum", "Mean", "BiasAddGrad"))
WRITES = frozenset(("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"))
ON_VARIABLES = WRITES | {"ReadVariableOp"}
BROADCASTS = frozenset(("Tile", "BroadcastTo"))
_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
# As in ops/csrc/fusion/binding.cc.
_LONGEST_ROW = 1 << 16
_MOST_PARTS = 8

# The time of a step, where a multiplication takes 1.
_COSTS = {
    **dict.fromkeys(("Constant", "Match", "Bias", "Tile", "BroadcastTo", "Reshape", "Sum", "SumKeepDims"), 0),
    **dict.fromkeys(("Div", "Sqrt", *ROUNDING.values()), 2),
    **{"Exp": 8, "Log": 10, "Sigmoid": 9, "Tanh": 12, "Erfc": 16, "Erf": 19},
}


class ProgramStep(NamedTuple):
    kind: str
    operands: tuple[int, ...]
    origin: str
    constant: float = 0.0


class Emitter:
    """Appends one node's steps to a program whose first `inputs` values are its inputs.

    Unless it `rounds`, only casts do. That is for what follows a product, as in oneDNN's own fusions.
    """

    def __init__(self, node: Node, steps: list[ProgramStep], inputs: int, rounds: bool = True) -> None:
        self.node = node
        self.rounds = rounds
        self._steps = steps
        self._inputs = inputs

    def emit(self, operands: list[int]) -> tuple[int, ...]:
        """Emits the node's steps, and returns the numbers of its `results`."""
        if self.node.op in _LOSSES:
            return _LOSSES[self.node.op](self, *operands)
        if self.node.op == "Split":
            count = len(self.node.outputs)
            return tuple(
                self.exact("Part", operands[1], self.number(i), self.number(count)) for i in range(count)
            )
        return (_LOWERINGS[self.node.op](self, *operands),)

    def exact(self, kind: str, *operands: int, constant: float = 0.0) -> int:
        self._steps.append(ProgramStep(kind, operands, self.node.name, constant))
        return self._inputs + len(self._steps) - 1

    def rounded(self, kind: str, *operands: int, constant: float = 0.0) -> int:
        """Emits a step and its rounding, since a 16-bit kernel computes in float32 and rounds each time."""
        value = self.exact(kind, *operands, constant=constant)
        return self.round_to(self.node.outputs[0].slot.dtype, value) if self.rounds else value

    def round_to(self, dtype: int, x: int) -> int:
        return self.exact(ROUNDING[dtype], x) if dtype in ROUNDING else x

    def number(self, value: float) -> int:
        return self.exact("Constant", constant=value)


def can_lower(node: Node) -> bool:
    """Whether the node, with its types and attributes, has a lowering."""
    if node.op in ON_VARIABLES:
        return bool(node.attr("dtype").type == DT_FLOAT)
    if node.op == own_matmul.OP:
        return own_matmul.is_bare(node)
    if node.op in _LOSSES:
        # Dense labels may be broadcast against the logits, and the logits against them.
        logits, labels = (tensor.shape or () for tensor in node.inputs)
        is_whole = len(logits) == len(labels) == 2 and logits[1] == labels[1] > 0
        return node.slots[0].dtype == DT_FLOAT and (is_whole or node.slots[1].dtype != DT_FLOAT)
    if node.op == "Split":
        axis, whole = constants.numbers_of(node.inputs[0]), node.inputs[1]
        is_last = axis is not None and tuple(axis) in ((-1,), (len(whole.shape or ()) - 1,))
        return is_last and len(node.outputs) <= _MOST_PARTS and whole.slot.dtype in (DT_FLOAT, *ROUNDING)
    if node.op in _BATCH_NORMS:
        is_plain = node.attr("data_format").s == b"NHWC" and not node.attr("is_training").b
        return is_plain and not TF1 and not any(tensor.uses for tensor in node.outputs[1:])
    if node.op not in _LOWERINGS or not node.slots or node.slots[0].dtype not in BYTES:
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
        return result == DT_FLOAT and all(name in _LOWERINGS for name in _composed(node))
    types = {slot.dtype for slot in (*node.slots, node.outputs[0].slot) if slot.attribute == "T"}
    if types <= {DT_FLOAT} or node.op in BROADCASTS or node.op in ("Reshape", "StopGradient"):
        return True
    return not TF1 and types <= ROUNDING.keys() and node.op in _IN_16_BITS


def is_elementwise(node: Node) -> bool:
    """Of a node that has a lowering. A sum counts too, since it can end any program."""
    return not (node.op == own_matmul.OP or node.op in opinfo.SOFTMAXES or len(node.outputs) > 1)


def results(node: Node) -> list[Tensor]:
    """The outputs that a program computes."""
    return node.outputs[:1] if node.op in _BATCH_NORMS else node.outputs


def reduces_rows(node: Node) -> bool:
    """Whether it is likely to reduce the last axes, so that a program can go on with each row's result."""
    if node.op not in ("Sum", "Mean"):
        return node.op in opinfo.SOFTMAXES or node.op in _LOSSES
    whole, kept = node.inputs[0].shape_hint or (), list(node.outputs[0].shape_hint or ())
    while kept and kept[-1] == 1:
        kept.pop()
    row, axes = sizes.product(whole[len(kept) :]), constants.numbers_of(node.inputs[1])
    is_last = len(whole) > 1 and (axes is None or any(axis % len(whole) == len(whole) - 1 for axis in axes))
    return is_last and whole[: len(kept)] == tuple(kept) and 1 < row <= (_LONGEST_ROW if kept else whole[-1])


def is_final(node: Node) -> bool:
    """Whether a program does best to end with this node, because its consumers could not go tile by tile."""
    if node.op not in REDUCTIONS:
        return node.op == "Shape" or node.op in _LOSSES
    if reduces_rows(node):
        return False
    # Where a size is unknown, a gradient has a sum for each operand that might have been broadcast.
    return node.outputs[0].shape_hint is None or node.outputs[0].shape_hint != node.inputs[0].shape_hint


def _demands_broadcast(equal: Node) -> bool:
    demand = equal.attr("incompatible_shape_error")
    return demand is None or bool(demand.b)


def cost(node: Node) -> int:
    """The time of the node's steps, in multiplications."""
    steps: list[ProgramStep] = []
    Emitter(node, steps, 1).emit([0] * len(node.inputs))
    return sum(_COSTS.get(step.kind, 1) for step in steps)


def _exact(kind: str) -> Callable[..., int]:
    return lambda e, *operands: e.exact(kind, *operands)


def _rounded(kind: str) -> Callable[..., int]:
    return lambda e, *operands: e.rounded(kind, *operands)


def _reduction(e: Emitter, x: int, axes: int) -> int:
    return e.exact(e.node.op + "KeepDims" * e.node.attr("keep_dims").b, x, axes)


def _add_n(e: Emitter, first: int, *others: int) -> int:
    total = first
    for other in others:
        total = e.rounded("Add", total, e.exact("Match", other, first))
    return total


def _maximum(e: Emitter, a: int, b: int) -> int:
    # 1.15 ignores a NaN in the second operand.
    return e.exact("Select", e.exact("Less", a, b), b, a) if TF1 else e.exact("Maximum", a, b)


def _minimum(e: Emitter, a: int, b: int) -> int:
    return e.exact("Select", e.exact("Less", b, a), b, a) if TF1 else e.exact("Minimum", a, b)


def _is_positive(e: Emitter, x: int) -> int:
    return e.exact("Less", e.number(0), x)


def _relu_grad(e: Emitter, dy: int, x: int) -> int:
    # A product, as in TensorFlow, so that an infinite gradient gives NaN where the unit is off.
    return e.exact("Mul", e.exact("Match", dy, x), _is_positive(e, x))


def _relu6_grad(e: Emitter, dy: int, x: int) -> int:
    return e.exact("Mul", _relu_grad(e, dy, x), e.exact("Less", x, e.number(6)))


def _leaky(e: Emitter, y: int, x: int) -> int:
    slope = e.rounded("Constant", constant=e.node.attr("alpha").f)
    return e.exact("Select", _is_positive(e, x), e.exact("Match", y, x), e.rounded("Mul", y, slope))


def _tanh_grad(e: Emitter, y: int, dy: int) -> int:
    return e.rounded("Mul", e.exact("Match", dy, y), e.rounded("Sub", e.number(1), e.rounded("Mul", y, y)))


def _sigmoid_grad(e: Emitter, y: int, dy: int) -> int:
    return e.rounded("Mul", e.exact("Match", dy, y), e.rounded("Mul", y, e.rounded("Sub", e.number(1), y)))


def _square(e: Emitter, x: int) -> int:
    return e.rounded("Mul", x, x)


def _adjust(kind: str) -> Callable[..., int]:
    def lowering(e: Emitter, variable: int, change: int) -> int:
        old = e.exact("Read", variable)
        return e.exact("Write", variable, e.exact(kind, old, e.exact("Match", change, old)))

    return lowering


def _assign(e: Emitter, variable: int, value: int) -> int:
    validates = e.node.attr("validate_shape")
    if validates and validates.b:
        value = e.exact("Match", value, e.exact("Read", variable))
    return e.exact("Write", variable, value)


def _cast(e: Emitter, x: int) -> int:
    return e.round_to(e.node.outputs[0].slot.dtype, x if e.rounds else e.round_to(e.node.slots[0].dtype, x))


def _batch_norm(e: Emitter, x: int, *vectors: int) -> int:
    scale, offset, mean, variance = (e.exact("Bias", vector, x) for vector in vectors)
    spread = e.exact("Sqrt", e.exact("Add", variance, e.number(e.node.attr("epsilon").f)))
    return e.rounded("MulAdd", e.exact("Sub", x, mean), e.exact("Div", scale, spread), offset)


def _softmaxes(e: Emitter, logits: int) -> tuple[int, int]:
    """The probabilities and their logarithms. The op runs only the steps that its results need."""
    shifted = e.exact("Sub", logits, e.exact("RowMax", logits))
    powers = e.exact("Exp", shifted)
    total = e.exact("RowSum", powers)
    probabilities = e.exact("Mul", powers, e.exact("Div", e.number(1), total))
    return probabilities, e.exact("Sub", shifted, e.exact("Log", total))


def _cross_entropy(e: Emitter, logits: int, labels: int) -> tuple[int, int]:
    probabilities, logs = _softmaxes(e, logits)
    if e.node.slots[1].dtype == DT_FLOAT:
        terms = e.exact("Mul", labels, logs)
    else:
        # Beside the label, a logit of -inf must not count.
        labels = e.exact("OneHot", logits, labels)
        terms = e.exact("Select", labels, e.exact("Mul", labels, logs), e.number(0))
    loss = e.exact("Sub", e.number(0), e.exact("RowSum", terms))
    return e.exact("Squeeze", loss), e.exact("Sub", probabilities, labels)


def _composed(node: Node) -> list[str]:
    return [name.decode() for name in node.attr("op_names").list.s]


def _composition(e: Emitter, x: int) -> int:
    for name in _composed(e.node):
        x = _LOWERINGS[name](e, x)
    return x


# The ops whose 16-bit kernels round where these lowerings do. Sigmoid's also rounds on the way.
_IN_16_BITS: dict[str, Callable[..., int]] = {
    **{op: _exact(op) for op in ("Neg", "Abs", "Relu", "Less", "LessEqual", "Equal")},
    **{op: _rounded(op) for op in ("Add", "Sub", "Mul", "Sigmoid", "Tanh", "Erf", "Erfc")},
    "AddV2": _rounded("Add"),
    "AddN": _add_n,
    "BiasAdd": lambda e, x, bias: e.rounded("Add", x, e.exact("Bias", bias, x)),
    "Square": _square,
    "Maximum": _maximum,
    "Minimum": _minimum,
    "Greater": lambda e, a, b: e.exact("Less", b, a),
    "GreaterEqual": lambda e, a, b: e.exact("LessEqual", b, a),
    "SelectV2": _exact("Select"),
    "Relu6": lambda e, x: e.exact("Minimum", e.exact("Relu", x), e.number(6)),
    "LeakyRelu": lambda e, x: _leaky(e, x, x),
    "ReluGrad": _relu_grad,
    "Relu6Grad": _relu6_grad,
    "LeakyReluGrad": _leaky,
    "TanhGrad": _tanh_grad,
    "SigmoidGrad": _sigmoid_grad,
}
_LOWERINGS: dict[str, Callable[..., int]] = {
    **_IN_16_BITS,
    **{op: _exact(op) for op in ("Exp", "Log", "Sqrt", "Div", "Shape", "Reshape", *BROADCASTS)},
    "RealDiv": _exact("Div"),
    "Reciprocal": lambda e, x: e.exact("Div", e.number(1), x),
    "Rsqrt": lambda e, x: e.exact("Div", e.number(1), e.exact("Sqrt", x)),
    "SquaredDifference": lambda e, a, b: _square(e, e.exact("Sub", a, b)),
    "_UnaryOpsComposition": _composition,
    "Cast": _cast,
    "CastwiseRound": lambda e, x: e.round_to(e.node.attr("to").type, x),
    "ReadVariableOp": _exact("Read"),
    "AssignVariableOp": _assign,
    "AssignAddVariableOp": _adjust("Add"),
    "AssignSubVariableOp": _adjust("Sub"),
    "Sum": _reduction,
    "Mean": _reduction,
    "BiasAddGrad": _exact("BiasGradient"),
    "StopGradient": lambda e, x: x,
    "Softmax": lambda e, x: _softmaxes(e, x)[0],
    "LogSoftmax": lambda e, x: _softmaxes(e, x)[1],
    **dict.fromkeys(_BATCH_NORMS, _batch_norm),
    own_matmul.OP: lambda e, *_: e.exact("Product"),
}
_LOSSES = dict.fromkeys(opinfo.CROSS_ENTROPIES, _cross_entropy)
