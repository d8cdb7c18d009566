"""TensorFlow's private, process-wide eager context: its config and its op callbacks."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import types
import weakref
from typing import Any, Callable, ClassVar, Iterator

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.tensorflow_server_pb2 import ServerDef
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from castwise.base.tf import patches, private_api

Listener = Callable[[str, Any, Any, bool], None]


def config() -> ConfigProto:
    """The process's ConfigProto, with the user's `tf.config` settings applied."""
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
        """The user's own options, so that saving and restoring them does not keep castwise's switches."""
        unadjusted = types.SimpleNamespace(config=super().config)
        return dict(context.Context.get_optimizer_experimental_options(unadjusted))


@private_api("change the config of the whole process")
def adjust_config(adjust: Callable[[ConfigProto], ConfigProto] | None) -> None:
    """Sets the hook that edits the config of every thread's tf.functions, and of sessions without one."""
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
    """Temporarily passes the serialized config of this thread's function calls through `adjust`."""
    options = context.context().function_call_options
    before = options.config_proto_serialized
    options._config_proto_serialized = before and adjust(before)
    try:
        yield
    finally:
        options._config_proto_serialized = before


def before_start(action: Callable[[], None]) -> None:
    """Calls `action` once, just before the eager runtime starts."""

    def preceded(start: Callable[[Any], None]) -> Callable[[Any], None]:
        def act_and_start(runtime: Any) -> None:
            undo()
            action()
            start(runtime)

        return act_and_start

    undo = patches.install(patches.RUNTIME_START, preceded)


def is_default_mode() -> bool:
    """Whether the program executes eagerly outside its graphs. The runtime starts even if it does not."""
    return bool(context.default_execution_mode == context.EAGER_MODE)


def join(cluster: Any, job: str, index: int, leader: str, own_task: str) -> None:
    """Joins the cluster for collective ops, as this task. The eager runtime must not have started."""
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


def watch_ops(listener: Listener) -> Callable[[], None]:
    """Calls `listener(type, inputs, outputs, is_eager)` for this thread's ops; returns what stops that."""
    owner = threading.current_thread()
    return _callback().add(lambda *event: listener(*event) if threading.current_thread() is owner else None)


class Watch:
    """Calls `listener(type, inputs, outputs)` after eager ops, for as long as a result of `hold` is alive."""

    def __init__(self, listener: Callable[[str, Any, Any], None]) -> None:
        self._listener = listener
        self._hold: Callable[[], Any] = lambda: None
        self._thread = threading.local()

    @property
    def is_held(self) -> bool:
        return self._hold() is not None

    @property
    def is_paused(self) -> bool:
        return getattr(self._thread, "is_paused", False)

    def hold(self) -> object:
        """Starts watching this thread, and the replicas that it starts, until the result is collected."""
        hold, callback = self._hold() or _Hold(), _callback()
        self._hold = weakref.ref(hold)
        if callback not in hold.callbacks:
            hold.callbacks.add(callback)
            weakref.finalize(hold, callback.add(self._notify)).atexit = False
        return hold

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._thread.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self._thread.is_paused = before

    def _notify(self, op_type: str, inputs: Any, outputs: Any, is_eager: bool) -> None:
        if is_eager and not self.is_paused:
            self._listener(op_type, inputs, outputs or ())


class _Hold:
    """While it lives, variables are read in Python. The C++ fast path hides its own reads from callbacks."""

    def __init__(self) -> None:
        self.callbacks: set[_Callback] = set()
        weakref.finalize(self, wrap_fast_path(_reading_first)).atexit = False


class _FastPath:
    """Its wrappers come and go in any order, and from finalizers. Without any, it is TensorFlow's own."""

    lock = threading.RLock()
    wrappers: ClassVar[list[Callable[..., Any]]] = []
    distinct: tuple[Callable[..., Any], ...] = ()
    undo: ClassVar[list[Callable[[], None]]] = []

    @classmethod
    def change(cls, change: Callable[[Any], None], wrapper: Callable[..., Any]) -> None:
        with cls.lock:
            change(wrapper)
            cls.distinct = tuple(dict.fromkeys(cls.wrappers))
            if cls.wrappers and not cls.undo:
                cls.undo.append(patches.install(patches.EAGER_FAST_PATH, _wrapped))
            elif cls.undo and not cls.wrappers:
                cls.undo.pop()()


def wrap_fast_path(wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Has `wrapper(fast_path, *arguments)` run every eager op, in all threads. Returns what ends that."""
    _FastPath.change(_FastPath.wrappers.append, wrapper)
    return lambda: _FastPath.change(_FastPath.wrappers.remove, wrapper)


def _wrapped(fast_path: Callable[..., Any]) -> Callable[..., Any]:
    @functools.lru_cache(maxsize=None)
    def chained(wrappers: tuple[Callable[..., Any], ...]) -> Callable[..., Any]:
        return functools.reduce(lambda inner, wrapper: functools.partial(wrapper, inner), wrappers, fast_path)

    return lambda *arguments: chained(_FastPath.distinct)(*arguments)


def _reading_first(fast_path: Callable[..., Any], *arguments: Any) -> Any:
    return fast_path(*map(_read, arguments))


def _read(argument: Any) -> Any:
    if type(argument) in (list, tuple) and any(isinstance(item, BaseResourceVariable) for item in argument):
        return [_read(item) for item in argument]
    return tf.convert_to_tensor(argument) if isinstance(argument, BaseResourceVariable) else argument


class _Callback:
    """The one op callback for all listeners. A second would get the first one's result as its outputs."""

    installed: ClassVar[weakref.WeakSet[_Callback]] = weakref.WeakSet()

    def __init__(self, registries: list[list[Any]]) -> None:
        # TensorFlow's own switch, which `add_op_callback` sets too.
        execute.execute = execute.execute_with_callbacks
        self._registries = registries
        self._listeners: list[Listener] = []
        for registry in registries:
            registry.append(self)
        self.installed.add(self)

    def __call__(
        self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        for listener in tuple(self._listeners):
            listener(tf.compat.as_str(op_type), inputs, outputs, graph is None)

    def add(self, listener: Listener) -> Callable[[], None]:
        """Adds a listener. Returns what removes it, in any thread, and with the last one the callback."""
        self._listeners.append(listener)
        return lambda: self._remove(listener)

    def _remove(self, listener: Listener) -> None:
        self._listeners.remove(listener)
        if self._listeners:
            return
        for registry in self._registries:
            registry[:] = [callback for callback in registry if callback is not self]
        self.installed.discard(self)
        if not self.installed and not self._registries[0]:
            execute.execute = execute.quick_execute


@private_api("watch eager ops")
def _callback() -> _Callback:
    """This thread's op callback. From TensorFlow 2 on, the threads of replicas share their caller's."""
    runtime = context.context()
    if hasattr(runtime, "op_callbacks"):
        registries = [runtime.op_callbacks]
    else:
        state = vars(op_callbacks._state)
        state.setdefault("invoking_callbacks", False)
        registries = [runtime.post_execution_callbacks, state.setdefault("callback_stack", [])]
    found = (callback for callback in registries[0] if isinstance(callback, _Callback))
    return next(found, None) or _Callback(registries)
