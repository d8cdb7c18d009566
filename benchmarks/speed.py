"""Times training and inference under castwise, TensorFlow's own pass and Keras's policy.

    python benchmarks/speed.py [--models mlp lstm] [--variants keras auto] [--rounds 15]

Each variant of a model has a process of its own. They take turns, one at a time, and every figure is a
ratio within a round. Where there is a GPU, it runs the GPU's models. It needs Linux and
requirements/latest.txt, and exits with 1 on trouble in float32 or castwise.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Iterator

from absl.flags import argparse_flags
from speed_process import CappedProcess, Stopped
from speed_report import TASKS, Measurement, Model, report
from speed_variants import BASELINE, GPU, PEERS, SMALL_MODEL, VARIANTS, usual

FINITE_CHECK = "all_finite"
# Short calls are repeated for this long in each turn.
TURN_SECONDS = 0.05
# The small model's turns are cheap, and its target is only 3% wide.
SMALL_MODEL_ROUNDS_FACTOR = 8


class Race:
    """All variants of one model."""

    def __init__(self, model: str, arguments: argparse.Namespace, has_bfloat16: bool) -> None:
        self._model = model
        self._arguments = arguments
        self._has_bfloat16 = has_bfloat16
        self._running: dict[str, CappedProcess] = {}
        self.results: Model = {}

    def run(self, variants: list[str], rounds: int) -> Model:
        try:
            for variant in variants:
                self._start(variant)
            for task in self._arguments.tasks:
                for number in range(rounds):
                    self._round(task, number)
            for variant in list(self._running):
                with self._surviving(variant):
                    self.results[variant].peak = self._running[variant].call(
                        self._arguments.max_seconds, "peak"
                    )
        finally:
            for process in self._running.values():
                process.close()
        return self.results

    def _start(self, variant: str) -> None:
        measurement = self.results[variant] = Measurement()
        process = self._running[variant] = CappedProcess(self._arguments.max_gigabytes)
        with self._surviving(variant):
            process.call(
                self._arguments.max_seconds, "build", self._model, variant, self._arguments.known_batch
            )
            # Before any training, so that every variant's outputs come from the same weights.
            _, measurement.outputs = process.call(self._patience(variant), "first_call", "inference")
            measurement.first_step, _ = process.call(self._patience(variant), "first_call", "training")

    def _round(self, task: str, number: int) -> None:
        # Optimizers do not differ in inference.
        order = [name for name in self._running if task == "training" or not VARIANTS[name].fused_adam]
        # A fixed order would let each variant always find the caches as the same other one left them.
        random.Random(number).shuffle(order)
        for variant in order:
            with self._surviving(variant):
                seconds, finite = self._running[variant].call(
                    self._patience(variant), "time", task, TURN_SECONDS
                )
                self.results[variant].seconds.setdefault(task, []).append(seconds)
                # It stays in the race: dropping a fast peer would flatter castwise.
                if not finite:
                    self.results[variant].trouble = f"gives inf or NaN in {task}"

    def _patience(self, variant: str) -> float:
        """Where peers are known to crawl, they get little more time than float32's first step took."""
        baseline = self.results[BASELINE].first_step
        if self._has_bfloat16 or variant not in PEERS or baseline is None:
            return float(self._arguments.max_seconds)
        return float(min(self._arguments.max_seconds, 2 + 2 * baseline))

    @contextlib.contextmanager
    def _surviving(self, variant: str) -> Iterator[None]:
        try:
            yield
        except Stopped as reason:
            self.results[variant].trouble = str(reason)
            del self._running[variant]


def parser() -> argparse.ArgumentParser:
    parser = argparse_flags.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--models",
        nargs="+",
        help=f"from the workloads, or {FINITE_CHECK}; default: all that suit the device",
    )
    parser.add_argument("--cpu", action="store_true", help="hide any GPU")
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, help="beside float32; default: those that suit the model"
    )
    parser.add_argument("--rounds", type=int, help="default: 11 on a bfloat16 CPU, else 5")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--known-batch", action="store_true", help="give the batch a static size")
    parser.add_argument("--max-seconds", type=float, default=120, help="for one call in a process")
    parser.add_argument(
        "--max-gigabytes", type=float, help="resident in one process; default: 4, or 16 with a GPU"
    )
    return parser


def survey() -> dict:
    with contextlib.closing(CappedProcess(gigabytes=16)) as process:
        try:
            return dict(process.call(600, "survey"))
        except Stopped as reason:
            sys.exit(
                f"the benchmark needs Keras 3 and castwise's compiled libraries, but getting them {reason}"
            )


def main() -> int:
    arguments = parser().parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser().error("--rounds must be positive")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.update(KERAS_BACKEND="tensorflow", TF_FORCE_GPU_ALLOW_GROWTH="true")
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    start = time.monotonic()
    machine = survey()
    known = [*itertools.chain(*machine["families"].values()), FINITE_CHECK]
    on_gpu = machine["families"][GPU]
    suitable = on_gpu if machine["has_gpu"] else [model for model in known if model not in on_gpu]
    models = list(dict.fromkeys(arguments.models or suitable))
    arguments.max_gigabytes = arguments.max_gigabytes or (16 if machine["has_gpu"] else 4)
    if not set(models) <= set(known):
        parser().error(f"--models takes {', '.join(known)}")

    has_bfloat16 = machine["has_bfloat16"] or machine["has_gpu"]
    rounds = arguments.rounds or (11 if has_bfloat16 else 5)
    name = "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]) or "A CPU"
    print(f"{name}, {len(os.sched_getaffinity(0))} cores: {machine['device']}. {machine['versions']}.")
    print(f"Medians of {rounds} interleaved rounds.")
    if not has_bfloat16:
        print(
            "Without fast bfloat16, auto lowers nothing, bf16 is emulated, and the targets cannot be judged."
        )

    results = {}
    for model in (model for model in models if model != FINITE_CHECK):
        print(f"timing {model} ({time.monotonic() - start:.0f} s so far)", file=sys.stderr, flush=True)
        variants = list(dict.fromkeys([BASELINE, *(arguments.variants or usual(model, has_bfloat16))]))
        factor = SMALL_MODEL_ROUNDS_FACTOR if model == SMALL_MODEL else 1
        results[model] = Race(model, arguments, has_bfloat16).run(variants, rounds * factor)
    for family, members in machine["families"].items():
        measured = {model: results[model] for model in members if model in results}
        if measured:
            print(f"\n## {family}", *report(measured, has_bfloat16, family), sep="\n")
    failed = any(m.trouble for model in results.values() for name, m in model.items() if name not in PEERS)
    if FINITE_CHECK in models:
        print(flush=True)
        script = Path(__file__).with_name("finite_check.py")
        failed |= subprocess.run([sys.executable, str(script)], timeout=600).returncode != 0
    print(f"took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
