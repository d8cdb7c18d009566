"""Which nodes may be part of a fused op."""

from __future__ import annotations

import functools

import tensorflow as tf

from .. import lists
from ..choice import KEEP_DTYPE
from ..draft import Draft
from ..view import Graph, Node
from . import extents, steps

# Each asks that the node run as written, by a named kernel, or under XLA.
_PINNING_ATTRIBUTES = frozenset(
    (KEEP_DTYPE, "_kernel", "_XlaScope", "_XlaCompile", "_xla_compile_id", "_scoped_allocator")
)
_ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Tanh", "Sigmoid")


def find(graph: Graph, draft: Draft) -> set[Node]:
    found: set[Node] = set()
    for node in graph:
        if not steps.is_known(node) or not _is_worth_it(node, found):
            continue
        if _PINNING_ATTRIBUTES.isdisjoint(node.proto.attr) and _is_on_cpu(node, draft):
            found.add(node)
    return found


def _is_worth_it(node: Node, found: set[Node]) -> bool:
    if node.op == "Shape":
        # Otherwise a tensor would have to be written only to be measured.
        return node.inputs[0].node in found and node.inputs[0].node.op not in steps.FINAL
    if node.op in steps.BROADCASTS:
        return extents.is_large(node.outputs[0]) and not (
            node.op == "Tile" and extents.repeats_elements(node)
        )
    if node.op in steps.REDUCTIONS:
        return extents.is_large(node.inputs[0])
    return any(map(extents.is_large, (*node.inputs, *node.outputs))) and not _ends_matrix_op(node)


def _ends_matrix_op(node: Node) -> bool:
    """Grappler's next round puts a bias and its activation into the matrix op's own kernel."""
    if node.op in _ACTIVATIONS and len(node.inputs[0].uses) == 1:
        node = node.inputs[0].node
    return node.op == "BiasAdd" and node.inputs[0].node.op in lists.ALLOW and len(node.inputs[0].uses) == 1


def _is_on_cpu(node: Node, draft: Draft) -> bool:
    placement = draft.body.placement(node)
    # The machine may be a described one, so both it and the placement have to agree.
    # A trace has no devices yet; the machine says where TensorFlow will put its ops.
    return _device_type(placement) in ("CPU", "") and draft.machine.device(placement).kind == "CPU"


@functools.lru_cache(maxsize=256)
def _device_type(placement: str) -> str:
    return str(tf.DeviceSpec.from_string(placement).device_type or "").upper()
