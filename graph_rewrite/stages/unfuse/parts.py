"""Splits the remapper's fused matrix ops into their parts, where it ran before us.

That happens only under a config entry written by hand, or in a graph that was saved optimised. Each part
gets a decision of its own, and Grappler's second round fuses again whatever this machine can run fused.
An op is split only if its parts account for all its attributes and operands. Any other stays whole.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import internals
from castwise.graph_rewrite.graph.view import Graph, Names, Node, Tensor

MATRIX_OP = {
    "_FusedMatMul": "MatMul",
    "_FusedConv2D": "Conv2D",
    "_FusedConv3D": "Conv3D",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "_MklFusedBatchMatMulV2": "BatchMatMulV2",
}
# These describe the fused op's list of operands and steps, and not what any of them computes.
_BOOKKEEPING = frozenset(("fused_ops", "num_args", "TArgs"))


class _Unaccounted(Exception):
    """The parts might not compute what the fused op does."""


class _Parts:
    def __init__(self, fused: Node, names: Names) -> None:
        self.fused = fused
        self.nodes: list[NodeDef] = []
        self._names = names
        self._unread = list(fused.inputs)
        self._accounted = set(_BOOKKEEPING)

    def operand(self) -> Tensor:
        if not self._unread:
            raise _Unaccounted
        return self._unread.pop(0)

    def attr(self, name: str) -> Any:
        self._accounted.add(name)
        return self.fused.attr(name)

    def add(self, op: str, *inputs: str) -> str:
        """Adds an op with those of the fused op's attributes that it knows."""
        # The fused op bears its last part's name; the others most likely stood in the same scope.
        scope = self.fused.name[: self.fused.name.rfind("/") + 1]
        node = NodeDef(
            name=self._names.fresh(scope + op), op=op, input=inputs, device=self.fused.proto.device
        )
        definition = internals.op_def(op)
        for attr in definition.attr if definition else ():
            value = self.attr(attr.name) or attr.default_value
            if value.WhichOneof("value"):
                node.attr[attr.name].CopyFrom(value)
        self.nodes.append(node)
        return node.name

    def check_complete(self) -> None:
        """An attribute that no part has taken, such as the padding of an absorbed Pad, must say nothing."""
        declared = self.fused.definition.attr if self.fused.definition else ()
        defaults = {attr.name: attr.default_value for attr in declared}
        # The remapper writes an epsilon whether or not there is a norm to use it.
        unused = {key for key in self.fused.proto.attr if key[0] != "_"} - self._accounted - {"epsilon"}
        if self._unread or any(self.fused.proto.attr[key] != defaults.get(key) for key in unused):
            raise _Unaccounted

    def broadcast_operand(self) -> str:
        """One that stock ops would broadcast to the product's shape, and not beyond it."""
        operand, result = self.operand(), self.fused.outputs[0].shape
        if operand.shape is None or result is None or len(operand.shape) > len(result):
            raise _Unaccounted
        if any(size not in (1, full) or size == -1 for size, full in zip(operand.shape[::-1], result[::-1])):
            raise _Unaccounted
        return operand.name

    def constant(self, value: float, after: str) -> str:
        # The control input keeps the constant in the fused op's loop frame.
        name = self.add("Const", f"^{after}")
        attr = self.nodes[-1].attr
        attr["dtype"].type = attr["value"].tensor.dtype = types_pb2.DT_FLOAT
        attr["value"].tensor.float_val.append(value)
        return name


def _bias_add(parts: _Parts, x: str) -> str:
    layout = parts.attr("data_format")
    channels_first = bool(layout) and layout.s.startswith(b"NC")
    # With oneDNN, the remapper also calls it a bias when an Add has an operand like [1, n].
    if len(parts.fused.inputs[2].shape or ()) != 1:
        if channels_first:
            raise _Unaccounted
        return parts.add("AddV2", x, parts.broadcast_operand())
    name = parts.add("BiasAdd", x, parts.operand().name)
    parts.nodes[-1].attr["data_format"].s = b"NCHW" if channels_first else b"NHWC"
    return name


def _batch_norm(parts: _Parts, x: str) -> str:
    name = parts.add("FusedBatchNormV3", x, *[parts.operand().name for _ in range(4)])
    parts.nodes[-1].attr["U"].type = types_pb2.DT_FLOAT
    parts.nodes[-1].attr["is_training"].b = False
    return name


def _leaky_relu(parts: _Parts, x: str) -> str:
    name = parts.add("LeakyRelu", x)
    parts.nodes[-1].attr["alpha"].CopyFrom(parts.attr("leakyrelu_alpha"))
    return name


def _gelu(parts: _Parts, x: str, exact: bool) -> str:
    def times(factor: float, y: str) -> str:
        return parts.add("Mul", parts.constant(factor, x), y)

    if exact:
        step = parts.add("Erf", times(math.sqrt(0.5), x))
    else:
        cubic = parts.add("AddV2", x, times(0.044715, parts.add("Mul", x, parts.add("Square", x))))
        step = parts.add("Tanh", times(math.sqrt(2 / math.pi), cubic))
    return parts.add("Mul", times(0.5, x), parts.add("AddV2", parts.constant(1.0, x), step))


def _unary(op: str) -> Callable[[_Parts, str], str]:
    return lambda parts, x: parts.add(op, x)


_STEPS: dict[str, Callable[[_Parts, str], str]] = {
    **{op: _unary(op) for op in ("Relu", "Relu6", "Elu", "Tanh", "Sigmoid")},
    "BiasAdd": _bias_add,
    "FusedBatchNorm": _batch_norm,
    "LeakyRelu": _leaky_relu,
    "Add": lambda parts, x: parts.add("AddV2", x, parts.broadcast_operand()),
    "Mul": lambda parts, x: parts.add("Mul", x, parts.broadcast_operand()),
    "GeluExact": lambda parts, x: _gelu(parts, x, exact=True),
    "GeluApproximate": lambda parts, x: _gelu(parts, x, exact=False),
    "_MklSwish": lambda parts, x: parts.add("Mul", x, parts.add("Sigmoid", x)),
    "_MklFusedMish": lambda parts, x: parts.add("Mul", x, parts.add("Tanh", parts.add("Softplus", x))),
}


def split(graph: Graph) -> Iterator[NodeDef]:
    """The nodes of a graph whose shapes are known, with each fused op that we understand in parts."""
    names = Names(graph.by_name)
    for node in graph:
        try:
            yield from _parts_of(node, names) if node.op in MATRIX_OP else [node.proto]
        except _Unaccounted:
            yield node.proto


def _parts_of(fused: Node, names: Names) -> list[NodeDef]:
    if fused.definition is None or fused.attr("T").type != types_pb2.DT_FLOAT or len(fused.inputs) < 3:
        raise _Unaccounted
    parts = _Parts(fused, names)
    x = parts.add(MATRIX_OP[fused.op], parts.operand().name, parts.operand().name)
    parts.nodes[0].input.extend(f"^{control.name}" for control in fused.controls)
    for step in (step.decode() for step in fused.attr("fused_ops").list.s):
        if step not in _STEPS:
            raise _Unaccounted
        x = _STEPS[step](parts, x)
    parts.check_complete()
    parts.nodes[-1].name = fused.name
    return parts.nodes
