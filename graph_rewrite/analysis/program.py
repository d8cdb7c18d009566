"""Analyses a graph and the functions that it calls, each with what its caller passes in.

Static shapes, ranges and shape hints run forward together. At a call, a branch or a loop they go on into the
callee, and its results become the call's. So `f(x)` and `f(x * 1e6)` give two bodies of one function.
"""

from __future__ import annotations

from typing import Callable, Hashable, Iterable, Mapping, Sequence

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.function_pb2 import FunctionDef

from castwise.base.tf import Shape, tracing
from castwise.base.tf.tapes import UNTAPED, Forward, Taped
from castwise.graph_rewrite.graph import functions, shapes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor

from .backward import Backward
from .flow import Flow
from .numerics import values
from .numerics.ranges import Ranges
from .numerics.roles import Roles
from .numerics.values import Value
from .shapes.inputs import Inputs
from .shapes.shape_hints import ListContents, ShapeHint, ShapeHints

# The analysis recurses, and this much stays within Python's limit.
DEEPEST_NESTING = 150
# Shape inference goes through all the calls below a body, for each body. That is cheap up to this depth.
_SHALLOW = 4


class Program:
    """`bodies` lists callees before their callers. `prepare` gets each body just before it is analysed.

    Two calls share a body only if they pass in the same, and `call_site` gives the same for both.
    """

    flow: Flow
    backward: Backward
    roles: Roles

    def __init__(
        self,
        library: Iterable[FunctionDef],
        inputs: Inputs,
        keep_alternatives: bool = False,
        prepare: Callable[[Body], None] = lambda body: None,
        call_site: Callable[[Body, Node], Hashable] = lambda body, call: None,
    ) -> None:
        self.inputs = inputs
        self.library = {function.signature.name: function for function in library}
        self.signatures = {name: function.signature for name, function in self.library.items()}
        self.bodies: list[Body] = []
        # If the main body is the backward function of a tape, the bodies of the forward function. They are
        # analysed and planned with it, and never changed.
        self.forward_bodies: list[Body] = []
        # The bodies that nothing calls, and the tensors that leave the program from them.
        self.roots: list[Body] = []
        self.outputs: list[Tensor] = []
        self.ranges: dict[Body, Ranges] = {}
        self.hints: dict[Body, ShapeHints] = {}
        # Graphs to use, once each, for the functions of these names.
        self.parsed: dict[str, Graph] = {}
        self._contents = ListContents()
        self._keep_alternatives = keep_alternatives
        self._prepare = prepare
        self._call_site = call_site
        self._analysed: dict[tuple, Body] = {}
        self._heights: dict[str, int] = {}
        self._open: list[str] = []

    def analyse(self, main: Body, taped: Taped = UNTAPED) -> Body:
        """Takes the main body, and finds the others."""
        captures = self._analyse_root(main, taped)
        self.flow = Flow([*self.forward_bodies, *self.bodies], captures)
        self.backward = Backward(self.flow)
        self.roles = Roles(self.flow, [*self.backward.forward, *self.backward.gradients])
        return main

    def _analyse_root(self, body: Body, taped: Taped) -> list[tuple[Tensor, Tensor]]:
        """Returns the tensors of forward functions that backward ones capture, each with its argument."""
        captures: list[tuple[Tensor, Tensor]] = []
        captured: dict[int, Tensor] = {}
        if taped.forward:
            earlier = self._forward_body(taped.forward)
            captures = self._analyse_root(earlier, taped.forward.taped)
            self.forward_bodies += self.bodies
            self.bodies, self._analysed = [], {}
            found = {index: earlier.analysed.tensor(name) for index, name in taped.forward.captures.items()}
            captured = {index: tensor for index, tensor in found.items() if tensor}
        self._analyse_body(body, {index: self.ranges[earlier][tensor] for index, tensor in captured.items()})
        self.roots.append(body)
        fetched = (tensor for node in body.analysed.fetched for tensor in node.outputs)
        self.outputs += [*body.results()[: taped.results], *fetched]
        # Grappler removes the arguments that nothing reads.
        arguments = {tensor.node.attr("index").i: tensor for tensor in body.arguments()}
        return captures + [(captured[index], arguments[index]) for index in captured if index in arguments]

    def _forward_body(self, forward: Forward) -> Body:
        for function in forward.library:
            self.library.setdefault(function.signature.name, function)
            self.signatures.setdefault(function.signature.name, function.signature)
        graph = Graph(forward.nodes, self.signatures)
        return Body(graph, self.signatures, argument_shapes=forward.shapes)

    def _analyse_body(
        self, body: Body, arguments: Mapping[int, Value], given: Sequence[ShapeHint] = ()
    ) -> None:
        self._prepare(body)
        graph = body.analysed = body.graph
        deep_call = self._deep_call(graph)
        shapes.annotate(graph, body.argument_shapes, self.library, deep_call)
        ranges = self.ranges[body] = Ranges(arguments)
        hints = self.hints[body] = ShapeHints(given, self.inputs, self._contents, body.path)
        for node in graph:
            callees = self._follow_call(body, node)
            if node is deep_call:
                for callee in callees.values():
                    for tensor, result in zip(node.outputs, callee.results()):
                        tensor.shape = result.shape
                shapes.annotate(graph, body.argument_shapes, self.library, node if callees else None)
            returned_values, returned_hints = self._returned(body, node, callees) if callees else ((), ())
            ranges.add(node, returned_values, node in graph.fed)
            hints.add(node, returned_hints, node in graph.fed)
        hints.count_runs(graph)
        self.bodies.append(body)

    def runs(self) -> dict[Body, int]:
        """How often each body is likely to run in one run of the main graph."""
        runs = dict.fromkeys(self.bodies, 0)
        runs[self.bodies[-1]] = 1
        for body in reversed(self.bodies):
            for call, callees in body.callees.items():
                for callee in callees.values():
                    runs[callee] += runs[body] * call.runs * self.hints[body].trips.get(call, 1)
        return runs

    def _deep_call(self, graph: Graph) -> Node | None:
        """The plain call with the most levels below it, if those are many. Its callee tells its shapes."""
        if not self.library:
            return None
        heights = {
            node: self._height(functions.plainly_called(node.proto)[0], 0) for node in graph if node.outputs
        }
        deepest = max(heights, key=heights.__getitem__, default=None)
        return deepest if deepest and heights[deepest] > _SHALLOW else None

    def _height(self, name: str, depth: int) -> int:
        if name in self.library and name not in self._heights:
            _check_nesting(name, depth)
            self._heights[name] = 1
            callees = [
                callee for proto in self.library[name].node_def for callee in functions.plainly_called(proto)
            ]
            self._heights[name] += max([self._height(callee, depth + 1) for callee in callees], default=0)
        return self._heights.get(name, 0)

    def _called_by(self, node: Node) -> list[str]:
        """Only calls, branches and loops are followed. That leaves tf.data's functions alone."""
        if node.op in functions.CALLS:
            return [reference.name for reference in functions.references(node.proto)]
        return [node.op] if node.op in self.library else []

    def _follow_call(self, body: Body, node: Node) -> dict[str, Body]:
        """Analyses the functions that `node` calls, and returns them unless one has to stay as it is."""
        names = self._called_by(node)
        if not names:
            return {}
        passed = functions.arguments_of(node)
        inputs = self.ranges[body].inputs(node)[len(node.inputs) - len(passed) :]
        if node.op in functions.LOOPS:
            inputs = self._loop_arguments(node, inputs)
        hints = tuple(self.hints[body].of[tensor] for tensor in passed)
        static = tuple(_argument_shapes(node, passed))
        for name in names:
            callee = self._callee(name, (body, node), static, tuple(inputs), hints)
            if callee is None:
                return {}
            body.callees.setdefault(node, {})[name] = callee
        return body.callees.get(node, {})

    def _callee(
        self,
        name: str,
        caller: tuple[Body, Node],
        shapes: tuple[Shape, ...],
        arguments: tuple[Value, ...],
        hints: tuple[ShapeHint, ...],
    ) -> Body | None:
        function = self.library.get(name)
        # A recursive function, or one that is generic over types, stays as it is.
        if function is None or name in self._open or function.signature.attr:
            return None
        # Keras 2 offers Grappler two implementations of a recurrent layer, and a clone would hide
        # the cuDNN one.
        if "api_implements" in function.attr and self._keep_alternatives:
            return None
        compiled = caller[0].compiled, tracing.asks_for_xla(caller[1].proto.attr)
        key = (name, shapes, arguments, hints, compiled, self._call_site(*caller))
        if key not in self._analysed:
            _check_nesting(name, len(self._open))
            graph = self.parsed.pop(name, None)
            if graph is None:
                graph = Graph(functions.to_nodes(function, self.signatures), self.signatures)
            body = Body(graph, self.signatures, function, shapes, caller, len(self._analysed) + 1)
            self._analysed[key] = body
            self._open.append(name)
            self._analyse_body(body, dict(enumerate(arguments)), hints)
            self._open.pop()
        return self._analysed[key]

    def _loop_arguments(self, loop: Node, inputs: Sequence[Value]) -> list[Value]:
        function = self.library.get(loop.attr("body").func.name)
        unchanged = functions.unchanged_arguments(function) if function else set()
        return [x if i in unchanged else values.hull(x, values.ORDINARY) for i, x in enumerate(inputs)]

    def _returned(
        self, body: Body, call: Node, callees: dict[str, Body]
    ) -> tuple[Sequence[Value], Sequence[ShapeHint]]:
        """The ranges of a call's results hold for every branch. Their hints are those of the first."""
        branches = [callee for name, callee in callees.items() if functions.returns_from(call, name)]
        ranges = [[self.ranges[branch][tensor] for tensor in branch.results()] for branch in branches]
        hints = [self.hints[branches[0]].of[tensor] for tensor in branches[0].results()]
        if call.op in functions.LOOPS:
            test = callees[call.attr("cond").func.name]
            hints = self.hints[body].loop_results(call, (self.hints[test], test.results()[0]), hints)
        return [values.hull(*alternatives) for alternatives in zip(*ranges)], hints


def _check_nesting(name: str, depth: int) -> None:
    if depth >= DEEPEST_NESTING:
        raise ValueError(
            f"function {name!r} is nested more than {DEEPEST_NESTING} calls deep, which is the limit"
        )


def _argument_shapes(call: Node, passed: list[Tensor]) -> Iterable[Shape]:
    for index, tensor in enumerate(passed):
        # A loop variable may change shape, within what the loop's result promises.
        changing = call.op in functions.LOOPS and tensor.slot.dtype != types_pb2.DT_RESOURCE
        shape = call.outputs[index].shape if changing else tensor.shape
        yield shape and tuple(max(size, -1) for size in shape)
