"""How many elements a tensor has and how much arithmetic a matrix op does, from likely shapes."""

from __future__ import annotations

import itertools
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
    if "MatMul" in node.op:
        left, right = operands[:2]
        if result is None or not left or not right or min(len(left), len(right)) < 2:
            return None
        # The right operand is usually the weights, whose shape is the better known.
        flipped = (node.attr("transpose_b") or node.attr("adj_y")).b
        return 2 * product(result) * right[-1 if flipped else -2]
    if "Conv" not in node.op:
        return None
    # A convolution and both its gradients do the same work: one filter per position of the output.
    image = operands[2] if "Backprop" in node.op else result
    kernel = result if "BackpropFilter" in node.op else operands[1]
    if not image or not kernel:
        return None
    return 2 * product(image) * product(kernel[: -2 if node.op.startswith("Depthwise") else -1])


def summed(node: Node) -> int | None:
    """How many terms each result of a matrix op sums; None unless the graph states it."""
    left, right = (tensor.shape for tensor in node.inputs[:2]) if len(node.inputs) > 1 else (None, None)
    known: dict[str, int] = {}
    if node.op == "Einsum":
        terms, _, kept = node.attr("equation").s.decode().partition("->")
        for term, shape in zip(terms.split(","), (left, right)):
            before, _, after = term.partition("...")
            lengths = (*shape[: len(before)], *shape[len(shape) - len(after) :]) if shape else ()
            for label, size in zip(before + after, lengths or itertools.repeat(-1)):
                if label not in kept:
                    known[label] = max(known.get(label, -1), size)
        lengths = tuple(known.values())
    elif "MatMul" in node.op:
        flips = matmul.transposes(node)
        axes = zip((left, right), (-2 if flips[0] else -1, -1 if flips[1] else -2))
        lengths = (max([shape[axis] for shape, axis in axes if shape and len(shape) > 1], default=-1),)
    elif right and "Conv" in node.op and "BackpropFilter" not in node.op:
        lengths = right[: -2 if node.op.startswith("Depthwise") else -1]
    else:
        return None
    return product(lengths) if min(lengths, default=1) >= 0 else None


def _einsum_flops(node: Node) -> int | None:
    terms = node.attr("equation").s.decode().split("->")[0].split(",")
    size_of: dict[str, int] = {}
    broadcast = 1
    for term, tensor in zip(terms, node.inputs):
        sizes = tensor.shape_hint
        if sizes is None:
            return None
        before, _, after = term.partition("...")
        end = len(sizes) - len(after)
        broadcast = max(broadcast, product(sizes[len(before) : end]))
        for label, axis in zip(before + after, [*range(len(before)), *range(end, len(sizes))]):
            if label not in size_of or not tensor.guessed:
                size_of[label] = sizes[axis]
    return 2 * broadcast * product(size_of.values())


def product(sizes: Iterable[int]) -> int:
    total = 1
    for size in sizes:
        total *= size
    return total
