"""Guesses which tensors are large, and which are alike in shape. A wrong guess costs only time."""

from __future__ import annotations

import functools

from .. import sizes
from ..tf_internals import Shape, shape_of
from ..view import Graph, Node, Tensor

# Smaller tensors stay in the cache from one op to the next.
LARGE = 65536


def has_large(graph: Graph) -> bool:
    shapes = {tensor.shape for node in graph for tensor in node.outputs}
    return any((_elements(shape) or 0) >= LARGE for shape in shapes)


def carry_over(before: Graph, after: Graph) -> None:
    """Gives `after` the shapes of `before`, which is much faster than inferring them again."""
    for node in after:
        original = before.by_name.get(node.name)
        if original:
            for tensor, known in zip(node.outputs, original.outputs):
                tensor.shape = known.shape
        elif node.op == "Const":
            node.outputs[0].shape = shape_of(node.attr("value").tensor.tensor_shape)
        elif node.inputs and node.outputs:
            # Nearly all new nodes are elementwise.
            node.outputs[0].shape = max((t.shape for t in node.inputs), key=lambda s: sizes.elements(s) or 0)


def is_large(tensor: Tensor) -> bool:
    """In a graph that has large tensors, one of unknown size may well be large."""
    elements = _elements(tensor.shape)
    return elements is None or elements >= LARGE


def may_be_equal(a: Shape, b: Shape) -> bool:
    if a is None or b is None or a == b:
        return True
    return len(a) == len(b) and all(x == y or (min(x, y) < 0 and 1 not in (x, y)) for x, y in zip(a, b))


def repeats_elements(tile: Node) -> bool:
    """Whether a Tile is known to be more than a broadcast."""
    before, after = tile.inputs[0].shape or (), tile.outputs[0].shape or ()
    return any(1 < x < y for x, y in zip(before, after))


@functools.lru_cache(maxsize=1024)
def _elements(shape: Shape) -> int | None:
    """None if not one dimension is known."""
    return None if shape and max(shape) < 0 else sizes.elements(shape)
