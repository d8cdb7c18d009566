"""The models of architectures.py, each with a small batch. They return logits or hidden states."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Callable, NamedTuple

import keras
import numpy as np
import skimage.data
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

layers = keras.layers
RESNET = "timm/resnet50.a1_in1k"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Case(NamedTuple):
    model: Any
    weights: str
    inputs: np.ndarray
    targets: np.ndarray
    loss: Any


def _photographs() -> list[np.ndarray]:
    return [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut(), skimage.data.rocket()]


def _pictures() -> np.ndarray:
    return np.stack(
        [tf.image.resize(photograph, (224, 224), antialias=True) for photograph in _photographs()]
    )


def _classifier(model: Any, weights: str, pictures: np.ndarray) -> Case:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return Case(model, weights, pictures.astype(np.float32), np.arange(len(pictures)), loss)


def resnet50() -> Case:
    """timm's weights are for the variant that strides in the 3x3 convolutions, so the strides move."""

    def with_moved_stride(layer: Any) -> Any:
        config = layer.get_config()
        if re.fullmatch(r"conv[345]_block1_1_conv", layer.name):
            config["strides"] = (1, 1)
        if re.fullmatch(r"conv[345]_block1_2_conv", layer.name):
            config.update(strides=(2, 2), padding="valid")
        return type(layer).from_config(config)

    def padded(layer: Any, x: Any, **keywords: Any) -> Any:
        is_moved = re.fullmatch(r"conv[345]_block1_2_conv", layer.name)
        return layer(layers.ZeroPadding2D(1)(x) if is_moved else x, **keywords)

    stock = keras.applications.ResNet50(weights=None, classifier_activation=None)
    model = keras.models.clone_model(stock, clone_function=with_moved_stride, call_function=padded)
    saved = load_file(hf_hub_download(RESNET, "model.safetensors"))
    for layer in model.layers:
        if isinstance(layer, layers.Conv2D):
            layer.kernel.assign(saved[f"{_timm_name(layer.name)}.weight"].transpose(2, 3, 1, 0))
        elif isinstance(layer, layers.BatchNormalization):
            parts = ("weight", "bias", "running_mean", "running_var")
            layer.set_weights([saved[f"{_timm_name(layer.name)}.{part}"] for part in parts])
    model.layers[-1].set_weights([saved["fc.weight"].T, saved["fc.bias"]])

    pictures = (_pictures() / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    cat, coffee = np.argmax(model(pictures[:2]), axis=1)
    if cat not in range(281, 286) or coffee != 967:
        raise RuntimeError(f"the weights are mapped wrongly: a cat is class {cat}, and espresso {coffee}")
    return _classifier(model, "pretrained", pictures)


def _timm_name(keras_name: str) -> str:
    stage, *block, kind = keras_name.split("_")
    if not block:
        return f"{kind}1"
    part = f"downsample.{int(kind == 'bn')}" if block[1] == "0" else kind + block[1]
    return f"layer{int(stage[4:]) - 1}.{int(block[0][5:]) - 1}.{part}"


def _calibrated(model: Any, preprocess: Callable[[np.ndarray], np.ndarray]) -> Case:
    """With the initial statistics the signal dies out, and any precision would reproduce the nothing left."""
    crops = [tf.image.resize(tf.image.random_crop(p, (280, 280, 3)), (224, 224)) for p in _photographs() * 4]
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    model(preprocess(np.concatenate([np.stack(crops), _pictures()])), training=True)
    for norm, momentum in zip(norms, momenta):
        norm.momentum = momentum
    return _classifier(model, "random, calibrated", preprocess(_pictures()))


def mobilenet_v2() -> Case:
    model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    return _calibrated(model, keras.applications.mobilenet_v2.preprocess_input)


def efficientnet_b0() -> Case:
    return _calibrated(
        keras.applications.EfficientNetB0(weights=None, classifier_activation=None), np.asarray
    )


def convnext_tiny() -> Case:
    model = keras.applications.ConvNeXtTiny(weights=None, classifier_activation=None)
    # At its initial 1e-6, the layer scale would hide whatever happens in the blocks.
    for layer in model.layers:
        if layer.name.endswith("layer_scale"):
            layer.gamma.assign(np.full(layer.gamma.shape, 0.5))
    return _classifier(model, "random, layer scale 0.5", _pictures())


def transformer() -> Case:
    """A BERT encoder in Keras's layers, on sentences of several lengths and a row of nothing but padding."""
    saved = load_file(hf_hub_download(ENCODER, "model.safetensors"))
    length, width, heads = 32, 384, 12

    def filled(layer: Any, names: list[str], *inputs: Any, **keywords: Any) -> Any:
        output = layer(*inputs, **keywords)
        values = [saved[f"{name}.{part}"].T for name in names for part in ("weight", "bias")]
        layer.set_weights([value.reshape(weight.shape) for value, weight in zip(values, layer.weights)])
        return output

    def norm(x: Any, name: str) -> Any:
        return filled(layers.LayerNormalization(epsilon=1e-12), [f"{name}.LayerNorm"], x)

    ids = keras.Input((length,), dtype="int32")
    words = saved["embeddings.word_embeddings.weight"] + saved["embeddings.token_type_embeddings.weight"][0]
    x = layers.Embedding(*words.shape, weights=[words])(ids)
    x = norm(x + saved["embeddings.position_embeddings.weight"][None, :length], "embeddings")
    present = keras.ops.not_equal(ids, 0)
    mask = keras.ops.logical_and(present[:, :, None], present[:, None, :])
    for block in (f"encoder.layer.{index}" for index in range(6)):
        parts = [
            f"{block}.attention.{part}" for part in ("self.query", "self.key", "self.value", "output.dense")
        ]
        attended = filled(layers.MultiHeadAttention(heads, width // heads), parts, x, x, attention_mask=mask)
        x = norm(x + attended, f"{block}.attention.output")
        wide = filled(layers.Dense(4 * width, "gelu"), [f"{block}.intermediate.dense"], x)
        x = norm(x + filled(layers.Dense(width), [f"{block}.output.dense"], wide), f"{block}.output")
    model = keras.Model(ids, x)

    vocabulary = Path(hf_hub_download(ENCODER, "vocab.txt")).read_text(encoding="utf-8").split("\n")
    sentences = ["a cat sleeps on the sofa", "the kitten is asleep on a couch", "interest rates rose again"]
    tokens = np.zeros((len(sentences) + 1, length), np.int32)
    for row, sentence in zip(tokens, sentences):
        row[: len(sentence.split()) + 2] = [
            vocabulary.index(w) for w in ("[CLS]", *sentence.split(), "[SEP]")
        ]
    means = (model(tokens).numpy() * (tokens > 0)[..., None]).sum(axis=1)[:3]
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    if means[0] @ means[1] < 0.6 or means[0] @ means[2] > 0.2:
        raise RuntimeError("the weights are mapped wrongly: similar sentences do not come out similar")
    targets = np.random.RandomState(0).randn(*tokens.shape, width).astype(np.float32)
    return Case(model, "pretrained", tokens, targets, "mse")


BUILDERS = {
    "ResNet50": resnet50,
    "MobileNetV2": mobilenet_v2,
    "EfficientNetB0": efficientnet_b0,
    "ConvNeXtTiny": convnext_tiny,
    "transformer": transformer,
}
