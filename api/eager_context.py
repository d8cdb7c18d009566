"""TensorFlow's private, process-wide eager context: its base config and its op callbacks."""

from __future__ import annotations

import gc
from typing import Any, Callable

from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks


def config() -> ConfigProto:
    """The base config with the user's `tf.config` settings applied."""
    return context.context().config


def base_config() -> ConfigProto | None:
    return context.context()._config


def set_base_config(base: ConfigProto | None) -> None:
    """Takes effect at the next call of any tf.function, in any thread, and in sessions without a config."""
    runtime = context.context()
    runtime._config = base
    rewriter = runtime.config.graph_options.rewrite_options
    # Each thread caches the config in an object that no API reaches from another thread.
    for cached in gc.get_objects():
        if type(cached) is context.FunctionCallOptions:
            updated = ConfigProto.FromString(cached.config_proto_serialized or b"")
            if not updated.graph_options.rewrite_options.disable_meta_optimizer:
                updated.graph_options.rewrite_options.CopyFrom(rewriter)
                cached.config_proto_serialized = updated


def watch_ops(listener: Callable[[str, Any, bool], None]) -> Callable[[], None]:
    """Calls `listener(type, outputs, is_eager)` for this thread's ops until the returned function is called."""
    watching = True

    def callback(
        op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if watching:
            listener(op_type.decode() if isinstance(op_type, bytes) else op_type, outputs, graph is None)

    def stop() -> None:
        nonlocal watching
        watching = False
        # From another thread it can only be silenced.
        try:
            op_callbacks.remove_op_callback(callback)
        except (KeyError, AttributeError):
            return

    op_callbacks.add_op_callback(callback)
    return stop
