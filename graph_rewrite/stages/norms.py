"""Moves a bias from the input of a fused batch norm to its means.

A norm subtracts the mean again, so `norm(x + b, mean)` is `norm(x, mean - b)`, and its new mean lacks `b`.
It can then read a matrix op's 16 bits, however large the bias is, and a pass over the tensor is saved.
"""

from __future__ import annotations

import dataclasses
from typing import Iterator

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.rewrite.pattern import Match, Op
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

_REASON = "a bias before a batch norm moves into the norm's means, so the norm can read 16 bits"
_BIASED_NORM = Op(
    ("FusedBatchNormV2", "FusedBatchNormV3"), Op("BiasAdd", "product", name="add", shared=True), name="norm"
)


@dataclasses.dataclass
class Absorb(Patch):
    """The norm of this name takes in the BiasAdd that it reads, which becomes an Identity."""

    # The norm and the gradients that are given a mean, and must get it without the bias.
    given_mean: tuple[str, ...]

    def write(self, build: Builder) -> None:
        norm = build.graph.by_name[self.name]
        add = build.edit(norm.inputs[0].node.name)
        bias, add.op = add.input.pop(1), "Identity"
        if "data_format" in add.attr:
            del add.attr["data_format"]
        if self.given_mean:
            centred = build.op("Sub", build.edit(norm.name).input[3], bias)
            for name in self.given_mean:
                build.rewire(name, 3, centred)
        if norm.outputs[1].uses:
            build.replace_uses(norm.outputs[1], build.op("AddV2", norm.outputs[1], bias))


def decide(body: Body, context: Context) -> Iterator[Absorb]:
    for match in _BIASED_NORM.matches(body.graph, body.graph.fed | body.graph.fetched):
        norm, device = match.norm, context.device(body, match.norm)
        # On a CPU, oneDNN adds the bias within the convolution.
        if device.kind != "GPU" or not context.options.dtype_on(device) or not _can_move(match):
            continue
        gradients = _gradients(norm)
        if gradients is not None:
            factor = norm.attr("exponential_avg_factor")
            reads_mean = not norm.attr("is_training").b or (factor is not None and factor.f != 1)
            given = [norm] * reads_mean + [node for node in gradients if node.inputs[3] is norm.inputs[3]]
            yield Absorb(norm.name, _REASON, tuple(node.name for node in given))


def _can_move(match: Match) -> bool:
    is_channels_first = {node.attr("data_format").s.startswith(b"NC") for node in match.nodes}
    return bool(match.norm.data()) and match.product.node.op in opinfo.ALLOW and len(is_channels_first) == 1


def _gradients(norm: Node) -> list[Node] | None:
    """None if anything else reads the biased input, or the statistics that the norm saves for them."""
    biased, mean = norm.inputs[0], norm.inputs[3]
    consumers = {user for tensor in (biased, *norm.outputs[3:]) for user, _ in tensor.uses}
    gradients = [user for user in consumers if user is not norm and user.op not in opinfo.IGNORE_VALUES]
    for user in gradients:
        if user.op not in opinfo.NORM_GRADIENTS or user.inputs[1] is not biased or user.inputs[0] is biased:
            return None
        if user.inputs[3] not in (mean, norm.outputs[3]):
            return None
    return sorted(gradients, key=lambda node: node.name)


STAGE = Stage("norms", Reach.UNANALYSED, each_body(decide))
