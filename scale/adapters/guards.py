"""Stops scaled gradients before they change a weight, at an optimizer without the wrapper or at a write."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.ops import gen_array_ops, gen_resource_variable_ops, gen_state_ops

from castwise.base.keras import keras_compat
from castwise.base.tf import tf_compat, tracing
from castwise.scale import gradients, ledger, tracking, units

_WRITES = re.compile(r"(assign|resource_scatter|scatter_(?!nd$)|\w*slice_assign)\w*(?<!fallback)")


@functools.lru_cache(maxsize=None)
def install() -> None:
    for module in (gen_array_ops, gen_resource_variable_ops, gen_state_ops):
        for name in filter(_WRITES.fullmatch, dir(module)):
            setattr(module, name, _guarded_write(getattr(module, name)))
    _guard(tf.compat.v1.train.Optimizer)
    keras_compat.for_every_keras(_guard_keras)


def _guarded_write(write: Callable[..., Any]) -> Callable[..., Any]:
    """An op callback would come too late. A function's writes are checked when it is called."""

    @functools.wraps(write)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        is_checked = tracking.watch.is_held if tf.executing_eagerly() else tracing.is_for_session()
        if is_checked and tracking.ledgers:
            given = [tracking.of(tf_compat.handle_of(argument)) for argument in (*args, *kwargs.values())]
            if units.WEIGHT in given:
                units.of_variable("Assign", args, [units.WEIGHT, *given])
        return write(*args, **kwargs)

    return guarded


def _guard_keras(keras: Any) -> None:
    for base in filter(None, (keras_compat.modern_base(keras), keras_compat.legacy_base(keras))):
        _guard(base)


def _guard(base: Any) -> None:
    """An optimizer may decay weights, or fill its slots, before it first writes a gradient to a weight."""
    takes_pairs = not hasattr(base, "stateless_apply")
    name, keyword = ("apply_gradients", "grads_and_vars") if takes_pairs else ("apply", "grads")
    apply = getattr(base, name)

    @functools.wraps(apply)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not tracking.ledgers or not (args or keyword in kwargs):
            return apply(self, *args, **kwargs)
        given = list(args[0] if args else kwargs.pop(keyword))
        grads = [gradients.local(item[0] if takes_pairs else item) for item in given]
        ledger.require(grads, [None] * len(grads), units.TOO_LARGE)
        return apply(self, given, *args[1:], **kwargs)

    setattr(base, name, guarded)
