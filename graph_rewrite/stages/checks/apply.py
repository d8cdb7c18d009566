"""Writes the tests in stock ops, so that they hold in sessions and saved models too."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import precision
from castwise.graph_rewrite.graph.output import Output, new_node
from castwise.graph_rewrite.graph.view import Graph, Names, Node, split_name
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from .edits import Check

_FLOAT, _BOOL, _INT = (each.as_datatype_enum for each in (tf.float32, tf.bool, tf.int32))
# 1.15 fills in no defaults for what Grappler adds.
_FLAGS = {"Cast": "Truncate", "All": "keep_dims"}


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    output, names = Output(graph), Names(graph.by_name)
    for check in of_kind(Check, entries):
        node = graph.by_name[check.name]
        # A fetched op has handed its name on to a float32 copy of its result.
        while node.op in ("Identity", "Cast", "CastwiseRound"):
            node = node.inputs[0].node
        test = _Test(node, output, names).write(check, graph)
        for reader in dict.fromkeys(user.name for user, _ in node.outputs[0].uses):
            output.edit(reader).input.append(f"^{test}")
    return output.nodes()


class _Test:
    def __init__(self, node: Node, output: Output, names: Names) -> None:
        self._node, self._output, self._names = node, output, names
        self._flat, self._axis = self._constant([-1], _INT), self._constant(0, _INT)

    def write(self, check: Check, graph: Graph) -> str:
        result, dtype = self._node.name, self._node.outputs[0].slot.dtype
        if check.rounded_to:
            dtype = precision.ENUM[check.rounded_to]
            result = self._add("Cast", result, SrcT=_FLOAT, DstT=dtype).name
        fails = self._add("LogicalNot", self._is_finite(result, dtype)).name
        for source in check.sources:
            name, port = split_name(source)
            is_finite = self._is_finite(source, graph.by_name[name].outputs[port].slot.dtype)
            fails = self._add("LogicalAnd", fails, is_finite).name
        # Assert would print the rule's quotes with backslashes.
        values = (self._constant(value, _FLOAT) for value in (math.nan, 0))
        test = self._add("CheckNumerics", self._add("Select", fails, *values, T=_FLOAT).name, T=_FLOAT)
        test.attr["message"].s = check.message.encode()
        return str(test.name)

    def _is_finite(self, tensor: str, dtype: int) -> str:
        # Not every release has the kernel for 16 bits.
        wide = tensor if dtype == _FLOAT else self._add("Cast", tensor, SrcT=dtype, DstT=_FLOAT).name
        each = self._add("IsFinite", wide, T=_FLOAT).name
        flat = self._add("Reshape", each, self._flat, T=_BOOL, Tshape=_INT).name
        return str(self._add("All", flat, self._axis, Tidx=_INT).name)

    def _constant(self, value: Any, dtype: int) -> str:
        # The control input keeps it in the op's loop frame.
        constant = self._add("Const", f"^{self._node.name}", dtype=dtype)
        constant.attr["value"].tensor.CopyFrom(tf.compat.v1.make_tensor_proto(value, dtype))
        return str(constant.name)

    def _add(self, op: str, *inputs: str, **types: int) -> NodeDef:
        name = self._names.fresh(f"{self._node.name}/castwise_check/{op}")
        added = new_node(name, op, inputs, self._node.proto.device, **types)
        if op in _FLAGS:
            added.attr[_FLAGS[op]].b = False
        self._output.put(added)
        return added
