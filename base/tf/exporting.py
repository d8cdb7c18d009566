"""The private functions through which a session's graph is exported, and a function is frozen."""

from __future__ import annotations

import functools
from typing import Any, Callable

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.framework import convert_to_constants, meta_graph


def on_meta_graph(edit: Callable[[GraphDef], bool]) -> None:
    """From now on, `edit` may change the graph of each MetaGraphDef. It returns whether it has."""
    create = meta_graph.create_meta_graph_def

    @functools.wraps(create)
    def create_meta_graph_def(*args: Any, **kwargs: Any) -> Any:
        made = create(*args, **kwargs)
        if edit(made.graph_def):
            listed = meta_graph.stripped_op_list_for_graph(made.graph_def)
            made.meta_info_def.stripped_op_list.CopyFrom(listed)
        return made

    meta_graph.create_meta_graph_def = create_meta_graph_def


def on_freezing(edit: Callable[[Any, GraphDef], None]) -> None:
    """From now on, `edit` gets each concrete function that is frozen, and may change its frozen graph."""
    construct = convert_to_constants._construct_concrete_function

    @functools.wraps(construct)
    def construct_edited(function: Any, graph_def: GraphDef, *args: Any, **kwargs: Any) -> Any:
        edit(function, graph_def)
        return construct(function, graph_def, *args, **kwargs)

    convert_to_constants._construct_concrete_function = construct_edited
