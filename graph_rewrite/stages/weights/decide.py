"""How a converted graph stores its weights: once each, and in 16 bits if the user asks.

Readers get the type that they had from a Cast, which Grappler computes when the model is loaded.
"""

from __future__ import annotations

from typing import Collection

import numpy as np
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import constants, lists, precision
from castwise.graph_rewrite.graph.marks import KEEP_DTYPE, SETTLED
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Names, Node
from castwise.graph_rewrite.plan import Edit
from castwise.graph_rewrite.policy import Matcher, Policy

_FEWEST_ELEMENTS = 256
# Of the weights' spread. Plain rounding to bfloat16 comes to about a fifth of this.
_LARGEST_ERROR = 0.01


def store_once(graph_def: GraphDef) -> None:
    """The rewrite copies a constant that is read in two types, such as a tied embedding."""
    by_name = {node.name: node for node in graph_def.node}
    for node in list(graph_def.node):
        source, _, dtype = node.name.rpartition("/castwise_")
        dtype = dtype.partition("_")[0]
        is_copy = (
            node.op == "Const" and SETTLED in node.attr and dtype in precision.ENUM and source in by_name
        )
        if not is_copy or by_name[source].attr["dtype"].type != types_pb2.DT_FLOAT:
            continue
        if node.attr["dtype"].type == types_pb2.DT_FLOAT:
            rounded = graph_def.node.add(
                name=Names(by_name).fresh(f"{node.name}/rounded"), device=node.device
            )
            _make_cast(rounded, source, FLOAT32, dtype)
            _make_cast(node, rounded.name, dtype, FLOAT32)
        else:
            _make_cast(node, source, FLOAT32, dtype)


def narrow(graph_def: GraphDef, dtype: str, policy: Policy, fed: Collection[str]) -> list[Edit]:
    """Changes `graph_def` in place, and says what became of each weight."""
    graph = Graph(graph_def.node, {f.signature.name: f.signature for f in graph_def.library.function})
    names, matcher, edits = Names(graph.by_name), Matcher(policy), []
    for node in graph:
        if not _is_weight(node) or node.name in fed:
            continue
        objection = (
            "you keep it or its reader in float32" if _is_pinned(node, matcher) else _misfit(node, dtype)
        )
        if objection:
            edits.append(Edit("weight", node.name, f"a weight stays float32: {objection}"))
        else:
            _store(node.proto, graph_def.node.add(), dtype, names)
            edits.append(Edit("weight", node.name, f"a float32 weight is stored in {dtype}"))
    return edits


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
        if node is weight or node.op in lists.REARRANGE or node.op == "Enter":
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


def _store(weight: NodeDef, stored: NodeDef, dtype: str, names: Names) -> None:
    stored.CopyFrom(weight)
    stored.name = names.fresh(f"{weight.name}/{dtype}")
    stored.attr["dtype"].type = precision.ENUM[dtype]
    constants.convert(stored.attr["value"].tensor, dtype, keep_storage=False)
    _make_cast(weight, stored.name, dtype, FLOAT32)


def _make_cast(node: NodeDef, source: str, before: str, after: str) -> None:
    node.op = "Cast"
    node.input[:] = [source]
    node.ClearField("attr")
    node.attr["SrcT"].type, node.attr["DstT"].type = precision.ENUM[before], precision.ENUM[after]
