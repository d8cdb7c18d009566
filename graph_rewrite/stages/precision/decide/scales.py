"""Lets a gradient that has no loss scale into float16 only at a matrix op, where castwise scales it."""

from __future__ import annotations

from typing import Container, Iterator

from castwise.graph_rewrite.analysis.numerics.ranges import Ranges
from castwise.graph_rewrite.analysis.numerics.scaling import Unscaled
from castwise.graph_rewrite.graph import matmul, opinfo
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.stages.precision.patches import Scale

from . import rules
from .choice import Choice, Choices

_SCALED = "a gradient is scaled on its way into a float16 matrix op, and unscaled after it"
_NO_SCALE = Choice("its gradient has no loss scale, and castwise can supply one only to a plain product")


def instead_of(choice: Choice, node: Node, unscaled: Unscaled) -> Choice | None:
    """The choice that replaces one of float16 for an op on an unscaled gradient; None if it stands."""
    operands = unscaled.operands.get(node)
    if operands and choice.lowered and _is_bounded_by_norms(node):
        return choice._replace(scaled=operands)
    return _NO_SCALE if operands or (node in unscaled.ops and node.op not in opinfo.ALLOW) else None


def objection(node: Node, scaled: Container[int], ranges: Ranges) -> Choice | None:
    """The safety rules for a matrix op whose gradients will fit, whatever their size."""
    others = [t for index, t in enumerate(node.inputs) if index not in scaled and t in node.data()]
    return rules.overflows(others, FLOAT16, ranges) or rules.vanishes(others, FLOAT16, ranges)


def patches(choices: Choices) -> Iterator[Scale]:
    """The scale of each matrix op that reads an unscaled gradient."""
    # An input's gradient gets a scale for each example, since a confident one's may be far the smaller.
    scaled = {node: choice.scaled for node, choice in choices.of.items() if choice.scaled}
    apart = {node for node, operands in scaled.items() if _keeps_examples_apart(node, operands)}
    # Beside a gradient of weights, one scaled copy serves both. A trace also holds those that nothing reads.
    summed = {node.inputs[scaled[node][0]] for node in scaled.keys() - apart if node.outputs[0].uses}
    for node, operands in scaled.items():
        ranks = tuple(-1 if tensor.shape is None else len(tensor.shape) for tensor in node.inputs)
        per_example = node in apart and node.inputs[operands[0]] not in summed
        yield Scale(node.name, _SCALED, operands, ranks, per_example)


def _keeps_examples_apart(node: Node, operands: tuple[int, ...]) -> bool:
    """Whether its one gradient and its result have the same rank and first axis."""
    rank = len(node.inputs[operands[0]].shape or ())
    if len(operands) > 1 or not 1 < rank == len(node.outputs[0].shape or ()):
        return False
    equation = matmul.equation(node)
    if equation is None:
        return node.op in opinfo.CONV_INPUT_GRADIENTS and operands == (2,)
    if node.op in opinfo.MATMULS:
        return rank > 2 or (operands == (0,) and not matmul.transposes(node)[0])
    return equation.operands[operands[0]][0] == equation.result[0] != "."


def _is_bounded_by_norms(node: Node) -> bool:
    """Whether it has two operands, and each element of its result uses no element of theirs twice."""
    if len(node.data()) != 2:
        return False
    equation = matmul.equation(node)
    return equation is None or set(equation.operands[0]) ^ set(equation.operands[1]) <= set(equation.result)
