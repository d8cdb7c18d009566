"""Stores a built Keras model's trainable weights in 16 bits, in place.

The layers still read them as float32, so the pass plans the model as it would any other, and its matrix
ops take the stored values with no cast. The model's config does not change.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from castwise.base import notices
from castwise.base.keras import keras_compat
from castwise.graph_rewrite.graph import precision


def stored_dtype(model: Any) -> str | None:
    """The type that `cast` has given the model's weights, if it has."""
    return vars(model).get("_castwise_weights")


def cast(model: Any, dtype: str, norms: bool) -> None:
    """Normalisation layers are cast only if `norms`."""
    trainable = {id(variable) for variable in model.trainable_variables}
    layers = [layer for layer in model._flatten_layers() if _is_float32(layer)]
    chosen = {
        id(variable): variable
        for layer in layers
        if norms or not _normalises(layer)
        for variable in _own_weights(layer)
        if id(variable) in trainable and tf.as_dtype(variable.dtype) == tf.float32 and _fits(variable, dtype)
    }
    keras = _keras_of(model)
    is_keras_3 = keras_compat.is_keras_3(keras)
    with model.distribute_strategy.scope():
        for variable in chosen.values():
            (_cast_keras_3 if is_keras_3 else _cast_keras_2)(keras, variable, dtype)
    for layer in layers:
        if any(id(variable) in chosen for variable in _own_weights(layer)):
            (_widen_keras_3 if is_keras_3 else _widen_keras_2)(keras, layer)
    vars(model)["_castwise_weights"] = dtype


def _keras_of(model: Any) -> Any:
    return next(keras for keras in keras_compat.loaded() if isinstance(model, keras.Model))


def _own_weights(layer: Any) -> list[Any]:
    return list(vars(layer).get("_trainable_variables") or vars(layer).get("_trainable_weights", ()))


def _is_float32(layer: Any) -> bool:
    return bool(layer.compute_dtype == "float32")


def _normalises(layer: Any) -> bool:
    return any("Norm" in kind.__name__ for kind in type(layer).__mro__)


def _fits(variable: Any, dtype: str) -> bool:
    largest = np.abs(variable.numpy()).max(initial=0)
    if largest > precision.LARGEST[dtype]:
        name = getattr(variable, "path", variable.name)
        notices.warn(f"{name} stays in float32: it reaches {largest:.3g}, which {dtype} cannot hold")
    return bool(largest <= precision.LARGEST[dtype])


def _private(keras: Any, module: str) -> Any:
    return importlib.import_module(f"{keras.__name__.split('.')[0]}.src.{module}")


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
