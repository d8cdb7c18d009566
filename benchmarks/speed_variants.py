"""The ways of running a model that speed.py compares. Importing this does not import TensorFlow."""

from __future__ import annotations

from typing import NamedTuple


class Variant(NamedTuple):
    description: str
    tensorflow_pass: bool = False
    keras_policy: str = ""
    xla: bool = False
    # The rest is castwise's.
    precision_mode: str | None = None
    target: str | None = None
    skip_stages: tuple[str, ...] = ()
    fused_adam: bool = False
    loss_scaling: bool = False
    verify: bool | None = None


_EMULATED, _HALF = "allow_mix_precision_bf16", "allow_mix_precision"
VARIANTS = {
    "float32": Variant("plain Keras"),
    "tf-pass": Variant("TensorFlow's pass: bfloat16 on a CPU, float16 on a GPU", tensorflow_pass=True),
    "keras": Variant("Keras's mixed_bfloat16 policy", keras_policy="mixed_bfloat16"),
    "keras-xla": Variant("the same with XLA", keras_policy="mixed_bfloat16", xla=True),
    "keras-f16": Variant("Keras's mixed_float16 policy", keras_policy="mixed_float16"),
    "auto": Variant('castwise.enable("auto") with Keras\'s Adam', precision_mode="auto"),
    "unchecked": Variant("auto with verify=False", precision_mode="auto", verify=False),
    "auto-xla": Variant("auto with jit_compile=True", precision_mode="auto", xla=True),
    "auto-unfused": Variant("auto with the fusion stage off", precision_mode="auto", skip_stages=("fusion",)),
    "no-attention": Variant(
        "auto with the attention stage off", precision_mode="auto", skip_stages=("attention",)
    ),
    "fused-adam": Variant("auto with FusedAdam", precision_mode="auto", fused_adam=True),
    "loss-scaled": Variant(
        "auto with FusedAdam and dynamic loss scaling",
        precision_mode="auto",
        fused_adam=True,
        loss_scaling=True,
    ),
    "f16": Variant("float16 with FusedAdam, and no wrapper", precision_mode=_HALF, fused_adam=True),
    "f16-loss-scaled": Variant(
        "f16 with dynamic loss scaling", precision_mode=_HALF, fused_adam=True, loss_scaling=True
    ),
    "auto-target": Variant('auto with target="cpu-bf16"', precision_mode="auto", target="cpu-bf16"),
    "bf16": Variant(f'castwise.enable("{_EMULATED}")', precision_mode=_EMULATED),
    "bf16-unfused": Variant(
        "bf16 with the fusion stage off", precision_mode=_EMULATED, skip_stages=("fusion",)
    ),
}
BASELINE = "float32"
PEERS = ("tf-pass", "keras", "keras-xla", "keras-f16")
SMALL_MODEL = "tiny"
# It is a family of its own, since it would flatter the means.
LONG_MODEL = "long"
KERAS, HUGGING_FACE, LONG, GPU = "Keras 3", "Hugging Face", "Long sequences", "GPU"
AWKWARD, AWKWARD_MODELS = "Awkward models", ("pinn", "speech", "towers")
# A settled step's time over that with verify=False, and the least speed over float32.
CHECK_COST, LEAST_SPEED = 1.01, 0.97
# Training speed over each model's best peer: as a geometric mean for each family, and for the worst model.
TARGETS = {KERAS: {"auto": 1.3, "fused-adam": 1.3}, HUGGING_FACE: {"auto": 1.2}, GPU: {"auto-xla": 1.0}}
WORST_MODEL_TARGET = 0.97
# On a GPU, the training speed of `auto` over float32, in a program that does not ask for XLA.
UNEDITED_GPU_TARGET = 3.0
# With fused attention: speed and peak memory over those without it, and speed over the best peer on a GPU.
ATTENTION_SPEED, ATTENTION_MEMORY, GPU_ATTENTION_TARGET, GPU_ATTENTION_MODEL = 1.2, 0.7, 1.3, "gpu-gpt"


def usual(model: str, has_bfloat16: bool) -> list[str]:
    """The variants that mean something for this model on this machine."""
    if model.startswith("gpu-"):
        return [BASELINE, *PEERS, "auto", "auto-xla"]
    if model == LONG_MODEL:
        return [BASELINE, *(("keras", "auto", "no-attention") if has_bfloat16 else ())]
    if model in AWKWARD_MODELS:
        return [BASELINE, "auto", "unchecked"]
    if model == SMALL_MODEL:
        return [BASELINE, "auto", *(() if has_bfloat16 else ("auto-target",))]
    return [BASELINE, *PEERS[:-1], "auto", *(("fused-adam", "unchecked") if has_bfloat16 else ("bf16",))]
