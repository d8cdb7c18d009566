"""Runs bfloat16 matmuls and convolutions on castwise's own op, which rounds and packs weights by itself.

Where weights do not change, it does so once. The fusion stage then adds what follows the product.
"""

from __future__ import annotations

import dataclasses
from typing import Iterator, Mapping

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_FLOAT

from castwise.graph_rewrite.analysis.variables import Variables, dense_read
from castwise.graph_rewrite.graph import constants, opinfo, own_matmul
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import origins
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.matmuls import MatMul
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

_OWN = "a matrix op runs on castwise's kernel"
_UNCAST = "weights are rounded as they are packed, so they need no cast"
_TIED = "a tied embedding is read whole, since after a sparse read TensorFlow copies it in every read"
_UNPADDED = "a convolution pads its image as it reads it"
_KEPT = "packed weights are kept for as long as they do not change"


@dataclasses.dataclass
class Uncast(Patch):
    """The cast of this name passes float32 on, and so do the nodes that forward its result."""

    forwarding: tuple[str, ...]
    # Each matmul at their ends, with the place of its operand.
    matmuls: tuple[tuple[str, int], ...]

    def write(self, build: Builder) -> None:
        cast = build.graph.by_name[self.name]
        build.op("Identity", cast.inputs[0], name=self.name, after=cast.controls)
        for name in self.forwarding:
            build.edit(name).attr["T"].type = DT_FLOAT
        for name, place in self.matmuls:
            build.edit(name).attr["Tin"].list.type[place] = DT_FLOAT


class Keep(Patch):
    def write(self, build: Builder) -> None:
        build.edit(self.name).attr["keeps_weights"].b = True


@dataclasses.dataclass
class Unpad(Patch):
    """The convolution of this name pads its image by itself."""

    paddings: tuple[int, ...]

    def write(self, build: Builder) -> None:
        convolution = build.edit(self.name)
        pad = build.graph.by_name[self.name].inputs[0].node
        convolution.input[0] = pad.inputs[0].name
        convolution.attr["paddings"].list.i[:] = self.paddings
        build.remove(pad.name)


@dataclasses.dataclass
class Gather(Patch):
    """The ResourceGather of this name takes its rows from a read of the whole variable."""

    read: str

    def write(self, build: Builder) -> None:
        gather = build.graph.by_name[self.name]
        build.at(gather, frame=self.read)
        build.op("GatherV2", self.read, gather.inputs[1], 0, name=self.name)


def decide(body: Body, context: Context) -> Iterator[Patch]:
    if not context.runs_here(body):
        return
    graph, forms = body.sized(), {}
    for node in graph:
        is_ours = own_matmul.is_bare(node)
        is_lowered = node.op in opinfo.ALLOW and node.outputs[0].slot.dtype == DT_BFLOAT16
        written = _as_analysed(node, body) if is_ours or is_lowered else None
        form = written and node not in graph.fed and context.own_form(body, written)
        if form and is_ours:
            forms[node] = form._replace(order=tuple(range(len(form.order))))
        elif form:
            forms[node] = form
            yield MatMul(node.name, _OWN, *form, is_float32=False)
    if not forms:
        return
    trains, variables = bool(context.program.backward.gradients), Variables(graph)
    pinned = graph.fed | graph.fetched
    weights = {node: node.inputs[form.packed] for node, form in forms.items() if not form.sums_examples}
    casts = (_source(tensor) for tensor in weights.values())
    for cast in dict.fromkeys(cast for cast in casts if _casts_a_variable(cast)):
        yield from _uncast(cast, forms, pinned, trains)
    for node, tensor in weights.items():
        source = _source(tensor)
        is_read = source.op == "ReadVariableOp" or _casts_a_variable(source)
        is_lasting = source.op == "Const" or node.runs > 1 or (is_read and not trains)
        if is_lasting and not variables.shares_buffer(tensor):
            yield Keep(node.name, _KEPT)
    yield from _gathers(graph)
    pinned.update(control for node in graph for control in node.controls)
    for node in (node for node, form in forms.items() if dict(form.attributes).get("paddings") == (0,) * 4):
        yield from _unpad(node, pinned)


def _gathers(graph: Graph) -> Iterator[Gather]:
    for node in graph:
        read = dense_read(node)
        if read and graph.fed.isdisjoint((node, read)):
            yield Gather(node.name, _TIED, read.name)


def _unpad(convolution: Node, pinned: set[Node]) -> Iterator[Unpad]:
    image = convolution.inputs[0]
    pad = image.node
    if pad.op != "Pad" or len(image.uses) > 1 or pad.controls or pad in pinned:
        return
    sizes = pad.inputs[1].node not in pinned and constants.numbers_of(pad.inputs[1])
    if sizes and len(sizes) == 8 and not any((*sizes[:2], *sizes[6:])):
        yield Unpad(convolution.name, _UNPADDED, tuple(sizes[2:6]))


def _as_analysed(node: Node, body: Body) -> Node | None:
    """The node with its static shapes. An Einsum that an earlier stage has written says all by itself."""
    analysed = body.analysed.by_name
    original = next((analysed[name] for name in (node.name, *origins(node.proto)) if name in analysed), None)
    if original and (original.op == node.op or node.op == own_matmul.OP):
        return original
    return node if node.op == "Einsum" and b"." not in node.attr("equation").s else None


def _source(tensor: Tensor) -> Node:
    while own_matmul.is_view(tensor.node):
        tensor = tensor.node.inputs[0]
    return tensor.node


def _casts_a_variable(node: Node) -> bool:
    is_cast = node.op == "Cast" and node.slots[0].dtype == DT_FLOAT and not node.attr("Truncate").b
    return is_cast and _source(node.inputs[0]).op == "ReadVariableOp"


def _uncast(
    cast: Node, forms: Mapping[Node, own_matmul.Form], pinned: set[Node], trains: bool
) -> Iterator[Uncast]:
    def forwarded(tensor: Tensor) -> list[Tensor]:
        return [user.outputs[0] for user, _ in tensor.uses if own_matmul.is_view(user)]

    uses = [use for tensor in reachable(cast.outputs, forwarded) for use in tensor.uses]
    between = [user for user, _ in uses if user not in forms]
    matmuls = [(user, index) for user, index in uses if user in forms]
    if not pinned.isdisjoint((cast, *between)):
        return
    # A loop keeps what it has packed. If that held the variable's own buffer, its update would have to copy.
    if trains and any(user.runs > 1 for user, _ in matmuls):
        return
    if all(own_matmul.is_view(user) or user.op in ("Shape", "Size") for user in between):
        places = tuple((user.name, forms[user].order.index(index)) for user, index in matmuls)
        yield Uncast(cast.name, _UNCAST, tuple(user.name for user in between), places)


STAGE = Stage("matmuls", Reach.LOWERED, each_body(decide))
