"""The cost model of `auto`: a region stays lowered only if it saves more time than its casts take."""

from __future__ import annotations

import collections
from typing import Callable, Container, Mapping

from castwise.base import amounts
from castwise.graph_rewrite.devices.device import Device
from castwise.graph_rewrite.graph import opinfo, sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

from .choice import COSTLY, Choice, Choices

# Where the sizes are only a guess, weights of this many elements speak for 16 bits by themselves.
_LARGE_WEIGHTS = 1 << 18
# Measuring a gradient, scaling it and unscaling the results go over memory about this often.
_SCALING_PASSES = 8
_TAKE_IN_CASTS = opinfo.IN_PLACE - {"Softmax"} | opinfo.SHAPE_ONLY | {"Sum", "Mean", "BiasAddGrad"}


def drop_unprofitable(
    body: Body,
    choices: Choices,
    device_of: Callable[[Node], Device],
    insisted: Container[Node],
    origins: Mapping[Tensor, Tensor],
    fuses: bool,
    packed: Container[Tensor],
    widened: Container[Tensor],
) -> None:
    """Puts back in float32 each connected group of lowered ops that would not pay.

    `origins` has, for a tensor that is taken from a TensorList, the one that is cast in its place.
    `fuses` says whether a CPU will run a cast as part of the elementwise op beside it.
    The `packed` weights need no cast, and are read from memory in half the time. Nor do `widened` results.
    """
    regions = _regions(body, choices)
    boundaries = [{origins.get(tensor, tensor) for tensor in _boundary(region)} for region in regions]
    # A forward op and its gradients lie in different regions, but share the casts of their operands.
    sharers = collections.Counter(tensor for boundary in boundaries for tensor in boundary)
    for region, boundary in zip(regions, boundaries):
        matrix_ops = [node for node in region if node.op in opinfo.ALLOW]
        if any(node in insisted for node in region) or any(map(_may_well_pay, matrix_ops)):
            continue
        device = device_of(region[0])
        saved = sum(device.costs.saved(node) * node.runs for node in matrix_ops)
        saved += sum(_saved_by_elementwise(node, device) for node in region if node.op in opinfo.IN_PLACE)
        spent = sum(
            _cast_time(tensor, choices, device, fuses and device.kind == "CPU") / sharers[tensor]
            for tensor in boundary
            if tensor not in packed and tensor not in widened
        )
        for node in matrix_ops:
            weights = sum(
                sizes.elements(tensor.shape_hint) or 0 for tensor in node.data() if tensor in packed
            )
            saved += _two_bytes(weights, device) * node.runs
        scaled = (node.inputs[index] for node in matrix_ops for index in choices.of[node].scaled)
        spent += sum(_cast_time(t, choices, device, False) * _SCALING_PASSES / sharers[t] for t in scaled)
        if saved <= spent:
            cost, gain = (amounts.duration(max(time, 0) / 1e6) for time in (spent, saved))
            detail = f"they would take {cost} to save {gain} on {device.description}"
            choices.of.update(dict.fromkeys(region, Choice(COSTLY, detail, is_final=True)))


def pays_alone(matrix_op: Node, device: Device) -> bool:
    """Whether the op would gain more in 16 bits than its casts take, should XLA not absorb them."""
    saved = device.costs.saved(matrix_op)
    return _may_well_pay(matrix_op) or saved > device.costs.cast(sizes.traffic(matrix_op))


def _may_well_pay(matrix_op: Node) -> bool:
    if sizes.flops(matrix_op) is None:
        return True
    tensors = (*matrix_op.data(), *matrix_op.outputs)
    weights = max((sizes.elements(t.shape_hint) or 0 for t in tensors if not t.guessed), default=0)
    return any(tensor.guessed for tensor in tensors) and weights >= _LARGE_WEIGHTS


def _saved_by_elementwise(node: Node, device: Device) -> float:
    # A CPU spends on converting the elements what it saves in moving them.
    return 0 if device.kind == "CPU" else _two_bytes(sizes.traffic(node), device) * node.runs


def _two_bytes(elements: int, device: Device) -> float:
    """The time of moving two bytes for each element, where a cast moves six."""
    return (device.costs.cast(elements) - device.costs.cast(0)) / 3


def _cast_time(tensor: Tensor, choices: Choices, device: Device, fuses: bool) -> float:
    elements = sizes.elements(tensor.shape_hint) or 0
    hoist = choices.hoisted.get(tensor)
    if hoist:
        return device.costs.cast(elements) * hoist.enter.inputs[0].node.runs
    neighbours = [user for user, _ in tensor.uses] if choices.of[tensor.node].lowered else [tensor.node]
    wide = [node for node in neighbours if not choices.of[node].lowered]
    if fuses and elements >= sizes.LARGE and all(node.op in _TAKE_IN_CASTS for node in wide):
        return 0
    return device.costs.cast(elements) * tensor.node.runs


def _regions(body: Body, choices: Choices) -> list[list[Node]]:
    """The connected groups of lowered ops."""

    def neighbours(node: Node) -> list[Node]:
        producers = [tensor.node for tensor in node.data() if tensor.slot.lowerable]
        users = [user for tensor in node.results() for user, _ in tensor.uses]
        return [other for other in producers + users if choices.of[other].lowered]

    seen: set[Node] = set()
    starts = (node for node in body.graph if choices.of[node].lowered and node not in seen)
    return [list(reachable([start], neighbours, seen=seen)) for start in starts]


def _boundary(region: list[Node]) -> set[Tensor]:
    """The tensors that are cast on their way in or out."""
    inside = set(region)
    entering = {t for node in region for t in node.data() if t.node not in inside}
    leaving = {t for node in region for t in node.results() if any(u not in inside for u, _ in t.uses)}
    return {tensor for tensor in entering if tensor.node.op != "Const"} | leaving
