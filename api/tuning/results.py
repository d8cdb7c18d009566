"""What `tune` returns, and its printed report."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, NamedTuple

from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.policy import Policy

_RULES_SHOWN = 8


class Candidate(NamedTuple):
    label: str
    # Keywords for any entry point.
    options: dict[str, Any]
    # What the judge said, or why it was not asked.
    verdict: str
    # None if it was not judged, or not timed.
    ok: bool | None = None
    speedup: float | None = None
    plan: Plan | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    # In the order in which they were tried.
    candidates: tuple[Candidate, ...]
    best: Candidate
    # What ran, on what.
    heading: str
    # Of one batch in float32.
    seconds: float | None
    notes: tuple[str, ...]

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.best.options)

    @property
    def ok(self) -> bool:
        """False if `precision_mode` was given, and no settings in it are known to be within tolerance."""
        return bool(self.best.ok)

    @property
    def speedup(self) -> float | None:
        return self.best.speedup

    @property
    def plan(self) -> Plan | None:
        return self.best.plan

    def save(self, path: str | os.PathLike) -> None:
        """Writes all the options as one file, for `policy=` and `--policy`."""
        options = self.options
        policy: Policy = options.pop("policy")
        dataclasses.replace(policy, options=options).save(path)

    def __repr__(self) -> str:
        return f"<Tuning: {self.best.label}>"

    def __str__(self) -> str:
        rows = [
            ("", "settings", "ms", "speed", "lowered", "against float32"),
            *map(self._row, self.candidates),
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = [
            "  ".join(
                text.rjust(width) if 2 <= index <= 4 else text.ljust(width)
                for index, (text, width) in enumerate(zip(row, widths))
            ).rstrip()
            for row in rows
        ]
        policy = self.options["policy"]
        kept = [f"{name}: {rule.compute}" for name, rule in policy.nodes.items()]
        kept += [f"{name}: from {span.low:.3g} to {span.high:.3g}" for name, span in policy.ranges.items()]
        keywords = ", ".join(f"{key}={value!r}" for key, value in self.options.items() if key != "policy")
        chosen = f"{'Best' if self.ok else 'NOT within tolerance'}: {keywords}"
        listed = [f"  {line}" for line in kept[:_RULES_SHOWN]]
        listed += [f"  and {len(kept) - _RULES_SHOWN} more"] * (len(kept) > _RULES_SHOWN)
        ending = ", and a policy with these rules and ranges:" if kept else ""
        return "\n".join([self.heading, *table, chosen + ending, *listed, *self.notes])

    def _row(self, candidate: Candidate) -> tuple[str, ...]:
        return (
            "*" if candidate is self.best else "",
            candidate.label,
            f"{1000 * self.seconds / candidate.speedup:.4g}" if candidate.speedup and self.seconds else "",
            f"{candidate.speedup:.2f}" if candidate.speedup else "",
            f"{candidate.plan.flops_lowered:.0%}" if candidate.plan else "",
            f"NOT within tolerance: {candidate.verdict}" if candidate.ok is False else candidate.verdict,
        )
