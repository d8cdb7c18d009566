"""The Keras 3 classifiers that speed.py times, each with one batch of random data."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import keras
import numpy as np
from keras import layers, ops

CLASSES = 10


class Workload(NamedTuple):
    model: Any
    # An array, or a dict of them.
    inputs: Any
    labels: np.ndarray


def workload(source: Any, features: Any, batch_size: int, vocabulary: int = 0) -> Workload:
    random = np.random.default_rng(0)
    shape = (batch_size, *source.shape[1:])
    inputs = (
        random.integers(0, vocabulary, shape, np.int32) if vocabulary else random.random(shape, np.float32)
    )
    # Keras's mixed policies need a float32 last layer, so every variant gets one.
    model = keras.Model(source, layers.Dense(CLASSES, dtype="float32")(features))
    return Workload(model, inputs, random.integers(0, CLASSES, batch_size))


def dense_stack(features: int, width: int, depth: int, batch_size: int) -> Workload:
    source = keras.Input((features,))
    hidden = source
    for _ in range(depth):
        hidden = layers.Dense(width, activation="relu")(hidden)
    return workload(source, hidden, batch_size)


def mlp() -> Workload:
    """Four dense layers of 1024 units; batch 512."""
    return dense_stack(784, 1024, depth=4, batch_size=512)


def resnet() -> Workload:
    """Two residual blocks of 64 channels with batch normalisation, on 28x28 images; batch 32."""
    source = keras.Input((28, 28, 1))
    trunk = layers.Conv2D(64, 3, padding="same")(source)
    for _ in range(2):
        branch = trunk
        for is_last in (False, True):
            branch = layers.Conv2D(64, 3, padding="same", use_bias=False)(branch)
            branch = layers.BatchNormalization()(branch)
            branch = layers.ReLU()(trunk + branch if is_last else branch)
        trunk = branch
    return workload(source, layers.GlobalAveragePooling2D()(trunk), batch_size=32)


def convnet() -> Workload:
    """Three pairs of plain convolutions, of 48, 96 and 192 channels, on 32x32 images; batch 32."""
    source = keras.Input((32, 32, 3))
    image = source
    for channels in (48, 96, 192):
        for _ in range(2):
            image = layers.Conv2D(channels, 3, padding="same", activation="relu")(image)
        image = layers.MaxPooling2D()(image)
    return workload(source, layers.Flatten()(image), batch_size=32)


def transformer(length: int = 128, batch_size: int = 16) -> Workload:
    """Two encoder blocks of width 256 with four heads and GELU, on 128 tokens; batch 16."""
    source = keras.Input((length,), dtype="int32")
    tokens = layers.Embedding(4000, 256)(source)
    for _ in range(2):
        attended = layers.MultiHeadAttention(num_heads=4, key_dim=64)(tokens, tokens)
        tokens = layers.LayerNormalization()(tokens + attended)
        mixed = layers.Dense(256)(layers.Dense(1024, activation="gelu")(tokens))
        tokens = layers.LayerNormalization()(tokens + mixed)
    return workload(source, layers.GlobalAveragePooling1D()(tokens), batch_size, vocabulary=4000)


def long() -> Workload:
    """The same on 1024 tokens; batch 8."""
    return transformer(1024, 8)


class RotaryAttention(layers.Layer):
    """Causal attention whose queries and keys are turned by their positions."""

    def __init__(self, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, head_width
        self.inward, self.outward = (layers.Dense(n * heads * head_width, use_bias=False) for n in (3, 1))

    def call(self, tokens: Any) -> Any:
        length, half = tokens.shape[1], self.head_width // 2
        positions = ops.cast(ops.arange(length), "float32")
        angles = ops.einsum("i,j->ij", positions, 10000 ** -(ops.arange(half, dtype="float32") / half))
        cos, sin = (ops.cast(wave(angles)[:, None], tokens.dtype) for wave in (ops.cos, ops.sin))

        def turned(x: Any) -> Any:
            first, second = ops.split(x, 2, -1)
            return ops.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

        parts = ops.split(self.inward(tokens), 3, -1)
        queries, keys, values = (ops.reshape(x, (-1, length, self.heads, self.head_width)) for x in parts)
        attended = ops.dot_product_attention(turned(queries), turned(keys), values, is_causal=True)
        return self.outward(ops.reshape(attended, (-1, length, self.heads * self.head_width)))


def rotary() -> Workload:
    """Two decoder blocks of width 256 with rotary positions and SwiGLU, on 128 tokens; batch 16."""
    source = keras.Input((128,), dtype="int32")
    tokens = layers.Embedding(4000, 256)(source)
    for _ in range(2):
        tokens = tokens + RotaryAttention(heads=4, head_width=64)(layers.RMSNormalization()(tokens))
        normed = layers.RMSNormalization()(tokens)
        gate, signal = (
            layers.Dense(704, activation, use_bias=False)(normed) for activation in ("silu", None)
        )
        tokens = tokens + layers.Dense(256, use_bias=False)(gate * signal)
    return workload(source, layers.GlobalAveragePooling1D()(tokens), batch_size=16, vocabulary=4000)


def lstm() -> Workload:
    """One LSTM of 512 units over 28 steps; batch 128."""
    source = keras.Input((28, 28))
    return workload(source, layers.LSTM(512)(source), batch_size=128)


def autoencoder() -> Workload:
    """A strided convolutional encoder and decoder with group normalisation and SiLU; batch 16."""
    source = keras.Input((32, 32, 3))
    image = source
    for convolution, channels, stride in (
        (layers.Conv2D, 48, 1),
        (layers.Conv2D, 96, 2),
        (layers.Conv2D, 96, 1),
        (layers.Conv2DTranspose, 48, 2),
    ):
        image = convolution(channels, 3, strides=stride, padding="same")(image)
        image = layers.Activation("silu")(layers.GroupNormalization(8)(image))
    return workload(source, layers.GlobalMaxPooling2D()(image), batch_size=16)


def recommender() -> Workload:
    """Embeddings of 24 fields, three cross layers, and a gated tower with dropout; batch 1024."""
    source = keras.Input((24,), dtype="int32")
    fields = layers.Flatten()(layers.Embedding(20000, 16)(source))
    crossed = fields
    for _ in range(3):
        crossed = fields * layers.Dense(384)(crossed) + crossed
    for width in (768, 384):
        gate = layers.Dense(width, activation="sigmoid")(crossed)
        crossed = layers.Dropout(0.1)(gate * layers.Dense(width)(crossed))
    return workload(source, crossed, batch_size=1024, vocabulary=20000)


def _application(build: Callable[..., Any], side: int, batch_size: int) -> Workload:
    base = build(include_top=False, weights=None, input_shape=(side, side, 3), pooling="avg")
    return workload(base.input, base.output, batch_size)


def vgg16() -> Workload:
    """keras.applications.VGG16 on 32x32 images; batch 32."""
    return _application(keras.applications.VGG16, 32, batch_size=32)


def resnet50() -> Workload:
    """keras.applications.ResNet50 on 64x64 images; batch 16."""
    return _application(keras.applications.ResNet50, 64, batch_size=16)


def mobilenet() -> Workload:
    """keras.applications.MobileNetV2 on 96x96 images; batch 16."""
    return _application(keras.applications.MobileNetV2, 96, batch_size=16)


def tiny() -> Workload:
    """Two dense layers of 32 units, too small to gain from 16 bits; batch 32."""
    return dense_stack(16, 32, depth=2, batch_size=32)


_SMALL = (mlp, convnet, resnet, transformer, rotary, lstm, autoencoder, recommender)
BY_NAME: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (*_SMALL, vgg16, resnet50, mobilenet, tiny, long)
}
