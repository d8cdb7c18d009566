"""Keras 3 classifiers that are wide enough to fill a large GPU, and shallow enough to compile quickly."""

from __future__ import annotations

from typing import Any, Callable

import keras
from keras import layers
from workloads import Workload, dense_stack, workload


def _normed(convolution: Any, image: Any, activation: str | None = None) -> Any:
    image = layers.BatchNormalization()(convolution(image))
    return layers.Activation(activation)(image) if activation else image


def resnet() -> Workload:
    """Four bottleneck blocks of 256 channels on 56x56 positions; batch 64."""
    source = keras.Input((112, 112, 3))
    trunk = _normed(layers.Conv2D(256, 3, strides=2, padding="same"), source, "relu")
    for _ in range(4):
        branch = _normed(layers.Conv2D(64, 1), trunk, "relu")
        branch = _normed(layers.Conv2D(64, 3, padding="same"), branch, "relu")
        trunk = layers.ReLU()(trunk + _normed(layers.Conv2D(256, 1), branch))
    return workload(source, layers.GlobalAveragePooling2D()(trunk), batch_size=64)


def mbconv() -> Workload:
    """Three inverted residual blocks with SiLU and squeeze-and-excitation, on 28x28 positions; batch 128."""
    source = keras.Input((56, 56, 3))
    trunk = _normed(layers.Conv2D(64, 3, strides=2, padding="same", use_bias=False), source, "silu")
    for _ in range(3):
        wide = _normed(layers.Conv2D(384, 1, use_bias=False), trunk, "silu")
        wide = _normed(layers.DepthwiseConv2D(3, padding="same", use_bias=False), wide, "silu")
        gate = layers.Conv2D(16, 1, activation="silu")(layers.GlobalAveragePooling2D(keepdims=True)(wide))
        wide = wide * layers.Conv2D(384, 1, activation="sigmoid")(gate)
        trunk = trunk + _normed(layers.Conv2D(64, 1, use_bias=False), wide)
    return workload(source, layers.GlobalAveragePooling2D()(trunk), batch_size=128)


def _feed_forward(tokens: Any) -> Any:
    return layers.Dense(1024)(layers.Dense(4096, activation="gelu")(tokens))


def bert() -> Workload:
    """Two encoder layers of width 1024 with dropout, on 256 tokens; batch 40."""
    source = keras.Input((256,), dtype="int32")
    tokens = layers.Embedding(8000, 1024)(source)
    for _ in range(2):
        attended = layers.MultiHeadAttention(16, 64, dropout=0.1)(tokens, tokens)
        tokens = layers.LayerNormalization()(tokens + layers.Dropout(0.1)(attended))
        tokens = layers.LayerNormalization()(tokens + layers.Dropout(0.1)(_feed_forward(tokens)))
    return workload(source, layers.GlobalAveragePooling1D()(tokens), batch_size=40, vocabulary=8000)


def gpt() -> Workload:
    """Two causal layers of width 1024, on 1024 tokens; batch 8."""
    source = keras.Input((1024,), dtype="int32")
    tokens = layers.Embedding(8000, 1024)(source)
    for _ in range(2):
        normed = layers.LayerNormalization()(tokens)
        tokens = tokens + layers.MultiHeadAttention(16, 64)(normed, normed, use_causal_mask=True)
        tokens = tokens + _feed_forward(layers.LayerNormalization()(tokens))
    return workload(source, layers.GlobalAveragePooling1D()(tokens), batch_size=8, vocabulary=8000)


def mlp() -> Workload:
    """Four dense layers of 4096 units; batch 8192."""
    return dense_stack(4096, 4096, depth=4, batch_size=8192)


def lstm() -> Workload:
    """Two LSTMs of 1024 units over 128 steps; batch 256."""
    source = keras.Input((128, 256))
    return workload(
        source, layers.LSTM(1024)(layers.LSTM(1024, return_sequences=True)(source)), batch_size=256
    )


BY_NAME: dict[str, Callable[[], Workload]] = {
    f"gpu-{build.__name__}": build for build in (resnet, mbconv, bert, gpt, mlp, lstm)
}
