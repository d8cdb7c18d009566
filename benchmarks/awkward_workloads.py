"""Keras 3 models on which 16 bits may not pay, or whose gain depends on the real batch size."""

from __future__ import annotations

from typing import Any, Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from workloads import Workload, workload


class HeatResidual(keras.Model):
    """How far a small network of (x, t) is from solving the heat equation."""

    def __init__(self) -> None:
        super().__init__()
        self.field = keras.Sequential([*(layers.Dense(40, "tanh") for _ in range(4)), layers.Dense(1)])
        self.field.build((None, 2))
        self.built = True

    def call(self, points: Any) -> Any:
        with tf.GradientTape() as outer:
            outer.watch(points)
            with tf.GradientTape() as inner:
                inner.watch(points)
                heat = self.field(points)
            slopes = inner.gradient(heat, points)
            along_x = slopes[:, :1]
        return slopes[:, 1:] - outer.gradient(along_x, points)[:, :1]


def pinn() -> Workload:
    """A physics-informed net of four tanh layers of 40 units, with second derivatives; 2048 points."""
    points = np.random.default_rng(0).random((2048, 2), np.float32)
    return Workload(HeatResidual(), points, np.sin(np.pi * points[:, :1]) * np.exp(-points[:, 1:]))


def speech() -> Workload:
    """Two wide convolutions, as in DeepSpeech 2, and a dense layer, on spectrograms of 80x96; batch 2."""
    source = image = keras.Input((80, 96, 1))
    for window, strides in (((11, 41), (2, 2)), ((11, 21), (1, 2))):
        image = layers.Conv2D(32, window, strides, "same", use_bias=False)(image)
        image = layers.ReLU()(layers.BatchNormalization()(image))
    frames = layers.Dense(512, "relu")(layers.Reshape((40, -1))(image))
    return workload(source, layers.GlobalAveragePooling1D()(frames), batch_size=2)


def towers() -> Workload:
    """Two towers of an embedding and two layers, with the batch's other items as negatives; batch 1024."""
    source = keras.Input((2,), dtype="int32")
    ends = []
    for column in range(2):
        hidden = layers.Dense(256, "relu")(layers.Embedding(1000, 128)(source[:, column]))
        ends.append(layers.UnitNormalization()(layers.Dense(128)(hidden)))
    model = keras.Model(source, keras.ops.einsum("ik,jk->ij", *ends) / 0.05)
    return Workload(model, np.random.default_rng(0).integers(0, 1000, (1024, 2), np.int32), np.arange(1024))


BY_NAME: dict[str, Callable[[], Workload]] = {build.__name__: build for build in (pinn, speech, towers)}
