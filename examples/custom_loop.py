"""A GradientTape loop in float16, with dynamic loss scaling (TensorFlow 2)."""

from __future__ import annotations

import idx_data
import numpy as np
import tensorflow as tf
from absl import app, flags

import castwise


def main(_: object) -> None:
    data = idx_data.load()
    batches = tf.data.Dataset.from_tensor_slices(
        (data.train_images / np.float32(255), data.train_labels.astype(np.int32))
    ).batch(100)
    model = tf.keras.Sequential(
        [tf.keras.Input((784,)), tf.keras.layers.Dense(256, activation="relu"), tf.keras.layers.Dense(10)]
    )
    optimizer = castwise.LossScaleOptimizer(tf.keras.optimizers.Adam())

    @castwise.function(precision_mode="allow_mix_precision", jit_compile=flags.FLAGS["jit-compile"].value)
    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images)))
            scaled_loss = optimizer.get_scaled_loss(loss)
        gradients = optimizer.get_unscaled_gradients(tape.gradient(scaled_loss, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return loss

    for epoch in range(1, flags.FLAGS.epochs + 1):
        loss = np.mean([step(images, labels) for images, labels in batches])
        scale, skipped = float(optimizer.loss_scale), int(optimizer.skipped_steps)
        print(f"epoch {epoch}: loss {loss:.4f}, scale {scale:.0f}, {skipped} steps skipped")
    predictions = np.argmax(model(data.test_images / np.float32(255)), axis=1)
    print(f"test accuracy {np.mean(predictions == data.test_labels):.4f}")


if __name__ == "__main__":
    flags.DEFINE_integer("epochs", 3, "passes over the data", lower_bound=1)
    flags.DEFINE_bool("jit-compile", False, "compile the step with XLA")
    app.run(main)
