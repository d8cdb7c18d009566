"""How TensorFlow stores tensors: their sizes in bytes, and which ops share or overwrite a buffer."""

from __future__ import annotations

import functools
from typing import Iterable

import tensorflow as tf
from tensorflow.core.framework import types_pb2

from castwise.base.tf import Shape
from castwise.graph_rewrite.graph import opinfo, sizes
from castwise.graph_rewrite.graph.view import Node, Tensor

_CHEAP = opinfo.VIEWS | opinfo.CHEAP_ELEMENTWISE | {"Cast", "CastwiseRound"}
_CHEAP |= {"Softmax", "LogSoftmax", "Transpose", "Tile", "BroadcastTo", "Fill"}

# These hold their memory whether or not the graph is running.
RESIDENT = opinfo.PLACEHOLDERS | opinfo.VARIABLES | {"Const"}
SOURCES = RESIDENT | {"_Arg", "ReadVariableOp"}

_OPAQUE = (types_pb2.DT_INVALID, types_pb2.DT_RESOURCE, types_pb2.DT_VARIANT, types_pb2.DT_STRING)


def shares_input(node: Node) -> bool:
    """Whether its results live in its first input's buffer."""
    returns_variable = bool(node.inputs and node.outputs and node.outputs[0].slot.is_ref)
    return returns_variable or opinfo.info(node.op).aliases_input


def is_cheap(node: Node) -> bool:
    """Whether the op costs about one pass over memory, and gives the same bits each time."""
    # AddN starts from whichever input it can overwrite, and the order of three terms affects their sum.
    return node.op in _CHEAP or (node.op == "AddN" and len(node.inputs) == 2)


@functools.lru_cache(maxsize=None)
def item_size(dtype: int) -> int:
    return 0 if dtype in _OPAQUE else int(tf.as_dtype(dtype).base_dtype.size)


def bytes_of(shape: Shape, dtype: int) -> int:
    return (sizes.elements(shape) or 0) * item_size(dtype)


def resident_bytes(source: Node) -> int:
    """The size of a constant, a variable or an input."""
    return bytes_of(source.outputs[0].shape_hint, source.attr("dtype").type)


def tensor_bytes(order: Iterable[Node]) -> dict[Tensor, int]:
    """The size of each result of the nodes, by its shape hint. They come producers first."""
    counts: dict[Tensor, int] = {}
    size: dict[Tensor, int] = {}
    for node in order:
        for tensor in node.outputs:
            count = sizes.elements(tensor.shape_hint)
            if count is None and not tensor.port:
                count = max((counts.get(source, 0) for source in node.inputs), default=0)
            counts[tensor] = count or 0
            size[tensor] = counts[tensor] * item_size(tensor.slot.dtype)
        if node.op == "TensorListFromTensor":
            size[node.outputs[0]] = size[node.inputs[0]]
    return size
