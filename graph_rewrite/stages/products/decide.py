"""Finds the products that are worth restating."""

from __future__ import annotations

from typing import Iterator, Sequence

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16

from castwise.graph_rewrite.graph import constants, sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.stages import Context

from .edits import Contract, Restate

_CONVOLUTIONS = ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
_BATCHED = ("BatchMatMulV2", "BatchMatMulV3")
_RESTATED = _CONVOLUTIONS + _BATCHED
# From this many filters on, gathering an image's patches costs less than it saves.
_MANY_FILTERS = 512
# The patches take nine times the image's memory, and gain the less the larger it is.
_SMALL_IMAGE = 256

_POINTWISE = "a 1x1 convolution runs as a matrix product, which need not reorder its weights"
_PATCHES = "the gradient of many filters on a small image runs as a matrix product of its patches"
_SUMMED = "the gradient of weights that a batch shares is one matrix product, not one for each example"


def decide(body: Body, context: Context) -> Iterator[Restate | Contract]:
    candidates = {
        node.name for node in body.analysed if node.op in _RESTATED and node.outputs[0].slot.lowerable
    }
    if not candidates or not context.runs_here(body):
        return
    graph = body.sized()
    pinned = {node.name for node in (*graph.fed, *graph.fetched)}
    for node in graph:
        if (
            node.name not in candidates
            or node.op not in _RESTATED
            or node.outputs[0].slot.dtype != DT_BFLOAT16
        ):
            continue
        device = context.device(body, node)
        if device.kind == "CPU" and node.op in _BATCHED:
            yield from _summed(node, pinned)
        # oneDNN has other convolution kernels for AMX, and those have not been compared.
        elif device.kind == "CPU" and device.table == "cpu-bf16":
            yield from _convolution(node)


def _convolution(node: Node) -> Iterator[Restate]:
    to_input, to_filter = node.op.endswith("Input"), node.op.endswith("Filter")
    kernel = (node.outputs[0] if to_filter else node.inputs[1]).shape
    image = node.outputs[0] if to_input else node.inputs[0]
    steps = (*node.attr("strides").list.i, *node.attr("dilations").list.i)
    if set(steps) != {1} or node.attr("data_format").s != b"NHWC" or node.attr("padding").s == b"EXPLICIT":
        return
    # A convolution in groups has more channels than its filter.
    if (
        not kernel
        or min(kernel) < 1
        or not image.shape
        or len(image.shape) != 4
        or image.shape[3] != kernel[2]
    ):
        return
    is_small = sizes.product((image.shape_hint or ())[1:3]) <= _SMALL_IMAGE
    if kernel[:2] == (1, 1):
        yield Restate(node.name, _POINTWISE, kernel[:2])
    elif to_filter and is_small and kernel[3] >= _MANY_FILTERS:
        yield Restate(node.name, _PATCHES, kernel[:2])


def _summed(product: Node, pinned: set[str]) -> Iterator[Contract]:
    """For a product of each example's transposed operand, which is cast and then summed over the batch."""
    left, right = (tensor.shape or () for tensor in product.inputs)
    if not 3 <= len(left) == len(right) <= 8 or not product.attr("adj_x").b or product.attr("adj_y").b:
        return
    cast = _only_reader(product, "Cast", pinned)
    total = _only_reader(cast, "Sum", pinned) if cast else None
    if (
        not (cast and total)
        or {t.slot.dtype for t in product.inputs} != {DT_BFLOAT16}
        or min(left[-1], right[-1]) < 1
    ):
        return
    batch_axes = len(left) - 2
    # What is left once the sum has dropped its axes of size 1, as the gradient's own Reshape does.
    outcome = (_only_reader(total, "Reshape", pinned) or total).outputs[0].shape
    is_whole = (
        outcome is not None and min(outcome, default=0) > 0 and sizes.product(outcome) == left[-1] * right[-1]
    )
    is_exact = outcome == (left[-1], right[-1]) or _only_reader(total, "Reshape", pinned)
    if is_whole and is_exact and _sums_one_batch(total.inputs[1], left[:batch_axes], right[:batch_axes]):
        yield Contract(product.name, _SUMMED, batch_axes, cast.name, total.name)


def _only_reader(node: Node, op: str, pinned: set[str]) -> Node | None:
    uses = node.outputs[0].uses
    is_only = len(uses) == 1 and uses[0][0].op == op and uses[0][1] == 0
    return uses[0][0] if is_only and node.name not in pinned and uses[0][0].name not in pinned else None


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
