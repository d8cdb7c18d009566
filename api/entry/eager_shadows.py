"""Follows a checked product's error through the eager ops after it, which may magnify it.

In a call that is checked, a lowered result carries a shadow: its value in float32. Each op that reads one
also runs on the shadows. If it magnifies the error, as a sine or the difference of near values does, the
program gets the exact result, and the products before it stay in float32 from then on.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import tensorflow as tf

from castwise.base import notices
from castwise.base.tf import eager_calls, internals
from castwise.base.tf.eager_calls import Call
from castwise.graph_rewrite.graph import opinfo

# An op is at fault if its error is above the first, and so many times that of the products before it.
_TOLERANCE, _MAGNIFICATION = 0.02, 8
# Their error is small beside their terms, however near to 0 they come out, as a layer norm's mean does.
_SUMS = ("Sum", "Mean")


@dataclasses.dataclass(eq=False)
class Site:
    """The runs of one product: of the same weights, or else from the same line of code."""

    name: str
    calls: int = 0
    due: int = 1
    is_kept: bool = False

    def keep(self, fault: str) -> None:
        self.is_kept = True
        notices.info_once(f"{self.name} stays in float32 under autocast: on your data, {fault}")


class Shadow(NamedTuple):
    exact: tf.Tensor
    # The largest error among the nearest lowered products before it, and their sites.
    error: float
    sites: frozenset[Site]
    # How much of a sum's error the value still has. That is no later op's fault.
    slack: float = 0.0


def _of(value: Any) -> Shadow | None:
    return getattr(value, "castwise_shadow", None)


def has_any(call: Call) -> bool:
    return any(map(_of, call.flat_inputs()))


def exact_result(call: Call) -> Any:
    with eager_calls.unrecorded():
        return call.mapped(lambda x: getattr(_of(x), "exact", x)).run()


def begin(result: tf.Tensor, exact: tf.Tensor, site: Site) -> None:
    result.castwise_shadow = Shadow(exact, _error(result, exact), frozenset([site]))


def _error(result: tf.Tensor, exact: tf.Tensor) -> float:
    """By norm. Values that are not finite in float32 do not count."""
    with eager_calls.unrecorded():
        got, wanted = (tf.cast(tf.abs(x), tf.float32) for x in (result - exact, exact))
        counts, zeros = tf.math.is_finite(wanted), tf.zeros_like(wanted)
        error, size = (
            float(tf.reduce_sum(tf.square(tf.compat.v2.where(counts, x, zeros)))) for x in (got, wanted)
        )
    return float((error / size) ** 0.5 if size else error != 0)


def run(call: Call) -> Any:
    """Runs an op that reads a shadowed tensor."""
    shadows = list(filter(None, map(_of, call.flat_inputs())))
    if getattr(internals.op_def(call.op), "is_stateful", True) or call.op.startswith("EagerPyFunc"):
        return call.run()
    sites = frozenset().union(*(shadow.sites for shadow in shadows))
    if any(site.is_kept for site in sites):
        return call.mapped(_restored).run()
    # A factorisation may also fail outright, or show the harm only in its gradient.
    if call.op not in opinfo.FACTORISATIONS:
        result = call.run()
        both = zip(tf.nest.flatten(result), tf.nest.flatten(exact_result(call)))
        pairs, error = [pair for pair in both if _is_shadowed(*pair)], max(shadow.error for shadow in shadows)
        slack = math.inf if call.op in _SUMS else max(shadow.slack for shadow in shadows)
        found = [_error(*pair) for pair in pairs]
        if all(own <= max(_TOLERANCE, _MAGNIFICATION * max(error, slack)) for own in found):
            for (got, exact), own in zip(pairs, found):
                got.castwise_shadow = Shadow(exact, error, sites, min(own, slack))
            return result
    for site in sites:
        site.keep(f"a {call.op} after it magnifies its error")
    return call.mapped(_restored).run()


def _is_shadowed(got: Any, exact: Any) -> bool:
    return (
        got is not None and got.dtype in (tf.float32, tf.float64, tf.complex64) and got.shape == exact.shape
    )


def _restored(value: Any) -> Any:
    """The exact value, with the gradient of the given one."""
    shadow = _of(value)
    return eager_calls.standing_for(value, shadow.exact) if shadow else value
