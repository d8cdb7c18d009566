"""Measures mixed precision against float32 on sample data, and finds what to keep in float32."""

from __future__ import annotations

import dataclasses
from typing import Any

from castwise.entry import compiling
from castwise.graph_rewrite.devices.device import Machine
from castwise.graph_rewrite.graph.precision import BFLOAT16
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import Options, from_keywords
from castwise.trials import subjects

from . import proposal
from .bench import Bench
from .results import Comparison


@table.entry_point
def compare(
    fn_or_model: Any,
    sample_inputs: Any,
    precision_mode: str | None = None,
    *,
    targets: Any = None,
    tolerance: float = 0.03,
    gradient_tolerance: float = 0.25,
    precision_mode_v2: str | None = None,
    policy: table.PolicyOption = None,
    modify_mixlist: table.PathOption = None,
    customize_dtypes: table.PathOption = None,
    target: str | None = None,
    input_shapes: table.ShapesOption = None,
    xla: bool | None = None,
    skip_stages: table.StagesOption = None,
) -> Comparison:
    """Runs copies of a computation in float32 and in mixed precision; print the result for a report.

    `fn_or_model` and `sample_inputs` are one of:
    - a Keras model and a batch. With `targets` it runs in training mode, with its compiled loss;
    - a function and its argument, or a tuple of arguments;
    - tensors of a graph and a feed dict. The variables' values come from the default session.
    If the first result is a scalar, it is the loss whose gradients are compared.

    Where the errors exceed the tolerances, the result's `policy` names the ops to keep in float32.
    The mode defaults to the device's fast 16-bit type, or to float16 if it has none.
    """
    for name, value in (("tolerance", tolerance), ("gradient_tolerance", gradient_tolerance)):
        if not (isinstance(value, (int, float)) and 0 < value < float("inf")):
            raise ValueError(f"{name} must be a finite number above zero, not {value!r}")
    chosen = from_keywords(locals())
    if not (precision_mode or precision_mode_v2):
        chosen = _with_default_mode(chosen)
    chosen = dataclasses.replace(chosen, xla=compiling.is_wanted(chosen, Machine(chosen.target).device()))
    subject = subjects.of(fn_or_model, sample_inputs, targets)
    bench = Bench(subject, chosen, tolerance, gradient_tolerance)
    first = bench.first_trial()
    policy, last = proposal.search(bench, first)
    return Comparison(
        **vars(first.measurement),
        loss=subject.loss,
        parting=first.parting,
        policy=policy,
        with_policy=last.measurement,
    )


def _with_default_mode(chosen: Options) -> Options:
    # `auto` would find a small sample not worth lowering, and on many CPUs lowers nothing at all.
    is_bfloat16 = chosen.dtype_on(Machine(chosen.target).device()) == BFLOAT16
    mode = "allow_mix_precision_bf16" if is_bfloat16 else "allow_mix_precision"
    return dataclasses.replace(chosen, precision_mode=mode)
