"""Traces a matrix back through the scales, masks and transposes that made it from another of its size."""

from __future__ import annotations

from typing import Callable, Container, Iterator, NamedTuple, Sequence

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.base.tf import Shape
from castwise.graph_rewrite.analysis.shapes.folding import uniform
from castwise.graph_rewrite.graph import constants
from castwise.graph_rewrite.graph.transposes import permutation_of
from castwise.graph_rewrite.graph.view import Node, Tensor

_UNCHANGED = ("Identity", "Snapshot", "StopGradient", "EnsureShape", "Cast")
# For each op: its step, and the inputs that may be the matrix.
_ARITHMETIC = {
    "Mul": ("mul", (0, 1)),
    "RealDiv": ("div", (0,)),
    "Div": ("div", (0,)),
    "Add": ("add", (0, 1)),
    "AddV2": ("add", (0, 1)),
    "AddN": ("add", range(8)),
    "Sub": ("sub", (0,)),
}
_SELECTS = ("Select", "SelectV2")
OPS = frozenset((*_UNCHANGED, *_ARITHMETIC, *_SELECTS, "Transpose", "Reshape", "Sum"))
_LONGEST = 40


class ChainOp(NamedTuple):
    """An elementwise op on the matrix. Without an `operand`, it applies the constant."""

    kind: str
    operand: Tensor | None
    constant: float
    result: Tensor


class Chain(NamedTuple):
    root: Tensor
    # From the root on.
    ops: list[ChainOp]
    # For each of its tensors, which axis of the last one each axis is. A sum that awaits a Reshape has none.
    order: dict[Tensor, tuple[int, ...] | None]
    # The chain is valid only if these have the shape of its matrices.
    same_shape: list[Tensor]

    def axes(self, known: Tensor, names: str) -> dict[Tensor, str]:
        """The names of every tensor's axes, given those of one."""
        name_of = dict(zip(self.order[known] or (), names))
        return {tensor: "".join(name_of[axis] for axis in axes or ()) for tensor, axes in self.order.items()}


class _Predecessor(NamedTuple):
    """An input that may be the matrix one op earlier, and what the op adds to the chain."""

    source: Tensor
    ops: Sequence[ChainOp] = ()
    permutation: Sequence[int] | None = None
    skipped: Sequence[Tensor] = ()
    same_shape: Sequence[Tensor] = ()


def trace(top: Tensor, is_root: Callable[[Tensor], bool], fed: Container[Node]) -> Chain | None:
    """The first chain from a root to `top` that a depth-first search finds."""
    seen: set[Tensor] = set()

    def search(tensor: Tensor, axes: tuple[int, ...], depth: int) -> Chain | None:
        if tensor in seen or depth > _LONGEST or tensor.slot.dtype != DT_FLOAT:
            return None
        seen.add(tensor)
        if is_root(tensor):
            return Chain(tensor, [], {tensor: axes}, [])
        for step in _predecessors(tensor, fed) if tensor.node not in fed else ():
            below = tuple(axis for _, axis in sorted(zip(step.permutation or range(len(axes)), axes)))
            is_whole = step.permutation or _may_be_as_large(step.source.shape, tensor.shape)
            chain = search(step.source, below, depth + 1) if is_whole else None
            if chain:
                chain.ops.extend(step.ops)
                chain.order.update({**dict.fromkeys(step.skipped), tensor: axes})
                chain.same_shape.extend(step.same_shape)
                return chain
        return None

    return search(top, tuple(range(len(top.shape))), 0) if top.shape else None


def _predecessors(tensor: Tensor, fed: Container[Node]) -> Iterator[_Predecessor]:
    node, inputs = tensor.node, tensor.node.inputs
    if node.op in _UNCHANGED:
        yield _Predecessor(inputs[0])
    elif node.op == "Transpose" and permutation_of(node):
        yield _Predecessor(inputs[0], permutation=permutation_of(node))
    elif node.op in _ARITHMETIC:
        kind, places = _ARITHMETIC[node.op]
        for place in (place for place in places if place < len(inputs)):
            others = [(other, uniform(other, fed)) for index, other in enumerate(inputs) if index != place]
            ops = [
                ChainOp(kind, other if value is None else None, value or 0.0, tensor)
                for other, value in others
            ]
            yield _Predecessor(inputs[place], ops)
    elif node.op in _SELECTS:
        yield from _selections(tensor, fed)
    elif node.op == "Sum":
        yield from _sum_over_no_axes(node)
    elif node.op == "Reshape":
        yield from _reshape_to_itself(node)


def _selections(tensor: Tensor, fed: Container[Node]) -> Iterator[_Predecessor]:
    mask, chosen, otherwise = tensor.node.inputs
    # The older op spreads a vector along the first axis.
    if tensor.node.op == "Select" and len(mask.shape or ()) == 1:
        return
    for kind, source, other in (("keep", chosen, otherwise), ("drop", otherwise, chosen)):
        fill = uniform(other, fed)
        if fill is not None:
            yield _Predecessor(
                source, [ChainOp(kind, part, fill, tensor) for part in _mask_parts(mask, kind == "keep", fed)]
            )


def _mask_parts(mask: Tensor, keeps: bool, fed: Container[Node]) -> list[Tensor]:
    """Splits a combined mask into its parts, which may each be far smaller than the scores."""
    parts, pending = [], [mask]
    for part in pending:
        splits = part.node.op == ("LogicalAnd" if keeps else "LogicalOr") and part.node not in fed
        if splits and len(pending) < _LONGEST:
            pending += part.node.inputs
        elif uniform(part, fed) != float(keeps):
            parts.append(part)
    return parts


def _sum_over_no_axes(node: Node) -> Iterator[_Predecessor]:
    """Looks through the Sum by which a gradient undoes a broadcast, where nothing was broadcast."""
    source, axes = node.inputs
    if axes.node.op == "BroadcastGradientArgs":
        shape = axes.node.inputs[axes.port]
        if _shape_source(shape) or constants.numbers_of(shape) == source.shape:
            yield _Predecessor(source, same_shape=_shape_source(shape))
        return
    listed = constants.numbers_of(axes)
    if listed is not None and source.shape and all(source.shape[axis] == 1 for axis in listed):
        yield _Predecessor(source)


def _reshape_to_itself(node: Node) -> Iterator[_Predecessor]:
    source, shape = node.inputs
    # Whatever its axes, a sum that leaves the matrix's own size only undoes a broadcast.
    skipped = [source] if source.node.op == "Sum" else []
    source = source.node.inputs[0] if skipped else source
    before, after = source.shape or (), node.outputs[0].shape or ()
    is_constant = all(total.node.inputs[1].node.op == "Const" for total in skipped)
    is_exact = not skipped or (is_constant and any(_sum_over_no_axes(skipped[0].node)))
    if before == after and before.count(-1) <= is_exact:
        yield _Predecessor(source, skipped=skipped)
    elif _shape_source(shape):
        yield _Predecessor(source, skipped=skipped, same_shape=_shape_source(shape))


def _shape_source(shape: Tensor) -> list[Tensor]:
    return [shape.node.inputs[shape.port]] if shape.node.op in ("Shape", "ShapeN") else []


def _may_be_as_large(part: Shape, whole: Shape) -> bool:
    if part is None or whole is None or len(part) != len(whole):
        return False
    return all(a == b or (a != 1 and min(a, b) < 0) for a, b in zip(part, whole))
