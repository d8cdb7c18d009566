"""Measures mixed precision against float32 on sample data, and finds what to keep in float32."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from typing import Any

from castwise.base.keras import backends
from castwise.comparison.results import Comparison
from castwise.entry import compiling
from castwise.graph_rewrite.devices.device import Machine
from castwise.graph_rewrite.graph.precision import BFLOAT16
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import Options, from_keywords

from . import policies, subjects
from .bench import Bench
from .judges import Judge, JudgeOption
from .progress import Progress


@table.entry_point
def compare(
    fn_or_model: Any,
    sample_inputs: Any,
    precision_mode: str | None = None,
    *,
    targets: Any = None,
    tolerance: float = 0.03,
    gradient_tolerance: float = 0.25,
    judge: JudgeOption = None,
    gradients: bool = True,
    batch_size: int | None = None,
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
) -> Comparison:
    """Runs copies of a computation in float32 and in mixed precision; print the result for a report.

    `fn_or_model` and `sample_inputs` are one of:
    - a Keras model and a batch. With `targets` it runs in training mode, with its compiled loss;
    - a function and its argument, or a tuple of arguments;
    - tensors of a graph and a feed dict. The variables' values come from the default session.

    Several batches come as a `tf.data.Dataset`, an iterator, or arrays and a `batch_size`.
    If the first result is a scalar, it is the loss whose gradients are compared, unless `gradients` is false.

    Where the errors exceed the tolerances, the result's `policy` names the ops to keep in float32.
    `judge` and `quiet` are as in `castwise.tune`.
    The mode defaults to the device's fast 16-bit type, or to float16 if it has none.
    """
    backends.require_tensorflow("compare", fn_or_model)
    chosen, judged = from_keywords(locals()), Judge(judge, tolerance, gradient_tolerance)
    if not chosen.names_mode:
        chosen = _with_default_mode(chosen)
    clusters = compiling.is_wanted(chosen, Machine(chosen.target).device())
    # The result names the first op that is not finite in any case.
    chosen = dataclasses.replace(chosen, xla=clusters, check_finite=None)
    workload = subjects.Workload(sample_inputs, targets, batch_size, bool(gradients), lists_inputs=True)
    with Progress("compare", quiet) as progress:
        subject = subjects.of(fn_or_model, workload)
        with contextlib.closing(Bench(subject, chosen, judged, progress)) as bench:
            first = bench.trial(bench.rewrite(chosen))
            diagnosis = None if first.measurement.ok else bench.diagnose(first)
            progress.task = "searching for a policy"
            proposed, last = collections.deque(policies.propose(bench, chosen, first, diagnosis), maxlen=1)[0]
    return Comparison(
        **vars(first.measurement),
        loss=subject.loss,
        parting=diagnosis.first_bad_op if diagnosis else None,
        policy=proposed,
        with_policy=last.measurement,
    )


def _with_default_mode(chosen: Options) -> Options:
    # `auto` would find a small sample not worth lowering, and on many CPUs lowers nothing at all.
    is_bfloat16 = chosen.dtype_on(Machine(chosen.target).device()) == BFLOAT16
    mode = "allow_mix_precision_bf16" if is_bfloat16 else "allow_mix_precision"
    return dataclasses.replace(chosen, precision_mode=mode)
