"""Writes one body's nodes in the types that the plan gives them."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import mixed, opinfo
from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.output import new_node
from castwise.graph_rewrite.graph.view import Graph, Node, copy, node_name
from castwise.graph_rewrite.plan import Decision
from castwise.graph_rewrite.plan.changes import Entries, of_kind
from castwise.graph_rewrite.stages.precision.edits import Guard, Hoist, Narrow, Order, Round, Scale

from .casts import PLAIN, Casts, Form
from .scales import with_scales


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    scales = of_kind(Scale, entries)
    if scales:
        graph, renamed = with_scales(graph, scales)
        entries = [entry._replace(name=renamed.get(entry.name, entry.name)) for entry in entries]
    return _Writer(graph, entries).write()


class _Writer:
    def __init__(self, graph: Graph, entries: Entries) -> None:
        self._graph = graph
        self._types = {graph.by_name[each.name]: each for each in entries if isinstance(each, Decision)}
        self._ordered = {order.name: order.inputs for order in of_kind(Order, entries)}
        self._lists = {narrow.name: narrow.dtype for narrow in of_kind(Narrow, entries)}
        self._guarded = {guard.name for guard in of_kind(Guard, entries)}
        self._casts = Casts(graph, self._types, of_kind(Hoist, entries), bool(of_kind(Round, entries)))

    def write(self) -> list[NodeDef]:
        casts = self._casts
        for node, decision in self._types.items():
            if decision.lowered and not decision.results and node in self._graph.fetched and node.results():
                casts.renamed[node] = casts.names.fresh(f"{node.name}/castwise")
        affected = {user for node in self._types for tensor in node.outputs for user, _ in tensor.uses}
        affected.update(self._types, map(self._graph.by_name.__getitem__, (*self._lists, *self._guarded)))
        nodes = [self._rewritten(node) if node in affected else node.proto for node in self._graph]
        # Each gets a float32 tensor under the name that it had.
        for node in casts.renamed:
            source = casts.supply(node.outputs[0], PLAIN)
            nodes.append(new_node(node.name, "Identity", [source], node.proto.device, T=PLAIN.storage))
        return self._convert_constants_in_place(nodes + casts.nodes)

    def _rewritten(self, node: Node) -> NodeDef:
        decision, proto = self._types.get(node), copy(node.proto)
        form = Form(decision.dtype, decision.emulated) if decision and decision.lowered else PLAIN
        for index, (tensor, slot) in enumerate(zip(node.inputs, node.slots)):
            wanted = form if slot.lowerable else PLAIN
            if index in self._ordered.get(node.name, ()):
                proto.input[index] = self._casts.supply_late(tensor, wanted, node)
            else:
                proto.input[index] = self._casts.supply(tensor, wanted)
        if decision and form != PLAIN and decision.results and not form.emulated:
            mixed.rewrite(proto, node, form.storage)
        elif form != PLAIN:
            proto.name = self._casts.renamed.get(node, node.name)
            slots = (*node.slots, *(tensor.slot for tensor in node.outputs))
            for attribute in {slot.attribute for slot in slots if slot.lowerable}:
                proto.attr[attribute].type = form.storage
        if node.name in self._lists:
            proto.input[0] = self._casts.empty_list(node.inputs[0].node, self._lists[node.name])
        if decision and (form.emulated or decision.settled or (decision.lowered and decision.results)):
            proto.attr[REWRITTEN].s = form.dtype.encode()
        if node.name in self._guarded:
            self._guard(proto, node)
        return proto

    def _guard(self, write: NodeDef, node: Node) -> None:
        variable, value = write.input[:2]
        dtype = node.slots[1].dtype

        def add(op: str, *inputs: str) -> str:
            types = {"dtype" if op == "ReadVariableOp" else "T": dtype}
            return str(self._casts.add(f"{node.name}/castwise_{op}", op, inputs, write.device, **types).name)

        finite = add("IsFinite", value)
        waits = [f"^{finite}", *write.input[2:]]
        if node.op not in opinfo.ASSIGNMENTS:
            otherwise = add("ZerosLike", value)
        else:
            otherwise = add("Identity" if node.op == "Assign" else "ReadVariableOp", variable, *waits)
        write.input[1] = add("Select", finite, value, otherwise)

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
