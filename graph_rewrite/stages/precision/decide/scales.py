"""Lets a gradient that has no loss scale into float16 only at a matrix op, where castwise scales it."""

from __future__ import annotations

from typing import Container

from castwise.graph_rewrite.analysis.ranges import Ranges
from castwise.graph_rewrite.analysis.scaling import Unscaled
from castwise.graph_rewrite.graph import lists
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.graph.view import Node

from . import rules
from .choice import Choice

_NO_SCALE = Choice("its gradient has no loss scale, and castwise can supply one only to a plain product")


def instead_of(choice: Choice, node: Node, unscaled: Unscaled) -> Choice | None:
    """What becomes of a choice of float16; None if it stands."""
    operands = unscaled.operands.get(node)
    if operands and choice.lowered and _is_bounded_by_norms(node):
        return choice._replace(scaled=operands)
    return _NO_SCALE if operands or (node in unscaled.ops and node.op not in lists.ALLOW) else None


def objection(product: Node, scaled: Container[int], ranges: Ranges) -> Choice | None:
    """The safety rules for a product whose gradients will fit, whatever their size."""
    others = [t for index, t in enumerate(product.inputs) if index not in scaled and t in product.data()]
    return rules.overflows(others, FLOAT16, ranges) or rules.vanishes(others, FLOAT16, ranges)


def _is_bounded_by_norms(product: Node) -> bool:
    """Whether it has two operands, and each element of its result uses no element of theirs twice."""
    if product.op != "Einsum" or len(product.data()) != 2:
        return len(product.data()) == 2
    terms, _, result = product.attr("equation").s.decode().partition("->")
    left, right = map(set, terms.split(","))
    return left ^ right <= set(result)
