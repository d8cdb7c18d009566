"""The ways of running a model that frameworks.py compares. Importing this imports no framework."""

from __future__ import annotations

from typing import NamedTuple

DECODER, BATCH = "decoder", 8
MODELS = ("distilbert", "gpt2", "vit", "resnet", DECODER)
EXAMPLES = {"one": 1, "batch": BATCH, "training": BATCH}
# For each task: its title, and the target for castwise's speed over the fastest peer, as a geometric mean.
TASKS = {
    "one": ("Inference, one example", 0.9),
    "batch": (f"Inference, batch {BATCH}", 0.9),
    "training": (f"Training with Adam, batch {BATCH}", 1.2),
    "decoding": ("Greedy decoding of 16 tokens", 1.5),
}
# The worst model must reach this share of a target.
LEAST_SHARE = 0.9


class Variant(NamedTuple):
    castwise: bool = False
    tensorflow_pass: bool = False
    keras_policy: str = "float32"
    # With XLA, or torch.compile.
    compiles: bool = False
    # An optional peer's.
    packages: tuple[str, ...] = ()
    tasks: tuple[str, ...] = tuple(TASKS)


OURS = "auto"
VARIANTS = {
    "float32": Variant(),
    "float32-xla": Variant(compiles=True, tasks=("decoding",)),
    "tf-pass": Variant(tensorflow_pass=True),
    "keras-xla": Variant(keras_policy="mixed_bfloat16", compiles=True),
    "torch-autocast": Variant(packages=("torch",), tasks=tuple(EXAMPLES)),
    "torch-compile": Variant(packages=("torch",), compiles=True, tasks=tuple(EXAMPLES)),
    "openvino": Variant(packages=("torch", "openvino"), tasks=("one", "batch")),
    OURS: Variant(castwise=True),
}
