"""Changes the type of a built model's variables in place, which no Keras offers."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable, Iterable

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.base.tf import private_api


def of_layer(layer: Any) -> list[Any]:
    return list(vars(layer).get("_trainable_variables") or vars(layer).get("_trainable_weights", ()))


@private_api("store a model's weights in 16 bits")
def store_as(dtype: str, model: Any, variables: Iterable[Any], readers: Iterable[Any]) -> None:
    """The layers in `readers` go on reading them as float32."""
    keras = keras_compat.library_of(model)
    is_keras_3 = keras_compat.is_keras_3(keras)
    with model.distribute_strategy.scope():
        for variable in variables:
            (_cast_keras_3 if is_keras_3 else _cast_keras_2)(keras, variable, dtype)
    for layer in readers:
        (_widen_keras_3 if is_keras_3 else _widen_keras_2)(keras, layer)


def _private(keras: Any, module: str) -> Any:
    # The sources moved to `src` in 2.13.
    package, *inner = keras.Model.__module__.split(".")
    return importlib.import_module(f"{package}{'.src' * (inner[0] == 'src')}.{module}")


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
    """A layer's call reads such variables in its own type already, but its regularisers do not."""
    widening = _private(keras, "mixed_precision.autocast_variable").enable_auto_cast_variables

    def in_float32(loss: Callable[[], Any]) -> Any:
        with widening(tf.float32):
            return loss()

    for index, tagged in enumerate(layer._callable_losses):
        layer._callable_losses[index] = functools.partial(
            tagged.func, functools.partial(in_float32, *tagged.args)
        )
