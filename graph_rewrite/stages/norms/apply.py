"""Subtracts the bias from the means that go in, and adds it to the one that comes out."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.graph_rewrite.graph.output import Output, new_node
from castwise.graph_rewrite.graph.view import Graph, Names
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from .edits import Absorb


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    output, names = Output(graph), Names(graph.by_name)
    for absorb in of_kind(Absorb, entries):
        norm = graph.by_name[absorb.name]
        add = output.edit(norm.inputs[0].node.name)
        bias, add.op = add.input.pop(1), "Identity"
        if "data_format" in add.attr:
            del add.attr["data_format"]
        sides = [
            ("Sub", output.edit(norm.name).input[3], [(name, 3) for name in absorb.given_mean]),
            ("AddV2", norm.outputs[1].name, [(user.name, index) for user, index in norm.outputs[1].uses]),
        ]
        for op, mean, readers in (side for side in sides if side[2]):
            name = names.fresh(f"{norm.name}/castwise_{op}")
            output.put(new_node(name, op, [mean, bias], norm.proto.device, T=DT_FLOAT))
            for reader, index in readers:
                output.edit(reader).input[index] = name
    return output.nodes()
