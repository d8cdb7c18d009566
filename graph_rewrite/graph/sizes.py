"""How many elements a tensor has and how much arithmetic a matrix op does, from shape hints."""

from __future__ import annotations

from typing import Iterable

from castwise.base.tf import Shape

from . import matmul, opinfo
from .view import Node

# Stands in for a batch size that is only known at run time; other unknown dimensions are shorter.
ASSUMED_BATCH = 128
ASSUMED_LENGTH = 32
# Smaller tensors stay in the cache from one op to the next.
LARGE = 65536


def elements(shape: Shape) -> int | None:
    """A static shape may have open sizes, of which the first counts as the batch."""
    if shape is None:
        return None
    count, assumed = 1, ASSUMED_BATCH
    for size in shape:
        count *= size if size >= 0 else assumed
        assumed = assumed if size >= 0 else ASSUMED_LENGTH
    return count


def traffic(node: Node) -> int:
    """The elements that an op reads and writes."""
    return sum(elements(tensor.shape_hint) or 0 for tensor in (*node.inputs, *node.outputs))


def flops(node: Node) -> int | None:
    """Twice the multiply-adds of a matrix op; None where a rank is unknown."""
    if node.op == "Einsum":
        return _einsum_flops(node)
    operands = [tensor.shape_hint for tensor in node.inputs]
    result = node.outputs[0].shape_hint
    if node.op in opinfo.RECURRENT or node.op in opinfo.RECURRENT_GRADIENTS:
        # Each step of each example meets every weight once, and twice on the way back.
        sequences, weights = operands[0], operands[3]
        passes = 1 if node.op in opinfo.RECURRENT else 2
        return 2 * passes * product(sequences[:2]) * product(weights) if sequences and weights else None
    if node.op in opinfo.MATMULS:
        left, right = operands
        if result is None or not left or not right or min(len(left), len(right)) < 2:
            return None
        # The right operand is usually the weights, whose shape is the better known.
        return 2 * product(result) * right[-1 if matmul.transposes(node)[1] else -2]
    if node.op not in opinfo.CONVOLUTIONS:
        return None
    # A convolution and both its gradients do the same work: one filter per position of the output.
    to_filter = node.op in opinfo.CONV_FILTER_GRADIENTS
    image = operands[2] if to_filter or node.op in opinfo.CONV_INPUT_GRADIENTS else result
    kernel = result if to_filter else operands[1]
    return 2 * product(image) * product(_window(node, kernel)) if image and kernel else None


def summed(node: Node) -> int | None:
    """How many terms each result of a matrix op sums; None unless the graph states it."""
    equation = matmul.equation(node)
    if equation:
        known = dict.fromkeys(equation.contracted(), -1)
        for term, tensor in zip(equation.operands, node.inputs) if len(node.inputs) > 1 else ():
            for label, size in _labelled(term, tensor.shape or ()):
                if label in known:
                    known[label] = max(known[label], size)
        lengths = tuple(known.values())
    elif node.op in opinfo.CONVOLUTIONS - opinfo.CONV_FILTER_GRADIENTS and node.inputs[1].shape:
        lengths = _window(node, node.inputs[1].shape)
    else:
        return None
    return product(lengths) if min(lengths, default=1) >= 0 else None


def _window(convolution: Node, kernel: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of the filter that one result sums over."""
    return kernel[: -2 if convolution.op in opinfo.DEPTHWISE else -1]


def _labelled(term: str, shape: tuple[int, ...]) -> list[tuple[str, int]]:
    return list(zip(matmul.labels(term, len(shape)), shape))


def _einsum_flops(node: Node) -> int | None:
    size_of: dict[str, int] = {}
    broadcast = 1
    for term, tensor in zip(matmul.Equation.parse(node.attr("equation").s).operands, node.inputs):
        if tensor.shape_hint is None:
            return None
        axes = _labelled(term, tensor.shape_hint)
        broadcast = max(broadcast, product(size for label, size in axes if label not in term))
        for label, size in axes:
            if label in term and (label not in size_of or not tensor.guessed):
                size_of[label] = size
    return 2 * broadcast * product(size_of.values())


def product(sizes: Iterable[int]) -> int:
    total = 1
    for size in sizes:
        total *= size
    return total
