"""Counts skipped updates, and warns when lowering the scale can no longer help."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from castwise import ops
from castwise.base import notices
from castwise.base.tf import tf_compat, tracing
from castwise.scale import replicas
from castwise.scale.state import State

# One bad batch is no cause for alarm, even at the floor.
_PATIENCE = 3


class Skips:
    """`stuck_gradient` is 1 + the position of the gradient to blame, and negated once training resumes."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._unreported_names: Sequence[str] = ()
        state.add_counters("skipped_steps", "skipped_in_a_row", "stuck_gradient")
        state.prepare_fetch("skipped_steps", self._total)
        state.prepare_fetch("last_step_finite", self._last_finite)

    def total(self) -> tf.Tensor:
        return self._state.fetchable("skipped_steps", self._total)

    def last_finite(self) -> tf.Tensor:
        return self._state.fetchable("last_step_finite", self._last_finite)

    def record(
        self, finite: tf.Tensor, at_floor: tf.Tensor, grads: Sequence[Any], names: Sequence[str]
    ) -> Any:
        state = self._state
        skipped = tf.cast(~finite, state.counter_type)
        in_a_row = (state.read("skipped_in_a_row") + 1) * skipped
        blamed = state.read("stuck_gradient")
        counted = state.write(
            {
                "skipped_steps": self._total() + skipped,
                "skipped_in_a_row": in_a_row,
                "stuck_gradient": tf.where(finite, -tf.abs(blamed), blamed),
            }
        )
        newly_stuck = at_floor & (in_a_row >= _PATIENCE) & (blamed <= 0)
        with tf_compat.after(counted):
            return tf_compat.run_if(newly_stuck, lambda: self._blame(grads, names))

    def report(self) -> None:
        """Gives the warning that a compiled step could only record. Waits for the device."""
        if self._unreported_names and tf.executing_eagerly():
            blamed = abs(int(self._state.read("stuck_gradient")))
            if blamed:
                _warn(self._unreported_names, blamed - 1)

    def _blame(self, grads: Sequence[Any], names: Sequence[str]) -> Any:
        with ops.stock_ops():
            flags = [ops.all_finite(replicas.local(grad)) for grad in grads]
        passed = tf.math.cumprod(tf.cast(tf.stack(flags), tf.int32))
        position = tf.cast(tf.reduce_sum(passed), self._state.counter_type)
        return self._state.write({"stuck_gradient": position + 1}), self._speak(names, position)

    def _speak(self, names: Sequence[str], position: tf.Tensor) -> Any:
        if tf.executing_eagerly():
            return _warn(names, int(position))
        if tracing.needs_stock_ops():
            self._unreported_names = names
            return None
        with tf.device("/cpu:0"):
            if self._state.graph is None:
                return tf.numpy_function(lambda at: _warn(names, int(at)), [position], [])
            # A session's graph is saved with its checkpoints, and a Python callback would not survive that.
            before, after = _MESSAGE.split("{}")
            name = tf.gather([*names, _ELSEWHERE], position)
            return tf.raw_ops.PrintV2(input=tf.strings.join([f"castwise: warning: {before}", name, after]))

    def _total(self) -> tf.Tensor:
        return self._state.read("skipped_steps")

    def _last_finite(self) -> tf.Tensor:
        return tf.equal(self._state.read("skipped_in_a_row"), 0)


_ELSEWHERE = "a variable on another worker"
_MESSAGE = (
    "the loss scale is at its floor and updates are still being skipped. The first non-finite gradient is "
    "that of {}. Look for inf or NaN in the data and the forward pass, or allow a lower scale."
)


def _warn(names: Sequence[str], position: int) -> None:
    notices.warn_once(_MESSAGE.format(names[position] if position < len(names) else _ELSEWHERE))
