"""What only TensorFlow's private modules know of ops, kernels, tensors and Grappler."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, graph_pb2, op_def_pb2
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow.python.framework import config, kernels, smart_cond
from tensorflow.python.ops import resource_variable_ops

from castwise.base.tf import VERSION, Shape

# The attribute of the ops that read a loss scale of castwise's.
LOSS_SCALE = "_castwise_loss_scale"

_tape = importlib.import_module(f"tensorflow.python.eager.{'record' if VERSION >= (2, 13) else 'tape'}")
_should_record = getattr(_tape, "should_record_backprop", None) or _tape.should_record
_op_defs: dict[str, op_def_pb2.OpDef] = {}


def op_def(op: str) -> op_def_pb2.OpDef | None:
    # Misses are not cached, because an op library may be loaded later.
    if op not in _op_defs:
        try:
            # Unlike Python's registry in 1.15, a graph also knows the remapper's internal ops.
            graph = _empty_graph()
            _op_defs[op] = (getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op)
        except (tf.errors.OpError, ValueError, KeyError, RuntimeError):
            return None
    return _op_defs[op]


@functools.lru_cache(maxsize=None)
def _empty_graph() -> tf.Graph:
    return tf.Graph()


@functools.lru_cache(maxsize=None)
def has_kernel(op: str, device_type: str, types: tuple[tuple[str, int], ...] = ()) -> bool:
    """Whether a default kernel is registered that takes `types`, pairs of attribute and type."""
    wanted = dict(types)
    return any(
        kernel.device_type == device_type
        and not kernel.label
        and all(wanted[c.name] in c.allowed_values.list.type for c in kernel.constraint if c.name in wanted)
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
    )


def onednn_enabled() -> bool:
    try:
        from tensorflow.python.util import _pywrap_util_port
    except ImportError:
        return False
    return bool(_pywrap_util_port.IsMklEnabled())


def shape_of(proto: Any) -> Shape:
    return None if proto.unknown_rank else tuple([dim.size for dim in proto.dim])


def constant_value(tensor: tf.Tensor) -> Any:
    """Runs the kernels behind a tensor that depends only on constants; None for any other."""
    return smart_cond.smart_constant_value(tensor)


def static_value(tensor: tf.Tensor) -> Any:
    """`tf.get_static_value`, without its ban on feeding the tensors that it has read."""
    if is_eager(tensor):
        return tf.get_static_value(tensor)
    graph = tensor.graph
    banned = graph._unfeedable_tensors
    graph._unfeedable_tensors = type(banned)()
    try:
        return tf.get_static_value(tensor)
    finally:
        graph._unfeedable_tensors = banned


def infer_shapes(graph_def: graph_pb2.GraphDef) -> dict[str, list[Shape]]:
    """Grappler's static shapes for each node's outputs; nothing if it rejects the graph."""
    from tensorflow.python.grappler import item

    meta_graph = meta_graph_pb2.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.append(graph_def.node[0].name)
    try:
        properties = item.Item(meta_graph).GetOpProperties()
    # 1.15 fails inside its own wrapper.
    except (tf.errors.OpError, ValueError, RuntimeError, AttributeError):
        return {}
    return {name: [shape_of(p.shape) for p in outputs] for name, outputs in properties.items()}


def run_grappler(config: Any, meta_graph: meta_graph_pb2.MetaGraphDef) -> graph_pb2.GraphDef:
    from tensorflow.python.grappler import tf_optimizer

    return tf_optimizer.OptimizeGraph(config, meta_graph)


def held_by(handle: tf.Tensor) -> Sequence[Any]:
    """The `shape` and `dtype` of each tensor behind a resource's handle, as far as they are known."""
    return resource_variable_ops.get_resource_handle_data(handle).shape_and_type


def argument_shape(tensor: tf.Tensor) -> Shape:
    """The static shape of a function's argument. For a variable's handle, it is the variable's shape."""
    if tensor.dtype != tf.resource:
        return shape_of(tensor.shape.as_proto())
    held = held_by(tensor)
    return shape_of(held[0].shape) if held else None


def is_deterministic() -> bool:
    """Whether op determinism is on. Before 2.8, only the variable says so."""
    is_enabled = getattr(config, "is_op_determinism_enabled", bool)
    return bool(is_enabled()) or os.environ.get("TF_DETERMINISTIC_OPS", "").lower() in ("1", "true")


def is_eager(tensor: Any) -> bool:
    return hasattr(tensor, "_numpy")


def viewed(tensor: Any) -> Any:
    """An eager tensor's values, on a CPU without a copy. They must not be written to."""
    return tensor._numpy()


def is_recorded(tensor: tf.Tensor) -> bool:
    """Whether an active tape can differentiate it."""
    return bool(_should_record([tensor]))


def is_zero(tensor: Any) -> bool:
    """Whether an eager tensor, or the variable behind an eager handle, holds nothing but zeros."""
    held = getattr(getattr(tensor, "_handle_data", None), "shape_and_type", None)
    if tensor.dtype == tf.resource and held:
        tensor = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=held[0].dtype)
    return tensor.dtype.is_floating and not viewed(tensor).any()


def set_attribute(op: tf.Operation, name: str, value: Any) -> None:
    op._set_attr(name, value)


def as_loss_scale(read: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Marks the ops that `read` builds, so that the pass leaves the scaling of what they multiply to them."""
    if tf.executing_eagerly():
        return read()
    with tf.compat.v1.get_default_graph()._attr_scope({LOSS_SCALE: attr_value_pb2.AttrValue(b=True)}):
        return read()


def count_replicas(strategy: Any, count: Callable[[], int]) -> None:
    """Has a strategy say that so many replicas are in sync."""
    kind = type(strategy.extended)
    strategy.extended.__class__ = type(
        kind.__name__, (kind,), {"_num_replicas_in_sync": property(lambda _: count())}
    )
