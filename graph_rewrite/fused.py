"""Splits the remapper's fused matrix ops into their parts.

Each part then gets a decision of its own: a fused mask or offset may need float32 where the product
does not. It also spares us the kernel registry, which lists 16-bit fused kernels that only raise
an error. Grappler's second round fuses again whatever this machine can run fused.
"""

from __future__ import annotations

import math
from typing import Callable, Iterable, Iterator

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from . import tf_internals
from .view import Names

MATRIX_OP = {
    "_FusedMatMul": "MatMul",
    "_FusedConv2D": "Conv2D",
    "_FusedConv3D": "Conv3D",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "_MklFusedBatchMatMulV2": "BatchMatMulV2",
}


class _Parts:
    def __init__(self, fused: NodeDef, names: Names) -> None:
        self.fused = fused
        self.nodes: list[NodeDef] = []
        self.arguments = iter([name for name in fused.input if name[0] != "^"])
        self._names = names

    def add(self, op: str, *inputs: str) -> str:
        """Adds an op with those of the fused op's attributes that it knows."""
        # The fused op bears its last part's name; the others most likely stood in the same scope.
        scope = self.fused.name[: self.fused.name.rfind("/") + 1]
        node = NodeDef(name=self._names.fresh(scope + op), op=op, input=inputs, device=self.fused.device)
        definition = tf_internals.op_def(op)
        for attr in definition.attr if definition else ():
            if attr.name in self.fused.attr:
                node.attr[attr.name].CopyFrom(self.fused.attr[attr.name])
            elif attr.HasField("default_value"):
                node.attr[attr.name].CopyFrom(attr.default_value)
        self.nodes.append(node)
        return node.name

    def constant(self, value: float, after: str) -> str:
        # The control input keeps the constant in the fused op's loop frame.
        name = self.add("Const", f"^{after}")
        attr = self.nodes[-1].attr
        attr["dtype"].type = attr["value"].tensor.dtype = types_pb2.DT_FLOAT
        attr["value"].tensor.float_val.append(value)
        return name


def _bias_add(parts: _Parts, x: str) -> str:
    name = parts.add("BiasAdd", x, next(parts.arguments))
    layout = parts.nodes[-1].attr["data_format"]
    layout.s = b"NCHW" if layout.s.startswith(b"NC") else b"NHWC"
    return name


def _batch_norm(parts: _Parts, x: str) -> str:
    name = parts.add("FusedBatchNormV3", x, *(next(parts.arguments) for _ in range(4)))
    parts.nodes[-1].attr["U"].type = types_pb2.DT_FLOAT
    parts.nodes[-1].attr["is_training"].b = False
    return name


def _leaky_relu(parts: _Parts, x: str) -> str:
    name = parts.add("LeakyRelu", x)
    if "leakyrelu_alpha" in parts.fused.attr:
        parts.nodes[-1].attr["alpha"].f = parts.fused.attr["leakyrelu_alpha"].f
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
    "Add": lambda parts, x: parts.add("AddV2", x, next(parts.arguments)),
    "Mul": lambda parts, x: parts.add("Mul", x, next(parts.arguments)),
    "GeluExact": lambda parts, x: _gelu(parts, x, exact=True),
    "GeluApproximate": lambda parts, x: _gelu(parts, x, exact=False),
    "_MklSwish": lambda parts, x: parts.add("Mul", x, parts.add("Sigmoid", x)),
    "_MklFusedMish": lambda parts, x: parts.add("Mul", x, parts.add("Tanh", parts.add("Softplus", x))),
}


def split(protos: Iterable[NodeDef]) -> Iterator[NodeDef]:
    """The same graph with each float32 fused op whose steps we know replaced by its parts."""
    protos = list(protos)
    names = Names(proto.name for proto in protos)
    for proto in protos:
        if proto.op not in MATRIX_OP or proto.attr["T"].type != types_pb2.DT_FLOAT:
            yield proto
            continue
        steps = [step.decode() for step in proto.attr["fused_ops"].list.s]
        if not all(step in _STEPS for step in steps):
            yield proto
            continue
        parts = _Parts(proto, names)
        x = parts.add(MATRIX_OP[proto.op], next(parts.arguments), next(parts.arguments))
        parts.nodes[0].input.extend(name for name in proto.input if name[0] == "^")
        for step in steps:
            x = _STEPS[step](parts, x)
        parts.nodes[-1].name = proto.name
        yield from parts.nodes
