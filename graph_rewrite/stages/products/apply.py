"""Writes each restated product as an Einsum."""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph.output import new_node
from castwise.graph_rewrite.graph.view import Graph, Names, Node, copy
from castwise.graph_rewrite.plan.changes import Entries, of_kind

from .edits import Contract, Restate


def apply(graph: Graph, entries: Entries) -> list[NodeDef]:
    names = Names(graph.by_name)
    instead: dict[str, list[NodeDef]] = {}
    for restate in of_kind(Restate, entries):
        instead[restate.name] = _Writer(graph.by_name[restate.name], names).convolution(restate.window)
    for contract in of_kind(Contract, entries):
        instead[contract.name] = _Writer(graph.by_name[contract.name], names).contraction(contract.batch_axes)
        # The cast now gives the sum.
        cast = copy(graph.by_name[contract.cast].proto)
        cast.name = contract.total
        cast.input.extend(f"^{node.name}" for node in graph.by_name[contract.total].controls)
        instead.update({contract.cast: [], contract.total: [cast]})
    return [new for node in graph for new in instead.get(node.name, [node.proto])]


class _Writer:
    """Makes the nodes that take the original's place. Each waits for what that one did."""

    def __init__(self, original: Node, names: Names) -> None:
        self._original = original
        self._names = names
        self._nodes: list[NodeDef] = []

    def contraction(self, batch_axes: int) -> list[NodeDef]:
        rows = "abcdefg"[: batch_axes + 1]
        self._einsum(f"{rows}m,{rows}n->mn", *(tensor.name for tensor in self._original.inputs))
        return self._finished()

    def convolution(self, window: tuple[int, ...]) -> list[NodeDef]:
        node = self._original
        image, kernel, *gradient = (tensor.name for tensor in node.inputs)
        if node.op.endswith("Filter"):
            patches = image if window == (1, 1) else self._patches(image, window)
            flat = self._einsum("bhwc,bhwd->cd", patches, *gradient)
            self._add("Reshape", flat, kernel).attr["Tshape"].type = node.slots[1].dtype
        else:
            matrix = self._add("Squeeze", kernel)
            matrix.attr["squeeze_dims"].list.i.extend([0, 1])
            self._einsum("bhwd,cd->bhwc" if gradient else "bhwc,cd->bhwd", *gradient or [image], matrix.name)
        return self._finished()

    def _add(self, op: str, *inputs: str) -> NodeDef:
        original = self._original
        name = self._names.fresh(f"{original.name}/castwise_{op}")
        waits = [f"^{node.name}" for node in original.controls]
        self._nodes.append(
            new_node(name, op, [*inputs, *waits], original.proto.device, T=original.outputs[0].slot.dtype)
        )
        return self._nodes[-1]

    def _einsum(self, equation: str, *operands: str) -> str:
        node = self._add("Einsum", *operands)
        node.attr["equation"].s = equation.encode()
        node.attr["N"].i = 2
        return str(node.name)

    def _patches(self, image: str, window: tuple[int, ...]) -> str:
        patches = self._add("ExtractImagePatches", image)
        for key, values in (("ksizes", (1, *window, 1)), ("strides", (1,) * 4), ("rates", (1,) * 4)):
            patches.attr[key].list.i.extend(values)
        patches.attr["padding"].CopyFrom(self._original.attr("padding"))
        return str(patches.name)

    def _finished(self) -> list[NodeDef]:
        self._nodes[-1].name = self._original.name
        return self._nodes
