"""Rewrites a batch of bfloat16 matmuls and their sum as one Einsum, which does not copy its operands.

The terms are the same, and are summed in float32 as before.
"""

from __future__ import annotations

from typing import Iterator, Sequence

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16

from castwise.graph_rewrite.graph import constants, sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Tensor
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.rewrite.pattern import Match, Op, rule
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

_BATCHED = ("BatchMatMulV2", "BatchMatMulV3")
_SUMMED = "the gradient of weights that a batch shares is one matrix product, not one for each example"


def decide(body: Body, context: Context) -> Iterator[Patch]:
    names = {node.name for node in body.analysed if node.op in _BATCHED and node.results()}
    if not names or not context.runs_here(body):
        return
    graph = body.sized()
    pinned = graph.fed | graph.fetched
    for node in (node for node in graph if node.op in _BATCHED):
        is_lowered = node.name in names and node.outputs[0].slot.dtype == DT_BFLOAT16
        if not (is_lowered and context.device(body, node).kind == "CPU"):
            pinned.add(node)
    yield from _shared_weights(graph, pinned)


_EACH_EXAMPLE = Op(_BATCHED, "a", "b", name="matmul", adj_x=True, adj_y=False)


@rule("contract", Op("Sum", Op("Cast", _EACH_EXAMPLE), "axes", name="total"), _SUMMED)
def _shared_weights(match: Match) -> Op | None:
    left, right, total = list(match.a.shape or ()), list(match.b.shape or ()), match.total.outputs[0]
    if not 3 <= len(left) == len(right) <= 8 or {match.a.slot.dtype, match.b.slot.dtype} != {DT_BFLOAT16}:
        return None
    if not (_is_matrix(total, left[-1], right[-1]) and _sums_one_batch(match.axes, left[:-2], right[:-2])):
        return None
    rows = "abcdefg"[: len(left) - 1]
    matmul = Op("Einsum", [match.a, match.b], name=match.matmul.name, equation=f"{rows}m,{rows}n->mn")
    return Op("Cast", matmul, DstT=total.slot.dtype)


def _is_matrix(total: Tensor, rows: int, columns: int) -> bool:
    """Whether it has this shape, or goes only to a Reshape of as many elements, as a gradient does."""
    is_reshaped = [(user.op, index) for user, index in total.uses] == [("Reshape", 0)]
    shape = (total.uses[0][0].outputs[0] if is_reshaped else total).shape or (0,)
    is_whole = min(rows, columns, *shape) > 0 and sizes.product(shape) == rows * columns
    return is_whole and (is_reshaped or shape == (rows, columns))


def _sums_one_batch(axes: Tensor, left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether the axes are among those of the batch, and neither operand is broadcast along them."""
    if axes.node.op == "BroadcastGradientArgs":
        # A gradient's operands are an input and the gradient of a result with that input's batch.
        return all(t.shape is not None and 0 <= t.shape[0] <= len(left) for t in axes.node.inputs)
    listed = constants.stored_numbers(axes.node.attr("value").tensor) if axes.node.op == "Const" else None
    # Unknown sizes that are sure to be equal have the same number below -1.
    return (
        listed is not None
        and all(0 <= axis < len(left) for axis in listed)
        and left == right
        and -1 not in left
    )


STAGE = Stage("products", Reach.LOWERED, each_body(decide))
