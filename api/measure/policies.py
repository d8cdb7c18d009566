"""Derives policies from measurements: the ranges of ops, and the fewest ops to keep in float32."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Container, Iterable, Iterator, Mapping

from castwise.graph_rewrite.graph import graph_state, naming, opinfo
from castwise.graph_rewrite.graph.precision import FLOAT32, LARGEST
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import Rewritten
from castwise.graph_rewrite.policy import Policy, Range, Rule
from castwise.graph_rewrite.policy.matching import Matcher
from castwise.graph_rewrite.policy.numbering import Layers, Place

from .bench import Bench, Diagnosis, Trial, lowered_types
from .probes import Site

# Each costs a rewrite and a run, and only makes a working policy smaller.
_TRIALS_TO_SHRINK = 12
_KEEP = Rule(FLOAT32, source="found on your data")


def calibrate(bench: Bench, options: Options) -> tuple[Options, Rewritten]:
    """Adds the measured ranges that float16 cannot hold to the policy, and rewrites the subject with it."""

    def with_ranges(options: Options, ranges: dict[str, Range]) -> Options:
        return dataclasses.replace(options, policy=_portable(bench, "ranges", ranges).merged(options.policy))

    # Most other ops are lowered only beside a matrix op, and so need no entry.
    peaks = bench.peaks().of
    options = with_ranges(options, _unsafe_ranges(peaks, lambda site: site.op in opinfo.ALLOW))
    rewritten = bench.rewrite(options)
    lowered = lowered_types(rewritten.plan)
    remaining = _unsafe_ranges(peaks, lambda site: site.key in lowered)
    if remaining:
        options = with_ranges(options, remaining)
        rewritten = bench.rewrite(options)
    return options, rewritten


def _unsafe_ranges(peaks: Mapping[Site, list[float]], selects: Callable[[Site], bool]) -> dict[str, Range]:
    """The ranges of the forward ops that a 16-bit type cannot hold. Gradients have the loss scale."""
    seen: dict[str, list[float]] = {}
    for site, magnitudes in peaks.items():
        if selects(site) and not naming.gradient_scope(site.name):
            seen.setdefault(site.name, []).extend(float(f"{peak:.3g}") for peak in magnitudes if peak)
    ranges = {name: Range(min(values), max(values)) for name, values in sorted(seen.items()) if values}
    return {
        name: span
        for name, span in ranges.items()
        if any(span.overflows(dtype) or span.vanishes(dtype) for dtype in LARGEST)
    }


def propose(
    bench: Bench, options: Options, first: Trial, diagnosis: Diagnosis | None = None
) -> Iterator[tuple[Policy, Trial]]:
    """Yields ever better policies with their trials. Each is the user's, plus rules that keep ops in float32.

    Once one is within tolerance, so are all later ones.
    """
    lowered = [decision.name for decision in first.measurement.plan.lowered]
    own = Matcher(options.policy, lowered)
    # A rule of the user's for a node is not overruled.
    free = {name for name in lowered if not own.for_node(name)}
    forward = {name for name in free if not naming.gradient_scope(name)}

    def tried(names: list[str]) -> tuple[Policy, Trial]:
        policy = options.policy.merged(_portable(bench, "nodes", dict.fromkeys(names, _KEEP)))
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
            # The infer-list ops after an op stay in float32 along with it.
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


def _portable(bench: Bench, section: str, by_node: Mapping[str, Any]) -> Policy:
    """A policy with these entries, under names that also match in other graphs of the same model."""
    subject = bench.subject
    nodes = [
        node for node in graph_state.all_nodes(subject.graph_def) if not naming.gradient_scope(node.name)
    ]
    layers = Layers(naming.as_written(node.name) for node in nodes)
    selectors = naming.Selectors(node.name for node in nodes)
    outermost = {naming.as_written(node.name).split("/")[0] for node in nodes if node.op in opinfo.ALLOW}
    entries: dict[str, Any] = {}
    places: dict[str, Place] = {}
    for node, entry in by_node.items():
        name = naming.as_written(node)
        scope, _, rest = name.partition("/")
        if naming.gradient_scope(name):
            entries[name] = entry
        # A model's own scope is missing in 1.15's `fit`, and where a part of the model is called alone.
        elif (subject.is_model or len(outermost) == 1) and "/" in rest and selectors.is_sole(rest):
            entries[rest] = entry
            places.update(layers.places(rest, below=scope))
        else:
            entries[selectors.of(name)] = entry
            places.update(layers.places(name))
    return Policy(**{section: entries}, layers=places)
