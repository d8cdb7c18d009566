"""Where each generation of Keras optimizers lets one op take the place of its per-variable updates.

Summing over replicas, clipping, constraints and moving averages stay with Keras, and so does any variable
that the kernels do not take.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.base.tf import tf_compat
from castwise.scale import replicas

Pairs = Sequence[Any]

# With any of these, Keras has more to do in a step than the kernel can skip.
_EXTRAS = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "gradient_accumulation_steps",
    "gradient_transformers",
)


class _Hooks:
    # Whether SGD's momentum rests in the rows that a sparse gradient leaves out.
    _momentum_is_lazy = False

    def scaled_update(self: Any, variables: Sequence[Any]) -> Callable[..., Any] | None:
        """A whole step that also unscales and skips, if the kernel can do all that a step involves."""
        if any(getattr(self, extra, None) for extra in _EXTRAS):
            return None
        if any(replicas.constraint(v) or not self._takes(v) for v in variables):
            return None

        def step(pairs: Pairs, inv_scale: tf.Tensor, finite: tf.Tensor) -> Any:
            with tf_compat.after(self._update_all(pairs, self._current_rate(), inv_scale, finite)):
                iterations = keras_compat.tf_variable(self.iterations)
                return iterations.assign_add(tf.cast(finite, iterations.dtype))

        return step

    def _takes(self: Any, variable: Any) -> bool:
        overwritten = getattr(variable, "overwrite_with_gradient", False)
        return not overwritten and self._fuses(keras_compat.tf_variable(variable))

    def _update_all(self: Any, pairs: Pairs, lr: Any, inv_scale: Any = 1.0, finite: Any = True) -> list[Any]:
        """Updates every copy of the variables. The gradients are summed over replicas already."""
        groups: dict[Any, list[Any]] = {}
        for grad, variable in pairs:
            plain = keras_compat.tf_variable(variable)
            decays = bool(self.weight_decay is not None and self._use_weight_decay(variable))
            state = [plain, *map(keras_compat.tf_variable, self._slots_of(variable))]
            groups.setdefault((decays, replicas.local(plain)[0].device), []).append((state, grad))

        def update_copy(_: Any, decays: bool, state: Any, grads: Any, rate: Any) -> Any:
            decay = self.weight_decay if decays else None
            rate = tf.cast(rate, tf.float32)
            done = self._kernel(state, grads, lr=rate, weight_decay=decay, inv_scale=inv_scale, finite=finite)
            return tf_compat.group(done)

        done = []
        for (decays, _), members in groups.items():
            state, grads = map(list, zip(*members))
            done.append(replicas.update(state[0][0], update_copy, decays, state, grads, lr))
        return done


class _ModernHooks(_Hooks):
    def _has_momentum(self: Any) -> bool:
        return not isinstance(self.momentum, (int, float)) or self.momentum != 0

    def _apply_weight_decay(self: Any, variables: Sequence[Any]) -> None:
        others = [variable for variable in variables if not self._takes(variable)]
        if others:
            super()._apply_weight_decay(others)  # type: ignore[misc]


class Keras3Hooks(_ModernHooks):
    def _slot(self: Any, variable: Any, name: str, attribute: str) -> Any:
        return getattr(self, attribute)[self._get_variable_index(variable)]

    def _current_rate(self: Any) -> tf.Tensor:
        return tf.convert_to_tensor(self.learning_rate)

    def _distributed_tf_update_step(self: Any, distribution: Any, pairs: Pairs, learning_rate: Any) -> None:
        others = [pair for pair in pairs if not self._takes(pair[1])]
        super()._distributed_tf_update_step(distribution, others, learning_rate)  # type: ignore[misc]
        self._update_all([pair for pair in pairs if self._takes(pair[1])], learning_rate)


class Keras2Hooks(_ModernHooks):
    def _slot(self: Any, variable: Any, name: str, attribute: str) -> Any:
        return getattr(self, attribute)[self._index_dict[self._var_key(variable)]]

    def _current_rate(self: Any) -> tf.Tensor:
        self._compute_current_learning_rate()
        return tf.convert_to_tensor(self.learning_rate)

    def _distributed_apply_gradients_fn(self: Any, distribution: Any, pairs: Pairs, **kwargs: Any) -> Any:
        self._update_all([pair for pair in pairs if self._takes(pair[1])], self.learning_rate)
        return super()._distributed_apply_gradients_fn(distribution, pairs, **kwargs)  # type: ignore[misc]

    def _update_step(self: Any, gradient: Any, variable: Any) -> None:
        if not self._takes(variable):
            super()._update_step(gradient, variable)  # type: ignore[misc]

    def _update_step_xla(self: Any, gradient: Any, variable: Any, key: Any) -> None:
        if not self._takes(variable):
            super()._update_step_xla(gradient, variable, key)  # type: ignore[misc]


class LegacyHooks(_Hooks):
    """The hooks for legacy optimizers. Those have no weight decay of their own, so it is added here."""

    _momentum_is_lazy = True

    def __init__(self, *args: Any, weight_decay: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weight_decay = weight_decay

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "weight_decay": self.weight_decay}  # type: ignore[misc]

    def _use_weight_decay(self, variable: Any) -> bool:
        return True

    def _has_momentum(self: Any) -> bool:
        return self._momentum

    def _slot(self: Any, variable: Any, name: str, attribute: str) -> Any:
        return self.get_slot(variable, name)

    def _current_rate(self: Any) -> tf.Tensor:
        return self._decayed_lr(tf.float32)

    def _distributed_apply(self: Any, distribution: Any, pairs: Pairs, *args: Any, **kwargs: Any) -> Any:
        pairs = list(pairs)
        variables = [variable for _, variable in pairs]
        if any(replicas.constraint(v) or not self._takes(v) for v in variables):
            with tf_compat.after([self._decay(variable) for variable in variables if self.weight_decay]):
                return super()._distributed_apply(distribution, pairs, *args, **kwargs)  # type: ignore[misc]
        if not hasattr(self, "_aggregate_gradients"):
            grads = distribution.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
            pairs = list(zip(grads, variables))
        with tf_compat.after(self._update_all(pairs, self._current_rate())):
            return tf_compat.group(self.iterations.assign_add(1))

    def _decay(self: Any, variable: Any) -> Any:
        share = tf.cast(self._current_rate() * self.weight_decay, variable.dtype)
        return replicas.update(variable, lambda copy: copy.assign_sub(copy * share))
