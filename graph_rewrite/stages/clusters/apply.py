"""Marks the ops that stay outside the clusters, and guards those that need it inside."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph.output import Output, new_node
from castwise.graph_rewrite.graph.view import Graph, Names, Node
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from .edits import ATTRIBUTE, MASKED, Exclude, Mask


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    output = Output(graph)
    for exclude in of_kind(Exclude, entries):
        output.edit(exclude.name).attr[ATTRIBUTE].b = False
    names = Names(graph.by_name)
    for mask in of_kind(Mask, entries):
        _mask(graph.by_name[mask.name], output, names)
    return output.nodes()


def _mask(node: Node, output: Output, names: Names) -> None:
    def add(op: str, *inputs: str) -> str:
        name = names.fresh(f"{node.name}/castwise_{op}")
        output.put(new_node(name, op, inputs, node.proto.device, T=node.slots[0].dtype))
        return name

    result, gradient = (tensor.name for tensor in node.inputs)
    is_zero = add("Equal", gradient, add("ZerosLike", gradient))
    edited = output.edit(node.name)
    edited.input[0] = add("Select", is_zero, add("OnesLike", result), result)
    edited.attr[MASKED].b = True
