"""Hugging Face's TensorFlow classes, at their published widths, with two layers and random weights.

They need `transformers` 4 and `tf_keras`. Each computes its own loss, from the labels among its inputs.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
from workloads import Workload

BATCH = 8


def _transformers() -> Any:
    # Importing it switches tf.keras to Keras 2, which only these models may see.
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers


def _tokens(vocabulary: int, length: int, prefix: str = "") -> dict[str, np.ndarray]:
    ids = np.random.default_rng(length).integers(1, vocabulary, (BATCH, length), np.int32)
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": np.ones_like(ids)}


def distilbert() -> Workload:
    """Classifies 128 tokens."""
    library = _transformers()
    config = library.DistilBertConfig(n_layers=2)
    model = library.TFDistilBertForSequenceClassification(config)
    return Workload(model, _tokens(config.vocab_size, 128), np.arange(BATCH) % 2)


def gpt2() -> Workload:
    """Predicts each of 128 tokens, from a vocabulary cut to 8192 so that all variants fit in memory."""
    library = _transformers()
    config = library.GPT2Config(n_layer=2, vocab_size=8192, use_cache=False)
    inputs = _tokens(config.vocab_size, 128)
    return Workload(library.TFGPT2LMHeadModel(config), inputs, inputs["input_ids"])


def t5() -> Workload:
    """Translates 128 tokens into 32."""
    library = _transformers()
    config = library.T5Config(num_layers=2, decoder_start_token_id=0, use_cache=False)
    inputs = {**_tokens(config.vocab_size, 128), **_tokens(config.vocab_size, 32, "decoder_")}
    labels = np.roll(inputs["decoder_input_ids"], -1, axis=1)
    return Workload(library.TFT5ForConditionalGeneration(config), inputs, labels)


def vit() -> Workload:
    """Classifies images of 224x224."""
    library = _transformers()
    model = library.TFViTForImageClassification(library.ViTConfig(num_hidden_layers=2))
    images = np.random.default_rng(0).random((BATCH, 3, 224, 224), np.float32)
    return Workload(model, {"pixel_values": images}, np.arange(BATCH) % 2)


BY_NAME: dict[str, Callable[[], Workload]] = {build.__name__: build for build in (distilbert, gpt2, t5, vit)}
