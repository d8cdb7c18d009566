"""How TensorFlow stores tensors: their sizes in bytes, and which ops share or overwrite a buffer."""

from __future__ import annotations

import functools
from typing import Iterable

import tensorflow as tf
from tensorflow.core.framework import types_pb2

from . import lists, sizes
from .view import Node, Tensor

# Their result is their first input's buffer under another name or shape.
VIEWS = frozenset(
    {"Identity", "StopGradient", "PreventGradient", "EnsureShape", "Reshape", "Squeeze", "ExpandDims"}
)
# Each element of the result comes from the same position of the inputs, and always comes out the same.
ELEMENTWISE = frozenset(
    """Add AddV2 Sub BiasAdd Mul MulNoNan RealDiv DivNoNan Neg Abs Square SquaredDifference Maximum Minimum
    Relu Relu6 LeakyRelu Elu Selu Softplus Softsign Sigmoid Tanh Erf Erfc Exp Log Sqrt Rsqrt Pow Reciprocal
    Select SelectV2 _UnaryOpsComposition""".split()  # noqa: SIM905
)
IN_PLACE = ELEMENTWISE | {"AddN", "Softmax", "ReluGrad", "Relu6Grad", "SqrtGrad", "RsqrtGrad", *lists.SMOOTH}
_CHEAP = VIEWS | ELEMENTWISE | {"Cast", "CastwiseRound"}
_CHEAP |= {"Softmax", "LogSoftmax", "Transpose", "Tile", "BroadcastTo", "Fill"}

# These hold their memory whether or not the graph is running.
RESIDENT = frozenset({"Placeholder", "PlaceholderV2", "Const", "Variable", "VariableV2", "VarHandleOp"})
SOURCES = RESIDENT | {"_Arg", "ReadVariableOp"}

_OPAQUE = (types_pb2.DT_INVALID, types_pb2.DT_RESOURCE, types_pb2.DT_VARIANT, types_pb2.DT_STRING)


def shares_input(node: Node) -> bool:
    if node.op in VIEWS or node.op in lists.CONTROL_FLOW:
        return True
    return bool(node.inputs and node.outputs and node.outputs[0].slot.is_ref)


def is_cheap(node: Node) -> bool:
    """Whether the op costs about one pass over memory, and gives the same bits each time."""
    # AddN starts from whichever input it can overwrite, and the order of three terms affects their sum.
    return node.op in _CHEAP or (node.op == "AddN" and len(node.inputs) == 2)


@functools.lru_cache(maxsize=None)
def item_size(dtype: int) -> int:
    return 0 if dtype in _OPAQUE else int(tf.as_dtype(dtype).base_dtype.size)


def resident_bytes(source: Node) -> int:
    """The size of a constant, a variable or an input."""
    return (sizes.elements(source.outputs[0].shape) or 0) * item_size(source.attr("dtype").type)


def tensor_bytes(order: Iterable[Node], batch_size: int = sizes.ASSUMED_BATCH) -> dict[Tensor, int]:
    """The size of each result of the nodes, which come producers first."""
    counter = _Counter(batch_size)
    size: dict[Tensor, int] = {}
    for node in order:
        for tensor in node.outputs:
            size[tensor] = counter.count(tensor) * item_size(tensor.slot.dtype)
        if node.op == "TensorListFromTensor":
            size[node.outputs[0]] = size[node.inputs[0]]
    return size


class _Counter:
    """Counts elements, with a guess for the dimensions that only the run will know."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._counts: dict[Tensor, int] = {}
        # Grappler gives unknown dimensions that it knows to be equal the same number below -1.
        self._symbols: dict[int, int] = {}

    def count(self, tensor: Tensor) -> int:
        count, unknown = 1, []
        for size in (-1,) if tensor.shape is None else tensor.shape:
            size = self._symbols.get(size, size)
            if size < 0:
                unknown.append(size)
            else:
                count *= size
        if unknown:
            known, count = count, self._guess(tensor, count)
            if len(unknown) == 1 and unknown[0] < -1 and known:
                self._symbols[unknown[0]] = max(count // known, 1)
        self._counts[tensor] = count
        return count

    def _guess(self, tensor: Tensor, known: int) -> int:
        node, shape = tensor.node, tensor.shape
        inputs = [self._counts.get(source, 0) for source in node.inputs]
        if node.op in VIEWS and node.op != "EnsureShape":
            return inputs[0]
        largest = max(inputs, default=0)
        if shape is None:
            return largest if tensor.port == 0 else 0
        rows = node.inputs[0].shape if node.inputs else None
        if rows and rows[0] < 0 <= min((*rows[1:], *shape[1:], 0)) and 0 not in rows:
            # Most ops keep the rows of their first input.
            return known * inputs[0] // (sizes.elements(rows[1:]) or 1)
        if node.op in IN_PLACE:
            return largest
        assumed = sizes.elements((self._batch_size, *shape[1:]) if shape[0] < 0 else shape) or 0
        return min(assumed, largest) if largest >= known and min(shape[1:], default=0) < 0 else assumed
