"""A Keras model whose numbers show which of its products ran in 16 bits."""

import numpy as np
import pytest
import tensorflow as tf

from support import TF1

# Both 16-bit types round this to 1.
ALMOST_ONE = np.float32(1 + 2**-12)
X = np.full((4, 1), ALMOST_ONE)
MODE = "allow_mix_precision_bf16"


def kerases():
    """The Keras versions that this environment has, as pytest parameters."""
    found = [pytest.param(tf.keras, id="tf.keras")]
    if not TF1 and getattr(tf.keras, "__version__", "2").startswith("3"):
        import tf_keras

        found.append(pytest.param(tf_keras, id="tf_keras"))
    return found


def sum_of_outputs(_, outputs):
    return tf.reduce_mean(outputs, axis=-1)


def model(keras, base=None):
    """Multiplies by a weight of 1. Under `sum_of_outputs`, the weight's gradient is the input."""
    inputs = keras.Input((1,))
    outputs = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")(inputs)
    return (base or keras.Model)(inputs, outputs)


def precision_of(value):
    return {1.0: "lowered", float(ALMOST_ONE): "float32"}[float(np.ravel(value)[0])]


def precision_of_update(trained, steps=1):
    """For a model that took `steps` steps of SGD with a learning rate of 1."""
    return precision_of((1 - trained.get_weights()[0]) / steps)
