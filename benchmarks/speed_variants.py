"""The ways of running a model that speed.py compares. Importing this does not import TensorFlow."""

from __future__ import annotations

from typing import NamedTuple


class Variant(NamedTuple):
    description: str
    tensorflow_pass: bool = False
    keras_policy: bool = False
    xla: bool = False
    # The rest is castwise's.
    precision_mode: str | None = None
    target: str | None = None
    skip_stages: tuple[str, ...] = ()
    fused_adam: bool = False
    loss_scaling: bool = False


_EMULATED = "allow_mix_precision_bf16"
VARIANTS = {
    "float32": Variant("plain Keras"),
    "tf-pass": Variant("TensorFlow's auto_mixed_precision_onednn_bfloat16", tensorflow_pass=True),
    "keras": Variant("Keras's mixed_bfloat16 policy", keras_policy=True),
    "keras-xla": Variant("the same with XLA", keras_policy=True, xla=True),
    "auto": Variant('castwise.enable("auto") with Keras\'s Adam', precision_mode="auto"),
    "auto-unfused": Variant("auto with the fusion stage off", precision_mode="auto", skip_stages=("fusion",)),
    "fused-adam": Variant("auto with FusedAdam", precision_mode="auto", fused_adam=True),
    "loss-scaled": Variant(
        "auto with FusedAdam and dynamic loss scaling",
        precision_mode="auto",
        fused_adam=True,
        loss_scaling=True,
    ),
    "auto-target": Variant('auto with target="cpu-bf16"', precision_mode="auto", target="cpu-bf16"),
    "bf16": Variant(f'castwise.enable("{_EMULATED}")', precision_mode=_EMULATED),
    "bf16-unfused": Variant(
        "bf16 with the fusion stage off", precision_mode=_EMULATED, skip_stages=("fusion",)
    ),
}
BASELINE = "float32"
PEERS = ("tf-pass", "keras", "keras-xla")
SMALL_MODEL = "tiny"
KERAS, HUGGING_FACE = "Keras 3", "Hugging Face"
# Training speed over each model's best peer: as a geometric mean for each family, and for the worst model.
TARGETS = {KERAS: {"auto": 1.15, "fused-adam": 1.3}, HUGGING_FACE: {"auto": 1.2}}
WORST_MODEL_TARGET = 0.97


def usual(model: str, has_bfloat16: bool) -> list[str]:
    """The variants that mean something for this model on this CPU."""
    if model == SMALL_MODEL:
        return [BASELINE, "auto", *(() if has_bfloat16 else ("auto-target",))]
    return [BASELINE, *PEERS, "auto", "fused-adam" if has_bfloat16 else "bf16"]
