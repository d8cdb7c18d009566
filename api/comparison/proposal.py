"""Searches for few ops to keep in float32, and writes them as rules that hold in other graphs too."""

from __future__ import annotations

import re
from typing import Container, Iterable

from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.policy import Matcher, Policy, Rule
from castwise.trials.probes import Site

from .bench import Bench, Trial

# Each costs a rewrite and a run, and only makes a working policy smaller.
_TRIALS_TO_SHRINK = 12
_KEEP = Rule(FLOAT32, source="proposed by castwise.compare")


def search(bench: Bench, first: Trial) -> tuple[Policy, Trial]:
    """The user's policy with the rules that it lacks, and the trial of just that policy."""
    rules = _Rules(bench, first.measurement.plan)
    kept: list[str] = []
    trial, width = first, 1
    while not trial.measurement.ok:
        more = rules.new_names(trial.out_of_range, kept, gradients=False)
        if not more:
            # Doubling ends in a few rounds even where the error builds up over every layer.
            more, width = rules.new_names(trial.suspects, kept, gradients=True)[:width], width * 2
        if not more:
            return rules.policy(kept), trial
        kept += more
        trial = bench.trial(rules.policy(kept), probe=True)

    groups = _halves(kept)
    for _ in range(_TRIALS_TO_SHRINK):
        if not groups:
            break
        group = groups.pop(0)
        fewer = [name for name in kept if name not in group]
        attempt = bench.trial(rules.policy(fewer), probe=False) if fewer else first
        if attempt.measurement.ok:
            kept, trial = fewer, attempt
        else:
            groups += _halves(group)
    return rules.policy(kept), trial


def _halves(names: list[str]) -> list[list[str]]:
    return [names[len(names) // 2 :], names[: len(names) // 2]] if len(names) > 1 else []


class _Rules:
    def __init__(self, bench: Bench, plan: Plan) -> None:
        self._given = bench.options.policy
        self._is_model = bench.subject.is_model
        self._has_gradients = bool(bench.subject.ends.gradients)
        self._forward = {d.name for d in plan.lowered if not GRADIENT.match(d.name)}
        self._matrix_ops = self._forward.intersection(d.name for d in plan.matrix_ops)

    def new_names(self, sites: Iterable[Site], kept: Container[str], gradients: bool) -> list[str]:
        """The ops to keep for these sites. Gradient ops come last: another graph names them otherwise."""
        names = [site.name for site in sites]
        owners = [owner for owner in map(self._owner, names) if owner]
        return [name for name in dict.fromkeys(owners + names * gradients) if name not in kept]

    def _owner(self, name: str) -> str | None:
        """The lowered forward op that this op is, or is a gradient of."""
        gradient = GRADIENT.match(name)
        scope = gradient.group(1) if gradient else name
        while scope:
            candidate = re.sub(r"_grad(_\d+)?$", "", scope)
            if candidate in self._forward:
                return candidate
            scope = scope.rpartition("/")[0]
        return None

    def policy(self, kept: Iterable[str]) -> Policy:
        return self._given.merged(Policy({rule: _KEEP for name in kept for rule in self._patterns(name)}))

    def _patterns(self, name: str) -> list[str]:
        if name not in self._forward:
            return [name]
        # A model's own scope is missing in 1.15's `fit`, and is numbered anew in each copy of the model.
        short = name.split("/", 1)[1] if self._is_model and name.count("/") > 1 else name
        if name not in self._matrix_ops or not self._has_gradients:
            return [short]
        # The planner finds an op's gradients by their operands, but not in a loop's or a function's
        # separate backward graph. There they are known by name.
        wide = Matcher(Policy({f"{short}*": FLOAT32}))
        if any(other != name and wide.for_node(other) for other in self._matrix_ops):
            return [short, f"{short}_grad/*"]
        return [f"{short}*"]
