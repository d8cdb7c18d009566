"""Stops scaled gradients before they change a weight, at an optimizer without the wrapper or at a write."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.base.tf import patches, tf_compat, tracing
from castwise.scale import gradients, ledger, tracking, units


@functools.lru_cache(maxsize=None)
def install() -> None:
    patches.install(patches.VARIABLE_WRITES, _guarded_write)
    patches.install(patches.APPLY_GRADIENTS, _guarded_apply, True)
    keras_compat.for_every_keras(_guard_keras)


def _guarded_write(write: Callable[..., Any]) -> Callable[..., Any]:
    """Checks a write's operands before it runs."""
    # An op callback would come too late. A function's writes are checked when it is called.

    def guarded(*args: Any, **kwargs: Any) -> Any:
        is_checked = tracking.watch.is_held if tf.executing_eagerly() else tracing.is_for_session()
        if is_checked and tracking.ledgers:
            given = [tracking.of(tf_compat.handle_of(argument)) for argument in (*args, *kwargs.values())]
            if units.WEIGHT in given:
                units.of_variable("Assign", args, [units.WEIGHT, *given])
        return write(*args, **kwargs)

    return guarded


def _guard_keras(keras: Any) -> None:
    if keras_compat.is_keras_3(keras):
        patches.install(patches.KERAS_3_APPLY, _guarded_apply, False, keras=keras)
    else:
        patches.install(patches.APPLY_GRADIENTS, _guarded_apply, True, keras=keras)


def _guarded_apply(apply: Callable[..., Any], takes_pairs: bool) -> Callable[..., Any]:
    """Makes an optimizer refuse scaled gradients."""
    # An optimizer may decay weights, or fill its slots, before it first writes a gradient to a weight.
    keyword = "grads_and_vars" if takes_pairs else "grads"

    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not tracking.ledgers or not (args or keyword in kwargs):
            return apply(self, *args, **kwargs)
        given = list(args[0] if args else kwargs.pop(keyword))
        grads = [gradients.local(item[0] if takes_pairs else item) for item in given]
        ledger.require(grads, [None] * len(grads), units.TOO_LARGE)
        return apply(self, given, *args[1:], **kwargs)

    return guarded
