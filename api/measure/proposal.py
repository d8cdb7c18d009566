"""Searches for few ops to keep in float32, and writes them as rules that hold in other graphs too."""

from __future__ import annotations

import dataclasses
from typing import Container, Iterable, Iterator

from castwise.graph_rewrite.graph import naming, opinfo
from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.policy import Policy, Rule
from castwise.graph_rewrite.policy.matching import Matcher

from .bench import Bench, Diagnosis, Trial
from .probes import Site

# Each costs a rewrite and a run, and only makes a working policy smaller.
_TRIALS_TO_SHRINK = 12
_KEEP = Rule(FLOAT32, source="found on your data")


def search(
    bench: Bench, options: Options, first: Trial, diagnosis: Diagnosis | None = None
) -> Iterator[tuple[Policy, Trial]]:
    """Gives ever better policies, each with its trial: the user's, with the rules that it lacks.

    Once one is within tolerance, so are all later ones.
    """
    lowered = [each.name for each in first.measurement.plan.lowered]
    own = Matcher(options.policy, lowered)
    # A rule of the user's for a node is not overruled.
    free = {name for name in lowered if not own.for_node(name)}
    forward = {name for name in free if not GRADIENT.match(name)}

    def tried(names: list[str]) -> tuple[Policy, Trial]:
        policy = options.policy.merged(bench.names.policy("nodes", dict.fromkeys(names, _KEEP)))
        return policy, bench.trial(bench.rewrite(dataclasses.replace(options, policy=policy)))

    # Those that the float32 values show to be needed, and those that may be.
    certain: list[str] = []
    guessed: list[str] = []
    trial, width = first, 1
    yield options.policy, trial
    while not trial.measurement.ok:
        kept = {*certain, *guessed}
        more = _new_names(bench.out_of_range(trial.measurement.plan), forward, kept)
        certain += more
        if not more:
            suspects = (diagnosis if trial is first and diagnosis else bench.diagnose(trial)).suspects
            # An op's followers stay in float32 along with it.
            sites = sorted(suspects, key=lambda site: site.op in opinfo.FOLLOW)
            more = _new_names(sites, forward, kept) or [
                s.name for s in sites if s.name in free and s.name not in kept
            ]
            # Doubling ends in a few rounds even where the error builds up over every layer.
            guessed, width = guessed + more[:width], width * 2
        if not more:
            return
        policy, trial = tried(certain + guessed)
        yield policy, trial

    groups = _halves(guessed)
    for _ in range(_TRIALS_TO_SHRINK):
        if not groups:
            break
        group = groups.pop(0)
        fewer = [name for name in guessed if name not in group]
        policy, attempt = tried(certain + fewer) if fewer else (options.policy, first)
        if attempt.measurement.ok:
            guessed = fewer
            yield policy, attempt
        else:
            groups += _halves(group)


def _halves(names: list[str]) -> list[list[str]]:
    return [names[len(names) // 2 :], names[: len(names) // 2]] if len(names) > 1 else []


def _new_names(sites: Iterable[Site], forward: Container[str], kept: Container[str]) -> list[str]:
    """The forward ops that these are, or are gradients of. Another graph names its gradient ops otherwise."""
    names = dict.fromkeys(naming.differentiated(site.name) or site.name for site in sites)
    return [name for name in names if name in forward and name not in kept]
