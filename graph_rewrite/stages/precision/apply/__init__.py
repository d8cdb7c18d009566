"""Writes one body's nodes in the types that the plan gives them."""

from __future__ import annotations

from typing import Any, Sequence, TypeVar

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import mixed, opinfo
from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.view import Graph, Node, node_name
from castwise.graph_rewrite.plan import Decision
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.matmuls import MatMul
from castwise.graph_rewrite.stages.precision.patches import Guard, Hoist, Narrow, Order, Round, Scale

from .casts import PLAIN, Casts, Form
from .scales import with_scales

T = TypeVar("T")


def apply(graph: Graph, changes: Sequence[Any]) -> list[NodeDef]:
    scales = _of_kind(Scale, changes)
    graph, renamed = with_scales(graph, scales) if scales else (graph, {})
    return _Retyper(graph, changes, renamed).write()


def _of_kind(kind: type[T], changes: Sequence[Any]) -> list[T]:
    return [change for change in changes if isinstance(change, kind)]


class _Retyper:
    def __init__(self, graph: Graph, changes: Sequence[Any], renamed: dict[str, str]) -> None:
        def by_node(kind: type[T]) -> dict[Node, T]:
            found: list[Any] = _of_kind(kind, changes)
            return {graph.by_name[renamed.get(change.name, change.name)]: change for change in found}

        self._graph, self._build = graph, Builder(graph)
        self._types, self._ordered = by_node(Decision), by_node(Order)
        self._lists, self._guarded = by_node(Narrow), by_node(Guard)
        self._own = by_node(MatMul)
        self._casts = Casts(
            self._build, self._types, _of_kind(Hoist, changes), bool(_of_kind(Round, changes))
        )

    def write(self) -> list[NodeDef]:
        build, casts = self._build, self._casts
        for node, decision in self._types.items():
            if decision.lowered and not decision.results and node in self._graph.fetched and node.results():
                casts.renamed[node] = build.names.fresh(f"{node.name}/castwise")
        affected = {user for node in self._types for tensor in node.outputs for user, _ in tensor.uses}
        affected.update(self._types, self._lists, self._guarded)
        for node in filter(affected.__contains__, self._graph):
            self._retype(node)
        # A fetched node leaves its name to a float32 tensor.
        for node, name in casts.renamed.items():
            build.rename(node.name, name)
            source = casts.supply(node.outputs[0], PLAIN)
            build.at(node)
            build.op("Identity", source, name=node.name, T=PLAIN.storage)
        # Later stages break ties by position, so a node keeps its place in the order of execution.
        places = {casts.renamed.get(node, node.name): place for place, node in enumerate(self._graph)}
        nodes = sorted(build.nodes(), key=lambda proto: places.get(proto.name, len(places)))
        return self._convert_constants_in_place(nodes)

    def _retype(self, node: Node) -> None:
        decision, proto = self._types.get(node), self._build.edit(node.name)
        form = Form(decision.dtype, decision.emulated) if decision and decision.lowered else PLAIN
        late = self._ordered[node].inputs if node in self._ordered else ()
        for index, (tensor, slot) in enumerate(zip(node.inputs, node.slots)):
            wanted = form if slot.lowerable else PLAIN
            if index in late:
                proto.input[index] = self._casts.supply_late(tensor, wanted, node)
            else:
                proto.input[index] = self._casts.supply(tensor, wanted)
        if node in self._own:
            self._build.at(node)
            self._own[node].write(self._build)
            proto = self._build.edit(node.name)
        elif decision and form != PLAIN and decision.results and not form.emulated:
            mixed.rewrite(proto, node, form.storage)
        elif form != PLAIN:
            slots = (*node.slots, *(tensor.slot for tensor in node.outputs))
            for attribute in {slot.attribute for slot in slots if slot.lowerable}:
                proto.attr[attribute].type = form.storage
        if node in self._lists:
            proto.input[0] = self._casts.empty_list(node.inputs[0].node, self._lists[node].dtype)
        if decision and (form.emulated or decision.settled or (decision.lowered and decision.results)):
            proto.attr[REWRITTEN].s = form.dtype.encode()
        if node in self._guarded:
            self._guard(proto, node)

    def _guard(self, write: NodeDef, node: Node) -> None:
        build, (variable, value), dtype = self._build, write.input[:2], node.slots[1].dtype
        build.at(node)
        finite = build.op("IsFinite", value, T=dtype)
        if node.op not in opinfo.ASSIGNMENTS:
            otherwise = build.op("ZerosLike", value, T=dtype)
        elif node.op == "Assign":
            otherwise = build.op("Identity", variable, after=[finite, *node.controls], T=dtype)
        else:
            otherwise = build.op("ReadVariableOp", variable, after=[finite, *node.controls], dtype=dtype)
        write.input[1] = build.op("Select", finite, value, otherwise, T=dtype)

    def _convert_constants_in_place(self, nodes: list[NodeDef]) -> list[NodeDef]:
        """Where only a converted copy of a constant is still read, the copy takes its place."""
        copies = self._casts.constant_copies
        if not copies:
            return nodes
        read = {node_name(name) for proto in nodes for name in proto.input if name[0] != "^"}
        replaced = {
            name: original.name
            for original, name in copies.items()
            if original.name not in read and original not in self._graph.fetched
        }
        originals = set(replaced.values())
        nodes = [proto for proto in nodes if proto.name not in originals]
        # Only nodes of our own making know the copies' names.
        for proto in nodes:
            if proto.name in replaced:
                proto.name = replaced[proto.name]
            for index, name in enumerate(proto.input):
                if name in replaced:
                    proto.input[index] = replaced[name]
        return nodes
