"""Times the same Hugging Face configurations under castwise, TensorFlow's tools, PyTorch and OpenVINO.

    python benchmarks/frameworks.py [--models gpt2 decoder] [--variants openvino] [--tasks one] [--rounds 9]

It needs a CPU with bfloat16. PyTorch and OpenVINO (requirements/peers.txt) are left out if they are missing.
As in speed.py, each variant has a process, they take turns, and every ratio is one within a round.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Iterator

from frameworks_variants import DECODER, LEAST_SHARE, MODELS, OURS, TASKS, VARIANTS
from speed import survey
from speed_process import CappedProcess, Stopped
from speed_report import Measurement, Model, geometric_mean, speedup, table, verdict

_SUBJECT = "frameworks_subject"
# Before a turn, the threads of the last process get time to stop spinning, and its own to warm up.
_TURN_SECONDS, _PAUSE_SECONDS = 0.1, 0.02
_MOST_SECONDS, _MOST_GIGABYTES = 400, 5


def peak_flops() -> float:
    with tempfile.TemporaryDirectory() as folder:
        program, source = str(Path(folder, "peak")), str(Path(__file__).with_name("peak.cc"))
        subprocess.check_call(["c++", "-O2", "-mavx512bf16", "-pthread", source, "-o", program])
        return 1e9 * float(subprocess.check_output([program, str(len(os.sched_getaffinity(0)))]))


def race(model: str, variants: list[str], tasks: list[str], rounds: int) -> tuple[Model, dict[str, int]]:
    """The times of each variant, and the FLOPs of each task."""
    results, flops = {name: Measurement() for name in variants}, {}

    def call(name: str, *arguments: object) -> object:
        try:
            return None if results[name].trouble else processes[name].call(_MOST_SECONDS, *arguments)
        except Stopped as reason:
            results[name].trouble = str(reason)
            return None

    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(contextlib.closing(CappedProcess(_MOST_GIGABYTES, _SUBJECT)))
            for name in variants
        }
        for name in variants:
            call(name, "build", model, name)
        for task in tasks:
            order = [name for name in variants if task in VARIANTS[name].tasks]
            for name in order:
                call(name, "first_call", task)
            flops[task] = call(OURS, "flops")
            for number in range(rounds):
                random.Random(number).shuffle(order)
                for name in order:
                    time.sleep(_PAUSE_SECONDS)
                    if task != "training":
                        call(name, "time", task, _PAUSE_SECONDS)
                    timed = call(name, "time", task, _TURN_SECONDS)
                    if timed:
                        results[name].seconds.setdefault(task, []).append(timed[0])
    return results, flops


def report(results: dict[str, Model], flops: dict[str, dict[str, int]], peak: float) -> Iterator[str]:
    for task, (title, target) in TASKS.items():
        timed = {name: model for name, model in results.items() if task in model[OURS].seconds}
        if not timed:
            continue
        seconds = {
            variant: [statistics.median(m[variant].seconds.get(task, [0])) for m in timed.values()]
            for variant in next(iter(timed.values()))
        }
        rows = [
            [variant, *(f"{1e3 * taken:.3g} ms" * bool(taken) for taken in times), ""]
            for variant, times in seconds.items()
            if any(times)
        ]
        shares = (flops[name][task] / taken / peak for name, taken in zip(timed, seconds[OURS]))
        rows.append(["its share of the peak", *(f"{share:.0%}" for share in shares), ""])
        leads = [
            min(filter(None, (speedup(m, task, OURS, peer) for peer in m if peer != OURS)), default=None)
            for m in timed.values()
        ]
        mean = geometric_mean(leads)
        if mean:
            rows.append([f"{OURS} over the fastest peer", *(f"{lead:.2f}" for lead in (*leads, mean))])
            is_met = mean >= target and min(leads) >= LEAST_SHARE * target
            title += f". Target: {target}, and {LEAST_SHARE * target:.2f} for each: {verdict(is_met)}"
        yield f"\n{title}\n"
        yield from table(["", *timed, "geometric mean"], rows)
    for name, model in results.items():
        yield from (f"- {variant} on {name} {m.trouble}" for variant, m in model.items() if m.trouble)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help=f"beside {OURS}")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", CUDA_VISIBLE_DEVICES="-1")
    machine = survey()
    if not machine["has_bfloat16"]:
        print(f"The frameworks are not compared on {machine['device']}.")
        return 0
    with contextlib.closing(CappedProcess(_MOST_GIGABYTES, _SUBJECT)) as process:
        missing = process.call(_MOST_SECONDS, "missing")
    peak, results, flops = peak_flops(), {}, {}
    print(f"{machine['device']}: {peak / 1e9:.0f} GFLOP/s at most without AMX. {machine['versions']}.")
    print(f"Medians of {arguments.rounds} interleaved rounds. Not installed: {', '.join(missing) or 'none'}.")
    for model in arguments.models:
        tasks = [task for task in arguments.tasks if (task == "decoding") == (model == DECODER)]
        wanted = dict.fromkeys([*arguments.variants, OURS])
        variants = [name for name in wanted if name not in missing and {*tasks} & {*VARIANTS[name].tasks}]
        if tasks:
            print(f"timing {model}", file=sys.stderr, flush=True)
            results[model], flops[model] = race(model, variants, tasks, arguments.rounds)
    print(*report(results, flops, peak), sep="\n")
    return int(any(model[OURS].trouble for model in results.values()))


if __name__ == "__main__":
    sys.exit(main())
