"""`keep_dtype_scope`."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Iterator

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from castwise.base import notices
from castwise.base.tf import eager_context, internals, traced_functions
from castwise.entry import sources, trace_time
from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.graph import functions, opinfo, own_matmul
from castwise.graph_rewrite.graph.marks import KEEP_DTYPE


class _Thread(threading.local):
    depth = 0
    # How many functions have been called in a scope. One that is traced already builds no op.
    calls = 0


_thread = _Thread()


@contextlib.contextmanager
def keep_dtype_scope() -> Iterator[None]:
    """Ops built inside stay in the types that they are written in, as do their matrix gradients.

    Use it where the ops are built: in a graph, a tf.function or a layer's `call`. It also holds
    for a tf.function that is called inside it, and for eager ops under `autocast`.
    """
    seen_ops, calls = False, _thread.calls
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations()) if graph else 0

    # A graph's attribute scope would miss the branches, loop bodies and functions traced within.
    def stamp(op_type: str, inputs: Any, outputs: Any, is_eager: bool) -> None:
        nonlocal seen_ops
        # Creating a Keras layer's weights runs eager ops, but none that the scope is meant for.
        seen_ops = seen_ops or not is_eager or op_type in opinfo.ALLOW
        if outputs and not is_eager:
            internals.set_attribute(outputs[0].op, KEEP_DTYPE, AttrValue(i=1))
            # Under a hand-written config entry, the remapper would fuse the op and lose the stamp.
            if op_type in opinfo.ALLOW:
                internals.set_attribute(outputs[0].op, "_grappler_do_not_remove", AttrValue(b=True))

    _trace_apart()
    stop = eager_context.watch_ops(stamp)
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
        stop()
    new = graph.get_operations()[earlier:] if graph else []
    for call in (op for op in new if op.type in functions.CALLS):
        _reach_into(call)
    if not (seen_ops or new or _thread.calls > calls):
        notices.warn_once(
            "keep_dtype_scope had no effect, because no graph op was built inside it. A Keras layer "
            "builds its ops when it is called in a step: use the scope in its `call`, or name the layer "
            "in a policy."
        )


def is_open() -> bool:
    """Whether this thread is in a `keep_dtype_scope`."""
    _thread.calls += bool(_thread.depth)
    return bool(_thread.depth)


@functools.lru_cache(maxsize=None)
def _trace_apart() -> None:
    traced_functions.trace_by(lambda: KEEP_DTYPE if is_open() else None)


def _reach_into(call: tf.Operation) -> None:
    """A concrete function, such as one from a SavedModel, cannot be traced again."""
    caller = traced_functions.function_being_traced()
    for callee in traced_functions.called_by(call):
        matrix_ops = (node for node in callee.node_def if node.op in opinfo.ALLOW or node.op == own_matmul.OP)
        if all(KEEP_DTYPE in node.attr for node in matrix_ops):
            continue
        internals.set_attribute(call, KEEP_DTYPE, AttrValue(i=1))
        if caller is not None:
            trace_time.request_marks(caller)
        if caller is None or sources.is_lowered(callee.signature.name):
            notices.warn_once(
                f"keep_dtype_scope cannot reach into {bridge.readable(callee.signature.name)}, a concrete "
                "function that was traced outside it. Trace it inside the scope, or name its ops in a policy."
            )
