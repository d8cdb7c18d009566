"""Marks the ops."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph.output import Output
from castwise.graph_rewrite.graph.view import Graph
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from .edits import ATTRIBUTE, Exclude


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    output = Output(graph)
    for exclude in of_kind(Exclude, entries):
        output.edit(exclude.name).attr[ATTRIBUTE].b = False
    return output.nodes()
