"""A graph and the functions that it calls, each analysed with what its caller passes in."""

from __future__ import annotations

from typing import Iterable, Sequence

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.spelling import suggestion
from castwise.base.tf import Shape
from castwise.graph_rewrite.graph import functions, shapes
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor, split_name
from castwise.graph_rewrite.stages.unfuse import parts

from . import values
from .inputs import Inputs
from .likely import Contents, Fact, Likely
from .ranges import Ranges
from .values import Value

_CALLS = frozenset(functions.PLAIN_CALLS + functions.BRANCHES + functions.LOOPS)


class Body:
    """The main graph, or one function as one caller uses it."""

    def __init__(
        self,
        program: Program,
        protos: Iterable[NodeDef],
        argument_shapes: Sequence[Shape] = (),
        function: FunctionDef | None = None,
        caller: tuple[Body, Node] | None = None,
    ) -> None:
        self.graph = Graph(protos, program.signatures)
        if any(node.op in parts.MATRIX_OP for node in self.graph):
            shapes.annotate(self.graph, argument_shapes, (), program.library)
            self.graph = Graph(parts.split(self.graph), program.signatures)
        self.function = function
        self.caller = caller
        self.callees: dict[Node, dict[str, Body]] = {}
        self.fed: set[Node] = set()
        self.fetched: set[Node] = set()
        self.argument_shapes = argument_shapes
        self.ranges: Ranges
        self.likely: Likely
        self.compiled: bool = bool(function and _must_compile(function)) or bool(
            caller and (caller[0].compiled or _must_compile(caller[1].proto))
        )
        # What the names of this body's nodes would begin with if it were inlined.
        self.path: str = f"{caller[0].path}{caller[1].name}/" if caller else ""

    @property
    def name(self) -> str:
        return self.function.signature.name if self.function and self.caller else ""

    def placement(self, node: Node) -> str:
        """The node's device, or else that of the nearest call that has one; empty if none has."""
        body, placement = self, node.proto.device
        while not placement and body.caller:
            body, call = body.caller
            placement = call.proto.device
        return str(placement)

    def results(self) -> list[Tensor]:
        returns = sorted((n for n in self.graph if n.op == "_Retval"), key=lambda n: n.attr("index").i)
        return [node.inputs[0] for node in returns]


class Program:
    """`bodies` lists callees before their callers, and so the main graph last."""

    def __init__(
        self, library: Iterable[FunctionDef], inputs: Inputs | None = None, keep_alternatives: bool = False
    ) -> None:
        self.inputs = inputs or Inputs()
        self._contents = Contents()
        self.library = {function.signature.name: function for function in library}
        self.signatures = {name: function.signature for name, function in self.library.items()}
        self.bodies: list[Body] = []
        self._keep_alternatives = keep_alternatives
        self._analysed: dict[tuple, Body] = {}
        self._open: list[str] = []

    def add_graph(
        self, protos: Iterable[NodeDef], feeds: Iterable[str], fetches: Iterable[str] | None
    ) -> Body:
        """Without `fetches`, every node that nothing reads is taken to be fetched."""
        body = Body(self, protos)
        body.fed = _find(body.graph, feeds, "input")
        if fetches is None:
            body.fetched = {node for node in body.graph if not any(t.uses for t in node.outputs)}
        else:
            body.fetched = _find(body.graph, fetches, "output")
        return self._analyse(body)

    def add_function(self, function: FunctionDef, argument_shapes: Sequence[Shape]) -> Body:
        return self._analyse(
            Body(self, functions.to_nodes(function, self.signatures), argument_shapes, function)
        )

    def runs(self) -> dict[Body, int]:
        """How often each body is likely to run in one run of the main graph."""
        runs = dict.fromkeys(self.bodies, 0)
        runs[self.bodies[-1]] = 1
        for body in reversed(self.bodies):
            for call, callees in body.callees.items():
                for callee in callees.values():
                    runs[callee] += runs[body] * call.runs * body.likely.trips.get(call, 1)
        return runs

    def _analyse(self, body: Body, arguments: Sequence[Value] = (), facts: Sequence[Fact] = ()) -> Body:
        shapes.annotate(body.graph, body.argument_shapes, body.fed, self.library)
        body.ranges = Ranges(arguments)
        body.likely = Likely(facts, self.inputs, self._contents, body.path)
        for node in body.graph:
            callees = self._follow_call(body, node)
            body.ranges.add(node, _values_returned(node, callees), node in body.fed)
            body.likely.add(node, _facts_returned(body, node, callees), node in body.fed)
        body.likely.count_runs(body.graph)
        self.bodies.append(body)
        return body

    def _follow_call(self, body: Body, node: Node) -> dict[str, Body]:
        """Analyses the functions that `node` calls, and returns them unless one has to stay as it is.

        Only calls, branches and loops are followed. That leaves tf.data's functions alone.
        """
        if node.op in self.library:
            names = [node.op]
        elif node.op in _CALLS:
            names = [reference.name for reference in functions.references(node.proto)]
        else:
            return {}
        passed = arguments_of(node)
        inputs = body.ranges.inputs(node)[len(node.inputs) - len(passed) :]
        if node.op in functions.LOOPS:
            inputs = self._loop_arguments(node, inputs)
        facts = tuple(body.likely.facts[tensor] for tensor in passed)
        for name in names:
            callee = self._callee(
                name, (body, node), tuple(_argument_shapes(node, passed)), tuple(inputs), facts
            )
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
        facts: tuple[Fact, ...],
    ) -> Body | None:
        function = self.library.get(name)
        # A recursive function, or one that is generic over types, stays as it is.
        if function is None or name in self._open or function.signature.attr:
            return None
        # Keras 2 offers Grappler two implementations of a recurrent layer, and a clone would hide
        # the cuDNN one.
        if "api_implements" in function.attr and self._keep_alternatives:
            return None
        key = (name, shapes, arguments, facts, caller[0].compiled, _must_compile(caller[1].proto))
        if key not in self._analysed:
            self._open.append(name)
            body = Body(self, functions.to_nodes(function, self.signatures), shapes, function, caller)
            self._analysed[key] = self._analyse(body, arguments, facts)
            self._open.pop()
        return self._analysed[key]

    def _loop_arguments(self, loop: Node, inputs: Sequence[Value]) -> list[Value]:
        function = self.library.get(loop.attr("body").func.name)
        unchanged = functions.unchanged_arguments(function) if function else set()
        return [x if i in unchanged else values.hull(x, values.ORDINARY) for i, x in enumerate(inputs)]


def _returning(call: Node, callees: dict[str, Body]) -> list[Body]:
    """The functions whose results may be the call's."""
    is_loop = callees and call.op in functions.LOOPS
    return [callees[call.attr("body").func.name]] if is_loop else list(callees.values())


def _values_returned(call: Node, callees: dict[str, Body]) -> list[Value]:
    results = [[callee.ranges[tensor] for tensor in callee.results()] for callee in _returning(call, callees)]
    return [values.hull(*alternatives) for alternatives in zip(*results)]


def _facts_returned(body: Body, call: Node, callees: dict[str, Body]) -> list[Fact]:
    if not callees:
        return []
    callee = _returning(call, callees)[0]
    facts = [callee.likely.facts[tensor] for tensor in callee.results()]
    if call.op not in functions.LOOPS:
        return facts
    condition = callees[call.attr("cond").func.name]
    return body.likely.loop_results(call, (condition.likely, condition.results()[0]), facts)


def arguments_of(call: Node) -> list[Tensor]:
    return call.inputs[1:] if call.op in functions.BRANCHES else call.inputs


def _argument_shapes(call: Node, passed: list[Tensor]) -> Iterable[Shape]:
    for index, tensor in enumerate(passed):
        # A loop variable may change shape, within what the loop's result promises.
        changing = call.op in functions.LOOPS and tensor.slot.dtype != types_pb2.DT_RESOURCE
        shape = call.outputs[index].shape if changing else tensor.shape
        yield shape and tuple(max(size, -1) for size in shape)


def _must_compile(proto: NodeDef | FunctionDef) -> bool:
    return any(key in proto.attr and proto.attr[key].b for key in ("_XlaMustCompile", "_XlaCompile"))


def _find(graph: Graph, names: Iterable[str], role: str) -> set[Node]:
    nodes = set()
    for text in names:
        name, port = split_name(text.lstrip("^"))
        node = graph.by_name.get(name)
        if node is None or (port and node.definition and port >= len(node.outputs)):
            raise ValueError(f"the graph has no {role} named {text!r}{suggestion(name, graph.by_name)}")
        nodes.add(node)
    return nodes
