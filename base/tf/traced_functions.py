"""TensorFlow's private machinery for tracing functions, behind one interface for every release."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Hashable

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.framework import func_graph
from tensorflow.python.util import tf_decorator

from castwise.base.tf import patches, private_api


def trace_by(key: Callable[[], Hashable]) -> None:
    """From now on, a tf.function has a trace of its own for each value of `key` but None."""
    patches.install(patches.TRACE_KEY, _extended, key)


def _extended(make_key: Callable[..., Any], key: Callable[[], Hashable]) -> Callable[..., Any]:
    def make_extended_key(*args: Any, **kwargs: Any) -> Any:
        stock, extra = make_key(*args, **kwargs), key()
        if extra is None:
            return stock
        with private_api(patches.TRACE_KEY.purpose):
            # TensorFlow only compares and hashes this field.
            field = "context" if "context" in stock._fields else "colocation_stack"
            return stock._replace(**{field: (getattr(stock, field), extra)})

    return make_extended_key


def calling_within(
    context_for: Callable[..., ContextManager[Any]], function: Callable[..., Any], converts: bool = False
) -> Callable[..., Any]:
    """Wraps `function`, keeping its signature, so that it runs within `context_for(*args)`.

    AutoGraph treats it as it would `function`. `converts` says what it does where nothing has decided.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context_for(*args):
            converted = autograph.tf_convert(function, ag_ctx.control_status_ctx(), converts)
            return converted(*args, **kwargs)

    decorated = tf_decorator.make_decorator(function, wrapper)
    # Tells AutoGraph to leave the wrapper itself alone; the attribute has had two names.
    decorated.autograph_info__ = decorated.__ag_compiled = None
    return decorated


def called_by(op: tf.Operation) -> list[FunctionDef]:
    """The functions that the op calls, at any depth."""
    known, found, nodes = op.graph._functions, {}, [op.node_def]
    for node in nodes:
        values = node.attr.values()
        for name in (node.op, *(func.name for value in values for func in (value.func, *value.list.func))):
            if name in known and name not in found:
                found[name] = known[name].definition
                nodes.extend(found[name].node_def)
    return list(found.values())


def function_being_traced() -> tf.Graph | None:
    """The graph of the innermost tf.function being traced, looking through branches and loop bodies."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while type(graph).__name__.endswith(("BranchFuncGraph", "BodyFuncGraph", "CondFuncGraph")):
        graph = graph.outer_graph
    return graph if graph.building_function else None


def captures_of(graph: tf.Graph) -> dict[int, Any]:
    """Maps the id of each of a function's capture placeholders to the tensor that it captures."""
    return {id(inner): outer for outer, inner in getattr(graph, "captures", ())}


def jit_compile_of(function: Any) -> bool | None:
    return getattr(function, "_jit_compile", None)


def unnamed_trace() -> ContextManager[tf.Graph]:
    """Builds ops in a function's graph that is never defined, and that captures what it reads."""
    return func_graph.FuncGraph("castwise_trial").as_default()


def autograph_status() -> ContextManager[Any]:
    """A context that restores AutoGraph's present conversion status."""
    return ag_ctx.control_status_ctx()
