"""Runs the subject in mixed precision beside float32, batch by batch, and finds where they diverge."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Iterable, NamedTuple

import numpy as np

from castwise.base.tf import gpus
from castwise.comparison.results import Measurement, Parting
from castwise.graph_rewrite.graph import graph_state, naming, opinfo, precision
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import Rewritten, rewrite_graph
from castwise.graph_rewrite.plan import Plan

from . import sandbox, traces
from .judges import Evaluation, Judge, Verdict
from .probes import Listener, Probed, Site
from .progress import Progress
from .sandbox import Sandbox
from .subjects import Subject
from .traces import Peaks, Sketch, Trace

# Later batches have larger gradients than the sample.
_SCALE_HEADROOM = 8
_LARGEST_SCALE_EXPONENT = 24
_ROUNDS_TO_ZERO_IN_FLOAT16 = 2.0**-25
_SMALL_ERROR = 0.03


class Trial(NamedTuple):
    measurement: Measurement
    verdict: Verdict
    rewritten: Rewritten


class Diagnosis(NamedTuple):
    first_bad_op: Parting | None
    # The lowered ops that ran, from the first bad op backwards in time, and then the later ones.
    suspects: tuple[Site, ...]


class Bench:
    """Rewrites a subject, and measures each rewrite against float32.

    Memory does not grow with the data: float32 runs again beside each trial, and only sums are kept.
    """

    def __init__(self, subject: Subject, options: Options, judge: Judge, progress: Progress) -> None:
        self.subject, self.judge, self.progress = subject, judge, progress
        # Only a forced mode can go wrong in an op that merely moves values.
        self._probes_all = options.mode.forced
        self._is_random = sandbox.make_repeatable(subject.graph_def)
        needed = [*subject.fetches, *subject.setup, *subject.feeds[0], subject.endpoints.scale]
        self._graph_def = graph_state.pruned(subject.graph_def, needed)
        self._reference = Sandbox(subject, self._graph_def)
        self._peaks: Peaks | None = None
        self._scaled: set[tuple[Site, int]] | None = None
        self._traces: dict[int, Trace] = {}

    def close(self) -> None:
        self._reference.close()

    def peaks(self) -> Peaks:
        """The largest magnitudes that each op reads and writes in float32, over all batches."""
        if self._peaks is None:
            peaks = Peaks()
            self._listen(peaks, range(len(self.subject.feeds)), "measuring ranges")
            self._peaks = peaks
        return self._peaks

    def rewrite(self, options: Options) -> Rewritten:
        self.progress.step("planning")
        subject = self.subject
        feeds = [*subject.feeds[0], subject.endpoints.scale]
        # What the run-time check would hide or cure is what a trial has to show.
        options = dataclasses.replace(options, verify=False)
        return rewrite_graph(
            self._graph_def, options, feeds, [*subject.fetches, *subject.setup], subject.name
        )

    def trial(self, rewritten: Rewritten) -> Trial:
        plan, scale = rewritten.plan, self.loss_scale(rewritten.plan)
        with Sandbox(self.subject, rewritten.graph_def) as mixed:
            verdict = self.evaluate(mixed, scale)
        gradients = [run[i] for site, i in self._in_float16(plan) for run in self._trace(0).sketches[site]]
        measurement = Measurement(
            plan,
            verdict.ok,
            verdict.output_errors,
            verdict.gradient_error,
            verdict.gradient_errors,
            scale,
            _underflow(gradients, 1.0),
            _underflow(gradients, scale),
            verdict.top1_agreement,
            verdict.kl_divergence,
            verdict.score,
            verdict.text if self.judge.given else "",
        )
        return Trial(measurement, verdict, rewritten)

    def evaluate(self, mixed: Sandbox, scale: float, batches: int | None = None) -> Verdict:
        """Judges all batches, or those up to one whose results are not finite."""
        evaluation, count = Evaluation(self.judge, self.subject), batches or len(self.subject.feeds)
        for box in (mixed, self._reference) if self._is_random else ():
            box.close()
        for batch in range(count):
            self.progress.step(f"batch {batch + 1} of {count}")
            evaluation.add(batch, self._expected(batch), mixed.run(batch, scale), scale)
            if not evaluation.is_finite:
                break
        return evaluation.verdict()

    def loss_scale(self, plan: Plan) -> float:
        """The largest power of two that leaves room above the largest gradient, and at least 1."""
        peak = max((self.peaks().of[site][index] for site, index in self._in_float16(plan)), default=0)
        if not peak:
            return 1.0
        exponent = math.floor(math.log2(precision.LARGEST[FLOAT16] / (_SCALE_HEADROOM * peak)))
        return 2.0 ** min(max(exponent, 0), _LARGEST_SCALE_EXPONENT)

    def out_of_range(self, plan: Plan) -> list[Site]:
        """The lowered ops with float32 values that their type cannot hold. Only matrix ops, if any."""
        lowered = lowered_types(plan)
        sites = [
            site
            for site, peaks in self.peaks().of.items()
            if site.key in lowered and max(peaks) > precision.LARGEST[lowered[site.key]]
        ]
        return [site for site in sites if site.op in opinfo.ALLOW] or sites

    def diagnose(self, trial: Trial) -> Diagnosis:
        """Finds the first op whose error is too large, or else the one with the largest."""
        verdict, plan, scale = trial.verdict, trial.rewritten.plan, trial.measurement.loss_scale
        error = max(verdict.output_errors.values())
        is_finite = math.isfinite(error + (verdict.gradient_error or 0))
        limit = self.judge.gradient_tolerance if verdict.outputs_ok else self.judge.tolerance
        reference, lowered = self._trace(verdict.worst_batch), lowered_types(plan)
        trace = Trace({(d.function, d.name): d.dtype for d in plan.lowered if d.emulated and not d.results})
        self._listen(trace, [verdict.worst_batch], "tracing the error", scale, trial.rewritten)
        # A gradient's op may run before a forward one that it does not depend on.
        order = sorted(trace.order, key=lambda step: bool(naming.gradient_scope(step[0].name)))
        first_bad, time = None, len(order)
        for now, (site, run) in enumerate(order):
            expected = reference.sketches.get(site, [])
            if run >= len(expected):
                continue
            pairs = zip(self._at_scale(site, expected[run], scale), trace.sketches[site][run])
            off = max(traces.sketch_error(*pair) for pair in pairs)
            if off > (first_bad.error if first_bad else 0):
                first_bad, time = Parting(site.name, site.op, off, max(s.peak for s in expected[run])), now
            if off >= (limit if is_finite else math.inf):
                break
        # The outputs are near by their size, so it is their own rounding that the judge minds first.
        if not verdict.outputs_ok and (error <= _SMALL_ERROR if self.judge.given else error <= limit):
            first_bad, time = None, sum(not naming.gradient_scope(site.name) for site, _ in order) - 1
        by_suspicion = [*reversed(order[: time + 1]), *order[time + 1 :]]
        return Diagnosis(
            first_bad, tuple(dict.fromkeys(site for site, _ in by_suspicion if site.key in lowered))
        )

    def _expected(self, batch: int) -> tuple[dict[str, Any], dict[str, Any]]:
        with gpus.without_tf32():
            outputs, gradients = self._reference.run(batch)
        for label, values in (*outputs.items(), *gradients.items()):
            if not _is_finite(np.asarray(values), may_be_masked=label in outputs):
                raise ValueError(
                    f"{label if label in outputs else f'the gradient of {label}'} is not finite even in "
                    f"float32, on batch {batch + 1}, so a comparison would prove nothing. Look for NaN or "
                    "inf in the data and the weights."
                )
        return outputs, gradients

    def _listen(
        self,
        listener: Listener,
        batches: Iterable[int],
        what: str,
        scale: float = 1.0,
        rewritten: Rewritten | None = None,
    ) -> None:
        self.progress.step(what)
        graph_def = rewritten.graph_def if rewritten else self._graph_def
        probed = Probed(graph_def, listener, self._is_watched, with_inputs=rewritten is None)
        with Sandbox(self.subject, probed.graph_def) as box, gpus.without_tf32():
            for batch in batches:
                self.progress.step(f"{what}, batch {batch + 1}")
                box.run(batch, scale)

    def _is_watched(self, site: Site) -> bool:
        return self._probes_all or site.op not in opinfo.EXACT

    def _trace(self, batch: int) -> Trace:
        """The float32 trace of a batch. The first batch's is kept, and the latest other one."""
        if batch not in self._traces:
            trace = Trace()
            self._listen(trace, [batch], "tracing float32")
            self._traces = {**{key: kept for key, kept in self._traces.items() if not key}, batch: trace}
        return self._traces[batch]

    def _in_float16(self, plan: Plan) -> list[tuple[Site, int]]:
        """The gradients among the tensors of float16 ops, each as a site and an index."""
        lowered = lowered_types(plan)
        if not (self.subject.endpoints.gradients and FLOAT16 in lowered.values()):
            return []
        if self._scaled is None:
            doubled = Peaks()
            self._listen(doubled, [0], "finding the gradients", 2.0)
            self._scaled = {
                (site, index)
                for site, runs in self._trace(0).sketches.items()
                for index, double in enumerate(doubled.of[site])
                if double and math.isclose(double, 2 * max(run[index].peak for run in runs), rel_tol=0.01)
            }
        return [(site, index) for site, index in self._scaled if lowered.get(site.key) == FLOAT16]

    def _at_scale(self, site: Site, sketches: list[Sketch], scale: float) -> list[Sketch]:
        return [
            sketch._replace(sample=sketch.sample * scale) if (site, index) in (self._scaled or ()) else sketch
            for index, sketch in enumerate(sketches)
        ]


def _is_finite(values: np.ndarray, may_be_masked: bool) -> bool:
    """Whether all values are finite, allowing -inf for masked logits if `may_be_masked`."""
    if values.dtype.kind in "biuOSU":
        return True
    # NumPy cannot test the bfloat16 of older releases.
    values = values.astype(np.float32) if values.itemsize == 2 else values
    finite = np.isfinite(values)
    if finite.all() or not may_be_masked or values.ndim < 2:
        return bool(finite.all())
    return bool((finite | (values == -np.inf)).all() and finite.any(-1).all())


def lowered_types(plan: Plan) -> dict[tuple[str, str], str]:
    """The 16-bit type of each lowered op, by its `Site.key`."""
    return {(decision.function, decision.name): decision.dtype for decision in plan.lowered}


def _underflow(gradients: list[Sketch], scale: float) -> float:
    lost = nonzero = 0.0
    for sketch in gradients:
        sizes = np.abs(sketch.sample[sketch.sample != 0])
        weight = sketch.size / max(sketch.sample.size, 1)
        lost += weight * int(np.count_nonzero(sizes <= _ROUNDS_TO_ZERO_IN_FLOAT16 / scale))
        nonzero += weight * sizes.size
    return lost / nonzero if nonzero else 0.0
