"""Trains an ordinary float32 Keras model in mixed precision with `fit` (TensorFlow 2)."""

from __future__ import annotations

import idx_data
import numpy as np
import tensorflow as tf
from absl import app, flags

import castwise

keras = tf.keras


def convolutional_network() -> keras.Model:
    layers = [keras.Input((784,)), keras.layers.Reshape((28, 28, 1))]
    for filters in (16, 32):
        layers += [
            keras.layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
        ]
    head = [keras.layers.Flatten(), keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)]
    return keras.Sequential(layers + head)


def train(data: idx_data.Data, precision_mode: str, epochs: int, verbose: int = 2) -> float:
    """Returns the accuracy on the test images."""
    steps = epochs * -(-len(data.train_labels) // 128)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, steps))

    # The one line. For float16 it also wraps the optimizer in a LossScaleOptimizer.
    model, optimizer = castwise.initialize(convolutional_network(), optimizer, precision_mode)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])
    callbacks = [castwise.LossScaleLogger()] if isinstance(optimizer, castwise.LossScaleOptimizer) else []
    images, test_images = data.train_images / np.float32(255), data.test_images / np.float32(255)
    model.fit(images, data.train_labels, batch_size=128, epochs=epochs, callbacks=callbacks, verbose=verbose)
    return model.evaluate(test_images, data.test_labels, batch_size=500, verbose=0)[1]


def main(_: object) -> None:
    accuracy = train(idx_data.load(flags.FLAGS.data), flags.FLAGS["precision-mode"].value, flags.FLAGS.epochs)
    print(f"test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "a folder with MNIST or Fashion-MNIST IDX files; by default, a subset")
    flags.DEFINE_string("precision-mode", "allow_mix_precision", "castwise's mode")
    flags.DEFINE_integer("epochs", 3, "passes over the data", lower_bound=1)
    app.run(main)
