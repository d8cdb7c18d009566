"""Finds the weights that are stored twice, and those that fit in 16 bits."""

from __future__ import annotations

from typing import Iterator

import numpy as np
from tensorflow.core.framework import types_pb2

from castwise.graph_rewrite.graph import constants, opinfo, precision
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import KEEP_DTYPE, REWRITTEN
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Node
from castwise.graph_rewrite.policy.matching import Matcher
from castwise.graph_rewrite.stages import Context

from .edits import Share, Weight

_FEWEST_ELEMENTS = 256
# Of the weights' spread. Plain rounding to bfloat16 comes to about a fifth of this.
_LARGEST_ERROR = 0.01


def decide(body: Body, context: Context) -> Iterator[Share | Weight]:
    dtype, graph = context.options.stored_weights, body.graph
    for node in graph if dtype else ():
        shared = _shared(node, graph)
        if shared:
            yield shared
        elif dtype and dtype != FLOAT32 and _is_weight(node) and node not in graph.fed:
            is_pinned = _is_pinned(node, context.rules)
            objection = "you keep it or its reader in float32" if is_pinned else _misfit(node, dtype)
            if objection:
                yield Weight(node.name, f"a weight stays float32: {objection}", FLOAT32)
            else:
                yield Weight(node.name, f"a float32 weight is stored in {dtype}", dtype)


def _shared(node: Node, graph: Graph) -> Share | None:
    """The precision stage copies a constant that is read in two types, such as a tied embedding.

    An abridged one will be a variable, whose cast Grappler could not compute ahead.
    """
    name, _, suffix = node.name.rpartition("/castwise_")
    source, dtype = graph.by_name.get(name), suffix.partition("_")[0]
    is_copy = node.op == "Const" and REWRITTEN in node.proto.attr and dtype in precision.ENUM
    is_copy = is_copy and not constants.origin(node.attr("value").tensor)
    if is_copy and source and source.op == "Const" and source.attr("dtype").type == types_pb2.DT_FLOAT:
        return Share(node.name, "a constant that is read in two types is stored once", name, dtype)
    return None


def _is_weight(node: Node) -> bool:
    """Vectors are left out: biases and statistics take little room, and their errors do not average out."""
    if node.op != "Const" or node.attr("dtype").type != types_pb2.DT_FLOAT:
        return False
    tensor = node.attr("value").tensor
    stored = len(tensor.tensor_content) // 4 or len(tensor.float_val)
    return stored >= _FEWEST_ELEMENTS and sum(dim.size > 1 for dim in tensor.tensor_shape.dim) > 1


def _is_pinned(weight: Node, matcher: Matcher) -> bool:
    pending = [weight]
    for node in pending:
        rule = matcher.for_node(node.name) or matcher.for_op(node.op)
        if KEEP_DTYPE in node.proto.attr or (rule and rule.compute == FLOAT32):
            return True
        if node is weight or node.op in opinfo.REARRANGE or node.op == "Enter":
            pending += [user for tensor in node.outputs for user, _ in tensor.uses]
    return False


def _misfit(weight: Node, dtype: str) -> str | None:
    numbers = constants.stored_numbers(weight.attr("value").tensor)
    assert numbers is not None
    numbers = numbers[np.isfinite(numbers)]
    rounded = precision.from_bits(precision.to_bits(numbers, dtype), dtype)
    if not np.isfinite(rounded).all():
        return f"it is too large for {dtype}"
    error = np.sqrt(np.mean(np.square(rounded - numbers, dtype=np.float64))) if numbers.size else 0
    if error and error > _LARGEST_ERROR * numbers.std(dtype=np.float64):
        return f"{dtype} would lose the differences between its values"
    return None
