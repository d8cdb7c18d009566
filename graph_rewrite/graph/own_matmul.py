"""Says how a CastwiseMatMul computes a stock matrix op. ops/csrc/gemm/forms.h defines its attributes."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import matmul, opinfo, sizes
from .view import Node

OP = "CastwiseMatMul"
# Its attributes beside those of its program.
SETTINGS = ("form", "ranks", "axes", "transposes", "strides", "dilations", "paddings", "keeps_weights", "T")
# For each op: its form, and the places of the two factors and of the result's shape among its inputs.
_CONVOLUTIONS = {
    "Conv2D": ("convolution", (0, 1)),
    "Conv2DBackpropInput": ("input_gradient", (1, 2, 0)),
    "Conv2DBackpropFilter": ("filter_gradient", (0, 2, 1)),
}
# The right factor is padded to 64 columns, which a long sum over a batch would make too costly for fewer.
_FEWEST_COLUMNS = 16
# A strided convolution's input gradient is made from that of its patches, which must not be far larger.
_MOST_OVERLAP = 16


class Form(NamedTuple):
    # The stock op's inputs, in the order in which ours takes them.
    order: tuple[int, ...]
    attributes: tuple[tuple[str, Any], ...]

    @property
    def packed(self) -> int:
        """The stock op's input that is packed."""
        return self.order[dict(self.attributes)["form"] != "input_gradient"]

    @property
    def sums_examples(self) -> bool:
        """Whether it has the form of a weight's gradient."""
        attributes = dict(self.attributes)
        return attributes["form"] == "filter_gradient" or attributes.get("transposes", (False,))[0]


def form(node: Node, has_amx: bool) -> Form | None:
    """None if ours cannot stand for the op, or would be slower."""
    found = _of_convolution(node, has_amx) if node.op in _CONVOLUTIONS else _of_matmul(node)
    if found and found.sums_examples:
        summed = dict(found.attributes).get("axes", 3)
        hint = node.inputs[found.packed].shape_hint
        if hint is not None and sizes.product(hint[summed:]) < _FEWEST_COLUMNS:
            return None
    return found


def attributes(found: Form, origin: str, result: int, keeps_weights: bool) -> dict[str, Any]:
    """All but the inputs' types, for a program that only gives the product."""
    program = {"steps": ["Product"], "origins": [origin], "operands": [], "constants": []}
    return {
        **dict(found.attributes),
        **program,
        "results": [len(found.order)],
        "T": result,
        "Tout": [result],
        "keeps_weights": keeps_weights,
    }


def is_bare(node: Node) -> bool:
    """Whether it is one of ours with nothing fused to it."""
    return node.op == OP and len(node.attr("steps").list.s) == 1


def is_view(node: Node) -> bool:
    """Whether its result is its input's buffer, by which packed weights are known."""
    return node.op in opinfo.VIEWS or node.op == "Enter" or (node.op == "Pack" and len(node.inputs) == 1)


def _of_matmul(node: Node) -> Form | None:
    written = matmul.equation(node)
    if written is None or len(written.operands) != 2:
        return None
    ranks = [
        2 if node.op == "MatMul" else len(tensor.shape or ()) if "." in term else len(term)
        for tensor, term in zip(node.inputs, written.operands)
    ]
    # The op overlooks leading axes of size 1 in a matrix that is broadcast.
    batch = (node.inputs[1].shape or ())[:-2] if node.op in opinfo.MATMULS else ()
    ranks[1] = 2 if set(batch) == {1} and ranks[0] >= ranks[1] else ranks[1]
    # Rows may have any number of axes.
    is_open = (
        node.op != "MatMul"
        and node.inputs[0].shape is None
        and ranks[1] == len(written.operands[1].strip("."))
    )
    is_open = is_open and written.operands[0].startswith("...") and written.result.startswith("...")
    ranks[0] = len(written.operands[0].strip(".")) + 1 if is_open else ranks[0]
    equation = written.expanded(ranks) if min(ranks) > 0 else None
    if equation is None:
        return None
    for order in ((0, 1), (1, 0)):
        left, right = (equation.operands[index] for index in order)
        summed = "".join(label for label in left if label in right)
        rows, columns = left.replace(summed, ""), right.replace(summed, "")
        is_plain = len({*rows, *summed, *columns}) == len(left) + len(right) - len(summed)
        at_ends = all(term.startswith(summed) or term.endswith(summed) for term in (left, right))
        # The axes of an ellipsis may be broadcast.
        if summed.isalpha() and is_plain and at_ends and equation.result == rows + columns:
            transposes = (not left.endswith(summed), not right.startswith(summed))
            counts = (-1 if is_open else len(left), len(right))
            settings = {"axes": len(summed), "ranks": counts, "transposes": transposes}
            return Form(order, (("form", "matmul"), *settings.items()))
    return None


def _of_convolution(node: Node, has_amx: bool) -> Form | None:
    name, order = _CONVOLUTIONS[node.op]
    to_input, to_filter = node.op in opinfo.CONV_INPUT_GRADIENTS, node.op in opinfo.CONV_FILTER_GRADIENTS
    image = (node.outputs[0] if to_input else node.inputs[0]).shape or ()
    kernel = (node.outputs[0] if to_filter else node.inputs[1]).shape or ()
    strides, dilations = (tuple(node.attr(key).list.i) for key in ("strides", "dilations"))
    is_plain = len(image) == len(kernel) == 4 and min(kernel) > 0 and image[3] == kernel[2]
    if not is_plain or node.attr("data_format").s != b"NHWC" or {*strides[::3], *dilations[::3]} != {1}:
        return None
    area = sizes.product(strides)
    # The shape of the input may leave out the batch and the channels.
    if to_input and (node.inputs[0].shape == (2,) or 1 < area < sizes.product(kernel[:2]) / _MOST_OVERLAP):
        return None
    # AMX multiplies so fast that gathering the patches would show.
    if has_amx and kernel[:2] != (1, 1):
        return None
    padding = node.attr("padding").s
    explicit = tuple(node.attr("explicit_paddings").list.i[2:6]) if padding == b"EXPLICIT" else (0,) * 4
    settings = {
        "strides": strides[1:3],
        "dilations": dilations[1:3],
        "paddings": () if padding == b"SAME" else explicit,
    }
    return Form(order, (("form", name), *settings.items()))
