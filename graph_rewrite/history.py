"""Tells the user about each plan, and remembers the latest."""

from __future__ import annotations

import collections
import contextlib
import threading
from typing import Iterator

from castwise.base import notices

from .plan import ALREADY_CHOSEN, Plan

_LIMIT = 32
_plans: collections.deque[Plan] = collections.deque(maxlen=_LIMIT)
_lock = threading.Lock()
_collectors: list[list[Plan]] = []


def plans() -> list[Plan]:
    """The plans of the last 32 graphs that held matrix ops or were changed, oldest first."""
    with _lock:
        return list(_plans)


@contextlib.contextmanager
def collecting() -> Iterator[list[Plan]]:
    """Lists the plans that quiet config entries make meanwhile, on any thread."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def collect(plan: Plan) -> None:
    for collector in _collectors:
        collector.append(plan)


def announce(plan: Plan, supersedes: Plan | None = None) -> None:
    # Initialisers, savers and metrics are graphs too. So is a caller of functions that have their own plans.
    if not plan.lowered and all(op.reason == ALREADY_CHOSEN for op in plan.matrix_ops):
        notices.debug(plan.headline())
        return
    if supersedes:
        replace(supersedes, None)
    with _lock:
        _plans.append(plan)
    # A function is traced again, and a session prepares a graph for each set of fetches. That is no news.
    types = sorted({op.dtype for op in plan.lowered})
    outcome = (
        plan.graph,
        plan.precision_mode,
        types,
        plan.flops_lowered > 0.5,
        plan.why_unchanged.split(" (")[0],
    )
    notices.info_once(plan.headline(), key=repr(outcome))
    warn(plan)


def replace(old: Plan, new: Plan | None) -> None:
    """Puts a plan in the place of an earlier one, or with None forgets that one."""
    with _lock:
        latest = [new if plan is old else plan for plan in _plans]
        _plans.clear()
        _plans.extend(filter(None, latest))


def warn(plan: Plan) -> None:
    """For a caller that shows the plan itself."""
    emulated = [decision for decision in plan.matrix_ops if decision.emulated and not decision.results]
    if any(decision.emulated and decision.results for decision in plan.matrix_ops):
        notices.warn_once(
            "a matrix op with 16-bit operands and a float32 result runs the float32 kernel on rounded "
            "operands, so it gains no speed. Mixed kernels exist for bfloat16 on a CPU that has it, and for "
            "matrix products under jit_compile=True."
        )
    for dtype in sorted({decision.dtype for decision in emulated}):
        ops = {decision.op for decision in emulated if decision.dtype == dtype}
        notices.warn_once(
            f"{dtype} is emulated on {plan.device}, which has no usable kernel for "
            f"{', '.join(sorted(ops))}: you get its numbers but no speed. "
            'precision_mode="auto" picks what is fast.',
            key=f"{dtype} is emulated on {plan.device}",
        )
    for warning in plan.warnings:
        notices.warn_once(f"{plan.graph}: {warning}")
