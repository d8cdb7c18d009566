"""Changes the type of a built model's variables in place, which no Keras offers."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any, Callable, Iterable, Iterator

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

from castwise.base.keras import keras_compat, keras_model
from castwise.base.tf import private_api


def of_layer(layer: Any) -> list[Any]:
    return list(vars(layer).get("_trainable_variables") or vars(layer).get("_trainable_weights", ()))


@private_api("store a model's weights in 16 bits")
def store_as(dtype: str, model: Any, variables: Iterable[Any], readers: Iterable[Any]) -> None:
    """Casts the variables in place. The layers in `readers` go on reading them as float32."""
    keras = keras_compat.library_of(model)
    is_keras_3 = keras_compat.is_keras_3(keras)
    with model.distribute_strategy.scope():
        for variable in variables:
            (_cast_keras_3 if is_keras_3 else _cast_keras_2)(keras, variable, dtype)
            vars(variable)["_castwise_wide"] = {}
    for layer in readers:
        (_widen_keras_3 if is_keras_3 else _widen_keras_2)(keras, layer)


def is_cast(variable: Any) -> bool:
    return "_castwise_wide" in vars(variable)


@contextlib.contextmanager
def widened(variable: Any, value: tf.Tensor, on_exit: Callable[[tf.Tensor], None] | None) -> Iterator[None]:
    """Temporarily makes a cast variable float32, starting at `value`. `on_exit` gets its last value."""
    plain = keras_compat.tf_variable(variable)
    plain = vars(plain).get("_variable", plain)
    # The same storage serves every time, because a function that was traced for one export serves the next.
    storage, value = vars(variable)["_castwise_wide"], tf.cast(value, tf.float32)
    with contextlib.ExitStack() as stack:
        if isinstance(vars(variable).get("_dtype"), str):
            stack.enter_context(keras_model.replaced(variable, "_dtype", "float32"))
        for index, copy in enumerate(getattr(plain, "_values", [plain])):
            if index not in storage:
                with tf.init_scope(), tf.device(copy.device):
                    storage[index] = resource_variable_ops.ResourceVariable(
                        tf.zeros(copy.shape), trainable=False
                    )
            handle = storage[index].handle
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            if tf.executing_eagerly():
                stack.callback(tf.raw_ops.AssignVariableOp, resource=handle, value=tf.zeros([0]))
            stack.enter_context(keras_model.replaced(copy, "_handle", handle))
            stack.enter_context(keras_model.replaced(copy, "_dtype", tf.float32))
        del value
        yield
        last = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
    if on_exit:
        on_exit(last)


def _private(keras: Any, module: str) -> Any:
    return importlib.import_module(f"{keras_compat.private_package(keras)}.{module}")


def _cast_keras_3(keras: Any, variable: Any, dtype: str) -> None:
    value = tf.cast(variable.numpy(), dtype)
    variable._dtype, variable._autocast = dtype, True
    variable._initialize(value)
    if variable.regularizer is not None:
        variable._regularizer = functools.partial(_in_float32, variable.regularizer)


def _in_float32(regularizer: Callable[[tf.Tensor], tf.Tensor], variable: Any) -> tf.Tensor:
    return regularizer(tf.cast(variable, tf.float32))


def _widen_keras_3(keras: Any, layer: Any) -> None:
    # An embedding casts the rows that it has looked up, not the whole table.
    if type(layer) is keras.layers.Embedding:
        return
    scope, call = _private(keras, "backend.common").AutocastScope, layer.call

    @functools.wraps(call)
    def widening_call(*args: Any, **kwargs: Any) -> Any:
        with scope("float32"):
            return call(*args, **kwargs)

    vars(layer)["call"] = widening_call


def _cast_keras_2(keras: Any, variable: Any, dtype: str) -> None:
    narrow = tf.Variable(
        tf.cast(variable, dtype),
        name=variable.name.rpartition(":")[0],
        constraint=variable.constraint,
        synchronization=variable.synchronization,
        aggregation=variable.aggregation,
    )
    wrapped = _private(keras, "mixed_precision.autocast_variable").create_autocast_variable(narrow)
    # Attributes, lists and regularisers' closures all refer to this very object, so it becomes the new one.
    variable.__class__, variable.__dict__ = type(wrapped), vars(wrapped)


def _widen_keras_2(keras: Any, layer: Any) -> None:
    """Makes a layer's regularisers read its cast variables as float32, as its call does already."""
    widening = _private(keras, "mixed_precision.autocast_variable").enable_auto_cast_variables

    def in_float32(loss: Callable[[], Any]) -> Any:
        with widening(tf.float32):
            return loss()

    for index, tagged in enumerate(layer._callable_losses):
        layer._callable_losses[index] = functools.partial(
            tagged.func, functools.partial(in_float32, *tagged.args)
        )
