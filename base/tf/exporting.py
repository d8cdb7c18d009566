"""The private functions through which a graph is exported, and a function is frozen."""

from __future__ import annotations

import functools
from typing import Any, Callable

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.framework import convert_to_constants, meta_graph, ops
from tensorflow.python.saved_model import save

from castwise.base.tf import private_api


@private_api("follow the export of a graph")
def on_meta_graph(edit: Callable[[GraphDef, bool], bool]) -> None:
    """From now on, `edit` may change the graph of each MetaGraphDef. It returns whether it has.

    It is also told whether the graph is that of `tf.saved_model.save`.
    """

    def edited(made: Any, is_saved_model: bool = False) -> None:
        if edit(made.graph_def, is_saved_model):
            listed = meta_graph.stripped_op_list_for_graph(made.graph_def)
            made.meta_info_def.stripped_op_list.CopyFrom(listed)

    _after(meta_graph, "create_meta_graph_def", edited)
    if hasattr(save, "_build_meta_graph"):
        _after(save, "_build_meta_graph", lambda results: edited(results[0], True))


def _after(module: Any, name: str, action: Callable[[Any], None]) -> None:
    function = getattr(module, name)

    @functools.wraps(function)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        action(result)
        return result

    setattr(module, name, followed)


def on_graph_def(edit: Callable[[Any, GraphDef], Any]) -> None:
    """From now on, `edit` gets each graph that `as_graph_def` serializes, and may change the result."""
    plain = ops.Graph.as_graph_def

    @functools.wraps(plain)
    def as_graph_def(graph: Any, *args: Any, **kwargs: Any) -> GraphDef:
        graph_def = plain(graph, *args, **kwargs)
        edit(graph, graph_def)
        return graph_def

    ops.Graph.as_graph_def = as_graph_def


@private_api("follow the export of a graph")
def on_freezing(edit: Callable[[Any, GraphDef], None]) -> None:
    """From now on, `edit` gets each concrete function that is frozen, and may change its frozen graph."""
    construct = convert_to_constants._construct_concrete_function

    @functools.wraps(construct)
    def construct_edited(function: Any, graph_def: GraphDef, *args: Any, **kwargs: Any) -> Any:
        edit(function, graph_def)
        return construct(function, graph_def, *args, **kwargs)

    convert_to_constants._construct_concrete_function = construct_edited
