"""Reads MatMul, BatchMatMul and Einsum alike, as an equation such as `...ij,...jk->...ik`."""

from __future__ import annotations

import itertools
import string
from typing import NamedTuple, Sequence

from . import opinfo
from .view import Node


class Equation(NamedTuple):
    """The subscripts of each operand and of the result."""

    operands: tuple[str, ...]
    result: str

    @classmethod
    def parse(cls, text: bytes) -> Equation:
        operands, _, result = text.decode().partition("->")
        return cls(tuple(operands.split(",")), result)

    @classmethod
    def of_matmul(cls, transpose_left: bool, transpose_right: bool) -> Equation:
        return cls(("...ji" if transpose_left else "...ij", "...kj" if transpose_right else "...jk"), "...ik")

    def contracted(self) -> set[str]:
        """The labels of the axes that are summed over."""
        return set("".join(self.operands)) - {".", *self.result}

    def expanded(self, ranks: Sequence[int]) -> Equation | None:
        """The equation with a label for every axis; None if the operands' ranks do not fit it."""
        unnamed = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, self.operands)]
        if not 0 <= min(unnamed) <= max(unnamed) <= len(string.digits):
            return None
        result = labels(self.result, max(unnamed) + len(self.result.replace("...", "")))
        return Equation(tuple(map(labels, self.operands, ranks)), result)


def equation(node: Node) -> Equation | None:
    """None for any other op."""
    if node.op == "Einsum":
        return Equation.parse(node.attr("equation").s)
    return Equation.of_matmul(*transposes(node)) if node.op in opinfo.MATMULS else None


def labels(term: str, rank: int) -> str:
    """A label for each axis. Those of an ellipsis are digits, counted from the right as they broadcast."""
    return term.replace("...", string.digits[: max(rank - len(term) + len("..."), 0)][::-1])


def transposes(matmul: Node) -> tuple[bool, bool]:
    """Whether a MatMul or a BatchMatMul swaps the last two axes of each operand."""
    left, right = (matmul.attr(f"transpose_{a}") or matmul.attr(f"adj_{x}") for a, x in ("ax", "by"))
    return left.b, right.b


def as_batch_matmul(node: Node) -> tuple[bool, bool] | None:
    """The `adj_x` and `adj_y` of the BatchMatMul that computes the same; None if there is none."""
    written = equation(node)
    if written is None or len(written.operands) != 2:
        return None
    left, right, result = (term.replace("...", ".") for term in (*written.operands, written.result))
    for flip_left, flip_right in itertools.product((False, True), repeat=2):
        a, b = _swapped(left) if flip_left else left, _swapped(right) if flip_right else right
        contracts = min(len(a), len(b)) > 1 and "." not in a[-2:] + b[-2:] and a[-1] == b[-2]
        is_plain = contracts and b[:-2] in ("", a[:-2]) and len({*a, b[-1]}) == len(a) + 1
        if is_plain and result == a[:-1] + b[-1]:
            return flip_left, flip_right
    return None


def _swapped(term: str) -> str:
    return term[:-2] + term[-2:][::-1]
