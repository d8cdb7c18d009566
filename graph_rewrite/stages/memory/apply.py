"""Writes the repeats and the control inputs."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.output import Output
from castwise.graph_rewrite.graph.view import Graph, copy
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from .edits import Drop, Recompute, Wait


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    output, repeats = Output(graph), of_kind(Recompute, entries)
    for repeat in repeats:
        proto = copy(graph.by_name[repeat.name].proto)
        proto.name = repeat.copy
        if REWRITTEN not in proto.attr:
            proto.attr[REWRITTEN].b = True
        output.put(proto)
    for repeat in repeats:
        for reader, index in repeat.readers:
            output.edit(reader).input[index] = repeat.copy
    for wait in of_kind(Wait, entries):
        output.edit(wait.name).input.append(f"^{wait.gate}")
    for drop in of_kind(Drop, entries):
        output.remove(drop.name)
    return output.nodes()
