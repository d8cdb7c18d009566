"""The few tf.distribute steps that loss scaling needs. Without a strategy each is a plain call."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, ContextManager, Sequence

import tensorflow as tf

from castwise.base.tf import tf_compat


def count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def index() -> int:
    context = tf.distribute.get_replica_context()
    if context is None or count() == 1:
        return 0
    return int(tf.get_static_value(context.replica_id_in_sync_group) or 0)


def scope_of(strategy: tf.distribute.Strategy | None) -> ContextManager[Any]:
    """Enters `strategy` unless a strategy is in force already."""
    if strategy is None or tf.distribute.has_strategy() or strategy is tf.distribute.get_strategy():
        return contextlib.nullcontext()
    return strategy.scope()


def total(values: Sequence[Any]) -> list[Any]:
    """Each of `values` summed over the replicas, or None as it was. Called by every replica."""
    if count() == 1:
        return list(values)
    present = [value for value in values if value is not None]
    sums = iter(tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, present))
    return [None if value is None else next(sums) for value in values]


def everywhere(flag: tf.Tensor) -> tf.Tensor:
    """Whether `flag` is true on all replicas. Called by every replica."""
    if count() == 1:
        return flag
    return tf.equal(total([tf.cast(tf.logical_not(flag), tf.float32)])[0], 0.0)


def together(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` once for all replicas, which is the only place where a branch may update them."""
    if not tf.distribute.has_strategy() or _must_not_pause():
        return function(*args)
    return tf.distribute.get_replica_context().merge_call(lambda _, *merged: function(*merged), args=args)


def _must_not_pause() -> bool:
    # A replica cannot pause inside a function of its own, such as one that XLA compiles. The strategies that
    # allow for that (GPUs with NCCL) accept a branch in each replica.
    allows = tf_compat.allows_branches_in_replicas(tf.distribute.get_strategy())
    graph = tf.compat.v1.get_default_graph()
    return allows and getattr(threading.current_thread(), "graph", graph) is not graph


def run(function: Callable[..., Any], *args: Any) -> Any:
    """From inside `together`, calls `function` in every replica with its own part of `args`."""
    if not tf.distribute.in_cross_replica_context():
        return function(*args)
    return tf.distribute.get_strategy().extended.call_for_each_replica(function, args=args)


def local(value: Any) -> Sequence[Any]:
    """The parts of `value` that this process holds, one for each replica or one for all."""
    return tf.distribute.get_strategy().experimental_local_results(value)


def constraint(variable: Any) -> Any:
    # TensorFlow 1.15's distributed variables do not pass this on.
    return local(variable)[0].constraint


def update(variable: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function(copy, *args)` on each copy of `variable`."""
    strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
    strategy = strategy or getattr(variable, "distribute_strategy", None)
    if strategy is None:
        return function(variable, *args)
    with scope_of(strategy):
        return strategy.extended.update(variable, function, args=args, group=False)


def assign(variable: Any, value: Any) -> Any:
    """Gives every copy of `variable` the value."""
    return update(variable, lambda copy, new: copy.assign(new), value)
