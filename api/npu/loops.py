"""`iterations_per_loop`: one `sess.run` is several training steps.

An NPU repeats the graph on the device. An op that is already built cannot be moved into a TensorFlow
loop, so here the session repeats the run.
"""

from __future__ import annotations

import numbers
from typing import Any, Callable, Iterator, Mapping

import tensorflow as tf

from castwise.base.tf import sessions
from castwise.graph_rewrite.graph import walk


def set_iteration_per_loop(sess: Any, train_op: tf.Operation, iterations_per_loop: int = 1) -> tf.Operation:
    """An op that makes `sess` take this many steps in each run that needs it. Fetches are the last step's."""
    if checked_count(iterations_per_loop) == 1 and isinstance(train_op, tf.Operation):
        return train_op
    loop = IterationPerLoop()
    op = loop.create_iteration_per_loop_var(train_op)
    loop.load_iteration_per_loop_var(sess, iterations_per_loop)
    return op


class IterationPerLoop:
    """`set_iteration_per_loop` in two parts, for a `MonitoredTrainingSession`, which finalizes the graph."""

    def __init__(self) -> None:
        self._ops: list[tf.Operation] = []

    def create_iteration_per_loop_var(self, train_op: tf.Operation) -> tf.Operation:
        if not isinstance(train_op, tf.Operation):
            raise ValueError(
                f"train_op must be an Operation, not {type(train_op).__name__}; use tf.group(train_op)"
            )
        with train_op.graph.as_default():
            self._ops.append(tf.group(train_op, name="IterationOp"))
        return self._ops[-1]

    def load_iteration_per_loop_var(self, sess: Any, iterations_per_loop: int = 1) -> None:
        count = checked_count(iterations_per_loop)
        if not self._ops:
            raise RuntimeError("call create_iteration_per_loop_var before load_iteration_per_loop_var")
        _repeat(sess, self._ops, count)


class LoopHook(tf.compat.v1.train.SessionRunHook):
    """Makes each of an Estimator's training runs this many steps."""

    def __init__(self, count: int) -> None:
        self._count = count

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._is_set = False

    def before_run(self, run_context: Any) -> None:
        if not self._is_set:
            train = run_context.session.graph.as_graph_element(
                next(_leaves(run_context.original_args.fetches))
            )
            _repeat(run_context.session, [getattr(train, "op", train)], self._count)
            self._is_set = True


def _repeat(sess: Any, ops: list[tf.Operation], count: int) -> None:
    # Below a monitored session's wrappers, so that its hooks see one run, as they do on an NPU.
    sess = sessions.innermost(sess)
    if not isinstance(sess.run, _RepeatedRun):
        sess.run = _RepeatedRun(sess)
        sess.make_callable = sess.run.make_callable
    sess.run.repeat(ops, count)


def checked_count(iterations: Any) -> int:
    if not isinstance(iterations, numbers.Integral):
        raise TypeError(f"iterations_per_loop must be an integer, not {iterations!r}")
    if iterations < 1:
        raise ValueError(f"iterations_per_loop must be at least 1, not {iterations}")
    return int(iterations)


class _RepeatedRun:
    """Takes the place of one session's `run`."""

    def __init__(self, session: tf.compat.v1.Session) -> None:
        self._graph = session.graph
        self._run = session.run
        self._make_callable = session.make_callable
        self._counts: dict[tf.Operation, int] = {}
        self._count_by_fetch: dict[tf.Operation, int] = {}

    def repeat(self, ops: list[tf.Operation], count: int) -> None:
        self._counts.update(dict.fromkeys(ops, count))
        self._count_by_fetch.clear()

    def __call__(self, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        for _ in range(self._count(fetches) - 1):
            self._run(fetches, *args, **kwargs)
        return self._run(fetches, *args, **kwargs)

    def make_callable(
        self, fetches: Any, feed_list: Any = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        if self._count(fetches) == 1:
            return self._make_callable(fetches, feed_list, accept_options)
        return lambda *values, **options: self(fetches, dict(zip(feed_list or (), values)), **options)

    def _count(self, fetches: Any) -> int:
        count = 1
        for fetch in _leaves(fetches):
            try:
                element = self._graph.as_graph_element(fetch)
            except (TypeError, ValueError, KeyError):
                # It is a composite, or else a mistake that the session explains best.
                continue
            op = element if isinstance(element, tf.Operation) else element.op
            if op not in self._count_by_fetch:
                self._count_by_fetch[op] = self._count_behind(op)
            count = max(count, self._count_by_fetch[op])
        return count

    def _count_behind(self, fetch: tf.Operation) -> int:
        """Finds the step count behind an op, which scripts also run through `tf.group` or a control input."""

        def known(op: tf.Operation) -> int:
            return self._counts.get(op) or self._count_by_fetch.get(op) or 0

        def dependencies(op: tf.Operation) -> list[tf.Operation]:
            return [] if known(op) else [*op.control_inputs, *(tensor.op for tensor in op.inputs)]

        return max(1, *map(known, walk.reachable([fetch], dependencies)))


def _leaves(fetches: Any) -> Iterator[Any]:
    # tf.nest sorts a dict's keys, and a monitored session's are hooks, which have no order.
    if isinstance(fetches, (Mapping, list, tuple)):
        for fetch in fetches.values() if isinstance(fetches, Mapping) else fetches:
            yield from _leaves(fetch)
    else:
        yield fetches
