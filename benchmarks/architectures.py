"""Trains and converts real architectures in float16 and bfloat16, and prints their error against float32.

pip install -r requirements/bench.txt
python benchmarks/architectures.py [MODEL ...]

It needs Keras 3, and downloads two models from huggingface.co. The exit status is 1 if a model gives
a value that is not finite, takes no training step, or has under 95% of its matrix FLOPs lowered.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from absl.flags import argparse_flags

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

MODELS = ("ResNet50", "MobileNetV2", "EfficientNetB0", "ConvNeXtTiny", "transformer")
MODES = {"float16": "allow_mix_precision", "bfloat16": "allow_mix_precision_bf16"}
COLUMNS = (
    *("Model", "Weights", "Type", "Training: FLOPs lowered", "Loss error", "Steps skipped"),
    *("Converted: FLOPs lowered", "Output error", "Finite"),
)
LEAST_SHARE = 0.95
MOST_STEPS = 20


def main() -> int:
    parser = argparse_flags.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--memory-gb", type=int, default=10, help="the cap on each model's process")
    parser.add_argument("--timeout", type=int, default=900, help="seconds for each model")
    parser.add_argument("--worker", choices=MODELS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if set(arguments.models) - set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}")
    if arguments.worker:
        resource.setrlimit(resource.RLIMIT_DATA, (arguments.memory_gb << 30,) * 2)
        return int(not measure(arguments.worker))

    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    failed = []
    for name in arguments.models or MODELS:
        command = [sys.executable, __file__, "--worker", name, "--memory-gb", str(arguments.memory_gb)]
        try:
            subprocess.run(command, timeout=arguments.timeout, check=True)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired):
            failed.append(name)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def measure(name: str) -> bool:
    import keras
    import numpy as np
    from architecture_models import BUILDERS

    keras.utils.set_random_seed(0)
    case = BUILDERS[name]()
    exact = case.model(case.inputs).numpy()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.keras")
        case.model.save(source)
        exact_loss = train(source, case, "force_fp32")[0]
        for dtype, mode in MODES.items():
            loss, trained_share, skipped, finite = train(source, case, mode)
            outputs, converted_share = convert(source, case, mode)
            finite = finite and bool(np.isfinite(outputs).all())
            error = np.abs(outputs - exact).max() / np.abs(exact).max()
            training = f"{trained_share:.1%}", f"{abs(loss / exact_loss - 1):.3%}", skipped
            converted = f"{converted_share:.1%}", f"{error:.2%}"
            print_row(name, case.weights, dtype, *training, *converted, "yes" if finite else "NO")
            passed &= finite and skipped < MOST_STEPS and min(trained_share, converted_share) >= LEAST_SHARE
    return passed


def train(source: Path, case: Any, mode: str) -> tuple[float, float, int, bool]:
    """The first loss, the share lowered, the steps before the weights moved, and whether all is finite."""
    import keras
    import numpy as np

    import castwise

    keras.utils.set_random_seed(0)
    model, optimizer = castwise.initialize(keras.models.load_model(source), keras.optimizers.SGD(0.01), mode)
    model.compile(optimizer, case.loss, jit_compile=False)
    start, losses = [weight.numpy() for weight in model.trainable_weights], []
    for skipped in range(MOST_STEPS + 1):  # noqa: B007
        losses.append(float(model.train_on_batch(case.inputs, case.targets)))
        if any((weight.numpy() != before).any() for weight, before in zip(model.trainable_weights, start)):
            break
    finite = all(np.isfinite(each).all() for each in (losses, *model.get_weights()))
    return losses[0], castwise.plans()[-1].flops_lowered, skipped, finite


def convert(source: Path, case: Any, mode: str) -> tuple[Any, float]:
    """The converted model's outputs, and the share lowered."""
    import tensorflow as tf

    import castwise.cli

    output, report = source.with_name(mode), source.with_name("plan.json")
    with contextlib.redirect_stdout(sys.stderr):
        if castwise.cli.main(
            ["convert", str(source), str(output), "--precision-mode", mode, "--report", str(report)]
        ):
            raise SystemExit(1)
    loaded = tf.saved_model.load(str(output))
    serve = loaded.signatures["serving_default"]
    (input_name,) = serve.structured_input_signature[1]
    (outputs,) = serve(**{input_name: tf.constant(case.inputs)}).values()
    return outputs.numpy(), castwise.Plan.load(report).flops_lowered


if __name__ == "__main__":
    sys.exit(main())
