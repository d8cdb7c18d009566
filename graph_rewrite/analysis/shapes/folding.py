"""Computes the values of tensors that depend only on constants and on static shapes.

The domain is concrete values, and it runs backward from one tensor on demand. `fill(shape(x), 2.0) * 3` is
`uniform` with the value 6, and has a `value_of` if the shape of `x` is static.
"""

from __future__ import annotations

from typing import Any, Container

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.framework.types_pb2 import DT_BOOL, DT_FLOAT

from castwise.base.tf import internals
from castwise.graph_rewrite.graph import constants, functions, opinfo, shapes, sizes
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

_MOST_NODES = 200
_MOST_ELEMENTS = 1 << 26
_DEEPEST = 8
# For ops that repeat the elements of one input, that input.
_REPEATS = {"Fill": 1, **dict.fromkeys(("Identity", "BroadcastTo", "Reshape", "ExpandDims", "Tile"), 0)}


def uniform(tensor: Tensor, fed: Container[Node], depth: int = 0) -> float | None:
    """The value of all its elements, if they plainly have one. Its size need not be known."""
    node = tensor.node
    if node in fed or depth > _DEEPEST:
        return None
    if node.op == "Const":
        return _only_value(node.attr("value").tensor)
    if node.op in ("ZerosLike", "OnesLike"):
        return float(node.op == "OnesLike")
    if node.op in _REPEATS:
        return uniform(node.inputs[_REPEATS[node.op]], fed, depth + 1)
    if node.op not in ("Mul", "Neg", "Cast") or tensor.slot.dtype != DT_FLOAT:
        return None
    values: list[Any] = [uniform(operand, fed, depth + 1) for operand in node.inputs]
    sign = -1 if node.op == "Neg" else 1
    return None if None in values else sign * float(np.prod(values, dtype=np.float32))


def _only_value(stored: TensorProto) -> float | None:
    numbers = tf.make_ndarray(stored).ravel() if stored.dtype == DT_BOOL else constants.stored_numbers(stored)
    if numbers is None or not numbers.size or (numbers != numbers[0]).any():
        return None
    return float(numbers[0])


def value_of(tensor: Tensor, fed: Container[Node]) -> np.ndarray | None:
    """Runs TensorFlow's kernels. None if the value is not constant, or would take long to compute."""

    def operands(node: Node) -> list[Node]:
        return [] if node.op in opinfo.SHAPE_ONLY else [source.node for source in node.inputs]

    sketch = shapes.empty_sketch()
    for count, node in enumerate(reachable([tensor.node], operands)):
        is_small = all((sizes.elements(result.shape) or 0) <= _MOST_ELEMENTS for result in node.outputs)
        if node in fed or not _is_pure(node) or not is_small or count >= _MOST_NODES:
            return None
        attributes = {key: node.proto.attr[key] for key in node.proto.attr if key[0] != "_"}
        proto = sketch.node.add(name=node.name, op=node.op, attr=attributes)
        for index, source in enumerate(node.inputs):
            if node.op in opinfo.SHAPE_ONLY:
                stand_in = sketch.node.add(name=f"{node.name}/castwise_{index}", op="Placeholder")
                stand_in.attr["dtype"].type = source.slot.dtype
                shapes.write(stand_in.attr["shape"].shape, source.shape)
            proto.input.append(stand_in.name if node.op in opinfo.SHAPE_ONLY else source.name)
    with tf.Graph().as_default():
        [result] = tf.import_graph_def(sketch, return_elements=[f"{tensor.node.name}:{tensor.port}"], name="")
        value = internals.constant_value(result)
    return None if value is None else np.asarray(value)


def _is_pure(node: Node) -> bool:
    if node.definition is None or node.definition.is_stateful or node.op in opinfo.CONTROL_FLOW:
        return False
    if node.op == "Const":
        return not constants.origin(node.attr("value").tensor)
    is_input = node.op.startswith(("_", "Placeholder"))
    return not is_input and node.op not in opinfo.ALLOW and not any(functions.references(node.proto))
