"""Intercepts eager ops before they run, and records others on the tapes in their place."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import threading
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import backprop, context, tape

from castwise.base.tf import TF1, eager_context, eager_ops, internals, patches

try:
    from tensorflow.python.eager import record as recording
except ImportError:
    recording = tape

# Where the op's type stands among the arguments of the fast path, and where its inputs begin.
_OP, _INPUTS = (2, 5) if TF1 else (1, 3)
_TAKES_SCOPE = "forward_pass_name_scope" in inspect.signature(backprop._gradient_function).parameters
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
unrecorded, is_recorded = recording.stop_recording, recording.could_possibly_record


class _Thread(threading.local):
    backward_passes = 0


_thread = _Thread()


class Call(NamedTuple):
    """An op that is about to run."""

    fast_path: Callable[..., Any]
    head: tuple[Any, ...]
    inputs: Sequence[Any]
    # Each attribute's name, followed by its value. Types are left out.
    attributes: tuple[Any, ...]

    @property
    def op(self) -> str:
        return str(self.head[_OP])

    @property
    def path(self) -> str:
        """The name that it would have in a graph, but for a number."""
        return f"{context.context().scope_name or ''}{(self.head[_OP + 1] or self.op).rstrip('/')}"

    @property
    def device(self) -> str:
        return eager_context.device()

    @property
    def settings(self) -> tuple[Any, ...]:
        """The attributes in a form that can be hashed."""
        return tuple(tuple(value) if isinstance(value, list) else value for value in self.attributes)

    def flat_inputs(self) -> list[Any]:
        """It does not look into a list that stands for one tensor."""
        pairs = zip(self.inputs, _inputs(self.op))
        return [item for value, arg in pairs for item in (value if _is_list(arg) else [value])]

    def run(self) -> Any:
        return self.fast_path(*self.head, *self.inputs, *self.attributes)

    def converted(self) -> Call:
        """With its variables read, and its arrays as tensors of the type that the op would give them."""
        tensors = (x for x in self.flat_inputs() if tf.is_tensor(x) and x.dtype.is_floating)
        floats = next((x.dtype for x in tensors), None)

        def convert(value: Any, arg: Any) -> Any:
            hint = floats if arg.type_attr == "T" else arg.type or None
            return tf.compat.v2.convert_to_tensor(value, dtype_hint=hint)

        return self._with(convert)

    def mapped(self, change: Callable[[Any], Any]) -> Call:
        return self._with(lambda value, _: change(value))

    def _with(self, change: Callable[[Any, Any], Any]) -> Call:
        inputs = [
            [change(item, arg) for item in value] if _is_list(arg) else change(value, arg)
            for value, arg in zip(self.inputs, _inputs(self.op))
        ]
        return self._replace(inputs=inputs)


def _is_list(argument: Any) -> bool:
    return bool(argument.number_attr or argument.type_list_attr)


@functools.lru_cache(maxsize=None)
def _inputs(op: str) -> list[Any]:
    return list(getattr(internals.op_def(op), "input_arg", ()))


@contextlib.contextmanager
def intercepted(wants: Callable[[str], bool], handler: Callable[[Call], Any]) -> Iterator[None]:
    """Meanwhile `handler` runs the ops of any thread whose type it `wants`."""
    patches.install(patches.TAPE_BACKWARD_PASS, _counted)
    stop = eager_context.wrap_fast_path(_interceptor(wants, handler))
    try:
        yield
    finally:
        stop()


@functools.lru_cache(maxsize=None)
def _interceptor(wants: Callable[[str], bool], handler: Callable[[Call], Any]) -> Callable[..., Any]:
    def intercept(fast_path: Callable[..., Any], *arguments: Any) -> Any:
        if not wants(arguments[_OP]):
            return fast_path(*arguments)
        end = _INPUTS + len(_inputs(arguments[_OP]))
        return handler(Call(fast_path, arguments[:_INPUTS], arguments[_INPUTS:end], arguments[end:]))

    return intercept


def _counted(backward_pass: Callable[..., Any]) -> Callable[..., Any]:
    def counted(*args: Any, **kwargs: Any) -> Any:
        _thread.backward_passes += 1
        try:
            return backward_pass(*args, **kwargs)
        finally:
            _thread.backward_passes -= 1

    return counted


def in_backward_pass() -> bool:
    return bool(_thread.backward_passes)


def record(call: Call, result: tf.Tensor, backward: Callable[[Any], Any]) -> None:
    """Tells the tapes that `result` came from the call's inputs, whose gradients `backward` gives."""
    recording.record_operation(call.op, [result], call.flat_inputs(), backward)


def standing_for(value: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """A tensor with the elements of `other`, whose gradient goes to `value`."""
    with unrecorded():
        result = eager_ops.call("Identity", other, T=eager_ops.type_of(other))
    recording.record_operation("Identity", [result], [value], lambda gradient: [gradient])
    return result


def gradients(call: Call, gradient: tf.Tensor) -> list[Any]:
    """Those that TensorFlow defines for the op, which must not need its result."""
    inputs = call.flat_inputs()
    attributes = (*call.attributes, "T", tf.float32.as_datatype_enum)
    arguments = (call.op, attributes, len(inputs), inputs, None, [gradient], None, *[""] * _TAKES_SCOPE)
    return list(backprop._gradient_function(*arguments))


def node_def(op: str, settings: tuple[Any, ...], inputs: int) -> NodeDef:
    """That of the op in float32."""
    node, given = NodeDef(op=op), dict(zip(settings[::2], settings[1::2]))
    for attr in getattr(internals.op_def(op), "attr", ()):
        value = tf.float32 if attr.type == "type" else inputs if attr.name == "N" else given.get(attr.name)
        if value is None:
            continue
        field = {"type": "type", "int": "i", "bool": "b", "string": "s", "list(int)": "list"}[attr.type]
        plain = {"type": lambda x: x.as_datatype_enum, "s": tf.compat.as_bytes}.get(field, lambda x: x)(value)
        node.attr[attr.name].CopyFrom(
            AttrValue(**{field: AttrValue.ListValue(i=value) if field == "list" else plain})
        )
    return node


def address_of(tensor: tf.Tensor) -> int | None:
    """That of its buffer. None on a release that does not tell."""
    dlpack = getattr(tf.experimental, "dlpack", None)
    if dlpack is None:
        return None
    capsule = dlpack.to_dlpack(tensor)
    return _capsule_pointer(capsule, b"dltensor")[0]
