"""Runs single ops eagerly, unseen by tapes and op callbacks, and makes the resources that a trial needs."""

from __future__ import annotations

import functools
import hashlib
from typing import Any, ContextManager, Sequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context, execute

from castwise.base.tf import TF1, internals

Attributes = Sequence[Any]
_FIELDS = {"type": "type", "int": "i", "float": "f", "bool": "b", "string": "s", "shape": "shape"}


def eagerly() -> ContextManager[Any]:
    """Executes eagerly, even in a program of sessions."""
    return context.eager_mode()


def has_started() -> bool:
    return context.context()._context_handle is not None


def attributes(node: NodeDef) -> Attributes:
    """The node's attributes as `run` takes them. It must have none that holds a tensor or a function."""
    found: list[Any] = []
    for attr in getattr(internals.op_def(node.op), "attr", ()):
        if attr.name in node.attr:
            found += [attr.name, _value(node.attr[attr.name], attr.type)]
    return tuple(found)


def _value(attr: AttrValue, kind: str) -> Any:
    def item(value: Any) -> Any:
        return tf.TensorShape(value) if "shape" in kind else value

    if kind.startswith("list("):
        return [item(value) for value in getattr(attr.list, _FIELDS[kind[5:-1]])]
    return item(getattr(attr, _FIELDS[kind]))


def run(op: str, inputs: Sequence[Any], attrs: Attributes, results: int = 1) -> list[Any]:
    return execute.quick_execute(op.encode(), results, list(inputs), tuple(attrs), context.context()) or []


def call(op: str, *inputs: Any, **attrs: Any) -> Any:
    """The result of an op that has one."""
    return run(op, inputs, _flat(attrs))[0]


def _flat(attrs: dict[str, Any]) -> Attributes:
    return [part for pair in attrs.items() for part in pair]


def type_of(tensor: Any) -> int:
    return int(tensor._datatype_enum())


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor._shape_tuple())


def cast(tensor: Any, dtype: int) -> Any:
    return call("Cast", tensor, SrcT=type_of(tensor), DstT=dtype)


def variable(value: Any) -> Any:
    """The handle of a new variable, which shares the value's memory until it is written."""
    dtype, name = type_of(value), (getattr(context, "anonymous_name", None) or context.shared_name)()
    handle = call("VarHandleOp", dtype=dtype, shape=tf.TensorShape(None), shared_name=name)
    run("AssignVariableOp", [handle, value], ("dtype", dtype), 0)
    return handle


def destroy(handle: Any) -> None:
    run("DestroyResourceOp", [handle], ("ignore_lookup_error", True), 0)


class Replay:
    """An iterator that gives an element which was taken from another, and then optionally that one's rest."""

    def __init__(self, element: Sequence[Any], shapes: Sequence[Any], rest: Any = None) -> None:
        types = list(map(type_of, element))
        spec = {"output_types": types, "output_shapes": list(shapes)}
        dataset = call("TensorDataset", *element, Toutput_types=types, output_shapes=list(shapes))
        if rest is not None:
            one = call("TensorDataset", tf.constant(0), Toutput_types=[tf.int32], output_shapes=[[]])
            endless = call(
                "RepeatDataset", one, tf.constant(-1, tf.int64), output_types=[tf.int32], output_shapes=[[]]
            )
            # Without `preserve_cardinality`, the function's OutOfRange ends the dataset.
            function = _next_of(tuple(types))
            later = call("MapDataset", endless, rest, f=function, Targuments=[tf.resource], **spec)
            dataset = call("ConcatenateDataset", dataset, later, **spec)
        if not TF1:
            dataset = call("OptionsDataset", dataset, serialized_options=_without_reading_ahead(), **spec)
        self.handle, self._deleter = run("AnonymousIteratorV2", [], _flat(spec), 2)
        run("MakeIterator", [dataset, self.handle], (), 0)

    def close(self) -> None:
        run("DeleteIterator", [self.handle, self._deleter], (), 0)


def _without_reading_ahead() -> bytes:
    """By default TensorFlow adds a prefetch, which would take elements that nobody gets."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    if hasattr(options, "autotune"):
        options.autotune.enabled = False
    else:
        options.experimental_optimization.autotune = False
    return bytes(options._to_proto().SerializeToString())


@functools.lru_cache(maxsize=None)
def _next_of(types: tuple[int, ...]) -> str:
    """The name of a function that takes a number and an iterator, and gives that one's next element."""
    function = FunctionDef()
    signature = function.signature
    signature.name = f"castwise_next_{hashlib.sha256(repr(types).encode()).hexdigest()[:8]}"
    signature.is_stateful = True
    signature.input_arg.add(name="unused", type=tf.int32.as_datatype_enum)
    signature.input_arg.add(name="iterator", type=tf.resource.as_datatype_enum)
    node = function.node_def.add(name="next", op="IteratorGetNext", input=["iterator"])
    node.attr["output_types"].list.type.extend(types)
    for index, dtype in enumerate(types):
        node.attr["output_shapes"].list.shape.add(unknown_rank=True)
        signature.output_arg.add(name=f"component_{index}", type=dtype)
        function.ret[f"component_{index}"] = f"next:components:{index}"
    context.context().add_function_def(function)
    return str(signature.name)
