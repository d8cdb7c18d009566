"""What runs inside one of frameworks.py's processes: one variant of one model."""

from __future__ import annotations

import importlib
import importlib.util
import logging
from typing import Any, Callable, Dict

import numpy as np
import speed_subject
import tensorflow as tf
from frameworks_variants import BATCH, DECODER, EXAMPLES, VARIANTS, Variant

Tasks = Dict[str, Callable[[], Any]]
TOKENS, VOCABULARY, SIDE, WIDTH = 128, 4000, 128, 768
DECODED, BLOCKS = 16, 6
# The names of Hugging Face's class and of its configuration, and what differs from their defaults.
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "distilbert": (
        "DistilBertForSequenceClassification",
        "DistilBertConfig",
        {"n_layers": 2, "vocab_size": VOCABULARY},
    ),
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", {"n_layer": 2, "vocab_size": VOCABULARY, "use_cache": False}),
    "vit": (
        "ViTForImageClassification",
        "ViTConfig",
        {
            **{"num_hidden_layers": 2, "image_size": SIDE, "patch_size": 8},
            **{"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536},
        },
    ),
    "resnet": (
        "ResNetForImageClassification",
        "ResNetConfig",
        {"depths": [2, 2, 2], "hidden_sizes": [256, 512, 1024]},
    ),
}


class Subject(speed_subject.Subject):
    def missing(self) -> list[str]:
        """The variants whose packages are not installed."""
        return [name for name, v in VARIANTS.items() if not all(map(importlib.util.find_spec, v.packages))]

    def build(self, model_name: str, variant_name: str, known_batch: bool = False) -> None:
        variant = VARIANTS[variant_name]
        if variant.packages:
            self._tasks = _in_pytorch(model_name, variant)
            return
        keras = importlib.import_module("tf_keras")
        keras.utils.set_random_seed(0)
        if variant.tensorflow_pass:
            tf.config.optimizer.set_experimental_options({"auto_mixed_precision_onednn_bfloat16": True})
        keras.mixed_precision.set_global_policy(variant.keras_policy)
        if variant.castwise:
            logging.getLogger("castwise").setLevel(logging.WARNING)
            importlib.import_module("castwise").enable("auto")
        self._tasks = (_decoder if model_name == DECODER else _in_tensorflow)(model_name, variant, keras)

    def flops(self) -> int:
        """Those of the matrix ops in the graph that castwise has planned last."""
        return sum(op.flops for op in importlib.import_module("castwise").plans()[-1].matrix_ops)


def _model(name: str, prefix: str = "") -> Any:
    library = importlib.import_module("transformers")
    library.logging.set_verbosity_error()
    model, config, settings = MODELS[name]
    return getattr(library, prefix + model)(getattr(library, config)(**settings))


def _data(name: str, examples: int) -> tuple[np.ndarray, np.ndarray]:
    random, labels = np.random.default_rng(0), np.arange(examples) % 2
    if name in ("vit", "resnet"):
        return random.standard_normal((examples, 3, SIDE, SIDE), np.float32), labels
    ids = random.integers(1, VOCABULARY, (examples, TOKENS))
    return ids, ids if name == "gpt2" else labels


def _in_tensorflow(name: str, variant: Variant, keras: Any) -> Tasks:
    model, optimizer = _model(name, "TF"), keras.optimizers.Adam(1e-5)
    model.build_in_name_scope()
    optimizer.build(model.trainable_variables)
    infer = tf.function(lambda x: tf.cast(model(x).logits, tf.float32), jit_compile=variant.compiles)

    @tf.function(jit_compile=variant.compiles)
    def train(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, labels=labels, training=True).loss)
        optimizer.minimize(loss, model.trainable_variables, tape)
        return tf.cast(loss, tf.float32)

    def task(examples: int, trains: bool) -> Callable[[], Any]:
        x, labels = map(tf.constant, _data(name, examples))
        return lambda: np.asarray(train(x, labels) if trains else infer(x))

    return {name: task(examples, name == "training") for name, examples in EXAMPLES.items()}


def _decoder(name: str, variant: Variant, keras: Any) -> Tasks:
    """Greedy steps of one token through residual MLP blocks."""
    layers = keras.layers
    token = keras.Input((), dtype="int32")
    hidden = layers.Embedding(VOCABULARY, WIDTH)(token)
    for _ in range(BLOCKS):
        wide = layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization(epsilon=1e-6)(hidden))
        hidden = hidden + layers.Dense(WIDTH)(wide)
    model = keras.Model(token, layers.Dense(VOCABULARY, dtype="float32")(hidden))

    @tf.function(jit_compile=variant.compiles)
    def decode(token: tf.Tensor) -> tf.Tensor:
        def step(index: tf.Tensor, token: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return index + 1, tf.argmax(model(token), -1, tf.int32)

        return tf.while_loop(lambda index, _: index < DECODED, step, (0, token))[1]

    first = tf.constant([1])
    return {"decoding": lambda: np.asarray(decode(first))}


def _in_pytorch(name: str, variant: Variant) -> Tasks:
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    model = _model(name)
    if "openvino" in variant.packages:
        return {task: _in_openvino(model.eval(), name, EXAMPLES[task]) for task in variant.tasks}
    if name == "resnet":
        model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    forward = torch.compile(model, dynamic=False) if variant.compiles else model

    def infer(x: Any) -> Any:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            model.eval()
            return forward(x).logits.float().numpy()

    def train(x: Any, labels: Any) -> Any:
        model.train()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = forward(x, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    one, (many, labels) = torch.from_numpy(_data(name, 1)[0]), map(torch.from_numpy, _data(name, BATCH))
    return {"one": lambda: infer(one), "batch": lambda: infer(many), "training": lambda: train(many, labels)}


def _in_openvino(model: Any, name: str, examples: int) -> Callable[[], Any]:
    torch, openvino = map(importlib.import_module, ("torch", "openvino"))
    x = _data(name, examples)[0]

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: Any) -> Any:
            return self.model(x).logits

    # Its tracer cannot follow the masks of the default attention.
    model.config._attn_implementation = "eager" if name == "gpt2" else model.config._attn_implementation
    converted = openvino.convert_model(Logits(), example_input=torch.from_numpy(x), input=[x.shape])
    settings = {"INFERENCE_PRECISION_HINT": "bf16", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.compile_model(converted, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]
