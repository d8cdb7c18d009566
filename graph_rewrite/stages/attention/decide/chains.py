"""Follows a matrix back through the elementwise ops that made it from another of its size."""

from __future__ import annotations

from typing import Callable, Container, Iterator, NamedTuple, Sequence

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.base.tf import Shape
from castwise.graph_rewrite.analysis.folding import uniform
from castwise.graph_rewrite.graph import constants
from castwise.graph_rewrite.graph.transposes import permutation_of
from castwise.graph_rewrite.graph.view import Node, Tensor

_UNCHANGED = ("Identity", "Snapshot", "StopGradient", "EnsureShape", "Cast")
# For each: its step, and the inputs at which the chain may come in.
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


class Link(NamedTuple):
    op: str
    side: Tensor | None
    constant: float
    # The tensor that it makes.
    at: Tensor


class Chain(NamedTuple):
    root: Tensor
    # From the root on.
    links: list[Link]
    # For each of its tensors, which axis of the last one each axis is. A sum that awaits a Reshape has none.
    order: dict[Tensor, tuple[int, ...] | None]
    # It holds only if these have the shape of its matrices.
    like: list[Tensor]

    def axes(self, known: Tensor, names: str) -> dict[Tensor, str]:
        """The names of every tensor's axes, given those of one."""
        name_of = dict(zip(self.order[known] or (), names))
        return {tensor: "".join(name_of[axis] for axis in axes or ()) for tensor, axes in self.order.items()}


class _Move(NamedTuple):
    source: Tensor
    links: Sequence[Link] = ()
    permutation: Sequence[int] | None = None
    skipped: Sequence[Tensor] = ()
    like: Sequence[Tensor] = ()


def trace(top: Tensor, is_root: Callable[[Tensor], bool], fed: Container[Node]) -> Chain | None:
    seen: set[Tensor] = set()

    def search(tensor: Tensor, axes: tuple[int, ...], depth: int) -> Chain | None:
        if tensor in seen or depth > _LONGEST or tensor.slot.dtype != DT_FLOAT:
            return None
        seen.add(tensor)
        if is_root(tensor):
            return Chain(tensor, [], {tensor: axes}, [])
        for move in _moves(tensor, fed) if tensor.node not in fed else ():
            below = tuple(axis for _, axis in sorted(zip(move.permutation or range(len(axes)), axes)))
            is_whole = move.permutation or _may_be_as_large(move.source.shape, tensor.shape)
            chain = search(move.source, below, depth + 1) if is_whole else None
            if chain:
                chain.links.extend(move.links)
                chain.order.update({**dict.fromkeys(move.skipped), tensor: axes})
                chain.like.extend(move.like)
                return chain
        return None

    return search(top, tuple(range(len(top.shape))), 0) if top.shape else None


def _moves(tensor: Tensor, fed: Container[Node]) -> Iterator[_Move]:
    node, inputs = tensor.node, tensor.node.inputs
    if node.op in _UNCHANGED:
        yield _Move(inputs[0])
    elif node.op == "Transpose" and permutation_of(node):
        yield _Move(inputs[0], permutation=permutation_of(node))
    elif node.op in _ARITHMETIC:
        op, places = _ARITHMETIC[node.op]
        for place in (place for place in places if place < len(inputs)):
            sides = [(side, uniform(side, fed)) for index, side in enumerate(inputs) if index != place]
            links = [Link(op, side if value is None else None, value or 0.0, tensor) for side, value in sides]
            yield _Move(inputs[place], links)
    elif node.op in _SELECTS:
        yield from _selections(tensor, fed)
    elif node.op == "Sum":
        yield from _sum_of_nothing(node)
    elif node.op == "Reshape":
        yield from _reshape_to_itself(node)


def _selections(tensor: Tensor, fed: Container[Node]) -> Iterator[_Move]:
    mask, chosen, otherwise = tensor.node.inputs
    # The older op spreads a vector along the first axis.
    if tensor.node.op == "Select" and len(mask.shape or ()) == 1:
        return
    for op, source, other in (("keep", chosen, otherwise), ("drop", otherwise, chosen)):
        fill = uniform(other, fed)
        if fill is not None:
            yield _Move(source, [Link(op, part, fill, tensor) for part in _parts(mask, op == "keep", fed)])


def _parts(mask: Tensor, keeps: bool, fed: Container[Node]) -> list[Tensor]:
    """Masks that select the same one after another. Together they may be as large as the scores."""
    parts, pending = [], [mask]
    for part in pending:
        splits = part.node.op == ("LogicalAnd" if keeps else "LogicalOr") and part.node not in fed
        if splits and len(pending) < _LONGEST:
            pending += part.node.inputs
        elif uniform(part, fed) != float(keeps):
            parts.append(part)
    return parts


def _sum_of_nothing(node: Node) -> Iterator[_Move]:
    """A gradient is summed over the axes along which its operand was broadcast, even if there are none."""
    source, axes = node.inputs
    if axes.node.op == "BroadcastGradientArgs":
        shape = axes.node.inputs[axes.port]
        if _measured(shape) or constants.numbers_of(shape) == source.shape:
            yield _Move(source, like=_measured(shape))
        return
    listed = constants.numbers_of(axes)
    if listed is not None and source.shape and all(source.shape[axis] == 1 for axis in listed):
        yield _Move(source)


def _reshape_to_itself(node: Node) -> Iterator[_Move]:
    source, shape = node.inputs
    # Whatever its axes, a sum that leaves the matrix's own size only undoes a broadcast.
    skipped = [source] if source.node.op == "Sum" else []
    source = source.node.inputs[0] if skipped else source
    before, after = source.shape or (), node.outputs[0].shape or ()
    is_constant = all(each.node.inputs[1].node.op == "Const" for each in skipped)
    is_exact = not skipped or (is_constant and any(_sum_of_nothing(skipped[0].node)))
    if before == after and before.count(-1) <= is_exact:
        yield _Move(source, skipped=skipped)
    elif _measured(shape):
        yield _Move(source, skipped=skipped, like=_measured(shape))


def _measured(shape: Tensor) -> list[Tensor]:
    return [shape.node.inputs[shape.port]] if shape.node.op in ("Shape", "ShapeN") else []


def _may_be_as_large(part: Shape, whole: Shape) -> bool:
    if part is None or whole is None or len(part) != len(whole):
        return False
    return all(a == b or (a != 1 and min(a, b) < 0) for a, b in zip(part, whole))
