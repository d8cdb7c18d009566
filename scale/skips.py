"""Counts skipped updates, and warns when lowering the scale cannot help."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from castwise import ops
from castwise.base import notices
from castwise.base.tf import tf_compat, tracing
from castwise.scale import replicas
from castwise.scale.state import State

# One bad batch is no cause for alarm, even at the floor.
_PATIENCE = 3
# In the place of a gradient's position.
_FORWARD = 1 << 30


def is_finite(loss: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(loss))


class Skips:
    """Counts skips. `stuck_gradient` is 1 + the blamed gradient's index, negated once training resumes."""

    def __init__(self, state: State, accumulates: bool) -> None:
        self._accumulates = accumulates
        self._state = state
        self._unreported: Callable[[int], None] | None = None
        # Whether a session's gradients wait for `watch`.
        self._is_watching = False
        state.add_counters("skipped_steps", "skipped_in_a_row", "stuck_gradient")
        state.prepare_fetch("skipped_steps", self._total)
        state.prepare_fetch("last_step_finite", self._last_finite)

    def total(self) -> tf.Tensor:
        return self._state.fetchable("skipped_steps", self._total)

    def last_finite(self) -> tf.Tensor:
        return self._state.fetchable("last_step_finite", self._last_finite)

    def watch(self, loss: tf.Tensor) -> Any:
        """Checks a session's loss outside the update, which cannot need it since gradients may be fed."""
        self._is_watching = True
        is_new = ~is_finite(loss) & tf.not_equal(tf.abs(self._state.read("stuck_gradient")), _FORWARD + 1)
        # Otherwise it would renumber later branches, and so the variables that an optimizer makes in one.
        with tf.name_scope("watch_loss"):
            return tf_compat.run_if(is_new, lambda: self._blame(tf.constant(_FORWARD), (), True))

    def record(
        self,
        finite: tf.Tensor,
        at_floor: tf.Tensor,
        grads: Sequence[Any],
        names: Sequence[str],
        loss_finite: tf.Tensor | None,
    ) -> Any:
        """Counts one update, skipped or not. `loss_finite` is None if the loss is out of reach."""
        state = self._state
        skipped = tf.cast(~finite, state.counter_type)
        in_a_row = (state.read("skipped_in_a_row") + 1) * skipped
        with tf_compat.after(finite):
            blamed = state.read("stuck_gradient")
        counted = state.write(
            {
                "skipped_steps": self._total() + skipped,
                "skipped_in_a_row": in_a_row,
                "stuck_gradient": tf.compat.v2.where(finite, self._once_resumed(blamed), blamed),
            }
        )
        # A sum over steps or replicas may owe its overflow to another loss than this one.
        is_sole = not self._accumulates and replicas.count() == 1
        knows_loss = self._is_watching or (loss_finite is not None and is_sole)
        is_forward = False if loss_finite is None else ~finite & ~loss_finite
        is_new = ((at_floor & (in_a_row >= _PATIENCE)) | is_forward) & (blamed <= 0)

        def blame() -> Any:
            with ops.stock_ops():
                flags = [ops.all_finite(replicas.local(grad)) for grad in grads]
            first = tf.reduce_sum(tf.math.cumprod(tf.cast(tf.stack(flags), tf.int32)))
            return self._blame(tf.compat.v2.where(is_forward, _FORWARD, first), names, knows_loss)

        with tf_compat.after(counted):
            return tf_compat.run_if(is_new, blame)

    def _once_resumed(self, blamed: tf.Tensor) -> tf.Tensor:
        """What `stuck_gradient` becomes after a finite step."""
        # A bad batch leaves no trace, except in a compiled step, which has yet to be reported.
        is_forgotten = tf.equal(blamed, _FORWARD + 1) & (not tracing.needs_stock_ops())
        return tf.compat.v2.where(is_forgotten, tf.zeros_like(blamed), -tf.abs(blamed))

    def report(self) -> None:
        """Gives the warning that a compiled step could only record. Waits for the device."""
        if self._unreported and tf.executing_eagerly():
            blamed = abs(int(self._state.read("stuck_gradient")))
            if blamed:
                self._unreported(blamed - 1)

    def _blame(self, position: tf.Tensor, names: Sequence[str], knows_loss: bool) -> Any:
        before, after = (_GRADIENT if knows_loss else _EITHER).split("{}")
        choices = [*names, _ELSEWHERE]

        def warn(at: Any) -> None:
            name = choices[min(int(at), len(names))]
            notices.warn_once(_LOSS if int(at) == _FORWARD else before + name + after)

        written = self._state.write({"stuck_gradient": tf.cast(position + 1, self._state.counter_type)})
        if tf.executing_eagerly():
            warn(position)
            return written
        if tracing.needs_stock_ops():
            self._unreported = warn
            return written
        with tf.device("/cpu:0"):
            if self._state.graph is None:
                return written, tf.numpy_function(warn, [position], [])
            # A session's graph is saved with its checkpoints, and a Python callback would not survive that.
            named = tf.strings.join([before, tf.gather(choices, tf.minimum(position, len(names))), after])
            return written, tf.cond(
                tf.equal(position, _FORWARD),
                lambda: tf.raw_ops.Print(input=0, data=[], message=_WARNING + _LOSS, first_n=1),
                lambda: _printed(tf.strings.join([_WARNING, named])),
            )

    def _total(self) -> tf.Tensor:
        return self._state.read("skipped_steps")

    def _last_finite(self) -> tf.Tensor:
        return tf.equal(self._state.read("skipped_in_a_row"), 0)


def _printed(text: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([tf.raw_ops.PrintV2(input=text)]):
        return tf.identity(0)


_WARNING = "castwise: warning: "
_ELSEWHERE = "a variable on another worker"
_FIND_THE_OP = (
    "To find the op, run a step with check_finite=True, or pass a batch to castwise.tune, which also writes "
    "the policy. If neither names one, look for inf or NaN in the data."
)
_LOSS = (
    "the loss itself is not finite, so the overflow is in the forward pass, where no loss scale helps. "
    + _FIND_THE_OP
)
_STUCK = (
    "the loss scale is at its floor and updates are still being skipped. The first non-finite gradient is "
    "that of {}. "
)
_GRADIENT = _STUCK + (
    "The loss is finite, so the overflow is in the backward pass. Pass a batch and its targets to "
    "castwise.compare, which names the op, or allow a lower scale with min_loss_scale."
)
_EITHER = _STUCK + (
    "If the loss is finite, the overflow is in the backward pass: run castwise.compare, or allow a lower "
    f"scale. If it is not, the overflow is in the forward pass. {_FIND_THE_OP}"
)
