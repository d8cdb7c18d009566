"""Hooks into the functions through which a graph is serialized or exported, and a function is frozen."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.framework import meta_graph

from castwise.base.tf import patches


def on_graph_def(edit: Callable[[tf.Graph, GraphDef], Any]) -> None:
    """From now on, `edit` gets each graph that is serialized, and may change the result."""
    patches.install(patches.GRAPH_DEF, _editing_graph_def, edit)


def on_meta_graph(edit: Callable[[GraphDef, bool], bool]) -> None:
    """From now on, `edit` may change the graph of each MetaGraphDef. It returns whether it has.

    It is also told whether the graph is that of `tf.saved_model.save`.
    """
    patches.install(patches.META_GRAPH, _editing_meta_graph, edit, False)
    patches.install(patches.SAVED_MODEL, _editing_meta_graph, edit, True)


def on_freezing(edit: Callable[[Any, GraphDef], None]) -> None:
    """From now on, `edit` gets each concrete function that is frozen, and may change its frozen graph."""
    patches.install(patches.FREEZING, _editing_frozen, edit)


def drop_stale_shapes(graph: tf.Graph, graph_def: GraphDef) -> None:
    """TensorFlow gives a function's nodes the shapes of their namesakes in its trace, rewritten or not.

    An Identity that stands for a fused node has its shape, unless that is a sum which a matmul took over.
    """
    for function in graph_def.library.function:
        trace: Any = getattr(graph._functions.get(function.signature.name), "graph", None)
        nodes = [node for node in function.node_def if "_output_shapes" in node.attr]
        traced = (
            {op.name: op.type for op in trace.get_operations()} if nodes and hasattr(trace, "inputs") else {}
        )
        for node in nodes:
            was = traced.get(node.name, node.op)
            if was != node.op and (node.op != "Identity" or was == "Sum"):
                del node.attr["_output_shapes"]


def _editing_graph_def(serialize: Callable[..., Any], edit: Callable[..., Any]) -> Callable[..., Any]:
    def serialize_and_edit(graph: tf.Graph, *args: Any, **kwargs: Any) -> tuple[GraphDef, int]:
        graph_def, version = serialize(graph, *args, **kwargs)
        edit(graph, graph_def)
        return graph_def, version

    return serialize_and_edit


def _editing_meta_graph(
    build: Callable[..., Any], edit: Callable[..., bool], is_saved_model: bool
) -> Callable[..., Any]:
    def build_and_edit(*args: Any, **kwargs: Any) -> Any:
        result = build(*args, **kwargs)
        made = result[0] if is_saved_model else result
        if edit(made.graph_def, is_saved_model):
            made.meta_info_def.stripped_op_list.CopyFrom(
                meta_graph.stripped_op_list_for_graph(made.graph_def)
            )
        return result

    return build_and_edit


def _editing_frozen(construct: Callable[..., Any], edit: Callable[..., None]) -> Callable[..., Any]:
    def edit_and_construct(function: Any, graph_def: GraphDef, *args: Any, **kwargs: Any) -> Any:
        edit(function, graph_def)
        return construct(function, graph_def, *args, **kwargs)

    return edit_and_construct
