"""Matrix products with 16-bit operands and a float32 result, which XLA compiles from BatchMatMulV3."""

from __future__ import annotations

import itertools

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import internals

from . import matmul
from .view import Node

_OP = "BatchMatMulV3"


def has_form(node: Node) -> bool:
    return internals.op_def(_OP) is not None and len(node.data()) == 2 and _flips(node) is not None


def rewrite(proto: NodeDef, node: Node, operands: int) -> None:
    """Turns `proto`, a copy of the node's, into that op."""
    flips = _flips(node)
    assert flips is not None
    for key in [key for key in proto.attr if key[0] != "_"]:
        del proto.attr[key]
    proto.op = _OP
    proto.attr["adj_x"].b, proto.attr["adj_y"].b = flips
    proto.attr["Ta"].type = proto.attr["Tb"].type = operands
    proto.attr["Tout"].type = types_pb2.DT_FLOAT


def _flips(node: Node) -> tuple[bool, bool] | None:
    """Whether each operand's last two axes are swapped; None if the op is no such product."""
    if "MatMul" in node.op:
        return matmul.transposes(node)
    if node.op != "Einsum":
        return None
    terms, _, result = node.attr("equation").s.decode().replace("...", ".").partition("->")
    left, right = terms.split(",")
    for flips in itertools.product((False, True), repeat=2):
        a, b = (term[:-2] + term[-2:][:: -1 if flip else 1] for term, flip in zip((left, right), flips))
        is_plain = min(len(a), len(b)) > 1 and "." not in a[-2:] + b[-2:] and a[-1] == b[-2]
        labels = a + b[-1]
        if (
            is_plain
            and b[:-2] in ("", a[:-2])
            and result == a[:-1] + b[-1]
            and len(set(labels)) == len(labels)
        ):
            return flips[0], flips[1]
    return None
