"""A program's bodies and the calls between them. It takes no sizes, so it can serve to find those out."""

from __future__ import annotations

from typing import Iterable, Mapping, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef

from castwise.base.tf.tapes import UNTAPED, Taped
from castwise.graph_rewrite.graph.body import Body

from .flow import Flow
from .numerics.values import Value
from .program import Program
from .shapes.inputs import Inputs
from .shapes.shape_hints import ShapeHint


class Outline(Program):
    """Of a Program's analyses, it has only `flow`."""

    def __init__(self, main: Body, library: Iterable[FunctionDef], taped: Taped = UNTAPED) -> None:
        super().__init__(library, Inputs())
        self._taped = taped
        self._analyse_body(main, {})
        self.roots.append(main)
        self.flow = Flow(self.bodies)

    def analysed(self, inputs: Inputs) -> Program:
        """The whole analysis, which takes over the graphs that are parsed already. Call it once."""
        *callees, main = self.bodies
        program = Program(self.library.values(), inputs, call_site=lambda body, call: body.keeps(call))
        program.parsed = {body.name: body.graph for body in callees}
        program.analyse(Body(main.graph, main.signatures, main.function, main.argument_shapes), self._taped)
        return program

    def _analyse_body(
        self, body: Body, arguments: Mapping[int, Value], given: Sequence[ShapeHint] = ()
    ) -> None:
        for node in body.graph:
            callees = {name: self._callee(name, (body, node), (), (), ()) for name in self._called_by(node)}
            if callees and all(callees.values()):
                body.callees[node] = {name: callee for name, callee in callees.items() if callee}
        self.bodies.append(body)
