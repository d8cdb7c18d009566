"""Finds the writes that keep moving averages of batch statistics.

Loss scaling skips the optimizer's update after an overflow, but batch norm has written its moving mean and
variance by then. One inf there would ruin every later prediction. The search runs backward from each write,
over tensors. In `mean.assign_sub(0.1 * (mean - reduce_mean(x, 0)))` it comes to the Mean.
"""

from __future__ import annotations

from typing import Iterator

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.functions import arguments_of
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

_BETWEEN = opinfo.SUMS | opinfo.MULTIPLICATIONS | opinfo.VIEWS
_BETWEEN |= {"Cast", "Switch", "Merge", "RealDiv", "Maximum", "Relu"}
# A moving average is a few ops away from its statistic; a weight's update is not worth a long walk.
_LONGEST_WALK = 48


def moving_averages(body: Body) -> Iterator[Node]:
    for node in body.graph:
        is_write = node.op in opinfo.ASSIGNMENTS or node.op in opinfo.ADJUSTMENTS
        # Scalars are metrics, which should show an overflow.
        if is_write and node.inputs[1].shape != ():
            before = reachable([(body, node.inputs[1])], lambda pair: _sources(*pair), _LONGEST_WALK)
            if any(_is_statistic(tensor) for _, tensor in before):
                yield node


def _is_statistic(tensor: Tensor) -> bool:
    op = tensor.node.op
    return (op == "Mean" and tensor.shape != ()) or (op in opinfo.BATCH_NORMS and tensor.port in (1, 2))


def _sources(body: Body, tensor: Tensor) -> list[tuple[Body, Tensor]]:
    node = tensor.node
    if node.op == "_Arg" and body.caller:
        return [(body.caller[0], arguments_of(body.caller[1])[node.attr("index").i])]
    if node in body.callees:
        results = ((callee, callee.results()) for callee in body.callees[node].values())
        return [(callee, tensors[tensor.port]) for callee, tensors in results if tensor.port < len(tensors)]
    return [(body, source) for source in node.inputs] if node.op in _BETWEEN else []
