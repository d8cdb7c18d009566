"""Tries one candidate after another against the best so far, so that only two are in memory at a time."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from castwise.entry import compiling
from castwise.graph_rewrite.devices.device import Machine
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import Rewritten
from castwise.graph_rewrite.policy import Policy

from . import batches, calibration, proposal, timing
from .bench import Bench, Trial
from .candidates import Candidate, Tuning
from .judges import TOP1
from .progress import OutOfTime
from .timing import MARGIN, Runner

_FLOAT32 = "must_keep_origin_dtype"
_MODES = {FLOAT16: "allow_mix_precision", BFLOAT16: "allow_mix_precision_bf16"}
# These trade one cost for another, so a model may be faster without them.
_OPTIONAL_STAGES = ("fusion", "attention", "products", "memory", "norms")
# XLA cannot be stopped, and takes about this many times as long as Grappler.
_COMPILING = 6
# Below this many expected changes, a sample without any proves little.
_FEWEST_CHANGES = 3


class _Entrant(NamedTuple):
    label: str
    options: Options
    scale: float = 1.0


class Contest:
    def __init__(self, bench: Bench, given: Options, unavailable: tuple[str, ...]) -> None:
        self._bench, self._progress, self._given, self._unavailable = (
            bench,
            bench.progress,
            given,
            unavailable,
        )
        self._device = Machine(given.target).device()
        self._compiles = compiling.is_wanted(Options(xla=given.xla), self._device)
        self._start = dataclasses.replace(
            given,
            policy=Policy(shapes=bench.subject.shapes).merged(given.policy),
            xla=self._compiles,
            check_finite=None,
        )
        self._is_open = not given.names_mode or given.mode.automatic
        self._may_keep_float32 = self._is_open or given.mode.dtype is None
        self._candidates: list[Candidate] = []
        self._notes: list[str] = []
        self._seconds: float | None = None
        # The runner to beat, and its place among the candidates.
        self._holder: Runner | None = None
        self._held = 0
        self._rows = 0

    def run(self) -> Tuning:
        mode = self._given.precision_mode if self._may_keep_float32 and not self._is_open else _FLOAT32
        # The user's rules may name a 16-bit type, which holds in every mode.
        policy = Policy(shapes=self._start.policy.shapes)
        plain = _Entrant("float32", dataclasses.replace(self._start, precision_mode=mode, policy=policy))
        self._candidates.append(Candidate(self._label(plain), self._keywords(plain.options), "", True, 1.0))
        try:
            self._try_all(plain)
        except OutOfTime:
            self._notes.append("The budget ended the search. A larger one may find faster settings.")
        except KeyboardInterrupt:
            self._notes.append("Interrupted: this is the best so far.")
        finally:
            if self._holder:
                self._holder.sandbox.close()
        return self._result()

    def _try_all(self, plain: _Entrant) -> None:
        # float32 is no answer where a 16-bit mode is given.
        self._progress.must_go_on = not self._may_keep_float32
        self._progress.task = plain.label
        self._progress.step("first run")
        self._holder = self._runner(plain)
        self._note(plan=self._holder.plan)
        # Data and a judge that are of no use show here, whatever else is tried.
        self._rows = self._bench.hear(self._holder.sandbox, 1.0, batches=1).rows * len(
            self._bench.subject.feeds
        )
        self._seconds, setup_seconds = self._holder.seconds(), self._holder.setup_seconds
        fastest: tuple[float, _Entrant, set[str]] | None = None
        seen: list[set] = [set()]
        for mode in self._modes():
            entrant = self._fitted(mode, seen)
            speedup, stages = self._challenge(entrant, is_fitted=True) if entrant else (0.0, set())
            if entrant and speedup > (fastest[0] * MARGIN if fastest else 0):
                fastest = speedup, entrant, stages
        mixed = self._without_stages(*fastest) if fastest else None
        for entrant in (mixed, plain if self._may_keep_float32 else None) if self._may_switch_xla() else ():
            if entrant and not self._compiles and _COMPILING * setup_seconds > self._progress.left:
                self._notes.append("XLA was not tried, since compiling might not end within the budget.")
                break
            if entrant:
                self._challenge(
                    entrant._replace(options=dataclasses.replace(entrant.options, xla=not self._compiles))
                )

    def _modes(self) -> list[str]:
        if self._given.names_mode:
            return [str(self._given.precision_mode)] if self._given.dtype_on(self._device) else []
        if not self._device.fast:
            self._notes.append(f"No 16-bit type is faster than float32 on {self._device.description}.")
        # `auto` leaves in float32 what its cost model does not expect to pay.
        return ["auto"] * bool(self._device.fast) + [_MODES[dtype] for dtype in self._device.fast]

    def _may_switch_xla(self) -> bool:
        return self._given.xla is None and getattr(tf.test, "is_built_with_xla", lambda: False)()

    def _fitted(self, mode: str, seen: list[set]) -> _Entrant | None:
        """The mode with the policy that it needs, unless there is none or the plan has been `seen`."""
        options = dataclasses.replace(self._start, precision_mode=mode)
        dtype = str(options.dtype_on(self._device))
        label = self._progress.task = f"{dtype} where it pays" if mode == "auto" else dtype
        options, rewritten = self._calibrated(options)
        lowered = {(each.call, each.name, each.dtype) for each in rewritten.plan.lowered}
        if lowered in seen and self._may_keep_float32:
            if not lowered:
                self._notes.append(f"{mode} lowers nothing: {rewritten.plan.why_unchanged}.")
            return None
        seen.append(lowered)
        place, entrant = len(self._candidates), None
        for policy, trial in proposal.search(self._bench, options, self._bench.trial(rewritten)):
            entrant = _Entrant(
                label, dataclasses.replace(options, policy=policy), trial.measurement.loss_scale
            )
            self._candidates[place:] = [self._judged(entrant, trial)]
            self._progress.must_go_on &= not trial.verdict.ok
        last = self._candidates[-1]
        return (
            entrant if last.ok and last.plan and (last.plan.lowered or not self._may_keep_float32) else None
        )

    def _calibrated(self, options: Options) -> tuple[Options, Rewritten]:
        def with_ranges(options: Options, ranges: dict[str, Any]) -> Options:
            policy = self._bench.names.policy("ranges", ranges).merged(options.policy)
            return dataclasses.replace(options, policy=policy)

        if options.dtype_on(self._device) != FLOAT16:
            return options, self._bench.rewrite(options)
        options = with_ranges(options, calibration.ranges(self._bench.peaks()))
        rewritten = self._bench.rewrite(options)
        others = calibration.ranges(self._bench.peaks(), rewritten.plan)
        if others:
            options = with_ranges(options, others)
            rewritten = self._bench.rewrite(options)
        return options, rewritten

    def _without_stages(self, speedup: float, entrant: _Entrant, stages: set[str]) -> _Entrant:
        for stage in (stage for stage in _OPTIONAL_STAGES if stage in stages):
            skipped = tuple(name for name in table.STAGES if name in (stage, *entrant.options.skip_stages))
            other = entrant._replace(options=dataclasses.replace(entrant.options, skip_stages=skipped))
            its_speedup = self._challenge(other)[0]
            if its_speedup > speedup * MARGIN:
                speedup, entrant = its_speedup, other
        return entrant

    def _challenge(self, entrant: _Entrant, is_fitted: bool = False) -> tuple[float, set[str]]:
        """Times it, and judges it as it ran if it wins. Returns its speed-up, or 0, and its stages."""
        label = self._progress.task = self._label(entrant)
        self._progress.step("first run")
        if not is_fitted:
            self._candidates.append(Candidate(label, self._keywords(entrant.options), "not finished"))
        try:
            runner = self._runner(entrant)
        except (ValueError, tf.errors.OpError) as error:
            self._note(verdict=f"it does not run: {str(error).splitlines()[0][:200]}", ok=False)
            return 0.0, set()
        holder = self._holder
        try:
            assert holder is not None
            seconds, ratio = timing.duel(holder, runner, self._progress)
            speedup = ratio * (self._candidates[self._held].speedup or 1)
            self._seconds = self._seconds if self._held else seconds
            self._note(speedup=speedup, plan=runner.plan, **({} if is_fitted else {"verdict": "not judged"}))
            if ratio > MARGIN or not (self._held or self._may_keep_float32):
                verdict = self._bench.hear(runner.sandbox, entrant.scale)
                self._note(verdict=verdict.text, ok=verdict.ok)
                if not verdict.ok:
                    return 0.0, set()
                self._holder, self._held = runner, len(self._candidates) - 1
            return speedup, runner.stages
        finally:
            (holder if self._holder is runner and holder else runner).sandbox.close()

    def _runner(self, entrant: _Entrant) -> Runner:
        skipped = (*entrant.options.skip_stages, *self._unavailable)
        return Runner(
            self._bench.subject, dataclasses.replace(entrant.options, skip_stages=skipped), entrant.scale
        )

    def _note(self, **findings: Any) -> None:
        self._candidates[-1] = self._candidates[-1]._replace(**findings)

    def _judged(self, entrant: _Entrant, trial: Trial) -> Candidate:
        keywords = self._keywords(entrant.options)
        return Candidate(
            self._label(entrant), keywords, trial.verdict.text, trial.verdict.ok, plan=trial.rewritten.plan
        )

    def _label(self, entrant: _Entrant) -> str:
        skipped = [
            f"no {name}" for name in entrant.options.skip_stages if name not in self._given.skip_stages
        ]
        return ", ".join([entrant.label, *["XLA"] * bool(entrant.options.xla), *skipped])

    def _keywords(self, options: Options) -> dict[str, Any]:
        keywords = {
            "precision_mode": options.precision_mode,
            "policy": options.policy,
            "xla": options.xla,
            "skip_stages": list(options.skip_stages) or None,
            "target": options.target,
            "input_shapes": dict(options.input_shapes) or None,
            "check_finite": self._given.check_finite,
        }
        return {key: value for key, value in keywords.items() if value is not None}

    def _result(self) -> Tuning:
        subject, judge, candidates = self._bench.subject, self._bench.judge, self._candidates
        if not (self._held or self._may_keep_float32):
            untried = Candidate(str(self._given.precision_mode), self._keywords(self._start), "not finished")
            candidates += [untried] * (len(candidates) == 1)
            self._held = 1
        best = candidates[self._held]
        if judge.given == TOP1 and self._held and 0 < self._rows * judge.tolerance < _FEWEST_CHANGES:
            needed = round(_FEWEST_CHANGES / judge.tolerance)
            self._notes.append(
                f"About {self._rows} choices are too few to show that agreement: give {needed} or more."
            )
        if best.options.get("xla") and len({str(batches.shapes(each)) for each in subject.batches}) > 1:
            self._notes.append(
                "XLA compiles again for each new shape of a batch, which is not in these times."
            )
        if self._given.target:
            self._notes.append(
                f"The plans are for {self._device.description}, but the times are this machine's."
            )
        count = len(subject.feeds)
        heading = (
            f"Tuned {'a training step' if subject.ends.gradients else 'inference'} of {subject.name} on "
            f"{count} batch{'es' * (count > 1)} in {self._progress.elapsed:.0f} s, on "
            f"{Machine().device().description}. Tolerance {judge.tolerance:g}."
        )
        return Tuning(tuple(candidates), best, heading, self._seconds, tuple(self._notes))
