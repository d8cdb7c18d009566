"""Puts stock ops in the place of the fused ones when a session's graph is exported."""

from __future__ import annotations

import functools
import re
from typing import Any, MutableSequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import exporting
from castwise.ops import dispatch, finite, updates

# For each update, how many lists of variables it takes.
_UPDATES = {"CastwiseAdam": 3, "CastwiseMomentum": 2, "CastwiseSgd": 1}
_CHECKS = ("CastwiseAllFinite", "CastwiseUnscale")


def install() -> None:
    exporting.on_meta_graph(lambda graph_def, _: _replace_fused_ops(graph_def))


def _replace_fused_ops(graph_def: GraphDef) -> bool:
    """Each becomes a call with the same name, inputs and outputs. Returns whether there were any."""
    library, changed = graph_def.library.function, False
    for function in (None, *library):
        nodes = graph_def.node if function is None else function.node_def
        for node in (node for node in nodes if node.op in (*_UPDATES, *_CHECKS)):
            if function is not None:
                _rename_outputs(node, function)
            _make_call(node, library)
            changed = True
    return changed


def _rename_outputs(node: NodeDef, function: Any) -> None:
    flag = len(node.attr["T"].list.type) if node.op == "CastwiseUnscale" else 0
    pattern = re.compile(f"^{re.escape(node.name)}:(?:unscaled:|(finite:0))")

    def renamed(reference: str) -> str:
        return pattern.sub(lambda match: f"{node.name}:output:{flag if match.group(1) else ''}", reference)

    for reader in function.node_def:
        reader.input[:] = [renamed(reference) for reference in reader.input]
    for name in list(function.ret):
        function.ret[name] = renamed(function.ret[name])


def _make_call(node: NodeDef, library: MutableSequence[Any]) -> None:
    own = {name: node.attr[name] for name in node.attr if not name.startswith("_")}
    model = _stock_call(NodeDef(op=node.op, attr=own).SerializeToString(deterministic=True))
    known = {function.signature.name for function in library}
    library.extend(each for each in model.library.function if each.signature.name not in known)
    call = next(each for each in model.node if each.op.endswith("PartitionedCall"))
    node.op = call.op
    for name in own:
        del node.attr[name]
    for name in (name for name in call.attr if not name.startswith("_") and name != "config_proto"):
        node.attr[name].CopyFrom(call.attr[name])


@functools.lru_cache(maxsize=64)
def _stock_call(serialized: bytes) -> GraphDef:
    node = NodeDef.FromString(serialized)

    def castwise_stock_form(*inputs: tf.Tensor) -> Any:
        if node.op in _UPDATES:
            return updates.stock_form(node.op, node.attr, inputs)
        check = finite.unscale_and_check if node.op == "CastwiseUnscale" else finite.scaled_finite
        return check(inputs[:-1], inputs[-1])

    with tf.Graph().as_default() as graph, dispatch.stock_ops():
        given = functools.partial(tf.compat.v1.placeholder, shape=None)
        if node.op in _UPDATES:
            count = node.attr["N"].i
            types = [tf.resource] * count * _UPDATES[node.op] + [tf.float32] * (count + 1)
            last = given(tf.bool, shape=())
        else:
            types, last = node.attr["T"].list.type, given(tf.float32, shape=())
        tf.function(castwise_stock_form, autograph=False)(*map(given, types), last)
    return graph.as_graph_def()
