"""The speed of emulated 16-bit types over float32, on the demo's two models, in interleaved steps."""

from __future__ import annotations

import logging
import statistics
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import demo


def main() -> None:
    logging.getLogger("castwise").setLevel(logging.ERROR)
    tf.logging.set_verbosity(tf.logging.ERROR)
    random = np.random.RandomState(0)
    print(f"| TensorFlow {tf.__version__} | float32, ms | float16 | bfloat16 |\n|---|---|---|---|")
    for model, batch, steps in ((demo.softmax_regression, 100, 500), (demo.wide_network, 500, 20)):
        runs = [demo.Run(model, mode) for mode in (None, "allow_mix_precision", "allow_mix_precision_bf16")]
        images, labels = random.rand(batch, 784).astype("f"), random.randint(0, 10, batch)
        for _ in range(steps):
            for run in runs:
                run.step(images, labels)
        plain, *mixed = (statistics.median(run.step_seconds) for run in runs)
        ratios = " | ".join(f"{plain / seconds:.2f}" for seconds in mixed)
        print(f"| {model.__name__.replace('_', ' ')} | {plain * 1e3:.2f} | {ratios} |")


if __name__ == "__main__":
    main()
