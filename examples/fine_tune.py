"""Fine-tunes a float32 model with 16-bit weights under a memory limit, and exports it (TensorFlow 2).

The model is first trained on upright images, and then tuned for images that lie on their side.
"""

from __future__ import annotations

import idx_data
import numpy as np
import tensorflow as tf
from absl import app, flags

import castwise

keras = tf.keras


def network() -> keras.Model:
    layers = keras.layers
    body = [layers.Conv2D(32, 3, strides=2, activation="relu"), layers.Flatten(), layers.LayerNormalization()]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Dense(10)])


def upright(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 28, 28, 1) / np.float32(255)


def sideways(images: np.ndarray) -> np.ndarray:
    return np.rot90(upright(images), axes=(1, 2))


def accuracy(model: keras.Model, data: idx_data.Data) -> float:
    guesses = model.predict(sideways(data.test_images), verbose=0).argmax(axis=1)
    return float(np.mean(guesses == data.test_labels))


def megabytes(model: keras.Model) -> float:
    return sum(weight.nbytes for weight in model.get_weights()) / 1e6


def run(folder: str | None, epochs: int, memory_limit: str) -> None:
    try:
        data = idx_data.load(folder)
    except idx_data.DataError as error:
        raise app.UsageError(str(error)) from None
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    schedule = {"batch_size": 200, "epochs": epochs, "verbose": 2}

    model = network()
    model.compile(keras.optimizers.Adam(), loss)
    model.fit(upright(data.train_images), data.train_labels, **schedule)
    print(f"pretrained: accuracy {accuracy(model, data):.3f}, weights {megabytes(model):.2f} MB")

    # The weights become float16. A new optimizer keeps their float32 values, and adds the updates to those.
    model, optimizer = castwise.initialize(
        model,
        keras.optimizers.Adam(),
        opt_level="O2",
        loss_scale=1024,
        memory_limit=memory_limit,
    )
    model.compile(optimizer, loss)
    model.fit(sideways(data.train_images), data.train_labels, **schedule)
    print(f"fine-tuned: accuracy {accuracy(model, data):.3f}, weights {megabytes(model):.2f} MB")

    exported = network()
    exported.set_weights(optimizer.get_master_weights(model.weights))
    print(f"exported: accuracy {accuracy(exported, data):.3f}, weights {megabytes(exported):.2f} MB")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "a folder with MNIST or Fashion-MNIST IDX files; by default, a subset")
    flags.DEFINE_integer("epochs", 3, "passes over the data", lower_bound=1)
    flags.DEFINE_string("memory-limit", "10MB", "for a step of fine-tuning")
    app.run(lambda _: run(flags.FLAGS.data, flags.FLAGS.epochs, flags.FLAGS["memory-limit"].value))
