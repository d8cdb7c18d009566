"""Copies what a graph reads from outside itself, so that a trial cannot change the original."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import internals, sessions, tracing
from castwise.graph_rewrite.graph import graph_state, opinfo


def detach(graph: Any, session: Any) -> tuple[GraphDef, dict[str, Any], graph_state.State]:
    """A traced function's graph with variables and tables of its own, its other captures, and its state."""
    graph_def = tracing.graph_def_of(graph)
    nodes = {node.name: node for node in graph_def.node}
    feeds, state = {}, {}
    for outer, inner in graph.captures:
        if inner.op.type != "Placeholder":
            continue
        if inner.dtype == tf.resource:
            state[inner.op.name] = _replace_handle(nodes[inner.op.name], outer, inner, graph_def)
        elif _reads_reference_variable(outer):
            # Fed, it would count as data, and be planned otherwise than in the user's graph.
            state[_read_from_variable(nodes[inner.op.name], graph_def)] = (outer,)
        else:
            feeds[inner.name] = outer
    feeds, state = _evaluated((feeds, state), session)
    return graph_def, feeds, state


def state_of(graph_def: GraphDef, graph: tf.Graph) -> graph_state.State:
    """What the variables and tables of `graph_def` hold in the default session, which runs `graph`."""
    holders = [node for node in graph_def.node if node.op in (*opinfo.VARIABLES, *graph_state.TABLES)]
    if not holders:
        return {}
    session = tf.compat.v1.get_default_session()
    session = _required(session if session and session.graph is graph else None)
    # Reading adds ops, even if harmless ones.
    with sessions.unfinalized(graph), graph.as_default(), tf.name_scope("castwise_compare"):
        readers = graph_state.readers(graph, holders)
    return dict(_evaluated(readers, session))


def _reads_reference_variable(tensor: tf.Tensor) -> bool:
    if internals.is_eager(tensor):
        return False
    source = tensor.op.inputs[0] if tensor.op.type == "Identity" else tensor
    return bool(source.op.type == "VariableV2")


def _read_from_variable(placeholder: NodeDef, graph_def: GraphDef) -> str:
    """Turns the placeholder into the read of a new variable, whose name it returns."""
    attributes = {key: placeholder.attr[key] for key in ("dtype", "shape")}
    variable = graph_def.node.add(name=f"{placeholder.name}/variable", op="VariableV2", attr=attributes)
    placeholder.CopyFrom(
        NodeDef(name=placeholder.name, op="Identity", input=[variable.name], attr={"T": attributes["dtype"]})
    )
    return str(variable.name)


def _replace_handle(
    node: NodeDef, outer: tf.Tensor, inner: tf.Tensor, graph_def: GraphDef
) -> tuple[Any, ...]:
    node.ClearField("attr")
    node.attr["shared_name"].s = node.name.encode()
    held = internals.held_by(inner)
    if len(held) == 1:
        node.op = "VarHandleOp"
        node.attr["dtype"].type = held[0].dtype
        node.attr["shape"].shape.CopyFrom(held[0].shape)
        return (tf.raw_ops.ReadVariableOp(resource=outer, dtype=held[0].dtype),)
    # A table's handle need not tell its types, but the lookups do.
    lookups = [n for n in graph_state.all_nodes(graph_def) if n.op == "LookupTableFindV2"]
    for keys, values in {(n.attr["Tin"].type, n.attr["Tout"].type) for n in lookups}:
        if len(held) == 2 and (keys, values) != (held[0].dtype, held[1].dtype):
            continue
        try:
            contents = tuple(tf.raw_ops.LookupTableExportV2(table_handle=outer, Tkeys=keys, Tvalues=values))
        except tf.errors.OpError:
            continue
        node.op = "MutableHashTableV2"
        node.attr["key_dtype"].type, node.attr["value_dtype"].type = keys, values
        return contents
    users = ", ".join(sorted({op.type for op in inner.consumers()}))
    raise ValueError(
        f"castwise cannot copy the resource that {users} uses: only variables and lookup tables. "
        "Move iterators and summaries out of the function, and pass it a batch"
    )


def _evaluated(tensors: Any, session: Any) -> Any:
    if all(map(internals.is_eager, tf.nest.flatten(tensors))):
        return tf.nest.map_structure(internals.viewed, tensors)
    try:
        return _required(session).run(tensors)
    except tf.errors.FailedPreconditionError as error:
        raise ValueError(f"initialize variables and tables first: {error.message.splitlines()[0]}") from None


def _required(session: Any) -> Any:
    if session is None:
        raise ValueError(
            "the variables' values are in a session: make this call in `with session.as_default():`"
        )
    return session
