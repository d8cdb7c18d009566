"""Writes a group as one CastwiseFused node, and keeps the names that others refer to. It decides nothing."""

from __future__ import annotations

from typing import Container, Iterable, Iterator

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph.marks import SETTLED
from castwise.graph_rewrite.graph.view import Node, Tensor

from . import steps
from .decide.grouping import Group


def fused(group: Group, name: str, stored: list[Node]) -> Iterator[NodeDef]:
    """The fused node, then each of its outputs under the name of the root that it replaces."""
    device = group.roots[0].proto.device
    yield _program(group, name, device, stored)
    for port, root in enumerate(stored):
        alias = NodeDef(name=root.name, op="Identity", input=[f"{name}:{port}"], device=device)
        alias.attr["T"].type = root.outputs[0].slot.dtype
        alias.attr[SETTLED].b = True
        yield alias


def stand_in(node: Node, waits: Iterable[str]) -> NodeDef:
    """For those that only wait for `node`."""
    return NodeDef(name=node.name, op="NoOp", input=[f"^{name}" for name in waits], device=node.proto.device)


def forget_colocation(proto: NodeDef, removed: Container[str]) -> None:
    """A graph that asks for a place beside a missing node does not load."""
    if "_class" in proto.attr:
        groups = proto.attr["_class"].list.s
        groups[:] = [group for group in groups if group.decode().partition("@")[2] not in removed]


def _program(group: Group, name: str, device: str, stored: list[Node]) -> NodeDef:
    inside = set(group.nodes)
    inputs = list(dict.fromkeys(t for node in group.nodes for t in node.inputs if t.node not in inside))
    controls = [f"^{node.name}" for node in group.waits]
    values: dict[Tensor, int] = {tensor: number for number, tensor in enumerate(inputs)}
    program: list[steps.Step] = []
    for node in group.nodes:
        operands = [values[tensor] for tensor in node.inputs]
        values.update(dict.fromkeys(node.outputs, steps.Speller(node, program, len(inputs)).spell(operands)))

    def result(tensor: Tensor) -> int:
        value = values[tensor]
        last = program[value - len(inputs)] if value >= len(inputs) else None
        # Storing 16 bits rounds anyway.
        return last.operands[0] if last and last.kind == steps.ROUNDING.get(tensor.slot.dtype) else value

    op = (
        "CastwiseFusedUpdate"
        if any(node.op in steps.ON_VARIABLES for node in group.nodes)
        else "CastwiseFused"
    )
    proto = NodeDef(name=name, op=op, input=[*(t.name for t in inputs), *controls], device=device)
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
    attr[SETTLED].b = True
    return proto
