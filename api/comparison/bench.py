"""Runs the subject in float32 once, and in mixed precision under any policy."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Collection, NamedTuple

import numpy as np
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base import notices
from castwise.base.tf import gpus
from castwise.graph_rewrite.graph import precision
from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import Rewritten, rewrite_graph
from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.policy import Policy
from castwise.trials import sandbox, traces
from castwise.trials.probes import Probed, Site
from castwise.trials.subjects import Subject
from castwise.trials.traces import Sketch, Trace

from .results import Measurement, Parting

# Later batches have larger gradients than the sample.
_SCALE_HEADROOM = 8
_LARGEST_SCALE_EXPONENT = 24
_ROUNDS_TO_ZERO_IN_FLOAT16 = 2.0**-25


class Trial(NamedTuple):
    measurement: Measurement
    # The rest is known only for a trial that was probed and failed.
    parting: Parting | None = None
    # The lowered ops with float32 values that their type cannot hold.
    out_of_range: tuple[Site, ...] = ()
    # The lowered ops that ran, from the parting backwards in time, and then the later ones.
    suspects: tuple[Site, ...] = ()


class Bench:
    def __init__(
        self, subject: Subject, options: Options, tolerance: float, gradient_tolerance: float
    ) -> None:
        self.subject = subject
        self.options = options
        self._tolerance = tolerance
        self._gradient_tolerance = gradient_tolerance
        sandbox.make_repeatable(subject.graph_def)
        self._as_given = self._rewrite(options.policy)
        lowered = _lowered(self._as_given.plan)
        self._reference = Trace()
        with gpus.without_tf32():
            self._outputs, self._gradients = self._run(subject.graph_def, 1.0, self._reference, lowered)
        for label, value in {**self._outputs, **self._gradients}.items():
            if np.asarray(value).dtype.kind == "f" and not np.isfinite(value).all():
                notices.warn(f"{label} is not finite even in float32; compare ignores such values")
                break
        has_scale = self._gradients and FLOAT16 in lowered.values()
        self._scaled = self._find_scaled(lowered) if has_scale else set()

    def first_trial(self) -> Trial:
        trial = self._trial(self._as_given, probe=False)
        return trial if trial.measurement.ok else self._trial(self._as_given, probe=True)

    def trial(self, policy: Policy, probe: bool) -> Trial:
        return self._trial(self._rewrite(policy), probe)

    def _rewrite(self, policy: Policy) -> Rewritten:
        subject, options = self.subject, dataclasses.replace(self.options, policy=policy)
        feeds = [*subject.feeds, subject.ends.scale]
        return rewrite_graph(subject.graph_def, options, feeds, subject.fetches, subject.name)

    def _run(
        self,
        graph_def: GraphDef,
        scale: float,
        trace: Trace | None,
        with_inputs: Collection[tuple[str, str]] = (),
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        subject, ends = self.subject, self.subject.ends
        probed = Probed(graph_def, trace, with_inputs) if trace else None
        feeds = {**subject.feeds, ends.scale: scale}
        values = sandbox.run(probed.graph_def if probed else graph_def, subject.state, feeds, subject.fetches)
        gradients = (value / scale for value in values[len(ends.outputs) :])
        return dict(zip(ends.outputs, values)), dict(zip(ends.gradients, gradients))

    def _find_scaled(self, lowered: Collection[tuple[str, str]]) -> set[tuple[Site, int]]:
        """The tensors, as a site and an index, that grow with the loss scale. Those are the gradients."""
        doubled = Trace()
        self._run(self.subject.graph_def, 2.0, doubled, lowered)
        return {
            (site, index)
            for site, runs in self._reference.sketches.items()
            for before, after in zip(runs, doubled.sketches[site])
            for index, (single, double) in enumerate(zip(before, after))
            if single.peak and math.isclose(double.peak, 2 * single.peak, rel_tol=0.01)
        }

    def _trial(self, rewritten: Rewritten, probe: bool) -> Trial:
        plan = rewritten.plan
        lowered = _lowered(plan)
        in_float16 = [
            run[index]
            for site, index in self._scaled
            if lowered.get(site.key) == FLOAT16
            for run in self._reference.sketches[site]
        ]
        scale = _loss_scale(in_float16)
        rounded = {(d.function, d.name): d.dtype for d in plan.lowered if d.emulated and not d.results}
        trace = Trace(rounded) if probe else None
        outputs, gradients = self._run(rewritten.graph_def, scale, trace)

        output_errors = {label: traces.peak_error(self._outputs[label], outputs[label]) for label in outputs}
        by_variable = {
            label: traces.norm_error([self._gradients[label]], [gradients[label]]) for label in gradients
        }
        overall = traces.norm_error(list(self._gradients.values()), list(gradients.values()))
        outputs_ok = max(output_errors.values()) <= self._tolerance
        measurement = Measurement(
            plan,
            outputs_ok and overall <= self._gradient_tolerance,
            output_errors,
            overall if gradients else None,
            by_variable,
            scale,
            _underflow(in_float16, 1.0),
            _underflow(in_float16, scale),
        )
        if trace is None or measurement.ok:
            return Trial(measurement)
        is_finite = math.isfinite(overall + measurement.output_error)
        limit = math.inf if not is_finite else self._gradient_tolerance if outputs_ok else self._tolerance
        return self._diagnosed(measurement, trace, limit)

    def _diagnosed(self, measurement: Measurement, trace: Trace, limit: float) -> Trial:
        """Finds the first op whose error reaches `limit`, or else the one with the largest."""
        scale, lowered = measurement.loss_scale, _lowered(measurement.plan)
        # A gradient's op may run before a forward one that it does not depend on.
        order = sorted(trace.order, key=lambda step: bool(GRADIENT.match(step[0].name)))
        parting, time = None, len(order)
        for now, (site, run) in enumerate(order):
            expected = self._reference.sketches.get(site, [])
            if run >= len(expected):
                continue
            pairs = zip(self._at_scale(site, expected[run], scale), trace.sketches[site][run])
            error = max(traces.sketch_error(*pair) for pair in pairs)
            if error > (parting.error if parting else 0):
                parting, time = Parting(site.name, site.op, error, max(s.peak for s in expected[run])), now
            if error >= limit:
                break
        by_suspicion = [*reversed(order[: time + 1]), *order[time + 1 :]]
        suspects = tuple(dict.fromkeys(site for site, _ in by_suspicion if site.key in lowered))
        out_of_range = tuple(
            site
            for site in suspects
            if any(
                sketch.peak > precision.LARGEST[lowered[site.key]]
                for run in self._reference.sketches.get(site, [])
                for sketch in run
            )
        )
        return Trial(measurement, parting, out_of_range, suspects)

    def _at_scale(self, site: Site, sketches: list[Sketch], scale: float) -> list[Sketch]:
        return [
            sketch._replace(sample=sketch.sample * scale) if (site, index) in self._scaled else sketch
            for index, sketch in enumerate(sketches)
        ]


def _lowered(plan: Plan) -> dict[tuple[str, str], str]:
    return {(decision.function, decision.name): decision.dtype for decision in plan.lowered}


def _loss_scale(gradients: list[Sketch]) -> float:
    """The largest power of two that leaves room above the largest gradient, and at least 1."""
    peak = max((sketch.peak for sketch in gradients), default=0)
    if not peak:
        return 1.0
    exponent = math.floor(math.log2(precision.LARGEST[FLOAT16] / (_SCALE_HEADROOM * peak)))
    return 2.0 ** min(max(exponent, 0), _LARGEST_SCALE_EXPONENT)


def _underflow(gradients: list[Sketch], scale: float) -> float:
    lost = nonzero = 0.0
    for sketch in gradients:
        sizes = np.abs(sketch.sample[sketch.sample != 0])
        weight = sketch.size / max(sketch.sample.size, 1)
        lost += weight * int(np.count_nonzero(sizes <= _ROUNDS_TO_ZERO_IN_FLOAT16 / scale))
        nonzero += weight * sizes.size
    return lost / nonzero if nonzero else 0.0
