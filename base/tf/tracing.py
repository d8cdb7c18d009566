"""What the graph being built will be used for. Only private TensorFlow APIs can tell."""

from __future__ import annotations

import inspect
import sys
import traceback
from typing import Any, Callable, Iterator, Mapping

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops as framework_ops
from tensorflow.python.ops import control_flow_util

from castwise.base.tf import patches

try:
    from tensorflow.python.saved_model.save_context import in_save_context
except ImportError:
    in_save_context = None

_KERAS_EXPORT = ("keras.src.export.", "tf_keras.src.export.")


def is_exporting(if_in_doubt: bool = False) -> bool:
    """Early releases give no sign of an export, so any function traced from eager code may be part of one."""
    if in_save_context:
        # Keras's ExportArchive traces its functions before it saves them, too.
        callers = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None))
        return bool(in_save_context()) or any(name.startswith(_KERAS_EXPORT) for name in callers)
    return if_in_doubt and not is_for_session()


def asks_for_xla(attributes: Mapping[str, Any]) -> bool:
    """Takes the attributes of a function or of a call, as protos or as Python's values."""
    values = (attributes[key] for key in ("_XlaMustCompile", "_XlaCompile") if key in attributes)
    return any(getattr(value, "b", value) for value in values)


def needs_stock_ops() -> bool:
    """Whether the ops built now may be compiled by XLA or exported, which custom ops cannot be."""
    if tf.executing_eagerly():
        return False
    # A function's gradient is traced outside its XLA context, yet is compiled if the function is.
    is_gradient = any(getattr(graph, "name", "").startswith("__backward_") for graph in enclosing_graphs())
    return is_exporting(if_in_doubt=True) or in_xla() or is_gradient


def may_run_elsewhere() -> bool:
    """Whether an eager call may go to another task of a cluster, or to DTensor's device."""
    dtensor = sys.modules.get("tensorflow.dtensor.python.api")
    return bool(
        getattr(context.context(), "_server_def", None) or getattr(dtensor, "_dtensor_singleton", None)
    )


def is_for_session() -> bool:
    return not framework_ops.executing_eagerly_outside_functions()


def in_xla() -> bool:
    return any(map(control_flow_util.InXlaContext, enclosing_graphs()))


def can_read(tensor: tf.Tensor) -> bool:
    """Whether a graph's tensor belongs to the graph being built, or to one around that."""
    return not tf.executing_eagerly() and any(tensor.graph is graph for graph in enclosing_graphs())


def graph_def_of(graph: tf.Graph) -> Any:
    """The graph as it runs in this process. `as_graph_def` gives it with castwise's ops expanded."""
    return inspect.unwrap(type(graph)._as_graph_def)(graph)[0]


def keep(graph: Any) -> None:
    """Keeps a function's graph for its callers. TensorFlow would empty it when its tf.function is gone."""
    patches.install(patches.GRAPH_DISMANTLING, _sparing_kept_graphs)
    if graph is not None:
        graph.castwise_is_kept = True


def _sparing_kept_graphs(dismantle: Callable[[tf.Graph], None]) -> Callable[[tf.Graph], None]:
    return lambda graph: None if hasattr(graph, "castwise_is_kept") else dismantle(graph)


def enclosing_graphs() -> Iterator[tf.Graph]:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)
