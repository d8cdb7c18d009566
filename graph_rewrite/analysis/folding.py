"""The values of tensors that depend only on constants and on static shapes."""

from __future__ import annotations

from typing import Any, Container

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_BOOL, DT_FLOAT

from castwise.base.tf import internals
from castwise.graph_rewrite.graph import constants, functions, opinfo, shapes, sizes
from castwise.graph_rewrite.graph.view import Node, Tensor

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
        stored = node.attr("value").tensor
        numbers = (
            tf.make_ndarray(stored).ravel() if stored.dtype == DT_BOOL else constants.stored_numbers(stored)
        )
        return (
            float(numbers[0])
            if numbers is not None and numbers.size and (numbers == numbers[0]).all()
            else None
        )
    if node.op in ("ZerosLike", "OnesLike"):
        return float(node.op == "OnesLike")
    if node.op in _REPEATS:
        return uniform(node.inputs[_REPEATS[node.op]], fed, depth + 1)
    if node.op not in ("Mul", "Neg", "Cast") or tensor.slot.dtype != DT_FLOAT:
        return None
    values: list[Any] = [uniform(each, fed, depth + 1) for each in node.inputs]
    return (
        None if None in values else float(np.prod(values, dtype=np.float32)) * (-1 if node.op == "Neg" else 1)
    )


def value_of(tensor: Tensor, fed: Container[Node]) -> np.ndarray | None:
    """Runs TensorFlow's kernels. None if the value is not constant, or would take long to compute."""
    sketch, nodes = shapes.empty_sketch(), [tensor.node]
    for node in nodes:
        is_small = all((sizes.elements(each.shape) or 0) <= _MOST_ELEMENTS for each in node.outputs)
        if node in fed or not _is_pure(node) or not is_small or len(nodes) > _MOST_NODES:
            return None
        proto = sketch.node.add(name=node.name, op=node.op)
        for key in (key for key in node.proto.attr if key[0] != "_"):
            proto.attr[key].CopyFrom(node.proto.attr[key])
        for index, source in enumerate(node.inputs):
            if node.op in opinfo.SHAPE_ONLY:
                stand_in = sketch.node.add(name=f"{node.name}/castwise_{index}", op="Placeholder")
                stand_in.attr["dtype"].type = source.slot.dtype
                shapes.write(stand_in.attr["shape"].shape, source.shape)
            elif source.node not in nodes:
                nodes.append(source.node)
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
