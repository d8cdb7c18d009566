"""Keeps the ops out of XLA's clusters that may give another result there.

An op gets in only if it is known to mean the same. A function that XLA compiles as a whole has XLA's
numbers without castwise too, and is left alone.
"""

from __future__ import annotations

from typing import Iterator

from tensorflow.core.framework import types_pb2

from castwise.base.tf import tracing
from castwise.graph_rewrite.analysis.flow import is_real
from castwise.graph_rewrite.graph import constants, opinfo, xla_ops
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

_COMPILE = "_XlaCompile"
# Set on an op that has its `Mask`.
_MASKED = "_castwise_masked"
_OUTSIDE = "{} stays outside XLA's clusters, {}"
_RANDOM = _OUTSIDE.format("a random op", "and so keeps its numbers")
_UNLISTED = _OUTSIDE.format("an op", "unless it is known to mean the same there")
_DYNAMIC = _OUTSIDE.format("an op on a shape that depends on data", "where such shapes are padded")
_INDEXED = _OUTSIDE.format("an op whose indices may be out of range", "which would clamp them")
_PARTIAL = _OUTSIDE.format("an integer op that may have no result", "which would make one up")
_ROUNDING = _OUTSIDE.format("a cast there and back", "which would drop its rounding")
_BARRED = _OUTSIDE.format("every op", "since op determinism is on")
# XLA takes none of these in any case.
_NEVER_CLUSTERED = opinfo.CONTROL_FLOW | {
    "_Arg",
    "_Retval",
    "Placeholder",
    "VarHandleOp",
    "VariableV2",
    "LoopCond",
}
# The type attributes of data. An integer operand with any other is a size, an axis or a position.
_DATA = frozenset(("T", "Tparams", "SrcT", "TI", "Tlabels", "Tindices", "dtype"))
_SIZES = (types_pb2.DT_INT32, types_pb2.DT_INT64)
_OPAQUE = (types_pb2.DT_RESOURCE, types_pb2.DT_VARIANT)


class Exclude(Patch):
    def write(self, build: Builder) -> None:
        build.edit(self.name).attr[_COMPILE].b = False


class Mask(Patch):
    """The gradient op reads a one in the place of its op's result, wherever the incoming gradient is zero."""

    def write(self, build: Builder) -> None:
        result, gradient = build.graph.by_name[self.name].inputs
        is_zero = build.op("Equal", gradient, build.op("ZerosLike", gradient))
        build.rewire(self.name, 0, build.op("Select", is_zero, build.op("OnesLike", result), result))
        build.edit(self.name).attr[_MASKED].b = True


def decide(body: Body, context: Context) -> Iterator[Exclude | Mask]:
    options = context.options
    if body.compiled or not (options.xla or options.bars_clusters):
        return
    shapes = _Shapes(body.sized())
    for node in body.graph:
        is_open = _COMPILE not in node.proto.attr and not tracing.asks_for_xla(node.proto.attr)
        if is_open and node.op not in _NEVER_CLUSTERED:
            reason = _BARRED if options.bars_clusters else _objection(node, shapes)
            if reason:
                yield Exclude(node.name, reason)
            elif node.op in xla_ops.INFINITE_SLOPES and _MASKED not in node.proto.attr:
                yield Mask(node.name, "under XLA, a gradient of zero stays zero at an infinite slope")


class _Shapes:
    """Follows, from the inputs on, what is known when a cluster is compiled.

    In `x[:n]`, the index is `static` if it is half of a shape. If it counts the positive elements, it is
    `counted`, and the slice is `dynamic`. An index that is fed is neither.
    """

    def __init__(self, graph: Graph) -> None:
        self.static: set[Tensor] = set()
        self._counted: set[Tensor] = set()
        self._dynamic: set[Tensor] = set()
        # The ops that make or read a dynamic tensor.
        self.affected: set[Node] = set()
        for node in (node for node in graph if node not in graph.fed):
            self._add(node)

    def _add(self, node: Node) -> None:
        sizes = (
            t
            for t, slot in zip(node.inputs, node.slots)
            if slot.dtype in _SIZES and slot.attribute not in _DATA
        )
        is_sized_by_data = node.op in xla_ops.SHAPED_BY_VALUES or (
            (node.op in xla_ops.SAME or node.op in xla_ops.SHAPED_BY_OPERAND)
            and not self._counted.isdisjoint(sizes)
        )
        reads_dynamic = not self._dynamic.isdisjoint(node.inputs)
        if is_sized_by_data or reads_dynamic:
            self.affected.add(node)
        if is_sized_by_data or (reads_dynamic and node.op not in xla_ops.SHAPED_BY_OPERAND):
            self._dynamic.update(t for t in node.outputs if t.shape is None or min(t.shape, default=0) < 0)
        inputs = node.inputs[:1] if node.op in opinfo.SWITCHES else node.inputs
        is_folded = (
            inputs and self.static.issuperset(inputs) and node.definition and not node.definition.is_stateful
        )
        if node.op == "Const" or is_folded or (node.op in opinfo.SHAPE_ONLY and not reads_dynamic):
            self.static.update(node.outputs)
        elif node.op in xla_ops.REDUCTIONS or any(map(self._reveals_data, inputs)):
            self._counted.update(tensor for tensor in node.outputs if not is_real(tensor))

    def _reveals_data(self, tensor: Tensor) -> bool:
        is_number = is_real(tensor) and tensor.slot.dtype not in _OPAQUE and tensor not in self.static
        return is_number or tensor in self._counted or tensor in self._dynamic


def _objection(node: Node, shapes: _Shapes) -> str:
    if opinfo.info(node.op).random:
        return _RANDOM
    if node in shapes.affected:
        return _DYNAMIC
    if node.op not in xla_ops.SAME:
        return _UNLISTED
    if node.op in xla_ops.GATHERS and not _is_in_range(node, shapes):
        return _INDEXED
    positions = (t for t, slot in zip(node.inputs, node.slots) if slot.attribute != "T")
    if node.op in xla_ops.SLICES and not shapes.static.issuperset(positions):
        return _INDEXED
    if node.op == "Cast":
        return _cast_objection(node, shapes)
    is_partial = node.op in xla_ops.PARTIAL and not is_real(node.inputs[-1])
    return _PARTIAL if is_partial and node.inputs[-1] not in shapes.static else ""


def _cast_objection(cast: Node, shapes: _Shapes) -> str:
    source, result = cast.inputs[0], cast.outputs[0]
    if not is_real(source) or source in shapes.static or REWRITTEN in cast.proto.attr:
        return ""
    if not is_real(result):
        return "" if result.slot.dtype == types_pb2.DT_BOOL else _PARTIAL
    is_undone = any(
        user.op == "Cast" and user.outputs[0].slot.dtype == source.slot.dtype for user, _ in result.uses
    )
    return _ROUNDING if is_undone and source.slot.dtype in (types_pb2.DT_FLOAT, types_pb2.DT_DOUBLE) else ""


def _is_in_range(gather: Node, shapes: _Shapes) -> bool:
    # `tensordot` and the gradient of a mean pick sizes from a shape, in the middle of every layer.
    if gather.inputs[0].node.op in opinfo.SHAPE_ONLY and shapes.static.issuperset(gather.inputs):
        return True
    shape, indices = gather.inputs[0].shape, constants.numbers_of(gather.inputs[1])
    axis = constants.numbers_of(gather.inputs[2]) if gather.op == "GatherV2" else (0,)
    if not (shape and axis and -len(shape) <= axis[0] < len(shape)) or indices is None:
        return False
    return all(0 <= index < shape[axis[0]] for index in indices)


STAGE = Stage("clusters", Reach.ALL, each_body(decide))
