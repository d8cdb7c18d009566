"""Runs a subject as it will run in use, through Grappler, and times two such runs against each other."""

from __future__ import annotations

import dataclasses
import itertools
import time

from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base.tf import eager_context, gpus
from castwise.entry import session
from castwise.graph_rewrite import history
from castwise.graph_rewrite.graph.view import node_name
from castwise.graph_rewrite.options.checked import Options
from castwise.verification import speed

from .progress import Progress
from .sandbox import Sandbox
from .subjects import Subject

_SHORTEST_SAMPLE, _LONG_RUN = 0.02, 1.0
# Of three long steps, a busy machine or the candidate's warming up can spoil two.
_FEWEST_IN_DOUBT, _SECONDS_PER_PAIR = 7, 4.0


class Runner:
    """A subject in a session with the given options, ready to be timed."""

    def __init__(self, subject: Subject, options: Options, scale: float) -> None:
        """Runs the first batch, which optimises and compiles the graph."""
        base = ConfigProto(allow_soft_placement=True)
        base.MergeFrom(eager_context.config())
        config = session.configured(base, [dataclasses.replace(options, quiet=True, verify=False)])
        start = time.perf_counter()
        self.scale, self.sandbox = scale, Sandbox(subject, subject.graph_def, config)
        step = subject.step or subject.fetches
        # Copying the results out of a GPU is no part of a step.
        self._fetches = list(map(node_name, step)) if gpus.visible() else step
        with history.collecting() as plans:
            self.sandbox.reset()
            self.sandbox.repeat(self._fetches, 0, scale)
        self.setup_seconds = time.perf_counter() - start
        # Grappler offers a graph twice, and its functions too.
        self.plan = max(plans, key=lambda plan: (len(plan.lowered), len(plan.matrix_ops)), default=None)
        self.stages = {edit.stage for plan in plans for edit in plan.edits}

    def seconds(self) -> float:
        """The fastest of a few runs. The first finds the caches and the heap as another graph left them."""
        times: list[float] = []
        while sum(times) < _SHORTEST_SAMPLE or (len(times) == 1 and times[0] < _LONG_RUN):
            start = time.perf_counter()
            self.sandbox.repeat(self._fetches, 0, self.scale)
            times.append(time.perf_counter() - start)
        return min(times)


def time_pair(baseline: Runner, candidate: Runner, progress: Progress) -> tuple[float, float]:
    """Returns the baseline's seconds and the candidate's speed-up."""
    rounds = itertools.count(1)

    def baseline_seconds() -> float:
        progress.step(f"timing, round {next(rounds)}")
        return baseline.seconds()

    return speed.time_pair(baseline_seconds, candidate.seconds, _FEWEST_IN_DOUBT, _SECONDS_PER_PAIR)
