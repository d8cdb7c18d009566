"""A GradientTape loop in float16, with dynamic loss scaling (TensorFlow 2)."""

from __future__ import annotations

import argparse

import idx_data
import numpy as np
import tensorflow as tf

import castwise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--jit-compile", action="store_true", help="compile the step with XLA")
    arguments = parser.parse_args()

    data = idx_data.load()
    batches = tf.data.Dataset.from_tensor_slices(
        (data.train_images / np.float32(255), data.train_labels.astype(np.int32))
    ).batch(100)
    model = tf.keras.Sequential(
        [tf.keras.Input((784,)), tf.keras.layers.Dense(256, activation="relu"), tf.keras.layers.Dense(10)]
    )
    optimizer = castwise.LossScaleOptimizer(tf.keras.optimizers.Adam())

    @castwise.function(precision_mode="allow_mix_precision", jit_compile=arguments.jit_compile)
    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images)))
            scaled_loss = optimizer.get_scaled_loss(loss)
        gradients = optimizer.get_unscaled_gradients(tape.gradient(scaled_loss, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return loss

    for epoch in range(1, arguments.epochs + 1):
        loss = np.mean([step(images, labels) for images, labels in batches])
        scale, skipped = float(optimizer.loss_scale), int(optimizer.skipped_steps)
        print(f"epoch {epoch}: loss {loss:.4f}, scale {scale:.0f}, {skipped} steps skipped")
    predictions = np.argmax(model(data.test_images / np.float32(255)), axis=1)
    print(f"test accuracy {np.mean(predictions == data.test_labels):.4f}")


if __name__ == "__main__":
    main()
