"""What `compare` returns, and its printed report."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Iterator, NamedTuple, cast

from castwise.base.amounts import percent
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.policy import Policy


class Parting(NamedTuple):
    """The first op whose result diverges from float32's."""

    name: str
    op: str
    # Infinite if the result is not finite where float32's is.
    error: float
    # The largest size among its float32 results, and its inputs if it was lowered.
    largest: float

    def __str__(self) -> str:
        what = "overflows or gives NaN" if math.isinf(self.error) else f"is off by {percent(self.error)}"
        return f"{self.name} ({self.op}) {what}; in float32 its values reach {self.largest:.3g}"


@dataclass(frozen=True, repr=False)
class Measurement:
    """One mixed-precision run. An error is infinite if a value is not finite where float32's is."""

    plan: Plan
    # Whether the errors are within the tolerances.
    ok: bool
    # For each output, the error over the float32 values' spread across examples. For a loss, over its size.
    output_errors: dict[str, float]
    # The norm of the difference over the float32 norm, for all gradients together and by variable.
    gradient_error: float | None
    gradient_errors: dict[str, float]
    # The scale that the gradients were computed with, and the share of the nonzero gradient values
    # in 16-bit ops that round to zero without it and with it.
    loss_scale: float
    underflow: float
    scaled_underflow: float
    # For the outputs that look like logits: the least share of rows with float32's top choice, and the
    # largest mean KL divergence from float32's distribution.
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    # The judge's figure, which the tolerance limits, and the same in words.
    score: float = 0.0
    verdict: str = ""

    @property
    def dtype(self) -> str:
        """The 16-bit type that was measured; empty if nothing was lowered."""
        return " and ".join(sorted({decision.dtype for decision in self.plan.lowered}))

    @property
    def output_error(self) -> float:
        return max(self.output_errors.values())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self.dtype or 'float32'}: {_errors(self)}>"


@dataclass(frozen=True, repr=False)
class Comparison(Measurement):
    """The run with the options as given, and the run with the proposed policy."""

    # What the gradients are of, or why there are none.
    loss: str = ""
    # None if the run is within the tolerances.
    parting: Parting | None = None
    # The rules that were passed in, and those proposed.
    policy: Policy = field(default_factory=Policy)
    with_policy: Measurement = field(default=cast(Measurement, None))

    @property
    def first_bad_op(self) -> Parting | None:
        """The first op that overflows, or else exceeds the tolerance. None if the run is within it."""
        return self.parting

    def __str__(self) -> str:
        if not self.plan.lowered:
            return f"{self.plan.headline()}\nSo no 16-bit type was measured."
        verdict = "within" if self.ok else "NOT within"
        heading = f"Measured {self.dtype} ({self.plan.precision_mode}) against float32: {verdict} tolerance."
        return "\n".join([heading, self.plan.headline(), *self._findings(), *self._advice()])

    def _findings(self) -> Iterator[str]:
        yield f"  outputs     {percent(self.output_error)}{_worst(self.output_errors)}"
        if self.top1_agreement is not None:
            divergence = f"KL divergence {self.kl_divergence:.2g}" if self.kl_divergence is not None else ""
            yield f"  top-1       {self.top1_agreement:.1%} agree{divergence and ', '}{divergence}"
        if self.verdict:
            yield f"  judged by   {self.verdict}"
        if self.gradient_error is None:
            yield f"  gradients   not compared: {self.loss}"
        else:
            worst = _worst(self.gradient_errors)
            yield f"  gradients   {percent(self.gradient_error)}, of {self.loss}{worst}"
            final = self.with_policy
            if FLOAT16 in final.dtype.split():
                yield (
                    f"  underflow   {percent(final.underflow)} of gradient values without loss scaling, "
                    f"{percent(final.scaled_underflow)} with the scale below"
                )
                yield f"  loss scale  {final.loss_scale:.0f}" + (" with the policy" * (not self.ok))
            else:
                yield "  loss scale  not needed"
        if self.parting:
            yield f"  first op    {self.parting}"

    def _advice(self) -> Iterator[str]:
        if self.ok:
            return
        final = self.with_policy
        yield "Proposed policy:"
        yield from (f"  {name}: {rule.compute}" for name, rule in self.policy.nodes.items())
        verdict = "within tolerance" if final.ok else "STILL NOT within tolerance"
        share = f"{final.plan.flops_lowered:.0%} of matrix FLOPs in 16 bits"
        yield f"Run again with it: {_errors(final)}, {share}; {verdict}."


def _errors(run: Measurement) -> str:
    gradients = "" if run.gradient_error is None else f", gradients {percent(run.gradient_error)}"
    top1 = "" if run.top1_agreement is None else f", top-1 {run.top1_agreement:.1%}"
    return f"outputs {percent(run.output_error)}{top1}{gradients}"


def _worst(errors: dict[str, float]) -> str:
    name = max(errors, key=errors.__getitem__)
    return f" (worst: {name}, {percent(errors[name])})" if len(errors) > 1 else ""
