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
from castwise.graph_rewrite.policy import Policy
from castwise.tuning.results import Candidate, Tuning
from castwise.verification.speed import MARGIN

from . import batches, policies, timing
from .bench import Bench, Trial
from .judges import TOP1
from .progress import OutOfTime
from .timing import Runner

_FLOAT32 = "must_keep_origin_dtype"
_MODES = {FLOAT16: "allow_mix_precision", BFLOAT16: "allow_mix_precision_bf16"}
# These trade one cost for another, so a model may be faster without them.
_OPTIONAL_STAGES = ("fusion", "matmuls", "attention", "products", "memory", "norms")
# XLA cannot be stopped, and takes about this many times as long as Grappler.
_COMPILING = 6
# Below this many expected changes, a sample without any proves little.
_FEWEST_CHANGES = 3


class _Configuration(NamedTuple):
    """What a candidate runs with."""

    label: str
    options: Options
    scale: float = 1.0


class Search:
    """A greedy search over modes, then optional stages, then XLA."""

    def __init__(self, bench: Bench, given: Options, unavailable: tuple[str, ...]) -> None:
        self._bench, self._progress = bench, bench.progress
        self._given, self._unavailable = given, unavailable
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
        self._best: Runner | None = None
        self._best_index = 0
        self._rows = 0

    def run(self) -> Tuning:
        mode = self._given.precision_mode if self._may_keep_float32 and not self._is_open else _FLOAT32
        # The user's rules may name a 16-bit type, which holds in every mode.
        policy = Policy(shapes=self._start.policy.shapes)
        plain = _Configuration(
            "float32", dataclasses.replace(self._start, precision_mode=mode, policy=policy)
        )
        self._candidates.append(Candidate(self._label(plain), self._keywords(plain.options), "", True, 1.0))
        try:
            self._try_all(plain)
        except OutOfTime:
            self._notes.append("The budget ended the search. A larger one may find faster settings.")
        except KeyboardInterrupt:
            self._notes.append("Interrupted: this is the best so far.")
        finally:
            if self._best:
                self._best.sandbox.close()
        return self._result()

    def _try_all(self, plain: _Configuration) -> None:
        # float32 is no answer where a 16-bit mode is given.
        self._progress.must_go_on = not self._may_keep_float32
        self._progress.task = plain.label
        self._progress.step("first run")
        self._best = self._runner(plain)
        self._record(plan=self._best.plan)
        # Data and a judge that are of no use show here, whatever else is tried.
        verdict = self._bench.evaluate(self._best.sandbox, 1.0, batches=1)
        self._rows = verdict.rows * len(self._bench.subject.feeds)
        self._seconds, setup_seconds = self._best.seconds(), self._best.setup_seconds
        fastest: tuple[float, _Configuration, set[str]] | None = None
        seen: list[set] = [set()]
        for mode in self._modes():
            config = self._fitted(mode, seen)
            speedup, stages = self._try(config, is_fitted=True) if config else (0.0, set())
            if config and speedup > (fastest[0] * MARGIN if fastest else 0):
                fastest = speedup, config, stages
        mixed = self._without_stages(*fastest) if fastest else None
        for config in (mixed, plain if self._may_keep_float32 else None) if self._may_switch_xla() else ():
            if config and not self._compiles and _COMPILING * setup_seconds > self._progress.left:
                self._notes.append("XLA was not tried, since compiling might not end within the budget.")
                break
            if config:
                self._try(
                    config._replace(options=dataclasses.replace(config.options, xla=not self._compiles))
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

    def _fitted(self, mode: str, seen: list[set]) -> _Configuration | None:
        """The mode with a policy that brings it within tolerance, if there is one and the plan is new."""
        options = dataclasses.replace(self._start, precision_mode=mode)
        dtype = str(options.dtype_on(self._device))
        label = self._progress.task = f"{dtype} where it pays" if mode == "auto" else dtype
        if dtype == FLOAT16:
            options, rewritten = policies.calibrate(self._bench, options)
        else:
            rewritten = self._bench.rewrite(options)
        lowered = {(op.call, op.name, op.dtype) for op in rewritten.plan.lowered}
        if lowered in seen and self._may_keep_float32:
            if not lowered:
                self._notes.append(f"{mode} lowers nothing: {rewritten.plan.why_unchanged}.")
            return None
        seen.append(lowered)
        place, config = len(self._candidates), None
        for policy, trial in policies.propose(self._bench, options, self._bench.trial(rewritten)):
            config = _Configuration(
                label, dataclasses.replace(options, policy=policy), trial.measurement.loss_scale
            )
            self._candidates[place:] = [self._judged(config, trial)]
            self._progress.must_go_on &= not trial.verdict.ok
        last = self._candidates[-1]
        return config if last.ok and last.plan and (last.plan.lowered or not self._may_keep_float32) else None

    def _without_stages(self, speedup: float, config: _Configuration, stages: set[str]) -> _Configuration:
        for stage in (stage for stage in _OPTIONAL_STAGES if stage in stages):
            skipped = tuple(name for name in table.STAGES if name in (stage, *config.options.skip_stages))
            other = config._replace(options=dataclasses.replace(config.options, skip_stages=skipped))
            its_speedup = self._try(other)[0]
            if its_speedup > speedup * MARGIN:
                speedup, config = its_speedup, other
        return config

    def _try(self, config: _Configuration, is_fitted: bool = False) -> tuple[float, set[str]]:
        """Times it against the best, and judges it if it wins. Returns its speed-up or 0, and its stages."""
        label = self._progress.task = self._label(config)
        self._progress.step("first run")
        if not is_fitted:
            self._candidates.append(Candidate(label, self._keywords(config.options), "not finished"))
        try:
            runner = self._runner(config)
        except (ValueError, tf.errors.OpError) as error:
            self._record(verdict=f"it does not run: {str(error).splitlines()[0][:200]}", ok=False)
            return 0.0, set()
        best = self._best
        try:
            assert best is not None
            seconds, ratio = timing.time_pair(best, runner, self._progress)
            speedup = ratio * (self._candidates[self._best_index].speedup or 1)
            self._seconds = self._seconds if self._best_index else seconds
            self._record(
                speedup=speedup, plan=runner.plan, **({} if is_fitted else {"verdict": "not judged"})
            )
            if ratio > MARGIN or not (self._best_index or self._may_keep_float32):
                verdict = self._bench.evaluate(runner.sandbox, config.scale)
                self._record(verdict=verdict.text, ok=verdict.ok)
                if not verdict.ok:
                    return 0.0, set()
                self._best, self._best_index = runner, len(self._candidates) - 1
            return speedup, runner.stages
        finally:
            (best if self._best is runner and best else runner).sandbox.close()

    def _runner(self, config: _Configuration) -> Runner:
        skipped = (*config.options.skip_stages, *self._unavailable)
        return Runner(
            self._bench.subject, dataclasses.replace(config.options, skip_stages=skipped), config.scale
        )

    def _record(self, **findings: Any) -> None:
        self._candidates[-1] = self._candidates[-1]._replace(**findings)

    def _judged(self, config: _Configuration, trial: Trial) -> Candidate:
        keywords = self._keywords(config.options)
        return Candidate(
            self._label(config), keywords, trial.verdict.text, trial.verdict.ok, plan=trial.rewritten.plan
        )

    def _label(self, config: _Configuration) -> str:
        skipped = [f"no {name}" for name in config.options.skip_stages if name not in self._given.skip_stages]
        return ", ".join([config.label, *["XLA"] * bool(config.options.xla), *skipped])

    def _keywords(self, options: Options) -> dict[str, Any]:
        keywords = {
            "precision_mode": options.precision_mode,
            "policy": options.policy,
            "xla": options.xla,
            "skip_stages": list(options.skip_stages) or None,
            "target": options.target,
            "input_shapes": dict(options.input_shapes) or None,
            "verify": self._given.verify,
            "check_finite": self._given.check_finite,
        }
        return {key: value for key, value in keywords.items() if value is not None}

    def _result(self) -> Tuning:
        subject, judge, candidates = self._bench.subject, self._bench.judge, self._candidates
        if not (self._best_index or self._may_keep_float32):
            untried = Candidate(str(self._given.precision_mode), self._keywords(self._start), "not finished")
            candidates += [untried] * (len(candidates) == 1)
            self._best_index = 1
        best = candidates[self._best_index]
        if judge.given == TOP1 and self._best_index and 0 < self._rows * judge.tolerance < _FEWEST_CHANGES:
            needed = round(_FEWEST_CHANGES / judge.tolerance)
            self._notes.append(
                f"About {self._rows} choices are too few to show that agreement: give {needed} or more."
            )
        if best.options.get("xla") and len({str(batches.shapes(batch)) for batch in subject.batches}) > 1:
            self._notes.append(
                "XLA compiles again for each new shape of a batch, which is not in these times."
            )
        if self._given.target:
            self._notes.append(
                f"The plans are for {self._device.description}, but the times are this machine's."
            )
        count = len(subject.feeds)
        heading = (
            f"Tuned {'a training step' if subject.endpoints.gradients else 'inference'} of {subject.name} on "
            f"{count} batch{'es' * (count > 1)} in {self._progress.elapsed:.0f} s, on "
            f"{Machine().device().description}. Tolerance {judge.tolerance:g}."
        )
        return Tuning(tuple(candidates), best, heading, self._seconds, tuple(self._notes))
