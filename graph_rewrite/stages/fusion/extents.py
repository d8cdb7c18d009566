"""Guesses which tensors are large, and which are alike in shape. A wrong guess costs only time."""

from __future__ import annotations

from castwise.base.tf import Shape
from castwise.graph_rewrite.graph import sizes
from castwise.graph_rewrite.graph.view import Graph, Tensor

LARGE = sizes.LARGE
# A real batch may be this many times the assumed one, and fusing a small tensor costs little.
_MARGIN_OF_A_GUESS = 8


def has_large(graph: Graph) -> bool:
    return any(
        tensor.shape_hint is not None and is_large(tensor) for node in graph for tensor in node.outputs
    )


def is_large(tensor: Tensor) -> bool:
    """Whether it may outgrow the cache. Among large tensors, one of unknown rank may well do so."""
    margin = _MARGIN_OF_A_GUESS if tensor.guessed else 1
    return tensor.shape_hint is None or sizes.product(tensor.shape_hint) * margin >= LARGE


def may_be_alike(a: Shape, b: Shape) -> bool:
    """Whether one loop nest can serve both shapes: they differ at most in how they divide their rows."""
    return a is None or b is None or (a[-1:] == b[-1:] and sizes.product(a) == sizes.product(b))
