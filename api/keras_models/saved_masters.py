"""Makes a file of an O2 model hold its float32 master weights, as a float32 model's file would.

While anything is saved or loaded, each 16-bit weight is a float32 one with its master's value.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from typing import Any, Iterator

import tensorflow as tf

from castwise.base.keras import keras_compat, saving, variables
from castwise.keras_models import half_weights
from castwise.scale import LossScaleOptimizer

_models: weakref.WeakSet[Any] = weakref.WeakSet()


def hand_to(model: Any, optimizer: Any) -> None:
    """Makes `optimizer` the owner of the model's master weights, if it can be and the model has any."""
    if not (half_weights.stored_dtype(model) and isinstance(optimizer, LossScaleOptimizer)):
        return
    holder = _holder(model)
    if holder not in (None, optimizer):
        trained = model.trainable_variables
        optimizer.set_master_weights(trained, holder.get_master_weights(trained))
    # As an attribute of its own, Keras would save it with the model.
    vars(model)["_castwise_masters"] = lambda: optimizer
    if optimizer.get_config()["master_weights"]:
        _models.add(model)
        saving.around_every_file(model, _in_float32)


def _holder(model: Any) -> Any:
    return vars(model).get("_castwise_masters", lambda: None)()


@contextlib.contextmanager
def _in_float32(loads: bool, arguments: list[Any]) -> Iterator[None]:
    halves = _halves_in_checkpoint(arguments) if loads else set()
    weights = {
        id(weight): (weight, _holder(model))
        for model in _models
        for weight in model.variables
        if variables.is_cast(weight) and tuple(weight.shape) not in halves
    }.values()
    if not loads:
        _check_signatures(arguments, [weight for weight, _ in weights])
    with contextlib.ExitStack() as stack:
        for weight, holder in weights:
            (master,) = holder.get_master_weights([weight])
            on_exit = functools.partial(_keep, holder, weight) if loads else None
            stack.enter_context(variables.widened(weight, master, on_exit))
        yield


def _keep(holder: Any, weight: Any, loaded: tf.Tensor) -> None:
    """A file with rounded weights may have brought their masters in the optimizer's state."""
    rounded = tf.cast(loaded, keras_compat.tf_variable(weight).dtype)
    weight.assign(rounded)
    (master,) = holder.get_master_weights([weight])
    was_rounded = tf.reduce_all(tf.cast(rounded, tf.float32) == loaded)
    holder.set_master_weights([weight], [tf.where(was_rounded, tf.cast(master, tf.float32), loaded)])


def _halves_in_checkpoint(arguments: list[Any]) -> set[tuple[int, ...]]:
    """The shapes of a checkpoint's 16-bit tensors, which only a variable of their type can read."""
    for path in (os.fspath(given) for given in arguments if isinstance(given, (str, os.PathLike))):
        if tf.io.gfile.exists(f"{path}.index"):
            reader = tf.train.load_checkpoint(path)
            shapes, types = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
            return {tuple(shapes[key]) for key in types if types[key] in (tf.float16, tf.bfloat16)}
    return set()


def _check_signatures(arguments: list[Any], weights: list[Any]) -> None:
    handles = {id(keras_compat.tf_variable(weight).handle) for weight in weights}
    for given in arguments:
        for function in given.values() if isinstance(given, dict) else [given]:
            if any(id(captured) in handles for captured in getattr(function, "captured_inputs", ())):
                raise ValueError(
                    "this concrete function was traced on 16-bit weights, and would be saved without their "
                    "float32 masters: pass a tf.function with an input_signature instead"
                )
