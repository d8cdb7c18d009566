"""Writes a group of nodes as one op, and keeps the names that others refer to."""

from __future__ import annotations

import dataclasses
import itertools

from castwise.graph_rewrite.graph import own_matmul
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch

from . import steps


@dataclasses.dataclass
class Fuse(Patch):
    """A new op of this name does the work of `nodes`, which come producers first."""

    nodes: tuple[str, ...]
    # Those whose results it gives, under their old names.
    stored: tuple[str, ...]
    # Its control inputs.
    waits: tuple[str, ...]
    # Those that are only others' control inputs. Each becomes a NoOp, with these control inputs.
    stand_ins: tuple[tuple[str, tuple[str, ...]], ...]

    def write(self, build: Builder) -> None:
        nodes, stored = ([build.graph.by_name[name] for name in names] for names in (self.nodes, self.stored))
        for name in self.nodes:
            build.remove(name)
        build.at(nodes[-1])
        self._program(build, nodes, [tensor for root in stored for tensor in steps.results(root)])
        ports = (f"{self.name}:{port}" for port in itertools.count())
        for root in stored:
            types = [tensor.slot.dtype for tensor in steps.results(root)]
            if len(types) == 1:
                build.op("Identity", next(ports), name=root.name, T=types[0])
            else:
                build.op("IdentityN", [next(ports) for _ in types], name=root.name, T=types)
        for name, controls in self.stand_ins:
            build.at(build.graph.by_name[name], final=False)
            build.op("NoOp", name=name, after=controls)

    def _program(self, build: Builder, nodes: list[Node], stored: list[Tensor]) -> None:
        inside = set(nodes)
        matmul = next((node for node in nodes if node.op == own_matmul.OP), None)
        read = (t for node in nodes if node is not matmul for t in node.inputs if t.node not in inside)
        # The factors come first. A step that reads one gets it once more.
        inputs = [*(matmul.inputs if matmul else ()), *dict.fromkeys(read)]
        values: dict[Tensor, int] = {tensor: number for number, tensor in enumerate(inputs)}
        program: list[steps.ProgramStep] = []
        for node in nodes:
            operands = [values[tensor] for tensor in node.inputs]
            emitter = steps.Emitter(node, program, len(inputs), rounds=matmul is None)
            values.update(zip(node.outputs, emitter.emit(operands)))

        def result(tensor: Tensor) -> int:
            value = values[tensor]
            last = program[value - len(inputs)] if value >= len(inputs) else None
            # Storing 16 bits rounds anyway.
            return last.operands[0] if last and last.kind == steps.ROUNDING.get(tensor.slot.dtype) else value

        updates = any(node.op in steps.ON_VARIABLES for node in nodes)
        build.op(
            own_matmul.OP if matmul else "CastwiseFusedUpdate" if updates else "CastwiseFused",
            inputs,
            name=self.name,
            after=self.waits,
            Tout=[tensor.slot.dtype for tensor in stored],
            steps=[step.kind for step in program],
            origins=[step.origin for step in program],
            operands=[operand for step in program for operand in step.operands],
            constants=[step.constant for step in program if step.kind == "Constant"],
            results=[*map(result, stored)],
            **({key: matmul.attr(key) for key in own_matmul.SETTINGS} if matmul else {}),
        )
