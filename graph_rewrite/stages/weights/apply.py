"""Puts a cast in the place of each constant that is now stored in another type."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import constants, precision
from castwise.graph_rewrite.graph.output import Output
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Names, copy
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from .edits import Share, Weight


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    output, names = Output(graph), Names(graph.by_name)

    def cast(name: str, source: str, before: str, after: str, device: str) -> str:
        node = NodeDef(name=name, op="Cast", input=[source], device=device)
        node.attr["SrcT"].type, node.attr["DstT"].type = precision.ENUM[before], precision.ENUM[after]
        output.put(node)
        return name

    for name, _, source, dtype in of_kind(Share, entries):
        node = graph.by_name[name]
        if node.attr("dtype").type == precision.ENUM[FLOAT32]:
            rounded = cast(names.fresh(f"{name}/rounded"), source, FLOAT32, dtype, node.proto.device)
            cast(name, rounded, dtype, FLOAT32, node.proto.device)
        else:
            cast(name, source, FLOAT32, dtype, node.proto.device)
    for name, _, dtype in of_kind(Weight, entries):
        if dtype != FLOAT32:
            stored = copy(graph.by_name[name].proto)
            stored.name = names.fresh(f"{name}/{dtype}")
            stored.attr["dtype"].type = precision.ENUM[dtype]
            constants.convert(stored.attr["value"].tensor, dtype, keep_storage=False)
            output.put(stored)
            cast(name, stored.name, dtype, FLOAT32, stored.device)
    return output.nodes()
