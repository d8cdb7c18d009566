"""What `castwise run` says and writes when the script ends."""

from __future__ import annotations

import os

from castwise.base import notices
from castwise.graph_rewrite.history import plans
from castwise.graph_rewrite.plan import Plan


def give(report: str | None, main_pid: int) -> None:
    """Prints the summary and writes the report. A child process only prints, and only if it has plans."""
    latest, is_main = plans(), os.getpid() == main_pid
    if not latest:
        if is_main:
            notices.warn(
                "nothing was lowered: no graph with matrix ops reached castwise in this process"
                f"{', so there is no report' if report else ''}. It needs --precision-mode or a mode set by "
                "the script, and code that runs in a Session or a tf.function."
            )
        return
    largest = max(reversed(latest), key=_size)
    # A function may have been traced and never called.
    measured = (plan for plan in latest if plan.error is not None or plan.speedup)
    first, *others = dict.fromkeys(map(_outcome, (largest, *measured)))
    if largest.flops_lowered < 0.5 and not report:
        others.append("To see why ops stay in float32, pass --report plan.html.")
    notices.info("\n  ".join([f"at exit, {first}", *others]))
    if report and is_main:
        try:
            largest.save(report)
        except OSError as error:
            notices.warn(f"could not write the report: {error}")
        else:
            notices.info(f"wrote {report}")


def _outcome(plan: Plan) -> str:
    count = f"{sum(op.lowered for op in plan.matrix_ops)} of {len(plan.matrix_ops)} matrix ops lowered"
    return f"{plan.graph}: {count}. {plan.measured}".strip()


def _size(plan: Plan) -> tuple[int, ...]:
    # FLOPs would favour an evaluation on the whole test set over the training step.
    return len(plan.matrix_ops), len(plan.lowered), len(plan.decisions)
