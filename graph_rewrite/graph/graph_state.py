"""Moves what a graph's variables and tables hold into a copy of the graph, and cuts the copy to size."""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, Iterable, Iterator, Tuple

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from . import functions
from .view import keep_colocation, node_name
from .walk import reachable

MUTABLE_TABLES = ("MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2")
TABLES = ("HashTableV2", *MUTABLE_TABLES)

# By node name: a variable's value, or a table's keys and values.
State = Dict[str, Tuple[Any, ...]]


def all_nodes(graph_def: GraphDef) -> Iterator[NodeDef]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def pruned(graph_def: GraphDef, needed: Iterable[str]) -> GraphDef:
    """The nodes and functions that the named tensors or ops depend on."""
    by_name = {node.name: node for node in graph_def.node}

    def inputs(name: str) -> Iterable[str]:
        if name not in by_name:
            raise ValueError(f"the graph refers to a node {name!r} that it does not hold")
        return map(node_name, by_name[name].input)

    kept = set(reachable(map(node_name, needed), inputs))
    result = GraphDef(
        node=[node for node in graph_def.node if node.name in kept], versions=graph_def.versions
    )
    for node in result.node:
        keep_colocation(node, kept.__contains__)
    library = {function.signature.name: function for function in graph_def.library.function}
    result.library.function.extend(functions.reachable(result.node, library))
    return result


def readers(graph: tf.Graph, holders: Iterable[NodeDef]) -> State:
    """Adds to the default graph, `graph`, the tensors that give the state of these variables and tables."""
    found = {}
    for node in holders:
        handle = graph.get_tensor_by_name(f"{node.name}:0")
        if node.op in TABLES:
            keys, values = node.attr["key_dtype"].type, node.attr["value_dtype"].type
            found[node.name] = tuple(
                tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
            )
        elif node.op == "VarHandleOp":
            found[node.name] = (tf.raw_ops.ReadVariableOp(resource=handle, dtype=node.attr["dtype"].type),)
        else:
            found[node.name] = (handle,)
    return found


def add_writers(graph_def: GraphDef, state: State) -> tuple[list[str], dict[str, Any]]:
    """Adds the ops that fill the graph's variables and tables. Returns their names, and what to feed them."""
    contents = {}

    def placeholder(holder: str, index: int, dtype: int) -> str:
        node = graph_def.node.add(name=f"{holder}/castwise_state_{index}", op="Placeholder")
        node.attr["dtype"].type = dtype
        contents[f"{node.name}:0"] = state[holder][index]
        return str(node.name)

    writers = [
        writer(node, f"{node.name}/castwise_fill", functools.partial(placeholder, node.name))
        for node in list(graph_def.node)
        if node.name in state
    ]
    graph_def.node.extend(writers)
    return [node.name for node in writers], contents


def writer(holder: NodeDef, name: str, supply: Callable[[int, int], str]) -> NodeDef:
    """The op that fills a variable or table. `supply(index, dtype)` names a part of its state."""
    if holder.op in TABLES:
        op, types = "LookupTableImportV2", {"Tin": "key_dtype", "Tout": "value_dtype"}
    elif holder.op == "VarHandleOp":
        op, types = "AssignVariableOp", {"dtype": "dtype"}
    else:
        op, types = "Assign", {"T": "dtype"}
    node = NodeDef(name=name, op=op, input=[holder.name])
    for index, (ours, theirs) in enumerate(types.items()):
        node.attr[ours].type = holder.attr[theirs].type
        node.input.append(supply(index, holder.attr[theirs].type))
    return node
