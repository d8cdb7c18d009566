"""Matrix products with 16-bit operands and a float32 result, which XLA compiles from BatchMatMulV3."""

from __future__ import annotations

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import internals

from . import matmul
from .view import Node

_OP = "BatchMatMulV3"


def has_form(node: Node) -> bool:
    """Whether BatchMatMulV3 can stand for the node."""
    return bool(internals.op_def(_OP) and len(node.data()) == 2 and matmul.as_batch_matmul(node))


def rewrite(proto: NodeDef, node: Node, operands: int) -> None:
    """Turns `proto`, a copy of the node's, into that op."""
    flips = matmul.as_batch_matmul(node)
    assert flips is not None
    for key in [key for key in proto.attr if key[0] != "_"]:
        del proto.attr[key]
    proto.op = _OP
    proto.attr["adj_x"].b, proto.attr["adj_y"].b = flips
    proto.attr["Ta"].type = proto.attr["Tb"].type = operands
    proto.attr["Tout"].type = types_pb2.DT_FLOAT
