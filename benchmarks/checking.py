"""Measures what the run-time check costs over a model's first steps, and what it leaves lowered.

    python benchmarks/checking.py [--models mlp lstm] [--steps 200] [--task inference]

The models are speed.py's, each in a process of its own, under `enable("auto")`. On a CPU without bfloat16,
where that lowers nothing, they run under `allow_mix_precision_bf16`. The cost is the time spent in the checks
of the first 100 steps, and in the passes for plans that they change. It is compared with an allowance of 10
float32 steps and two passes, as timed in the same process.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import time
from typing import Any, Callable, NamedTuple

from speed import survey
from speed_process import CappedProcess, Stopped
from speed_report import TASKS
from speed_variants import GPU, SMALL_MODEL

COUNTED_STEPS, ALLOWED_STEPS, ALLOWED_PASSES, LEAST_LOWERED = 100, 10, 2, 0.95


class Result(NamedTuple):
    checks: float
    step: float
    one_pass: float
    # The shares of matrix FLOPs that are lowered, and that have gone back for their error or their speed.
    lowered: float
    for_error: float
    for_speed: float
    measured: str


def measure(run: Callable[[], Any], steps: int) -> Result:
    """Runs in the model's process, with castwise enabled."""
    import castwise
    from castwise.graph_rewrite import bridge
    from castwise.verification.verifier import Verifier

    checks: list[float] = []
    passes: list[float] = []

    def timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
        def timing(*args: Any, **keywords: Any) -> Any:
            start, before = time.perf_counter(), len(passes)
            result = function(*args, **keywords)
            # A check's time includes that of its passes.
            del passes[before:]
            times.append(time.perf_counter() - start)
            return result

        return timing

    Verifier._check = timed(Verifier._check, checks)
    bridge.rewrite_graph = timed(bridge.rewrite_graph, passes)
    cost = 0.0
    for step in range(steps):
        run()
        cost = sum(checks) + sum(passes[1:]) if step < COUNTED_STEPS else cost
    plan, one_pass = castwise.plans()[-1], passes[0]
    castwise.disable()
    plain: list[float] = []
    for _ in range(6):
        timed(run, plain)()

    def share(*words: str) -> float:
        chosen = [op for op in plan.matrix_ops if any(word in op.reason for word in words)]
        return sum(op.flops for op in chosen) / sum(op.flops for op in plan.matrix_ops)

    errors, speeds = share("on your data", "op that is kept"), share("at your sizes", "no faster")
    return Result(
        cost, statistics.median(plain[1:]), one_pass, plan.flops_lowered, errors, speeds, plan.measured
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", help="default: all for a CPU")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--task", choices=TASKS, default="training")
    parser.add_argument("--verbose", action="store_true", help="also print what each plan says was measured")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    machine = survey()
    variant = "auto" if machine["has_bfloat16"] or machine["has_gpu"] else "bf16"
    known = [model for family, models in machine["families"].items() if family != GPU for model in models]
    print("| | checks, s | step, s | pass, s | of allowance | lowered | back for error | back for speed |")
    print("|---" * 8 + "|")
    failed = False
    for model in arguments.models or [model for model in known if model != SMALL_MODEL]:
        with contextlib.closing(CappedProcess(gigabytes=4)) as process:
            try:
                process.call(120, "build", model, variant)
                result = Result(*process.call(900, "checks", arguments.task, arguments.steps))
            except Stopped as reason:
                print(f"| {model} | {reason} |")
                failed = True
                continue
        allowance = ALLOWED_STEPS * result.step + ALLOWED_PASSES * result.one_pass
        cells = [f"{seconds:.3g}" for seconds in result[:3]] + [f"{result.checks / allowance:.2f}"]
        cells += [f"{share:.0%}" for share in result[3:6]] + [result.measured] * arguments.verbose
        print(f"| {model} | {' | '.join(cells)} |", flush=True)
        # Second derivatives do lose too much.
        failed |= result.for_error > 1 - LEAST_LOWERED and model != "pinn"
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
