"""Looks through Transpose ops."""

from __future__ import annotations

from typing import Callable

from . import constants
from .view import Node, Tensor


def permutation_of(transpose: Node) -> list[int]:
    """Empty if it is not constant. A gradient has its operand's, inverted."""
    given = transpose.inputs[1]
    is_inverted = given.node.op == "InvertPermutation"
    listed = constants.numbers_of(given.node.inputs[0] if is_inverted else given) or ()
    axes = [axis % len(listed) for axis in listed]
    return sorted(range(len(axes)), key=axes.__getitem__) if is_inverted else axes


def untransposed(tensor: Tensor, names: str, must_stay: Callable[[Node], bool]) -> tuple[Tensor, str]:
    """The tensor before its transpositions, and its axes, given the `names` of this one's."""
    while tensor.node.op in ("Identity", "Conj", "Transpose") and not must_stay(tensor.node):
        if tensor.node.op == "Transpose":
            permutation = permutation_of(tensor.node)
            if not permutation:
                break
            names = "".join(name for _, name in sorted(zip(permutation, names)))
        tensor = tensor.node.inputs[0]
    return tensor, names
