"""Rewrites bfloat16 ops that are one matmul in disguise, where oneDNN runs that faster.

Each becomes an Einsum, which flattens its operands without copying them. The terms are the same, and
are summed in float32 as before.
"""

from __future__ import annotations

import functools
from typing import Iterator, Sequence

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16

from castwise.graph_rewrite.graph import constants, sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.rewrite.pattern import Match, Op, rule
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

_BATCHED = ("BatchMatMulV2", "BatchMatMulV3")
_CANDIDATES = (*_BATCHED, "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
# From this many filters on, gathering an image's patches costs less than it saves.
_MANY_FILTERS = 512
# The patches take nine times the image's memory, and gain the less the larger it is.
_SMALL_IMAGE = 256

_POINTWISE = "a 1x1 convolution runs as a matrix product, which need not reorder its weights"
_PATCHES = "the gradient of many filters on a small image runs as a matrix product of its patches"
_SUMMED = "the gradient of weights that a batch shares is one matrix product, not one for each example"

_Conv = functools.partial(Op, name="conv", data_format="NHWC", strides=(1,) * 4, dilations=(1,) * 4)
_FILTER_GRADIENT = _Conv("Conv2DBackpropFilter", "image", "shape", "gradient")


def decide(body: Body, context: Context) -> Iterator[Patch]:
    names = {node.name for node in body.analysed if node.op in _CANDIDATES and node.results()}
    if not names or not context.runs_here(body):
        return
    graph = body.sized()
    pinned = graph.fed | graph.fetched
    for node in (node for node in graph if node.op in _CANDIDATES):
        device = context.device(body, node)
        # oneDNN has other convolution kernels for AMX, and those have not been compared.
        gains = device.kind == "CPU" and (node.op in _BATCHED or device.table == "cpu-bf16")
        if not (gains and node.name in names and node.outputs[0].slot.dtype == DT_BFLOAT16):
            pinned.add(node)
    for patches in (_pointwise, _pointwise_to_input, _pointwise_to_filter, _many_filters, _shared_weights):
        yield from patches(graph, pinned)


@rule("restate", _Conv("Conv2D", "image", "kernel"), _POINTWISE)
def _pointwise(match: Match) -> Op | None:
    if _window(match.conv, match.image, match.kernel) != (1, 1):
        return None
    matrix = Op("Squeeze", match.kernel, squeeze_dims=(0, 1))
    return Op("Einsum", [match.image, matrix], equation="bhwc,cd->bhwd")


@rule("restate", _Conv("Conv2DBackpropInput", "shape", "kernel", "gradient"), _POINTWISE)
def _pointwise_to_input(match: Match) -> Op | None:
    if _window(match.conv, match.conv.outputs[0], match.kernel) != (1, 1):
        return None
    matrix = Op("Squeeze", match.kernel, squeeze_dims=(0, 1))
    return Op("Einsum", [match.gradient, matrix], equation="bhwd,cd->bhwc")


@rule("restate", _FILTER_GRADIENT, _POINTWISE)
def _pointwise_to_filter(match: Match) -> Op | None:
    is_pointwise = _window(match.conv, match.image, match.conv.outputs[0]) == (1, 1)
    return _filter_gradient(match, match.image) if is_pointwise else None


@rule("restate", _FILTER_GRADIENT, _PATCHES)
def _many_filters(match: Match) -> Op | None:
    kernel, ones = match.conv.outputs[0], (1,) * 4
    window, positions = (
        _window(match.conv, match.image, kernel),
        sizes.product((match.image.shape_hint or ())[1:3]),
    )
    if not window or window == (1, 1) or positions > _SMALL_IMAGE or kernel.shape[3] < _MANY_FILTERS:
        return None
    padding = match.conv.attr("padding").s.decode()
    patches = Op(
        "ExtractImagePatches", match.image, ksizes=(1, *window, 1), strides=ones, rates=ones, padding=padding
    )
    return _filter_gradient(match, patches)


def _filter_gradient(match: Match, patches: Op | Tensor) -> Op:
    return Op("Reshape", Op("Einsum", [patches, match.gradient], equation="bhwc,bhwd->cd"), match.shape)


def _window(convolution: Node, image: Tensor, kernel: Tensor) -> tuple[int, ...]:
    """The filter's height and width. Empty for explicit padding, and for a convolution in groups."""
    pixels, weights = image.shape or (), kernel.shape or ()
    is_plain = len(pixels) == len(weights) == 4 and min(weights) > 0 and pixels[3] == weights[2]
    return weights[:2] if is_plain and convolution.attr("padding").s != b"EXPLICIT" else ()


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
