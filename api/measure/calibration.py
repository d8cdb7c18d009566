"""Turns what one float32 pass has seen into plain data for the planner."""

from __future__ import annotations

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.graph.precision import LARGEST
from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.policy import Range

from .traces import Peaks


def ranges(peaks: Peaks, plan: Plan | None = None) -> dict[str, Range]:
    """The ranges of the forward ops that a 16-bit type cannot hold: matrix ops, or those that `plan` lowers.

    Most other ops are lowered only beside a matrix op, and so need no entry. Gradients have the loss scale.
    """
    lowered = {(each.function, each.name) for each in plan.lowered} if plan else set()
    seen: dict[str, list[float]] = {}
    for site, each in peaks.of.items():
        if (site.key in lowered if plan else site.op in opinfo.ALLOW) and not GRADIENT.match(site.name):
            seen.setdefault(site.name, []).extend(float(f"{peak:.3g}") for peak in each if peak)
    found = {name: Range(min(each), max(each)) for name, each in sorted(seen.items()) if each}
    return {
        name: each
        for name, each in found.items()
        if any(each.overflows(dtype) or each.vanishes(dtype) for dtype in LARGEST)
    }
