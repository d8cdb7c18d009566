"""Casts a weight that is stored in 16 bits to float32 only when and where it is read.

Otherwise each run would begin by casting all weights at once, and whole embeddings for a few rows.
"""

from __future__ import annotations

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.graph_rewrite.graph import constants, graph_state, opinfo
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.rewrite.builder import Builder

# The ops that can run before the cast, and their attribute for the type of their first input.
_TAKE_ANY_TYPE = {
    **dict.fromkeys(("Identity", "Reshape", "Transpose", "Shape"), "T"),
    **dict.fromkeys(("GatherV2", "GatherNd"), "Tparams"),
}


def delayed(graph_def: GraphDef, feeds: list[str], fetches: list[str]) -> GraphDef:
    signatures = {function.signature.name: function.signature for function in graph_def.library.function}
    graph = Graph(graph_def.node, signatures, feeds, fetches)
    build = Builder(graph)
    # For a float32 tensor, the one that holds the same in 16 bits, and its type.
    narrow: dict[Tensor, tuple[str, int]] = {}
    varying = set(graph.fed)
    for node in graph:
        if any(tensor.node in varying for tensor in node.inputs):
            varying.add(node)
        is_inner = node not in graph.fed and node not in graph.fetched
        if is_inner and _widens_weight(node):
            narrow[node.outputs[0]] = node.inputs[0].name, node.slots[0].dtype
        # Whatever only waits for a weight must not keep its early cast alive.
        for index, control in enumerate(node.controls, len(node.inputs)):
            if control.op == "Cast" and control.outputs[0] in narrow:
                build.edit(node.name).input[index] = f"^{control.inputs[0].node.name}"
        # A fed tensor has no node to wait for, and a loop's or a branch's may be in another frame.
        others = [] if node.op in opinfo.CONTROL_FLOW else [t.node for t in node.inputs if t not in narrow]
        after = sorted({other.name for other in others if other in varying and other not in graph.fed})
        for index, tensor in enumerate(node.inputs):
            if tensor not in narrow:
                continue
            (source, dtype), proto = narrow[tensor], build.edit(node.name)
            if index == 0 and node.op in _TAKE_ANY_TYPE and is_inner:
                proto.input[0], proto.attr[_TAKE_ANY_TYPE[node.op]].type = source, dtype
                if node.op != "Shape":
                    narrow[node.outputs[0]] = node.name, dtype
            else:
                build.at(node)
                proto.input[index] = build.op("Cast", source, after=after, SrcT=dtype, DstT=DT_FLOAT)
    result = GraphDef(node=build.nodes(), library=graph_def.library, versions=graph_def.versions)
    return graph_state.pruned(result, [*feeds, *fetches])


def _widens_weight(node: Node) -> bool:
    if node.op != "Cast" or node.attr("DstT").type != DT_FLOAT or node.inputs[0].node.op != "Const":
        return False
    origin = constants.origin(node.inputs[0].node.attr("value").tensor)
    return bool(origin and origin.roundings)
