"""Spells one of the remapper's ops in stock ops."""

from __future__ import annotations

import math
from typing import Any, Callable

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import internals
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Names, Node, Tensor

# These describe the fused op's list of operands and steps, and not what any of them computes.
_BOOKKEEPING = frozenset(("fused_ops", "num_args", "TArgs"))


class Unaccounted(Exception):
    """The parts might not compute what the fused op does."""


class Parts:
    def __init__(self, fused: Node, names: Names, bias_is_vector: bool) -> None:
        self.fused = fused
        self.bias_is_vector = bias_is_vector
        self.nodes: list[NodeDef] = []
        # The operands that stock ops will broadcast.
        self.broadcast: list[Tensor] = []
        self._names = names
        self._unread = list(fused.inputs)
        self._accounted = set(_BOOKKEEPING)

    def operand(self) -> Tensor:
        if not self._unread:
            raise Unaccounted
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
            raise Unaccounted

    def broadcast_operand(self) -> str:
        self.broadcast.append(self.operand())
        return self.broadcast[-1].name

    def constant(self, value: float, after: str) -> str:
        # The control input keeps the constant in the fused op's loop frame.
        name = self.add("Const", f"^{after}")
        attr = self.nodes[-1].attr
        attr["dtype"].type = attr["value"].tensor.dtype = types_pb2.DT_FLOAT
        attr["value"].tensor.float_val.append(value)
        return name


def _bias_add(parts: Parts, x: str) -> str:
    layout = parts.attr("data_format")
    channels_first = bool(layout) and layout.s.startswith(b"NC")
    if not parts.bias_is_vector:
        if channels_first:
            raise Unaccounted
        return parts.add("AddV2", x, parts.broadcast_operand())
    name = parts.add("BiasAdd", x, parts.operand().name)
    parts.nodes[-1].attr["data_format"].s = b"NCHW" if channels_first else b"NHWC"
    return name


def _batch_norm(parts: Parts, x: str) -> str:
    name = parts.add("FusedBatchNormV3", x, *[parts.operand().name for _ in range(4)])
    parts.nodes[-1].attr["U"].type = types_pb2.DT_FLOAT
    parts.nodes[-1].attr["is_training"].b = False
    return name


def _leaky_relu(parts: Parts, x: str) -> str:
    name = parts.add("LeakyRelu", x)
    parts.nodes[-1].attr["alpha"].CopyFrom(parts.attr("leakyrelu_alpha"))
    return name


def _gelu(parts: Parts, x: str, exact: bool) -> str:
    def times(factor: float, y: str) -> str:
        return parts.add("Mul", parts.constant(factor, x), y)

    if exact:
        step = parts.add("Erf", times(math.sqrt(0.5), x))
    else:
        cubic = parts.add("AddV2", x, times(0.044715, parts.add("Mul", x, parts.add("Square", x))))
        step = parts.add("Tanh", times(math.sqrt(2 / math.pi), cubic))
    return parts.add("Mul", times(0.5, x), parts.add("AddV2", parts.constant(1.0, x), step))


def _unary(op: str) -> Callable[[Parts, str], str]:
    return lambda parts, x: parts.add(op, x)


_STEPS: dict[str, Callable[[Parts, str], str]] = {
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


def of(fused: Node, names: Names, bias_is_vector: bool) -> Parts:
    """Raises `Unaccounted` unless the parts take all of the op's attributes and operands."""
    if fused.definition is None or fused.attr("T").type != types_pb2.DT_FLOAT or len(fused.inputs) < 3:
        raise Unaccounted
    parts = Parts(fused, names, bias_is_vector)
    x = parts.add(opinfo.REMAPPED[fused.op], parts.operand().name, parts.operand().name)
    parts.nodes[0].input.extend(f"^{control.name}" for control in fused.controls)
    for step in (step.decode() for step in fused.attr("fused_ops").list.s):
        if step not in _STEPS:
            raise Unaccounted
        x = _STEPS[step](parts, x)
    parts.check_complete()
    parts.nodes[-1].name = fused.name
    return parts
