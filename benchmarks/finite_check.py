"""Times `castwise.ops.all_finite` against the stock ops and against the memory's bandwidth, on the CPU.

python benchmarks/finite_check.py
"""

from __future__ import annotations

import os
import platform
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

from absl.flags import argparse_flags

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import tensorflow as tf

import castwise.ops
from castwise.ops import loader

v1 = tf.compat.v1


def tensor_sizes(count: int, total: int) -> list[int]:
    """Sizes like a network's: a kernel and a small bias in turn, with kernels that differ 64-fold."""
    shares = [2 ** (i // 2 % 7) if i % 2 == 0 else 0.02 for i in range(count)]
    sizes = [int(total * share / sum(shares)) for share in shares]
    sizes[0] += total - sum(sizes)
    return sizes


def tensorflow_variants(sizes: list[int], threads: int) -> dict[str, Callable[[], Any]]:
    with tf.Graph().as_default(), tf.device("/device:CPU:0"):
        tensors = [v1.Variable(tf.random.uniform([size]), use_resource=True) for size in sizes]
        fused = castwise.ops.all_finite(tensors)
        with castwise.ops.stock_ops():
            stock = castwise.ops.all_finite(tensors)
        session = v1.Session(config=v1.ConfigProto(intra_op_parallelism_threads=threads))
        session.run(v1.global_variables_initializer())
    return {"castwise": session.make_callable(fused), "stock ops": session.make_callable(stock)}


def memory_variants(total: int, threads: int) -> dict[str, Callable[[], Any]]:
    """The plainest passes over as many bytes, on as many threads. NumPy releases the GIL for both."""
    pool = ThreadPoolExecutor(threads)
    sources = np.array_split(np.arange(total, dtype=np.int32), threads)
    targets = [np.empty_like(source) for source in sources]
    return {
        "read": lambda: list(pool.map(np.max, sources)),
        "copy": lambda: list(pool.map(np.copyto, targets, sources)),
    }


def median_seconds(variants: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds + 1):
        for name, run in variants.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def main() -> None:
    parser = argparse_flags.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", type=int, default=160)
    parser.add_argument("--floats", type=int, default=25_000_000, help="in all")
    parser.add_argument("--rounds", type=int, default=51)
    args = parser.parse_args()
    if min(args.tensors, args.floats, args.rounds) < 1:
        parser.error("--tensors, --floats and --rounds must be positive")

    loader.kernels()  # Fail here rather than time the fallback against itself.
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ours = tensorflow_variants(tensor_sizes(args.tensors, args.floats), threads)
    memory = memory_variants(args.floats, threads)
    # Each check follows a pass over other memory, so neither finds the tensors in the cache.
    order = {"castwise": ours["castwise"], "read": memory["read"], "stock ops": ours["stock ops"], **memory}
    seconds = median_seconds(order, args.rounds)

    rates = {name: 4 * args.floats * (2 if name == "copy" else 1) / s / 1e9 for name, s in seconds.items()}
    print(f"TensorFlow {tf.__version__}, {platform.machine()}, {threads} threads")
    print(f"{args.tensors} tensors, {args.floats:,} floats; median of {args.rounds} interleaved rounds")
    for name in ("castwise", "stock ops", "read", "copy"):
        print(f"{name:<10} {seconds[name] * 1e3:8.2f} ms {rates[name]:7.1f} GB/s")
    print(f"speed over stock ops: {seconds['stock ops'] / seconds['castwise']:.2f} (target 2)")
    # Old releases of NumPy do not vectorise `max`, so the read alone can understate the bandwidth.
    bandwidth = max(rates["read"], rates["copy"])
    print(f"share of memory bandwidth (the better of read and copy): {rates['castwise'] / bandwidth:.0%}")


if __name__ == "__main__":
    main()
