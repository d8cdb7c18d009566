"""`LossScaleOptimizer` for `tf.compat.v1.train` optimizers."""

from __future__ import annotations

import inspect
from typing import Any, Iterable

import tensorflow as tf

from castwise.base.tf import tf_compat
from castwise.base.tf.tf_compat import v1
from castwise.scale.optimizer import LossScaleOptimizer, forwarded


class SessionAdapter(LossScaleOptimizer):
    """The wrapper for sessions. After `apply_gradients`, `grads_finite` is that step's finite check."""

    _for_session = True

    get_name = forwarded("get_name")
    get_slot = forwarded("get_slot")
    get_slot_names = forwarded("get_slot_names")
    _create_or_restore_slot_variable = forwarded("_create_or_restore_slot_variable")

    def _adopt(self) -> None:
        tf_compat.complete(self._inner)

    def build(self, var_list: Iterable[Any]) -> None:
        """Names the variables ahead of the steps that train them, which accumulation needs."""
        self._prepare(list(var_list))

    @tf_compat.untranslated
    def minimize(self, *args: Any, **kwargs: Any) -> tf.Operation | None:
        """Keywords that the base class lacks, such as `decay_var_list`, go to `apply_gradients`."""
        signature = inspect.signature(v1.train.Optimizer.minimize)
        own = {name: kwargs.pop(name) for name in list(kwargs) if name not in signature.parameters}
        given = dict(signature.bind(self, *args, **kwargs).arguments)
        _, loss, step, name = (given.pop(key, None) for key in ("self", "loss", "global_step", "name"))
        return self.apply_gradients(self.compute_gradients(loss, **given), step, name, **own)

    @tf_compat.untranslated
    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """The inner optimizer's gradients, computed from the scaled loss and then unscaled."""
        # A callable loss runs under the inner optimizer's tape, which must not see variables being created.
        self._bound()
        pairs = list(self._inner.compute_gradients(self.scale_loss(loss), *args, **kwargs))
        grads = self._bound().after_watching(loss, self.get_unscaled_gradients(grad for grad, _ in pairs))
        return [(grad, variable) for grad, (_, variable) in zip(grads, pairs)]

    @tf_compat.untranslated
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: Any = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> tf.Operation | None:
        """Applies the gradients if all are finite, and updates the scale. `kwargs` go to the optimizer."""
        pairs = list(grads_and_vars)
        self._prepare([variable for grad, variable in pairs if grad is not None])
        train_ops = v1.get_collection_ref(v1.GraphKeys.TRAIN_OP) if not tf.executing_eagerly() else []
        earlier = list(train_ops)
        done, finite = self._step(
            pairs,
            lambda unscaled: self._inner.apply_gradients(unscaled, global_step, **self._for_inner(kwargs)),
        )
        vars(self)["grads_finite"] = finite
        train_op = tf_compat.group(done, name=name or "loss_scaled_update")
        # The inner optimizer lists its own op, which is inside a branch and cannot be run alone.
        train_ops[:] = [*earlier, train_op]
        return train_op

    def variables(self) -> list[Any]:
        return [*self._inner.variables(), *self._latest().variables.values()]
