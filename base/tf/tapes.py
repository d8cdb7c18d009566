"""The forward and backward functions that TensorFlow derives when a tape is around a function's call."""

from __future__ import annotations

import weakref
from typing import Mapping, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import Shape, internals, private_api, tracing

_FORWARD, _BACKWARD = "__forward_", "__backward_"

# By the function's name, the graph that it was defined from.
_graphs: weakref.WeakValueDictionary[str, tf.Graph] = weakref.WeakValueDictionary()


class Forward(NamedTuple):
    """The float32 trace that a backward function differentiates, between `_Arg` and `_Retval` nodes."""

    nodes: Sequence[NodeDef]
    library: Sequence[FunctionDef]
    shapes: Sequence[Shape]
    # For the index of an argument of the backward function, the name of the tensor that it gets.
    captures: Mapping[int, str]
    # A backward function may be differentiated in turn.
    taped: Taped


class Taped(NamedTuple):
    """A function's role in a tape's gradient, which its FunctionDef does not record."""

    # How many of its results its caller gets, if the others are only kept for the backward function.
    results: int | None = None
    forward: Forward | None = None


UNTAPED = Taped()


def remember(name: str, graph: tf.Graph) -> None:
    if name.startswith(_FORWARD) or graph.name.startswith(_BACKWARD):
        _graphs[name] = graph
    # A tape may outlive the tf.function, and the backward function is planned from this graph.
    if name.startswith(_FORWARD):
        tracing.keep(graph)


def of(name: str) -> Taped:
    """The role that the function of this name has in a tape's gradient."""
    graph = _graphs.get(name)
    # TensorFlow empties the graph of a function that is gone.
    return _taped(graph) if graph is not None and hasattr(graph, "inputs") else UNTAPED


@private_api("follow a tape around a function's call")
def _taped(graph: tf.Graph) -> Taped:
    own = tf.nest.flatten(graph.structured_outputs, expand_composites=True)
    results = sum(tensor is not None for tensor in own)
    forward = forward_graph(graph)
    if forward is None:
        return Taped(results)
    captures = {index: tensor.name for index, tensor in _captured(graph).items() if tensor.graph is forward}
    graph_def = forward.as_graph_def()
    shapes = [internals.argument_shape(tensor) for tensor in forward.inputs]
    nodes = _between_arguments_and_results(graph_def.node, forward)
    return Taped(results, Forward(nodes, graph_def.library.function, shapes, captures, _taped(forward)))


def is_backward(graph: tf.Graph) -> bool:
    return bool(graph.name.startswith(_BACKWARD))


def forward_graph(graph: tf.Graph) -> tf.Graph | None:
    """The trace that a backward function differentiates. None for any other function."""
    names = {getattr(tensor.graph, "name", None): tensor.graph for tensor in _captured(graph).values()}
    return names.get(graph.name[len(_BACKWARD) :].rpartition("_")[0])


def _captured(graph: tf.Graph) -> dict[int, tf.Tensor]:
    places = {id(tensor): index for index, tensor in enumerate(graph.inputs)}
    return {
        places[id(inner)]: outer
        for outer, inner in (graph.captures if is_backward(graph) else ())
        if id(inner) in places and not internals.is_eager(outer)
    }


def _between_arguments_and_results(nodes: Sequence[NodeDef], graph: tf.Graph) -> list[NodeDef]:
    by_name = {node.name: node for node in nodes}
    for op, tensors in (("_Arg", graph.inputs), ("_Retval", graph.outputs)):
        for index, tensor in enumerate(tensors):
            is_argument = op == "_Arg"
            name = tensor.op.name if is_argument else f"castwise_result_{index}"
            node = by_name[name] = NodeDef(name=name, op=op, input=[] if is_argument else [tensor.name])
            node.attr["T"].type, node.attr["index"].i = tensor.dtype.as_datatype_enum, index
    return list(by_name.values())
