"""The cost model of `auto`: a region stays lowered only if it saves more time than its casts take."""

from __future__ import annotations

import collections
from typing import Callable, Container

from . import lists, sizes
from .choice import Choice, Choices
from .device import Device
from .program import Body
from .view import Node, Tensor


def drop_unprofitable(
    body: Body, choices: Choices, device_of: Callable[[Node], Device], insisted: Container[Node]
) -> None:
    """Puts back in float32 each connected group of lowered ops that would not pay."""
    regions = _regions(body, choices)
    boundaries = [_boundary(region, choices) for region in regions]
    # A forward op and its gradients lie in different regions, but share the casts of their operands.
    sharers = collections.Counter(tensor for boundary in boundaries for tensor in boundary)
    for region, boundary in zip(regions, boundaries):
        work = [sizes.flops(node) for node in region if node.op in lists.ALLOW]
        if None in work or any(node in insisted for node in region):
            continue
        device = device_of(region[0])
        saved = sum(flops or 0 for flops in work) * (1 - 1 / device.matrix_speedup)
        spent = sum(_cast_time(tensor, device) / sharers[tensor] for tensor in boundary)
        if saved <= spent:
            detail = (
                f"they would take {spent / max(saved, 1):.3g} times the time saved on {device.description}"
            )
            choices.of.update(
                dict.fromkeys(region, Choice("its casts would cost more than it gains", detail))
            )


def _cast_time(tensor: Tensor, device: Device) -> float:
    return device.time_per_op + device.cast_time_per_element * (sizes.elements(tensor.shape) or 0)


def _regions(body: Body, choices: Choices) -> list[list[Node]]:
    regions, seen = [], set()
    for start in body.graph:
        if start in seen or not choices.of[start].lowered:
            continue
        seen.add(start)
        region = [start]
        for node in region:
            producers = [tensor.node for tensor in node.data() if tensor.slot.lowerable]
            for other in producers + [user for tensor in node.results() for user, _ in tensor.uses]:
                if other not in seen and choices.of[other].lowered:
                    seen.add(other)
                    region.append(other)
        regions.append(region)
    return regions


def _boundary(region: list[Node], choices: Choices) -> set[Tensor]:
    """The tensors that are cast at each run on their way in or out."""
    inside = set(region)
    entering = {t for node in region for t in node.data() if t.node not in inside}
    leaving = {t for node in region for t in node.results() if any(u not in inside for u, _ in t.uses)}
    return {t for t in entering if t.node.op != "Const" and t not in choices.hoisted} | leaving
