"""Measures the resident memory that a large batch adds to a training step, and what splitting it costs.

    python benchmarks/memory.py [precision] [limit] [time] [--models conv transformer]

Each figure is the peak of one process at the large batch, less that of another at a batch of two.
It needs Linux and Keras 3, and exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from subprocess import PIPE
from typing import Any, Callable, Iterator, NamedTuple

from absl.flags import argparse_flags

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

MODE = "allow_mix_precision_bf16"
BATCHES = {"conv": 192, "resnet": 192, "transformer": 128}
TINY_BATCH = 2
MB = 10**6
PRECISION_TARGET, LIMIT_TARGET, TIME_TARGET = 0.6, 1.1, 1.2


class Row(NamedTuple):
    model: str
    variant: str
    figure: str
    ratio: float | None = None
    target: float | None = None

    @property
    def missed(self) -> bool:
        return self.ratio is not None and self.target is not None and self.ratio > self.target


def plain_convolutions() -> Any:
    """Eight convolutions of 32 channels with ReLU, on 48x48 images."""
    import keras
    import numpy as np
    from workloads import CLASSES, Workload

    stack = [keras.layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(8)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(CLASSES, dtype="float32")]
    random = np.random.default_rng(0)
    model = keras.Sequential([keras.Input((48, 48, 3)), *stack, *head])
    return Workload(model, random.random((16, 48, 48, 3), np.float32), random.integers(0, CLASSES, 16))


def training_step(name: str, variant: str, batch: int, examples: int, **options: Any) -> Callable[[], Any]:
    """A step on the first `batch` of `examples`, so that the data set weighs the same at every batch size."""
    import keras
    import numpy as np
    import workloads

    import castwise

    if variant == "keras":
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    elif variant == "enable":
        castwise.enable(MODE, **options)
    model, inputs, labels = plain_convolutions() if name == "conv" else workloads.BY_NAME[name]()
    rows = np.arange(examples) % len(labels)
    inputs, labels = inputs[rows][:batch], labels[rows][:batch]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(), loss, jit_compile=False)
    if variant == "initialize":
        castwise.initialize(model, precision_mode=MODE, **options)
    return lambda: model.train_on_batch(inputs, labels)


def peak_resident() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def end_above(cap: int) -> None:
    """A limit on address space would not do: TensorFlow reserves far more than it touches."""
    while peak_resident() < cap:
        time.sleep(0.01)
    print(f"stopped above --cap, {cap // MB} MB", file=sys.stderr, flush=True)
    os._exit(1)


def measure_here(arguments: argparse.Namespace) -> None:
    threading.Thread(target=end_above, args=(arguments.cap * MB,), daemon=True).start()
    name, variant, batch, examples, limit = arguments.child
    options = {"target": arguments.target} if arguments.target else {}
    if int(limit):
        options.update(memory_limit=int(limit), batch_norm_per_part=name == "resnet")
    step = training_step(name, variant, int(batch), int(examples), **options)
    for _ in sys.stdin:
        cpu, wall = time.process_time(), time.perf_counter()
        step()
        print(peak_resident(), time.process_time() - cpu, time.perf_counter() - wall, flush=True)


class Step(NamedTuple):
    peak: float
    cpu: float
    wall: float


@contextlib.contextmanager
def trainer(arguments: argparse.Namespace, *job: Any) -> Iterator[Callable[[], Step]]:
    """A process for one variant, which takes a step each time that it is asked."""
    options = [f"--cap={arguments.cap}", f"--target={arguments.target}", "--child", *map(str, job)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(
        [sys.executable, __file__, *options], stdin=PIPE, stdout=PIPE, stderr=log, text=True
    ) as child:

        def step() -> Step:
            assert child.stdin and child.stdout
            print(file=child.stdin, flush=True)
            answer = child.stdout.readline().split()
            if not answer:
                log.seek(0)
                sys.exit(f"{job} failed:\n{log.read()[-2000:]}")
            return Step(*map(float, answer))

        yield step


def added(arguments: argparse.Namespace, name: str, variant: str, batch: int, limit: int = 0) -> int:
    peaks = []
    for size in (TINY_BATCH, batch):
        with trainer(arguments, name, variant, size, batch, limit) as step:
            peaks.append(max(step().peak for _ in range(arguments.steps)))
    return int(peaks[1] - peaks[0])


def precision_rows(arguments: argparse.Namespace, name: str) -> Iterator[Row]:
    baseline = added(arguments, name, "float32", BATCHES[name])
    yield Row(name, f"float32, batch {BATCHES[name]}", f"{baseline // MB} MB")
    for variant in ("enable", "initialize", *["keras"] * arguments.keras):
        size = added(arguments, name, variant, BATCHES[name])
        target = None if variant == "keras" else PRECISION_TARGET
        yield Row(name, f"bfloat16 by {variant}", f"{size // MB} MB", size / baseline, target)


def limit_rows(arguments: argparse.Namespace, name: str) -> Iterator[Row]:
    limit = arguments.limit * MB
    for batch in (BATCHES[name], 10 * BATCHES[name]):
        size = added(arguments, name, "initialize", batch, limit)
        variant = f"limit {arguments.limit} MB, batch {batch}"
        yield Row(name, variant, f"{size // MB} MB", size / limit, LIMIT_TARGET)


def time_rows(arguments: argparse.Namespace, name: str) -> Iterator[Row]:
    """Interleaves the two steps, so that a busy machine slows both."""
    job = (name, "initialize", BATCHES[name], BATCHES[name])
    with trainer(arguments, *job, 0) as whole, trainer(arguments, *job, arguments.limit * MB) as split:
        rounds = [(whole(), split()) for _ in range(1 + arguments.rounds)][1:]
    for clock in ("cpu", "wall"):
        ratio = statistics.median(getattr(parts, clock) / getattr(one, clock) for one, parts in rounds)
        each = statistics.median(getattr(parts, clock) for _, parts in rounds) / BATCHES[name]
        yield Row(name, f"split, {clock} time per example", f"{each * 1e3:.1f} ms", ratio, TIME_TARGET)


def main() -> None:
    sections = {"precision": precision_rows, "limit": limit_rows, "time": time_rows}
    parser = argparse_flags.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--models", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--limit", type=int, default=300, help="the memory limit, in MB")
    parser.add_argument("--cap", type=int, default=3500, help="end a process that holds more MB than this")
    parser.add_argument("--steps", type=int, default=2, help="steps over which a peak is taken")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each kind")
    parser.add_argument("--target", default="", help="plan for this device, such as cpu-bf16")
    parser.add_argument("--keras", action="store_true", help="also measure Keras's mixed_bfloat16 policy")
    parser.add_argument("--child", nargs=5, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        measure_here(arguments)
        return
    if not set(arguments.sections) <= set(sections):
        parser.error(f"the sections are {', '.join(sections)}")
    missed = False
    print("| Model | Variant | Measured | Ratio | Target |\n|---|---|---|---|---|")
    for section in arguments.sections:
        for row in (row for name in arguments.models for row in sections[section](arguments, name)):
            ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
            target = f"{row.target or ''}{' MISSED' * row.missed}"
            print(f"| {row.model} | {row.variant} | {row.figure} | {ratio} | {target} |", flush=True)
            missed |= row.missed
    sys.exit(missed)


if __name__ == "__main__":
    main()
