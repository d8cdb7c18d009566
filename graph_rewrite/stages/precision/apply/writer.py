"""Writes one body's nodes as its choices say. It decides nothing."""

from __future__ import annotations

from typing import Mapping

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.analysis import statistics
from castwise.graph_rewrite.analysis.program import Body
from castwise.graph_rewrite.graph import functions
from castwise.graph_rewrite.graph.marks import SETTLED
from castwise.graph_rewrite.graph.view import Names, Node
from castwise.graph_rewrite.stages.precision.decide.choice import Choices

from .casts import PLAIN, Casts, Form


class Writer:
    def __init__(
        self, body: Body, choices: Choices, clones: Mapping[Body, str], fused_rounding: bool
    ) -> None:
        self._body = body
        self._choices = choices
        self._clones = clones
        self._names = Names(body.graph.by_name)
        self._casts = Casts(choices, self._names, body.fed, fused_rounding)

    def write(self) -> tuple[list[NodeDef], int]:
        """The new nodes, and how many of them are casts."""
        for node in self._body.fetched:
            if self._choices.of[node].lowered and node.results():
                self._casts.renamed[node] = self._names.fresh(f"{node.name}/castwise")
        nodes = [self._copy(node) for node in self._body.graph]
        for node in self._casts.renamed:
            nodes.append(self._fetchable(node))
        return self._convert_constants_in_place(nodes + self._casts.nodes), self._casts.count

    def _copy(self, node: Node) -> NodeDef:
        choice = self._choices.of[node]
        proto = NodeDef()
        proto.CopyFrom(node.proto)
        form = Form(choice.dtype, choice.emulated)
        for index, (tensor, slot) in enumerate(zip(node.inputs, node.slots)):
            wanted = form if slot.lowerable else PLAIN
            if wanted != PLAIN and (node, index) in self._choices.ordered:
                proto.input[index] = self._casts.supply_late(tensor, wanted, node)
            else:
                proto.input[index] = self._casts.supply(tensor, wanted)
        if choice.lowered:
            proto.name = self._casts.renamed.get(node, node.name)
            for slot in (*node.slots, *(tensor.slot for tensor in node.outputs)):
                if slot.lowerable:
                    proto.attr[slot.attribute].type = form.storage
        if node in self._choices.narrowed_lists:
            proto.input[0] = self._casts.empty_list(node.inputs[0].node, self._choices.narrowed_lists[node])
        if choice.emulated or (node in self._choices.settled and not choice.lowered):
            proto.attr[SETTLED].s = choice.dtype.encode()
        if node in self._choices.guarded:
            self._guard(proto, node)
        if node in self._body.callees:
            self._redirect(proto, self._body.callees[node])
        return proto

    def _fetchable(self, node: Node) -> NodeDef:
        """A float32 tensor under the name that the lowered node had."""
        source = self._casts.supply(node.outputs[0], PLAIN)
        proto = NodeDef(name=node.name, op="Identity", input=[source], device=node.proto.device)
        proto.attr["T"].type = PLAIN.storage
        proto.attr[SETTLED].b = True
        return proto

    def _redirect(self, call: NodeDef, callees: Mapping[str, Body]) -> None:
        if call.op in callees:
            call.op = self._clones.get(callees[call.op], call.op)
        for reference in functions.references(call):
            if reference.name in callees:
                reference.name = self._clones.get(callees[reference.name], reference.name)

    def _guard(self, write: NodeDef, node: Node) -> None:
        """Makes a write leave the elements alone for which it has no finite value."""
        variable, value = write.input[:2]
        dtype = node.slots[1].dtype

        def add(op: str, *inputs: str) -> str:
            types = {"dtype" if op == "ReadVariableOp" else "T": dtype}
            return str(self._casts.add(f"{node.name}/castwise_{op}", op, inputs, write.device, **types).name)

        finite = add("IsFinite", value)
        waits = [f"^{finite}", *write.input[2:]]
        if node.op not in statistics.REPLACING:
            otherwise = add("ZerosLike", value)
        else:
            otherwise = add("Identity" if node.op == "Assign" else "ReadVariableOp", variable, *waits)
        write.input[1] = add("Select", finite, value, otherwise)

    def _convert_constants_in_place(self, nodes: list[NodeDef]) -> list[NodeDef]:
        """Where only a converted copy of a constant is still read, the copy takes its place."""
        copies = self._casts.constant_copies
        if not copies:
            return nodes
        read = {name.split(":")[0] for proto in nodes for name in proto.input}
        replaced = {
            copy: original.name
            for original, copy in copies.items()
            if original.name not in read and original not in self._body.fetched
        }
        originals = set(replaced.values())
        nodes = [proto for proto in nodes if proto.name not in originals]
        for proto in nodes:
            proto.name = replaced.get(proto.name, proto.name)
            for index, name in enumerate(proto.input):
                if name in replaced:
                    proto.input[index] = replaced[name]
        return nodes
