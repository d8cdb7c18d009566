"""Decides when a graph's calls are checked, and keeps what the checks have found."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import os
import threading
import traceback
import weakref
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from castwise.base import notices
from castwise.base.amounts import percent
from castwise.base.tf import eager_ops
from castwise.graph_rewrite import bridge, history, pipeline
from castwise.graph_rewrite.analysis.outline import Outline
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import naming, opinfo, sizes
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.findings import RAW_INPUTS, Findings, Kept
from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.stages import checks

from . import calls, speed
from .accuracy import Inspection, Lowered, Outcome, Sites
from .calls import Call, InputError, Shapes
from .effects import Effects, Kernels
from .slicing import Slice

# The calls 1, 5, 25 and so on are checked, until they are this far apart.
_GROWTH, _LONGEST_INTERVAL = 5, 10_000
# While all examples are alike, so many calls in a row are checked.
PATIENCE = 8
# Inputs that are this many times larger or smaller count as much different.
_OTHER_SIZE = 4
# A larger program is analysed again for each check, so that its constants are not held twice.
_LARGEST_HELD = 16 << 20
# So is any but the latest few.
_MOST_HELD = 16
# A float32 call with more results of matrix ops than this might not fit where the lowered one does.
_MOST_REHEARSED = 16 << 20
_FEWEST_IN_DOUBT, _SECONDS_IN_DOUBT = 5, 0.2
# So short a timing may be off by this much, and in doubt float32 is the safer choice.
_LEAST_GAIN = 1.1

_holders: collections.deque[weakref.ref[Verifier]] = collections.deque()


def next_check(calls: int) -> int:
    return min(calls * _GROWTH, calls + _LONGEST_INTERVAL)


class _Survey(NamedTuple):
    program: Program
    lowered: Lowered
    sites: Sites
    slice: Slice
    kernels: Kernels


class Verifier:
    """For the calls of one function under one setting, or of a session for the same feeds and fetches."""

    def __init__(self, shown: list[Plan]) -> None:
        """`shown` has the plans that were announced when the function was traced."""
        self.findings: Findings | None = Findings()
        self._caller = bridge.Caller(self.findings, self._publish)
        self._lock = threading.RLock()
        self._calls = self._checks = 0
        self._due: float = 1
        # The sizes of the arguments that count as seen, and that of all inputs which the plan is for.
        self._smallest, self._largest = math.inf, -math.inf
        self._planned_size: int | None = None
        self._was_smaller = self._has_run = self._is_pure = False
        self._survey: _Survey | None = None
        self._paying: set[str] = set()
        self._outcome: Outcome | None = None
        self._speed: tuple[str, float] | None = None
        self._shown = {_key(plan): plan for plan in shown}

    def call(self, call: Call, size: int) -> Any:
        """Runs the call, after a check if one is due. `size` counts the elements of its open arguments."""
        self._calls += 1
        if self._calls >= self._due or not self._smallest <= size <= self._largest:
            with self._lock:
                if self._calls >= self._due or not self._smallest <= size <= self._largest:
                    self._check(call, size)
        while True:
            try:
                self._has_run = True
                return bridge.run_for(self._caller, call.run, self.findings)
            except tf.errors.InvalidArgumentError as error:
                with self._lock:
                    if not self._cure(call, size, checks.culprit(error.message)):
                        raise

    def check(self, call: Call) -> None:
        """Checks a call that will not run."""
        self._calls += 1
        self._check(call, 0)

    def release(self) -> None:
        """Lets go of the analysis, unless a check is using it."""
        if self._lock.acquire(blocking=False):
            self._survey = None
            self._lock.release()

    def _cure(self, call: Call, size: int, culprit: str | None) -> bool:
        """Keeps an op that has overflowed in float32. Returns whether the call can simply run again."""
        if not (culprit and self.findings) or any(op.name == culprit for op in self.findings.kept):
            return False
        overflowed = Kept(culprit, "on your data, a value is too large for 16 bits", "it gave inf or NaN")
        before = self.findings
        if self._is_pure:
            # A check finds all the ops that overflow at once.
            self._check(call, size)
        else:
            self._due = 0
        if self.findings == before:
            self._adopt(
                call, before._replace(kept=(*before.kept, overflowed), generation=before.generation + 1)
            )
        return self._is_pure

    def _check(self, call: Call, size: int) -> None:
        self._checks += 1
        try:
            with eager_ops.eagerly(), pipeline.without_cycle_collection():
                findings = self._measured(call, self.findings) if self.findings else None
        except InputError as error:
            # The call would have raised this, and has not run.
            self._checks -= 1
            raise error.args[0] from None
        except Exception:
            if os.environ.get("CASTWISE_STRICT"):
                raise
            notices.warn(
                f"the run-time check of {call.name} failed. This is a fault of castwise's; please report it."
                f"\n{traceback.format_exc()}"
            )
            findings, self._survey = None, None
        self._smallest, self._largest = (
            min(self._smallest, size / _OTHER_SIZE),
            max(self._largest, size * _OTHER_SIZE),
        )
        if findings is None:
            self._due, self._smallest, self._largest = math.inf, -math.inf, math.inf
            findings = self.findings if self._has_run else None
        elif self._outcome and not self._outcome.is_conclusive and self._checks < PATIENCE:
            self._due = self._calls + 1
        elif self._calls >= self._due:
            self._due = next_check(self._calls)
        self._adopt(call, findings)

    def _is_open(self) -> bool:
        """Whether anything that a check could take back is lowered."""
        return bool(self._paying) or (self._has_run and any(plan.lowered for plan in self._shown.values()))

    def _adopt(self, call: Call, findings: Findings | None) -> None:
        is_new = findings != self.findings
        if is_new:
            self.findings, self._caller = findings, bridge.Caller(findings, self._publish)
        for plan in call.plans(findings) if is_new or not self._has_run else ():
            self._publish(plan)
        for key, plan in self._shown.items():
            self._shown[key] = self.annotated(plan)
            history.replace(plan, self._shown[key])

    def _measured(self, call: Call, findings: Findings) -> Findings | None:
        given, shapes = findings, call.shapes()
        findings = findings._replace(generation=findings.generation + self._has_run)
        if self._has_run and not (self._planned_size or self._is_open()):
            return given
        program = self._survey.program if self._survey else call.outline()
        if program is None:
            return None
        shapes.update(call.peek(program))
        size = sum(map(sizes.product, shapes.values()))
        is_first, is_resized = self._planned_size is None, self._is_resized(size)
        if is_resized:
            kept = tuple(op for op in findings.kept if not op.is_slow)
            findings = Findings(kept, _of_main(shapes), generation=findings.generation)
            self._planned_size = size
            program = (self._survey and call.outline()) or program
        if isinstance(program, Outline):
            program = program.analysed(Options(findings=findings).sizes())
        if is_resized:
            findings = findings._replace(shapes=findings.shapes + _of_callees(program))
        paying = self._paying
        if is_resized or self._survey is None:
            self._survey = self._surveyed(call, program, findings if is_resized else given)
        if self._survey.lowered and (is_resized or self._is_open()):
            findings = self._accurate(call, findings, is_resized)
        if is_resized:
            findings = self._fast(call, findings)
        lowered = {} if findings.slower else self._survey.lowered
        self._paying = {node.name for node, lowering in lowered.items() if lowering.pays and lowering.is_open}
        if _bytes(program) > _LARGEST_HELD:
            self._survey = None
        # A new plan costs time, and starts seeded random ops anew.
        is_same = paying == self._paying and {op.name for op in given.kept} >= {
            op.name for op in findings.kept
        }
        return given if is_same and not is_first else findings

    def _is_resized(self, size: int) -> bool:
        """One small call may be the end of an epoch, so the plan waits for a second."""
        if self._planned_size is None:
            return True
        was_smaller, self._was_smaller = self._was_smaller, size * _OTHER_SIZE <= self._planned_size != 0
        return size >= _OTHER_SIZE * self._planned_size != size or (was_smaller and self._was_smaller)

    def _surveyed(self, call: Call, program: Program, findings: Findings) -> _Survey:
        lowered = calls.lowered_ops(program, call.decide(program, findings))
        _holders.append(weakref.ref(self))
        oldest = _holders.popleft()() if len(_holders) > _MOST_HELD else None
        if oldest and oldest is not self:
            oldest.release()
        sites = Sites(program, lowered)
        self._is_pure = next(calls.with_effects(program), None) is None or program.roots[-1].compiled
        part = Slice(program, sites.targets, call.supplied(program), sites.writes)
        return _Survey(program, lowered, sites, part, Kernels())

    def _accurate(self, call: Call, findings: Findings, is_resized: bool) -> Findings:
        assert self._survey
        program, lowered, sites, part, kernels = self._survey
        with call.values(program, part.parts) as values:
            inspection = Inspection(program, sites, part, lambda: Effects(kernels, call.next_element), values)
            outcome = inspection.run(
                lowered, is_resized or not (self._outcome and self._outcome.is_conclusive)
            )
        if self._outcome and outcome.result_error is None and not outcome.kept:
            outcome = outcome._replace(result_error=self._outcome.result_error)
        self._outcome = outcome
        return self._keeping(call, findings, outcome.kept)

    def _keeping(self, call: Call, findings: Findings, kept: list[Kept]) -> Findings:
        assert self._survey
        if not kept:
            return findings
        program, lowered = self._survey.program, self._survey.lowered
        paying = {naming.as_written(node.name) for node, lowering in lowered.items() if lowering.pays}
        told = [op for op in kept if op.name in paying and op.reason != RAW_INPUTS]
        self._tell(call, told, [node.name for node in program.flow.body])
        findings = findings._replace(kept=(*findings.kept, *kept))
        self._survey = self._survey._replace(
            lowered=calls.lowered_ops(program, call.decide(program, findings))
        )
        return findings

    def _fast(self, call: Call, findings: Findings) -> Findings:
        assert self._survey
        program, self._speed = self._survey.program, None
        times = speed.time_matrix_ops(program, self._survey.lowered)
        findings = self._keeping(call, findings, times.slow)
        if times.mixed:
            self._speed = "its matrix ops run", times.float32 / times.mixed
        results = sum(sizes.elements(node.outputs[0].shape_hint) or 0 for node in program.backward.forward)
        if not times.is_in_doubt or results > _MOST_REHEARSED:
            return findings
        with call.rehearsal(program, findings._replace(slower="a trial")) as plain, call.rehearsal(
            program, findings
        ) as mixed:
            if not (plain and mixed):
                return findings
            try:
                plain(), mixed()
                _, speedup = speed.time_pair(plain, mixed, _FEWEST_IN_DOUBT, _SECONDS_IN_DOUBT)
            except tf.errors.OpError:
                return findings
        self._speed = "it runs", speedup
        if speedup >= _LEAST_GAIN:
            return findings
        self._speed = "in 16 bits it ran", speedup
        return findings._replace(slower=f"it ran at {speedup:.2f} times float32's speed")

    def _tell(self, call: Call, kept: list[Kept], names: list[str]) -> None:
        if kept:
            selectors, first = naming.Selectors(names), kept[0]
            rule = json.dumps({"nodes": {selectors.of(op.name): FLOAT32 for op in kept}})
            others = f" and {len(kept) - 1} more" * (len(kept) > 1)
            notices.info(
                f"{call.name}, call {self._calls}: {first.name}{others} stay{'s' * (not others)} in float32: "
                f"{first.reason} ({first.detail}). To have it so from the start: policy={rule}"
            )

    def _publish(self, plan: Plan) -> None:
        old, new = self._shown.get(_key(plan)), self.annotated(plan)
        self._shown[_key(plan)] = new
        history.announce(new, old)

    def annotated(self, plan: Plan) -> Plan:
        outcome = self._outcome
        if not (outcome and plan.measured and self.findings):
            return plan
        error = max(outcome.op_error, outcome.result_error or 0)
        parts = [f"its worst matrix op is {percent(outcome.op_error)} off float32"] * bool(outcome.reached)
        parts += [f"its results are {percent(outcome.result_error or 0)} off"] * (
            outcome.result_error is not None
        )
        parts += [f"{self._speed[0]} at {self._speed[1]:.2f} times float32's speed"] if self._speed else []
        unreached = outcome.total - outcome.reached
        parts += [
            f"{unreached} of {outcome.total} lowered matrix ops are unchecked, since no trial reached them"
        ] * (unreached > 0)
        measured = f"Checked on call {self._calls}: {'; '.join(parts) or 'nothing is left to check'}."
        return dataclasses.replace(
            plan,
            measured=measured,
            error=error if math.isfinite(error) else None,
            speedup=self._speed and self._speed[1],
        )


def _key(plan: Plan) -> tuple[str, int]:
    return plan.graph, len(plan.matrix_ops)


def _of_main(shapes: Shapes) -> tuple:
    return tuple(("", name, shape) for name, shape in shapes.items())


def _of_callees(program: Program) -> tuple:
    """A function that has a setting of its own is planned alone, and so needs the sizes that it is given."""
    holders = {program.flow.body[node] for node in program.flow.nodes(opinfo.ALLOW)}
    return tuple(
        (body.name, tensor.name, tensor.shape_hint)
        for body in program.bodies
        if body.caller and (body in holders or body.callees)
        for tensor in body.arguments()
        if tensor.shape_hint and not tensor.guessed and tensor.slot.dtype != DT_RESOURCE
    )


def _bytes(program: Program) -> int:
    return sum(node.proto.ByteSize() for node in program.flow.nodes(("Const",)))
