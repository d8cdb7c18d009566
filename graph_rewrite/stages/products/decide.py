"""Restates bfloat16 products that are one matrix product in disguise, where oneDNN runs that faster.

Each becomes an Einsum, which flattens its operands without copying them. The terms are the same, and
are summed in float32 as before.
"""

from __future__ import annotations

from typing import Sequence

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_BFLOAT16

from castwise.graph_rewrite.draft import Draft
from castwise.graph_rewrite.graph import constants, sizes
from castwise.graph_rewrite.graph.marks import SETTLED
from castwise.graph_rewrite.graph.view import Names, Node, Tensor
from castwise.graph_rewrite.plan import Edit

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


def apply(draft: Draft) -> None:
    if (
        not any(node.outputs[0].slot.lowerable for node in draft.body.graph if node.op in _RESTATED)
        or not draft.may_use_own_ops()
    ):
        return
    graph = draft.view()
    writer = _Writer(draft, Names(graph.by_name))
    pinned = {node.name for node in (*draft.body.fed, *draft.body.fetched)}
    for node in graph:
        if node.op not in _RESTATED:
            continue
        device = draft.machine.device(draft.body.placement(node))
        original = draft.body.graph.by_name.get(node.name)
        was_float32 = original is not None and original.outputs[0].slot.lowerable
        is_lowered = was_float32 and node.outputs[0].slot.dtype == DT_BFLOAT16
        if not (is_lowered and device.kind == "CPU"):
            continue
        if node.op in _BATCHED:
            _restate_summed(node, writer, pinned)
        # oneDNN has other convolution kernels for AMX, and those have not been compared.
        elif device.table == "cpu-bf16":
            _restate_convolution(node, writer)
    draft.nodes = [new for node in graph for new in writer.instead.get(node, [node.proto])]


class _Writer:
    def __init__(self, draft: Draft, names: Names) -> None:
        self.instead: dict[Node, list[NodeDef]] = {}
        self._draft = draft
        self._names = names

    def add(self, original: Node, op: str, *inputs: str) -> NodeDef:
        """Adds to the nodes that take the original's place. Each waits for what that one did."""
        name = self._names.fresh(f"{original.name}/castwise_{op}")
        waits = [f"^{node.name}" for node in original.controls]
        node = NodeDef(name=name, op=op, input=[*inputs, *waits], device=original.proto.device)
        node.attr["T"].type = original.outputs[0].slot.dtype
        node.attr[SETTLED].b = True
        self.instead.setdefault(original, []).append(node)
        return node

    def einsum(self, original: Node, equation: str, left: str, right: str) -> NodeDef:
        node = self.add(original, "Einsum", left, right)
        node.attr["equation"].s = equation.encode()
        node.attr["N"].i = 2
        return node

    def finish(self, original: Node, reason: str) -> None:
        self.instead[original][-1].name = original.name
        self._draft.edits.append(Edit("restate", original.name, reason, self._draft.body.name))


def _restate_convolution(node: Node, writer: _Writer) -> None:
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
    is_pointwise = kernel[:2] == (1, 1)
    if to_filter:
        is_small = sizes.product((image.likely or ())[1:3]) <= _SMALL_IMAGE
        if not (is_pointwise or (is_small and kernel[3] >= _MANY_FILTERS)):
            return
        patches = image.name if is_pointwise else _patches(node, kernel[:2], writer)
        flat = writer.einsum(node, "bhwc,bhwd->cd", patches, node.inputs[2].name)
        writer.add(node, "Reshape", flat.name, node.inputs[1].name).attr["Tshape"].type = node.slots[1].dtype
        writer.finish(node, _POINTWISE if is_pointwise else _PATCHES)
    elif is_pointwise:
        matrix = writer.add(node, "Squeeze", node.inputs[1].name)
        matrix.attr["squeeze_dims"].list.i.extend([0, 1])
        equation, data = ("bhwd,cd->bhwc", node.inputs[2]) if to_input else ("bhwc,cd->bhwd", image)
        writer.einsum(node, equation, data.name, matrix.name)
        writer.finish(node, _POINTWISE)


def _patches(node: Node, window: Sequence[int], writer: _Writer) -> str:
    patches = writer.add(node, "ExtractImagePatches", node.inputs[0].name)
    for key, values in (("ksizes", (1, *window, 1)), ("strides", (1,) * 4), ("rates", (1,) * 4)):
        patches.attr[key].list.i.extend(values)
    patches.attr["padding"].CopyFrom(node.attr("padding"))
    return str(patches.name)


def _restate_summed(product: Node, writer: _Writer, pinned: set[str]) -> None:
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
        rows = "abcdefg"[: batch_axes + 1]
        writer.einsum(product, f"{rows}m,{rows}n->mn", *(tensor.name for tensor in product.inputs))
        writer.finish(product, _SUMMED)
        # The cast now gives the sum.
        cast.proto.input.extend(f"^{node.name}" for node in total.controls)
        writer.instead.update({cast: [], total: [cast.proto]})
        cast.proto.name = total.name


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
