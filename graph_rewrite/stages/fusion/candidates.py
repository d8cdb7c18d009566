"""Finds the nodes that may be part of a fused op, and those among them that would gain."""

from __future__ import annotations

import functools
from typing import Hashable, Iterable

import tensorflow as tf

from castwise.base.tf import internals
from castwise.graph_rewrite.analysis import conditions, partial_runs
from castwise.graph_rewrite.graph import own_matmul
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import KEEP_DTYPE
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.rewrite.pattern import Op
from castwise.graph_rewrite.stages import Context

from . import extents, steps

# Each asks that the node run as written, by a named kernel, or under XLA.
_PINNING_ATTRIBUTES = frozenset(
    (KEEP_DTYPE, "_kernel", "_XlaScope", "_XlaCompile", "_xla_compile_id", "_scoped_allocator")
)
# The remapper, which runs next, puts a bias and its activation into the matrix op's own kernel.
_BIASED = Op("BiasAdd", Op(("MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative")))
_ACTIVATED = Op(("Relu", "Relu6", "LeakyRelu", "Tanh", "Sigmoid"), _BIASED)


def settings(body: Body, context: Context, fetched: set[Node]) -> dict[Node, Hashable]:
    """Each node that a program can hold, with where and when it runs, which a group must have in common."""
    graph = body.graph
    when, feeds = conditions.of_nodes(graph), partial_runs.feeds_at_hand(graph, fetched)
    return {
        node: (node.proto.device, when[node], feeds[node])
        for node in graph
        if steps.can_lower(node)
        and node not in graph.fed
        # It is not known which of a fetched node's outputs is wanted.
        and (node not in fetched or steps.results(node) == node.outputs)
        and _PINNING_ATTRIBUTES.isdisjoint(node.proto.attr)
        and _is_on_cpu(node, body, context)
    }


def for_chains(nodes: Iterable[Node]) -> set[Node]:
    """Those of the nodes, which come producers first, that gain from being part of a chain."""
    chosen: set[Node] = set()
    for node in nodes:
        if node.op not in steps.ON_VARIABLES and _is_worth_it(node, chosen):
            chosen.add(node)
    return chosen


def _is_worth_it(node: Node, chosen: set[Node]) -> bool:
    if node.op == own_matmul.OP:
        return True
    # However small, what follows a product or a row's reduction saves an op's dispatch and a store.
    follows = any(tensor.node in chosen and not steps.is_final(tensor.node) for tensor in node.inputs)
    if node.op in ("Shape", "Reshape"):
        # Otherwise a tensor would have to be written only to be measured, or to be read again.
        source = node.inputs[0]
        goes_on = node.op == "Shape" or extents.may_be_alike(source.shape_hint, node.outputs[0].shape_hint)
        goes_on |= steps.reduces_rows(source.node) and (node.outputs[0].shape_hint or ())[-1:] == (1,)
        return goes_on and source.node in chosen and not steps.is_final(source.node)
    if node.op in steps.BROADCASTS:
        return extents.is_large(node.outputs[0]) and not _repeats_elements(node)
    if node.op in steps.REDUCTIONS:
        return (follows or extents.is_large(node.inputs[0])) and not _joins_filter_gradient(node)
    is_large = any(map(extents.is_large, (*node.inputs, *node.outputs)))
    return (is_large or follows) and not (_BIASED.match(node) or _ACTIVATED.match(node))


def _repeats_elements(node: Node) -> bool:
    """Whether it is a Tile that is known to be more than a broadcast."""
    before, after = node.inputs[0].shape or (), node.outputs[0].shape or ()
    return node.op == "Tile" and any(1 < x < y for x, y in zip(before, after))


def _joins_filter_gradient(node: Node) -> bool:
    """Whether oneDNN will compute this gradient of a bias along with that of a filter."""
    uses = ((user.op, index) for user, index in node.inputs[0].uses)
    return node.op == "BiasAddGrad" and ("Conv2DBackpropFilter", 2) in uses and internals.onednn_enabled()


def _is_on_cpu(node: Node, body: Body, context: Context) -> bool:
    placement = body.placement(node)
    if node.op in steps.ON_VARIABLES:
        # It runs where its variable is, whatever it asks for. A trace does not say where that is.
        placement = node.inputs[0].node.proto.device
        if not placement and not (context.program.bodies[-1].function and _has_one_device()):
            return False
    # The machine may be a described one, so both it and the placement have to agree.
    # A trace has no devices yet; the machine says where TensorFlow will put its ops.
    return _device_type(placement) in ("CPU", "") and context.machine.device(placement).kind == "CPU"


def _has_one_device() -> bool:
    return len(tf.config.experimental.list_logical_devices()) == 1


@functools.lru_cache(maxsize=256)
def _device_type(placement: str) -> str:
    return str(tf.DeviceSpec.from_string(placement).device_type or "").upper()
