"""Times an eager training step of a transformer: in float32, under Keras's policy and under autocast.

    python benchmarks/eager.py [--rounds 11]

The three take turns in one process, and a figure is the median of the rounds' ratios.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from typing import Any, Callable, ContextManager

import keras
import tensorflow as tf
import workloads
from speed_report import verdict

import castwise

# For autocast's speed over the policy's.
TARGET = 0.9


def timed_step(policy: str, scope: Callable[[], ContextManager[Any]]) -> Callable[[], float]:
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    model, tokens, labels = workloads.transformer(batch_size=32)
    optimizer, loss = keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def seconds() -> float:
        start = time.perf_counter()
        with tf.GradientTape() as tape, scope():
            value = loss(labels, model(tokens, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)
        return time.perf_counter() - start

    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    steps = [
        timed_step("float32", contextlib.nullcontext),
        timed_step("mixed_bfloat16", contextlib.nullcontext),
        timed_step("float32", castwise.autocast),
    ]
    times = [[step() for step in steps] for _ in range(rounds + 1)][1:]
    plain, policy, ours = zip(*times)

    def ratio(slow: tuple[float, ...], fast: tuple[float, ...]) -> float:
        return statistics.median(a / b for a, b in zip(slow, fast))

    print(f"\nAn eager training step takes {1e3 * statistics.median(plain):.0f} ms in float32.")
    print(
        f"Keras's policy is {ratio(plain, policy):.2f} times as fast, and autocast {ratio(plain, ours):.2f}."
    )
    lead = ratio(policy, ours)
    print(f"autocast over the policy: {lead:.2f} (at least {TARGET}): {verdict(lead >= TARGET)}")


if __name__ == "__main__":
    main()
