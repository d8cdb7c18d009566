"""Tells the user about each plan, and remembers the latest."""

from __future__ import annotations

import collections
import contextlib
import threading
from typing import Collection, Iterator

from castwise.base import notices

from .plan import Plan

_LIMIT = 32
_plans: collections.deque[Plan] = collections.deque(maxlen=_LIMIT)
_local = threading.local()


def plans() -> list[Plan]:
    """The plans of the last 32 graphs that held matrix ops or were changed, oldest first."""
    return list(_plans.copy())


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Keeps this thread's trial rewrites out of the log and out of `plans`."""
    before, _local.muted = getattr(_local, "muted", False), True
    try:
        yield
    finally:
        _local.muted = before


def announce(plan: Plan, unused_rules: Collection[str], mistakes: Collection[str]) -> None:
    if getattr(_local, "muted", False):
        return
    # Initialisers, savers and metrics are graphs too. Each gets its line, but hundreds of them
    # would bury the training step, so the same line is not repeated.
    if not plan.matrix_ops and not plan.lowered:
        notices.info_once(plan.headline())
        return
    _plans.append(plan)
    notices.info(plan.headline())
    for dtype in sorted({decision.dtype for decision in plan.matrix_ops if decision.emulated}):
        ops = {decision.op for decision in plan.matrix_ops if decision.emulated and decision.dtype == dtype}
        notices.warn_once(
            f"{dtype} is emulated on {plan.device}, which has no usable {dtype} kernel for this graph's "
            f"{', '.join(sorted(ops))}: inputs and results are rounded around the float32 one. That gives "
            f'the numbers of {dtype} but no speed; precision_mode="auto" picks what is fastest here.',
            key=f"{dtype} is emulated on {plan.device}",
        )
    for mistake in mistakes:
        notices.warn_once(f"{plan.graph}: {mistake}")
    for pattern in sorted(unused_rules):
        notices.warn_once(f"the rule for node {pattern!r} matches no node of {plan.graph}")
