"""Finds the fastest settings on this device that keep a model's results within a tolerance."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import Any, Callable

from castwise.base import notices
from castwise.base.keras import backends
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import Options, from_keywords
from castwise.tuning.results import Tuning

from . import subjects
from .bench import Bench
from .judges import Judge, JudgeOption
from .progress import Progress
from .search import Search


@table.entry_point
def tune(
    model_or_fn: Any,
    data: Any,
    precision_mode: str | None = None,
    *,
    targets: Any = None,
    batch_size: int | None = None,
    judge: JudgeOption = None,
    tolerance: float = 0.03,
    gradients: bool | None = None,
    gradient_tolerance: float = 0.25,
    budget: float | None = table.TUNING_SECONDS,
    quiet: bool = False,
    precision_mode_v2: str | None = None,
    policy: table.PolicyOption = None,
    modify_mixlist: table.PathOption = None,
    customize_dtypes: table.PathOption = None,
    target: str | None = None,
    input_shapes: table.ShapesOption = None,
    xla: bool | None = None,
    skip_stages: table.StagesOption = None,
    verify: bool | None = None,
    check_finite: bool | None = None,
) -> Tuning:
    """Times float32 and a few mixed-precision settings on `data`, and prints what it tried.

    The result's `options` are the fastest that stay within tolerance, as keywords for any entry point, and
    its `save` writes them as a policy file. It keeps to the options that are given. It runs copies, so no
    weight or state changes. Ctrl-C returns the best so far.

    Args:
        model_or_fn: A Keras model, a function, or tensors of the default session's graph.
        data: One batch or several: an array, a dict, a tuple of arguments, a list of those, an iterator or
            a `tf.data.Dataset`. For a graph's tensors, feed dicts.
        targets: Makes it a training step of a Keras model, with the compiled loss. So do (x, y) batches.
        batch_size: Cuts the arrays into batches of this many rows.
        judge: What `tolerance` limits: "error", an output's error over its spread across examples;
            "top1", the share of top choices that change; "kl", the mean KL divergence; or the mean over the
            batches of `judge(expected, actual)`, which may also take `batch`. The default is "error", and
            also fails outputs that look like logits if over 5% of their top choices change.
        gradients: Whether it is a training step. By default it is if the first result is a scalar, the loss.
        budget: The seconds after which it stops, once it has a result. None is no limit.
        quiet: Shows no progress and prints no table.
    """
    backends.require_tensorflow("tune", model_or_fn)
    given, judged = from_keywords(locals()), Judge(judge, tolerance, gradient_tolerance)
    workload = subjects.Workload(data, targets, batch_size, gradients, updates=True)
    result = run(lambda: subjects.of(model_or_fn, workload), given, judged, budget, quiet)
    if not quiet:
        print(result)
    return result


def run(
    make_subject: Callable[[], subjects.Subject],
    given: Options,
    judge: Judge,
    budget: float | None,
    quiet: bool,
    unavailable: tuple[str, ...] = (),
) -> Tuning:
    """Tunes a subject. `unavailable` names the stages that will not run where the settings are used."""
    if budget is not None and not (isinstance(budget, numbers.Real) and budget > 0):
        raise ValueError(f"budget must be a number of seconds above zero, or None, not {budget!r}")
    with Progress("tune", quiet, math.inf if budget is None else budget) as progress:
        bench = Bench(make_subject(), given, judge, progress)
        with contextlib.closing(bench):
            result = Search(bench, given, unavailable).run()
    if not result.ok:
        notices.warn(f"tune has found no settings in {given.precision_mode} that are within tolerance")
    return result
