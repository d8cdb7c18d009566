"""Puts the parts in each fused op's place."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph.view import Graph, Names
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from . import parts
from .edits import Split


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    names = Names(graph.by_name)
    instead = {
        split.name: parts.of(graph.by_name[split.name], names, split.bias_is_vector).nodes
        for split in of_kind(Split, entries)
    }
    return [new for node in graph for new in instead.get(node.name, [node.proto])]
