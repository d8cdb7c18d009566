"""Finds the nodes that may be part of a fused op, and those among them that would gain."""

from __future__ import annotations

import functools
from typing import Hashable, Iterable

import tensorflow as tf

from castwise.base.tf import internals
from castwise.graph_rewrite.analysis import conditions, partial_runs
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import KEEP_DTYPE
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.stages import Context
from castwise.graph_rewrite.stages.fusion import steps

from . import extents

# Each asks that the node run as written, by a named kernel, or under XLA.
_PINNING_ATTRIBUTES = frozenset(
    (KEEP_DTYPE, "_kernel", "_XlaScope", "_XlaCompile", "_xla_compile_id", "_scoped_allocator")
)
_TAKE_A_BIAS = ("MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
_ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Tanh", "Sigmoid")


def settings(body: Body, context: Context, fetched: set[Node]) -> dict[Node, Hashable]:
    """Each node that a program can hold, with where and when it runs, which a group must have in common."""
    graph = body.graph
    when, feeds = conditions.of_nodes(graph), partial_runs.feeds_at_hand(graph, fetched)
    return {
        node: (node.proto.device, when[node], feeds[node])
        for node in graph
        if steps.can_lower(node)
        and node not in graph.fed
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
    if node.op in ("Shape", "Reshape"):
        # Otherwise a tensor would have to be written only to be measured, or to be read again.
        source = node.inputs[0]
        goes_on = node.op == "Shape" or extents.may_be_alike(source.shape_hint, node.outputs[0].shape_hint)
        return goes_on and source.node in chosen and not steps.is_final(source.node)
    if node.op in steps.BROADCASTS:
        return extents.is_large(node.outputs[0]) and not (
            node.op == "Tile" and extents.repeats_elements(node)
        )
    if node.op in steps.REDUCTIONS:
        return extents.is_large(node.inputs[0]) and not _joins_filter_gradient(node)
    return any(map(extents.is_large, (*node.inputs, *node.outputs))) and not _ends_matrix_op(node)


def _joins_filter_gradient(node: Node) -> bool:
    """oneDNN computes a bias's gradient along with the filter's, if both read the same tensor."""
    uses = ((user.op, index) for user, index in node.inputs[0].uses)
    return node.op == "BiasAddGrad" and ("Conv2DBackpropFilter", 2) in uses and internals.onednn_enabled()


def _ends_matrix_op(node: Node) -> bool:
    """The remapper, which runs next, puts a bias and its activation into the matrix op's own kernel."""
    if node.op in _ACTIVATIONS and len(node.inputs[0].uses) == 1:
        node = node.inputs[0].node
    return node.op == "BiasAdd" and node.inputs[0].node.op in _TAKE_A_BIAS and len(node.inputs[0].uses) == 1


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
