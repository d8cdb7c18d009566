"""Lets a gradient that has no loss scale into float16 only at a matrix op, where castwise scales it."""

from __future__ import annotations

from typing import Container, Iterator

from castwise.graph_rewrite.analysis.ranges import Ranges
from castwise.graph_rewrite.analysis.scaling import Unscaled
from castwise.graph_rewrite.graph import matmul, opinfo
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.stages.precision.edits import Scale

from . import rules
from .choice import Choice, Choices

_SCALED = "a gradient is scaled on its way into a float16 matrix op, and unscaled after it"
_NO_SCALE = Choice("its gradient has no loss scale, and castwise can supply one only to a plain product")


def instead_of(choice: Choice, node: Node, unscaled: Unscaled) -> Choice | None:
    """What becomes of a choice of float16; None if it stands."""
    operands = unscaled.operands.get(node)
    if operands and choice.lowered and _is_bounded_by_norms(node):
        return choice._replace(scaled=operands)
    return _NO_SCALE if operands or (node in unscaled.ops and node.op not in opinfo.ALLOW) else None


def objection(product: Node, scaled: Container[int], ranges: Ranges) -> Choice | None:
    """The safety rules for a product whose gradients will fit, whatever their size."""
    others = [t for index, t in enumerate(product.inputs) if index not in scaled and t in product.data()]
    return rules.overflows(others, FLOAT16, ranges) or rules.vanishes(others, FLOAT16, ranges)


def edits(choices: Choices) -> Iterator[Scale]:
    """An input's gradient gets a scale for each example, since a confident one's may be far the smaller."""
    scaled = {node: choice.scaled for node, choice in choices.of.items() if choice.scaled}
    apart = {node for node, operands in scaled.items() if _keeps_examples_apart(node, operands)}
    # Beside a gradient of weights, one scaled copy serves both. A trace also holds those that nothing reads.
    summed = {node.inputs[scaled[node][0]] for node in scaled.keys() - apart if node.outputs[0].uses}
    for node, operands in scaled.items():
        ranks = tuple(-1 if tensor.shape is None else len(tensor.shape) for tensor in node.inputs)
        per_example = node in apart and node.inputs[operands[0]] not in summed
        yield Scale(node.name, _SCALED, operands, ranks, per_example)


def _keeps_examples_apart(product: Node, operands: tuple[int, ...]) -> bool:
    """Whether its one gradient and its result have the same rank and first axis."""
    rank = len(product.inputs[operands[0]].shape or ())
    if len(operands) > 1 or not 1 < rank == len(product.outputs[0].shape or ()):
        return False
    if "MatMul" in product.op:
        return rank > 2 or (operands == (0,) and not matmul.transposes(product)[0])
    if product.op == "Einsum":
        terms, _, result = product.attr("equation").s.decode().partition("->")
        return bool(terms.split(",")[operands[0]][0] == result[0] != ".")
    return "BackpropInput" in product.op and operands == (2,)


def _is_bounded_by_norms(product: Node) -> bool:
    """Whether it has two operands, and each element of its result uses no element of theirs twice."""
    if product.op != "Einsum" or len(product.data()) != 2:
        return len(product.data()) == 2
    terms, _, result = product.attr("equation").s.decode().partition("->")
    left, right = map(set, terms.split(","))
    return left ^ right <= set(result)
