"""Test accuracy of the Keras example's convolutional network in each type, over several seeds."""

from __future__ import annotations

import logging
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from absl.flags import argparse_flags

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import idx_data
import keras_fit

MODES = {"float32": "force_fp32", "float16": "allow_mix_precision", "bfloat16": "allow_mix_precision_bf16"}


def main() -> None:
    parser = argparse_flags.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", metavar="DIR", required=True, help="a folder with Fashion-MNIST's IDX files"
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("castwise").setLevel(logging.ERROR)
    data, seeds = idx_data.load(arguments.data), range(arguments.seeds)
    print(f"| type | {' | '.join(f'seed {seed}' for seed in seeds)} | mean |\n{'|---' * (len(seeds) + 2)}|")
    for dtype, mode in MODES.items():
        accuracies = []
        for seed in seeds:
            tf.keras.utils.set_random_seed(seed)
            accuracies.append(keras_fit.train(data, mode, arguments.epochs, verbose=0))
        cells = " | ".join(f"{accuracy:.4f}" for accuracy in (*accuracies, np.mean(accuracies)))
        print(f"| {dtype} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
