"""Looks for the loss scale on the way from float16 gradients to their update."""

from __future__ import annotations

import math
import re
from typing import Container

from castwise.graph_rewrite.graph import constants, lists
from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.graph.view import Node, Tensor

from .flow import Flow, spread
from .program import Program

UPDATE, OUTPUT = "update", "output"
_UPDATES = re.compile(
    r"(Resource)?(Sparse)?Apply|(Resource)?Scatter(Add|Sub|Update)|Assign|Castwise(Adam|Sgd|Momentum)"
)
_CHECKS = ("IsFinite", "IsInf", "IsNan", "CastwiseAllFinite", "CastwiseUnscale")
# A smaller divisor is more likely a number of replicas or of accumulated steps.
_SMALLEST_SCALE = 8


def unscaled(program: Program, half: Container[tuple[int, str]]) -> str:
    """Where gradients arrive that nothing has checked or unscaled, if anywhere.

    `half` has the body's number and the name of each float16 matrix op.
    """
    bodies, flow = program.bodies, program.flow
    starts = [
        tensor
        for body in bodies
        for node in body.analysed
        if (body.number, node.name) in half and GRADIENT.match(node.name)
        for tensor in node.outputs
    ]
    if not starts:
        return ""
    reached = set(spread(starts, flow.results))

    # The update may read a gradient beside the op that checks it.
    seen_to = {t for t in reached if any(_unscales(user, t, reached, flow) for user, _ in t.uses)}
    bare = set(spread(starts, lambda tensor: () if tensor in seen_to else flow.results(tensor))) - seen_to
    if any(_UPDATES.match(user.op) for tensor in bare if tensor.shape != () for user, _ in tensor.uses):
        return UPDATE
    main = bodies[-1]
    ends = {*main.results(), *(tensor for node in main.analysed.fetched for tensor in node.outputs)}
    return "" if seen_to or ends.isdisjoint(bare) else OUTPUT


def _unscales(node: Node, gradient: Tensor, gradients: Container[Tensor], flow: Flow) -> bool:
    if node.op in _CHECKS:
        return gradient.shape != ()
    is_division = node.op in lists.DIVISIONS
    if not (is_division or node.op == "Mul") or GRADIENT.match(node.name):
        return False
    others = [tensor for tensor in node.inputs[is_division:] if tensor not in gradients]
    if not others or others[0].shape != ():
        return False
    source = flow.origin(others[0]).node
    while source.op == "Cast":
        source = flow.origin(source.inputs[0]).node
    numbers = constants.stored_numbers(source.attr("value").tensor) if source.op == "Const" else None
    if numbers is None:
        return is_division or source.op in lists.DIVISIONS
    factor = abs(float(numbers[0]))
    # Grappler turns a division into a product, and a learning rate is seldom a power of two.
    is_inverse = math.frexp(factor)[0] == 0.5 and factor * _SMALLEST_SCALE <= 1
    return factor >= _SMALLEST_SCALE if is_division else is_inverse
