"""Reads and changes the ops of a function while it is being traced."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import tensorflow as tf
from tensorflow.python.eager import backprop
from tensorflow.python.ops import control_flow_util_v2

from castwise.base.tf import private_api, traced_functions


@private_api("change an op's input")
def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    for op in old.consumers():
        for index, tensor in enumerate(list(op.inputs)):
            if tensor is old:
                set_input(op, index, new)


@private_api("record a changed op on a tape")
def record_again(tape: Any, ops: Iterable[tf.Operation]) -> None:
    """Makes the tape differentiate the ops as they are now. A tensor's latest record is the one it uses."""
    record = getattr(backprop, "record_gradient", None) or backprop._record_gradient
    with tape._ensure_recording():
        for op in ops:
            attributes = tuple(item for name in op.node_def.attr for item in (name, op.get_attr(name)))
            record(op.type, list(op.inputs), attributes, list(op.outputs))


@private_api("read the function that an op calls")
def body_of(op: tf.Operation, function: str, arguments: Sequence[tf.Tensor]) -> Any:
    """The function's graph, with its `inputs` and `outputs`. A loaded function's is built for `arguments`."""
    traced = getattr(op.graph._get_function(function), "graph", None)
    with op.graph.as_default():
        return traced or control_flow_util_v2.get_func_graph(op, [x.shape for x in arguments], function)


def outermost(tensor: Any) -> Any:
    """The tensor that a captured one stands for, through any number of functions."""
    while hasattr(tensor, "op") and tensor.op.type == "Placeholder":
        outer = traced_functions.captures_of(tensor.graph).get(id(tensor))
        if outer is None:
            break
        tensor = outer
    return tensor
