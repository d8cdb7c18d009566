"""Stores a built Keras model's trainable weights in 16 bits, in place.

The layers still read them as float32, so the pass plans the model as it would any other, and its matrix
ops take the stored values with no cast. The model's config does not change.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from castwise.base import notices
from castwise.base.keras import keras_model, variables
from castwise.graph_rewrite.graph import precision


def stored_dtype(model: Any) -> str | None:
    """The type that `cast` has given the model's weights, if it has."""
    return vars(model).get("_castwise_weights")


def cast(model: Any, dtype: str, norms: bool) -> None:
    """Stores the model's weights in 16 bits. Normalisation layers are cast only if `norms`."""
    trainable = {id(variable) for variable in model.trainable_variables}
    layers = [layer for layer in keras_model.layers_of(model) if _is_float32(layer)]
    chosen = {
        id(variable): variable
        for layer in layers
        if norms or not _normalises(layer)
        for variable in variables.of_layer(layer)
        if id(variable) in trainable and tf.as_dtype(variable.dtype) == tf.float32 and _fits(variable, dtype)
    }
    readers = [layer for layer in layers if any(id(weight) in chosen for weight in variables.of_layer(layer))]
    variables.store_as(dtype, model, chosen.values(), readers)
    vars(model)["_castwise_weights"] = dtype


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
