"""The unit that stages work on: the main graph, or one function as one caller uses it."""

from __future__ import annotations

from typing import Mapping, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from castwise.base.tf import Shape, tracing

from . import constants, sizes, walk
from .marks import KEEP_DTYPE, origins
from .view import Graph, Node, Tensor


class Body:
    """Its graph as it was `given`, as it was `analysed`, and as the stages so far have left it: `graph`."""

    def __init__(
        self,
        graph: Graph,
        signatures: Mapping[str, OpDef],
        function: FunctionDef | None = None,
        argument_shapes: Sequence[Shape] = (),
        caller: tuple[Body, Node] | None = None,
        number: int = 0,
    ) -> None:
        self.given = self.analysed = self.graph = self._sized = graph
        self.signatures = signatures
        self.function = function
        self.argument_shapes = argument_shapes
        self.caller = caller
        # Its place in the plan's `calls`. The main graph's is 0.
        self.number = number
        self.name: str = function.signature.name if function and number else ""
        # For each call in the analysed graph, by the function's name.
        self.callees: dict[Node, dict[str, Body]] = {}
        # Grappler also hands over a function as a graph. It runs as a whole, whatever is fetched.
        self.is_function = any(node.op in ("_Arg", "_Retval") for node in graph)
        self.compiled = bool(function and tracing.asks_for_xla(function.attr))
        # What the names of its nodes would begin with if it were inlined.
        self.path = self._device = ""
        self._is_kept = False
        if caller:
            outer, call = caller
            self._is_kept = outer.keeps(call)
            self.compiled |= outer.compiled or tracing.asks_for_xla(call.proto.attr)
            self.path, self._device = f"{outer.path}{call.name}/", outer.placement(call)

    def placement(self, node: Node) -> str:
        """The node's device, or else that of the nearest call that has one; empty if none has."""
        return str(node.proto.device or self._device)

    def keeps(self, node: Node) -> bool:
        """Whether the node, or a call that leads to it, was built in `keep_dtype_scope`."""
        return self._is_kept or KEEP_DTYPE in node.proto.attr

    def arguments(self) -> list[Tensor]:
        nodes = sorted((n for n in self.analysed if n.op == "_Arg"), key=lambda n: n.attr("index").i)
        return [node.outputs[0] for node in nodes]

    def results(self) -> list[Tensor]:
        returns = sorted((n for n in self.analysed if n.op == "_Retval"), key=lambda n: n.attr("index").i)
        return [node.inputs[0] for node in returns]

    def must_run(self) -> list[str]:
        """The names of the fetched nodes, and of those that a function runs for their effects."""
        names = sorted(node.name for node in self.graph.fetched)
        return [*names, *self.function.control_ret.values()] if self.function else names

    def sized(self) -> Graph:
        """`graph`, with the sizes of the analysed nodes that its own were made from."""
        if self.graph is not self.analysed and self.graph is not self._sized:
            self._sized = self.graph
            for node in self.graph:
                self._carry_over(node)
        return self.graph

    def _carry_over(self, node: Node) -> None:
        analysed = self.analysed.by_name
        original = next(
            (analysed[name] for name in (node.name, *origins(node.proto)) if name in analysed), None
        )
        node.runs = original.runs if original else max((t.node.runs for t in node.inputs), default=1)
        # Nearly all other new ops are elementwise.
        largest = sorted(node.inputs, key=lambda tensor: sizes.elements(tensor.shape_hint) or 0)[-1:]
        for tensor, like in zip(node.outputs, original.outputs if original else largest):
            tensor.shape, tensor.shape_hint, tensor.guessed = like.shape, like.shape_hint, like.guessed
        if not original and node.op in ("Const", "Sum"):
            result = node.outputs[0]
            result.shape, result.shape_hint, result.guessed = (
                None,
                _reduced(node) if node.inputs else (),
                False,
            )


def _reduced(total: Node) -> Shape:
    axes = constants.numbers_of(total.inputs[1]) or ()
    sizes_left = tuple(
        1 if axis in axes else size for axis, size in enumerate(total.inputs[0].shape_hint or ())
    )
    return sizes_left if total.attr("keep_dims").b else ()


def computing(graph: Graph, name: str) -> Node:
    """The node that does this one's work. One that is fetched has left its name to a float32 copy."""
    return walk.skip(graph.by_name[name].outputs[0], ("Identity", "Cast", "CastwiseRound")).node
