"""Writes each group as one op, and keeps the names that others refer to."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import view
from castwise.graph_rewrite.graph.output import new_node
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from . import steps
from .edits import Fuse


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    fusions = of_kind(Fuse, entries)
    gone = {name for fuse in fusions for name in fuse.nodes}
    nodes = [node.proto for node in graph if node.name not in gone]
    for fuse in fusions:
        stored = [graph.by_name[name] for name in fuse.stored]
        nodes.append(_program(fuse, [graph.by_name[name] for name in fuse.nodes], stored))
        for port, root in enumerate(stored):
            nodes.append(
                new_node(
                    root.name, "Identity", [f"{fuse.name}:{port}"], fuse.device, T=root.outputs[0].slot.dtype
                )
            )
        for name, waits in fuse.stand_ins:
            controls = [f"^{other}" for other in waits]
            nodes.append(
                NodeDef(name=name, op="NoOp", input=controls, device=graph.by_name[name].proto.device)
            )
    gone.difference_update(proto.name for proto in nodes)
    for index, proto in enumerate(nodes):
        if not gone.isdisjoint(view.colocated_with(proto)):
            nodes[index] = view.copy(proto)
            view.keep_colocation(nodes[index], lambda name: name not in gone)
    return nodes


def _program(fuse: Fuse, nodes: list[Node], stored: list[Node]) -> NodeDef:
    inside = set(nodes)
    inputs = list(dict.fromkeys(t for node in nodes for t in node.inputs if t.node not in inside))
    controls = [f"^{name}" for name in fuse.waits]
    values: dict[Tensor, int] = {tensor: number for number, tensor in enumerate(inputs)}
    program: list[steps.ProgramStep] = []
    for node in nodes:
        operands = [values[tensor] for tensor in node.inputs]
        values.update(dict.fromkeys(node.outputs, steps.Emitter(node, program, len(inputs)).emit(operands)))

    def result(tensor: Tensor) -> int:
        value = values[tensor]
        last = program[value - len(inputs)] if value >= len(inputs) else None
        # Storing 16 bits rounds anyway.
        return last.operands[0] if last and last.kind == steps.ROUNDING.get(tensor.slot.dtype) else value

    op = "CastwiseFusedUpdate" if any(node.op in steps.ON_VARIABLES for node in nodes) else "CastwiseFused"
    proto = new_node(fuse.name, op, [*(t.name for t in inputs), *controls], fuse.device)
    attr = proto.attr
    attr["Tin"].list.type.extend(tensor.slot.dtype for tensor in inputs)
    attr["Tout"].list.type.extend(root.outputs[0].slot.dtype for root in stored)
    attr["steps"].list.s.extend(step.kind.encode() for step in program)
    attr["origins"].list.s.extend(step.origin.encode() for step in program)
    attr["operands"].list.i.extend(operand for step in program for operand in step.operands)
    attr["constants"].list.f.extend(step.constant for step in program if step.kind == "Constant")
    attr["results"].list.i.extend(result(root.outputs[0]) for root in stored)
    for key in ("Tout", "steps", "origins", "operands", "constants", "results"):
        attr[key].list.SetInParent()
    return proto
