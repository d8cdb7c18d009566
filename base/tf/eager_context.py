"""TensorFlow's private, process-wide eager context: its config and its op callbacks."""

from __future__ import annotations

import contextlib
import gc
import threading
import types
from typing import Any, Callable, Iterator

from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.tensorflow_server_pb2 import ServerDef
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from castwise.base.tf import private_api

Listener = Callable[[str, Any, Any, bool], None]


class _Watching(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.remove_callback: Callable[[Any], None] | None = None


_thread = _Watching()


def config() -> ConfigProto:
    """With the user's `tf.config` settings applied."""
    return context.context().config


def device() -> str:
    """The device that eager code has asked for; empty if none."""
    return str(context.context().device_name)


class _Adjusted(context.Context):
    """A context whose config gets a last adjustment, whenever the user's `tf.config` settings are made."""

    adjust_config: Callable[[ConfigProto], ConfigProto]

    @property
    def config(self) -> ConfigProto:
        return self.adjust_config(super().config)

    def get_optimizer_experimental_options(self) -> dict[str, Any]:
        """The user's own, so that saving and restoring them does not make our switches theirs."""
        unadjusted = types.SimpleNamespace(config=super().config)
        return dict(context.Context.get_optimizer_experimental_options(unadjusted))


@private_api("change the config of the whole process")
def adjust_config(adjust: Callable[[ConfigProto], ConfigProto] | None) -> None:
    """Takes effect at the next call of any tf.function, in any thread, and in sessions without a config."""
    runtime = context.context()
    if adjust:
        runtime.adjust_config = adjust
    runtime.__class__ = _Adjusted if adjust else context.Context
    adjusted = runtime.config.graph_options
    # Each thread caches the config in an object that no API reaches from another thread.
    for cached in gc.get_objects():
        if type(cached) is context.FunctionCallOptions:
            updated = ConfigProto.FromString(cached.config_proto_serialized or b"")
            if not updated.graph_options.rewrite_options.disable_meta_optimizer:
                updated.graph_options.rewrite_options.CopyFrom(adjusted.rewrite_options)
                updated.graph_options.optimizer_options.CopyFrom(adjusted.optimizer_options)
                cached.config_proto_serialized = updated


@contextlib.contextmanager
def calls_configured(adjust: Callable[[bytes], bytes]) -> Iterator[None]:
    """This thread's calls of functions get what `adjust` makes of the serialized config."""
    options = context.context().function_call_options
    before = options.config_proto_serialized
    options._config_proto_serialized = before and adjust(before)
    try:
        yield
    finally:
        options._config_proto_serialized = before


@private_api("change the config of the whole process")
def before_start(action: Callable[[], None]) -> None:
    """Calls `action` once, just before the eager runtime starts."""
    start = context.Context.ensure_initialized

    def act_and_start(runtime: Any) -> None:
        context.Context.ensure_initialized = start
        action()
        start(runtime)

    context.Context.ensure_initialized = act_and_start


def is_default_mode() -> bool:
    """Whether the program executes eagerly outside its graphs. The runtime starts even if it does not."""
    return bool(context.default_execution_mode == context.EAGER_MODE)


def join(cluster: Any, job: str, index: int, leader: str, own_task: str) -> None:
    """Has the runtime, which must not have started, serve collective ops as this task of the cluster."""
    runtime = context.context()
    runtime.configure_collective_ops(leader, (), device_filters=(own_task,))
    runtime.enable_collective_ops(
        ServerDef(
            cluster=cluster.as_cluster_def(),
            default_session_config=runtime.config,
            job_name=job,
            task_index=index,
            protocol="grpc",
        )
    )


@private_api("watch eager ops")
def watch_ops(listener: Listener) -> Callable[[], None]:
    """Calls `listener(type, inputs, outputs, is_eager)` for this thread's ops; returns what stops that."""
    listeners, owner = _thread.listeners, threading.current_thread()
    # One callback serves all listeners, because a second would get the first one's result as outputs.
    if not _thread.remove_callback:
        _thread.remove_callback = _add_callback()
    listeners.append(listener)

    def stop() -> None:
        listeners.remove(listener)
        if not listeners and threading.current_thread() is owner and _thread.remove_callback:
            _thread.remove_callback(_callback)
            _thread.remove_callback = None

    return stop


def _add_callback() -> Callable[[Any], None]:
    if hasattr(op_callbacks, "add_op_callback"):
        op_callbacks.add_op_callback(_callback)
        return op_callbacks.remove_op_callback
    op_callbacks.op_callback(_callback).__enter__()
    return op_callbacks._state.callback_stack.remove


def _callback(
    op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
) -> None:
    for listener in _thread.listeners:
        listener(op_type.decode() if isinstance(op_type, bytes) else op_type, inputs, outputs, graph is None)
