"""Finds the biases that only a norm and its gradients see."""

from __future__ import annotations

from typing import Iterator

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph, Node
from castwise.graph_rewrite.stages import Context

from .edits import Absorb

_REASON = "a bias before a batch norm moves into the norm's means, so the norm can read 16 bits"
_NORMS = ("FusedBatchNormV2", "FusedBatchNormV3")


def decide(body: Body, context: Context) -> Iterator[Absorb]:
    for norm in (node for node in body.graph if node.op in _NORMS and node.data()):
        device = context.device(body, norm)
        # On a CPU, oneDNN adds the bias within the convolution.
        if device.kind != "GPU" or not context.options.dtype_on(device) or not _has_bias(norm, body.graph):
            continue
        gradients = _gradients(norm)
        if gradients is not None:
            factor = norm.attr("exponential_avg_factor")
            reads_mean = not norm.attr("is_training").b or (factor is not None and factor.f != 1)
            given = [norm] * reads_mean + [each for each in gradients if each.inputs[3] is norm.inputs[3]]
            yield Absorb(norm.name, _REASON, tuple(node.name for node in given))


def _has_bias(norm: Node, graph: Graph) -> bool:
    add = norm.inputs[0].node
    if add.op != "BiasAdd" or add.inputs[0].node.op not in opinfo.ALLOW:
        return False
    is_channels_first = {node.attr("data_format").s.startswith(b"NC") for node in (add, norm)}
    return len(is_channels_first) == 1 and all(
        each.isdisjoint((add, norm)) for each in (graph.fed, graph.fetched)
    )


def _gradients(norm: Node) -> list[Node] | None:
    """None if anything else reads the biased input, or the statistics that the norm saves for them."""
    biased, mean = norm.inputs[0], norm.inputs[3]
    readers = {user for tensor in (biased, *norm.outputs[3:]) for user, _ in tensor.uses}
    gradients = [user for user in readers if user is not norm and user.op not in opinfo.IGNORE_VALUES]
    for user in gradients:
        if user.op not in opinfo.NORM_GRADIENTS or user.inputs[1] is not biased or user.inputs[0] is biased:
            return None
        if user.inputs[3] not in (mean, norm.outputs[3]):
            return None
    return sorted(gradients, key=lambda node: node.name)
