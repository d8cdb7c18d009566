"""Estimates the range of every tensor's values.

The domain is the intervals of `values.py`. It runs forward from the constants, through forward and gradient
ops alike. With `x` of ordinary size, `x * 1000 + 5` lies in [-995, 1005].
"""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Mapping, Sequence

import numpy as np
from tensorflow.core.framework import types_pb2

from castwise.graph_rewrite.graph import constants, matmul, opinfo, sizes
from castwise.graph_rewrite.graph.precision import FLOAT16, SMALLEST
from castwise.graph_rewrite.graph.view import Node, Tensor, is_back_edge
from castwise.graph_rewrite.graph.walk import skip

from . import values as v
from .values import ORDINARY, UNIT, ZERO, Value

_SIX = Value(6.0, 6.0, proven=True)
_HALF = Value(0.5, 0.5, proven=True)


def _same(x: Value, *_: Value) -> Value:
    return x


def _power(x: Value, exponent: Value) -> Value:
    return v.power(x, exponent.lo) if exponent.proven and exponent.lo == exponent.hi else ORDINARY


def _rectify(x: Value) -> Value:
    return v.maximum(x, ZERO)


def _for_ops(ops: str, rule: Any) -> dict[str, Any]:
    return dict.fromkeys(ops.split(), rule)


# Ops whose every result comes from the same position of their inputs.
_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **_for_ops("Add AddV2 BiasAdd BiasAddV1", v.add),
    **_for_ops("Mul MulNoNan", v.multiply),
    **_for_ops("Div RealDiv DivNoNan Xdivy FloorDiv", v.divide),
    **_for_ops("Reciprocal Inv", lambda x: v.power(x, -1)),
    **_for_ops("Exp Expm1", v.exponential),
    **_for_ops("Cosh Sinh", lambda x: v.exponential(v.absolute(x))),
    **_for_ops("Tanh Erf Softsign Sin", v.odd_squash),
    **_for_ops("Cos Sign", v.squash(-1, 1)),
    **_for_ops("Elu Selu", lambda x: v.maximum(x, Value(-1.0, -1.0, proven=True))),
    **_for_ops("Floor Ceil Round Rint", lambda x: v.derived(np.floor(x.lo), np.ceil(x.hi), (x,))),
    **_for_ops("Identity Snapshot StopGradient PreventGradient EnsureShape CheckNumerics LeakyRelu", _same),
    **_for_ops("Reshape Squeeze ExpandDims Transpose CastwiseRound Real Imag Conj", _same),
    "Complex": v.hull,
    "AddN": lambda *terms: functools.reduce(v.add, terms),
    "Sub": v.subtract,
    "Neg": v.negate,
    **_for_ops("Abs ComplexAbs", v.absolute),
    "Square": lambda x: v.power(v.absolute(x), 2),
    "SquaredDifference": lambda x, y: v.power(v.absolute(v.subtract(x, y)), 2),
    "Sqrt": lambda x: v.power(x, 0.5),
    "Rsqrt": lambda x: v.power(x, -0.5),
    "Pow": _power,
    "Log": v.logarithm,
    "Log1p": lambda x: x if x.size < 1 else v.logarithm(x),
    "Maximum": v.maximum,
    "Minimum": v.minimum,
    "ClipByValue": v.clip,
    "Relu": _rectify,
    "Relu6": lambda x: v.clip(x, ZERO, _SIX),
    "Softplus": lambda x: v.hull(_rectify(x), UNIT),
    "Sigmoid": v.squash(0, 1),
    "Erfc": v.squash(0, 2),
    "SqrtGrad": lambda y, dy: v.divide(v.multiply(dy, _HALF), y),
    "RsqrtGrad": lambda y, dy: v.multiply(v.multiply(dy, v.negate(_HALF)), v.power(y, 3)),
    **_for_ops("ReciprocalGrad InvGrad", lambda y, dy: v.multiply(v.negate(dy), v.power(y, 2))),
    **_for_ops("TanhGrad SigmoidGrad", lambda _, dy: v.hull(dy, ZERO)),
}

# Ops whose results are about as large as one of their inputs, by its index, or else zero.
_PASSES_ON: dict[str, int] = {
    **_for_ops("ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad", 0),
    **_for_ops("Pad MatrixBandPart SegmentSum UnsortedSegmentSum ResizeBilinear LogSoftmax", 0),
    **_for_ops(
        "BiasAddGrad ResizeBilinearGrad FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", 0
    ),
    **_for_ops("AvgPoolGrad AvgPool3DGrad ScatterNd", 1),
    **_for_ops("MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad", 2),
    "StridedSliceGrad": 4,
}
_MIXES = opinfo.EXACT | opinfo.CONTROL_FLOW | opinfo.AVERAGES
_BOUNDED: dict[str, Value] = {
    **_for_ops("Softmax RandomUniform StatelessRandomUniform StatelessRandomUniformV2", UNIT),
    "ZerosLike": ZERO,
    "OnesLike": Value(1.0, 1.0, proven=True),
}
# The results of any other op are taken to be of ordinary size.
OPS_WITH_RULES = frozenset((*_ELEMENTWISE, *_PASSES_ON, *_MIXES, *_BOUNDED))
_TRANSFORM = re.compile(r"(I?)R?FFT(?:([23])D)?")
# Stands in for the points of a Fourier transform whose length is known only at run time.
_ASSUMED_POINTS = 1024
_CLAMPS = ("Relu", "Relu6", "Maximum", "ClipByValue")
_LAYOUT = opinfo.VIEWS | {"Transpose", "Conj"}


class Ranges:
    """The `Value` of every tensor of a graph.

    A ReLU, a clamp or a mask puts many elements exactly on its bound, where `1 / (h + eps)` is huge and
    `h / (h + eps)` is not. So each tensor that derives from one, element by element, has a second
    value: the one at those elements.
    """

    def __init__(self, arguments: Mapping[int, Value]) -> None:
        """`arguments` has the values of those that are known, by index."""
        self._arguments = arguments
        self._typical: dict[Tensor, Value] = {}
        self._at_bound: dict[Tensor, tuple[Node, Value]] = {}
        # Reductions, and what is computed from them and from constants alone.
        self._statistics: set[Node] = set()

    def inputs(self, node: Node) -> list[Value]:
        return [self._typical.get(tensor, ORDINARY) for tensor in node.inputs]

    def add(self, node: Node, results: Sequence[Value], fed: bool) -> None:
        """Takes the nodes in order. `results` are those of the function that one calls, if any."""
        inputs = self.inputs(node)
        if fed:
            results = ()
        elif node.op == "_Arg" and node.attr("index").i in self._arguments:
            results = [self._arguments[node.attr("index").i]]
        elif not results and node.outputs:
            results = self._evaluate(node, inputs)
        for tensor in node.outputs:
            known = tensor.port < len(results)
            self._typical[tensor] = results[tensor.port] if known else _unknown(tensor, inputs)
        # A variable's handle carries the size of what was written, where that is far from ordinary.
        if (node.op in opinfo.ASSIGNMENTS or node.op in opinfo.ADJUSTMENTS) and not inputs[1].proven:
            is_tiny = node.op in opinfo.ASSIGNMENTS and 0 < inputs[1].size < SMALLEST[FLOAT16]
            if is_tiny or inputs[1].size > inputs[0].size:
                held = inputs[1] if is_tiny else v.hull(*inputs)
                self._typical.update(dict.fromkeys((node.inputs[0], *node.outputs), held))

    def __getitem__(self, tensor: Tensor) -> Value:
        typical = self._typical[tensor]
        return v.hull(typical, self._at_bound[tensor][1]) if tensor in self._at_bound else typical

    def _evaluate(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node.op
        if op in ("Mean", "Sum"):
            self._statistics.add(node)
        if op in _ELEMENTWISE:
            varying = [tensor.node for tensor, x in zip(node.inputs, inputs) if not x.proven]
            if varying and self._statistics.issuperset(varying):
                self._statistics.add(node)
            self._follow_bound(node, inputs)
            return [_ELEMENTWISE[op](*inputs)]
        if op == "Const":
            return _constant(node)
        if op == "Cast" and node.slots[0].dtype == types_pb2.DT_BOOL:
            self._at_bound[node.outputs[0]] = node, ZERO
            return [UNIT]
        if op == "Cast" or (op in ("ReadVariableOp", "ResourceGather") and inputs[0].size != ORDINARY.size):
            return inputs[:1]
        if op in _BOUNDED:
            return [_BOUNDED[op]]
        if op in _PASSES_ON:
            return [v.hull(inputs[_PASSES_ON[op]], ZERO)]
        if op in ("Sum", "Cumsum"):
            return [_sum(node, inputs[0])]
        if _TRANSFORM.fullmatch(op):
            return [_transformed(node, inputs[0])]
        if op in opinfo.MERGES and any(is_back_edge(tensor.node) for tensor in node.inputs):
            return [_loop_state(node, inputs)]
        # Indices and sizes have another type than the data that they arrange.
        dtype = node.outputs[0].slot.dtype
        data = [value for value, slot in zip(inputs, node.slots) if slot.dtype == dtype]
        if data and op in opinfo.ALLOW:
            # Weights have both signs, so a layer's terms mostly cancel. A softmax's weights add up to 1.
            grows = piles_up(node, data) and not any(x.proven for x in data)
            return [v.contract(*data, count=(grows and sizes.summed(node)) or 1)]
        return [v.hull(*data)] * len(node.outputs) if data and op in _MIXES else ()

    def _follow_bound(self, node: Node, inputs: list[Value]) -> None:
        rule = _ELEMENTWISE[node.op]
        # A clamp on a statistic, such as a variance, only guards against rounding.
        if node.op in _CLAMPS and node not in self._statistics:
            bound = ZERO if node.op in ("Relu", "Relu6") else next((x for x in inputs if x.proven), None)
            # A floor that cuts off next to nothing, as under a sum of squares, is seldom reached.
            if bound and any(bound.lo - x.lo > (x.hi - x.lo) / 64 for x in inputs):
                self._at_bound[node.outputs[0]] = node, Value(bound.lo, bound.lo, proven=True)
                return
        tracked = [self._at_bound.get(tensor) for tensor in node.inputs]
        clamp = next((pair[0] for pair in tracked if pair), None)
        if clamp:
            there = [pair[1] if pair and pair[0] is clamp else x for pair, x in zip(tracked, inputs)]
            self._at_bound[node.outputs[0]] = clamp, rule(*there)


def _unknown(tensor: Tensor, inputs: Sequence[Value]) -> Value:
    is_factor = tensor.shape == () and tensor.slot.dtype == types_pb2.DT_FLOAT
    return ORDINARY._replace(scaled=True) if is_factor or any(x.scaled for x in inputs) else ORDINARY


def _constant(node: Node) -> Sequence[Value]:
    numbers = constants.stored_numbers(node.attr("value").tensor)
    if numbers is None:
        return ()
    lo, hi = float(np.fmin.reduce(numbers)), float(np.fmax.reduce(numbers))
    if not lo <= hi:
        return ()
    # Frozen weights count as the variables that they were: their extremes say little about a product.
    return [ORDINARY if constants.look_trained(numbers) else v.derived(lo, hi, ())]


def _sum(node: Node, x: Value) -> Value:
    before, after = sizes.elements(node.inputs[0].shape), sizes.elements(node.outputs[0].shape)
    if node.op == "Cumsum":
        shape, axis = node.inputs[0].shape, constants.numbers_of(node.inputs[1])
        before, after, x = max(shape[axis[0]], 1) if shape and axis else 1, 1, v.hull(x, ZERO)
    # Terms of one sign pile up; terms of both mostly cancel.
    count = before / after if before and after and _has_one_sign(x) else 1
    return v.derived(x.lo * count, x.hi * count, (x,), sure=x == ZERO)


def _has_one_sign(x: Value) -> bool:
    return x.lo >= 0 or x.hi <= 0


def piles_up(product: Node, operands: Sequence[Value]) -> bool:
    """Whether the terms that a matrix op sums share a sign, as those of a tensor with itself do."""
    sources = [skip(tensor, _LAYOUT) for tensor in product.data()]
    if len(sources) != 2 or any(tensor.node.op == "Softmax" for tensor in sources):
        return False
    left, right = product.data()
    # A matrix's square pairs its rows with its columns.
    is_square = left is right and product.op in opinfo.MATMULS and len(set(matmul.transposes(product))) == 1
    return (sources[0] is sources[1] and not is_square) or all(map(_has_one_sign, operands))


def _transformed(node: Node, x: Value) -> Value:
    """A pure tone gathers in one frequency, and the inverse transform spreads it out again."""
    inverse, axes = _TRANSFORM.findall(node.op)[0]
    given = constants.numbers_of(node.inputs[1]) if len(node.inputs) > 1 else node.inputs[0].shape
    lengths = (given or (-1,))[-int(axes or 1) :]
    points = sizes.product(lengths) if min(lengths) > 0 else _ASSUMED_POINTS
    # What is small already, such as a filter's response, does not shrink further.
    size = max(x.size / points, min(x.size, 1)) if inverse else x.size * points
    return v.derived(-size, size, (x,), sure=False)


def _loop_state(merge: Node, inputs: list[Value]) -> Value:
    start = v.hull(*(x for x, tensor in zip(inputs, merge.inputs) if not is_back_edge(tensor.node)))
    return start if is_invariant(merge) else v.hull(start, ORDINARY)


def is_invariant(merge: Node) -> bool:
    """Whether a loop hands this variable to the next iteration unchanged."""
    returned = next(tensor.node for tensor in merge.inputs if is_back_edge(tensor.node)).inputs[0]
    return skip(returned, ("Identity", "Switch")).node is merge
