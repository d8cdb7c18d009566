"""Adam and SGD for Keras that update all variables with one op."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from castwise.base.keras import backends, keras_compat
from castwise.base.tf import tf_compat
from castwise.ops import updates
from castwise.scale import gradients
from castwise.scale.adapters.fused_hooks import Keras2Hooks, Keras3Hooks, LegacyHooks


class _Fused:
    """Becomes a subclass of Keras's optimizer of its kind, whose state and config it keeps."""

    def __new__(cls, *args: Any, keras: Any = None, **kwargs: Any) -> Any:
        backends.require_tensorflow(cls.__name__, keras or (None if hasattr(cls, "_keras") else tf.keras))
        return object.__new__(cls if hasattr(cls, "_keras") else concrete_class(cls, keras or tf.keras))

    def __init__(self, *args: Any, keras: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        concrete: Any = cls if hasattr(cls, "_keras") else concrete_class(cls, tf.keras)
        return super(_Fused, concrete).from_config(config, custom_objects)  # type: ignore[misc]


class FusedAdam(_Fused):
    """`keras.optimizers.Adam`, with the same arguments. `weight_decay` is decoupled, as in AdamW.

    It is an optimizer of `tf.keras`, or of the library given as `keras`.
    """

    def _fuses(self: Any, variable: Any) -> bool:
        return variable.dtype == tf.float32 and not self.amsgrad

    def _slots_of(self: Any, variable: Any) -> list[Any]:
        return [self._slot(variable, "m", "_momentums"), self._slot(variable, "v", "_velocities")]

    def _kernel(self: Any, state: Sequence[Any], grads: Sequence[Any], **common: Any) -> Any:
        variables, ms, vs = zip(*state)
        return updates.adam(
            variables,
            ms,
            vs,
            map(gradients.dense, grads, variables),
            beta_1=self.beta_1,
            beta_2=self.beta_2,
            epsilon=self.epsilon,
            step=self.iterations + 1,
            **common,
        )


class FusedSGD(_Fused):
    """`keras.optimizers.SGD`, with the same arguments, `momentum`, `nesterov` and `weight_decay` among them.

    It is an optimizer of `tf.keras`, or of the library given as `keras`.
    """

    def _fuses(self, variable: Any) -> bool:
        return variable.dtype == tf.float32

    def _slots_of(self: Any, variable: Any) -> list[Any]:
        return [self._slot(variable, "momentum", "momentums")] if self._has_momentum() else []

    def _kernel(self: Any, state: Sequence[Any], grads: Sequence[Any], **common: Any) -> Any:
        # Without momentum or decay only the rows in a sparse gradient change, and a table may be huge.
        by_rows = self._momentum_is_lazy if self._has_momentum() else common["weight_decay"] is None
        done, variables, momentums, dense = [], [], [], []
        for (variable, *slots), grad in zip(state, grads):
            if isinstance(grad, tf.IndexedSlices) and by_rows:
                done.append(_descend_rows(self, variable, slots, grad, **common))
            else:
                variables.append(variable)
                momentums.extend(slots)
                dense.append(gradients.dense(grad, variable))
        momentum = self.momentum if momentums else 0.0
        done.append(
            updates.sgd(variables, momentums, dense, momentum=momentum, nesterov=self.nesterov, **common)
        )
        return done


def _descend_rows(sgd: Any, variable: Any, slots: Sequence[Any], grad: Any, **common: Any) -> Any:
    lr, finite, weight_decay = common["lr"], common["finite"], common["weight_decay"]
    momentum, nesterov = sgd.momentum if slots else 0.0, sgd.nesterov

    def add(target: Any, values: tf.Tensor) -> Any:
        change = tf.compat.v2.where(finite, values, 0.0)
        return tf.raw_ops.ResourceScatterAdd(resource=target.handle, indices=rows, updates=change)

    rows, step, done = grad.indices, -grad.values * common["inv_scale"] * lr, []
    if weight_decay is not None:
        done.append(variable.assign_sub(variable * (lr * weight_decay * tf.cast(finite, tf.float32))))
    for slot in slots:
        rows, positions = tf.unique(rows)
        step = tf.math.unsorted_segment_sum(step, positions, tf.size(rows))
        before, momentum = tf.gather(slot, rows), tf.cast(momentum, tf.float32)
        velocity = before * momentum + step
        done.append(add(slot, velocity - before))
        step = velocity * momentum + step if nesterov else velocity
    with tf_compat.after(done):
        return add(variable, step)


def concrete_class(public: Any, keras: Any) -> type:
    base = keras.optimizers.Adam if issubclass(public, FusedAdam) else keras.optimizers.SGD
    hooks: type = Keras2Hooks if hasattr(base, "update_step") else LegacyHooks
    hooks = Keras3Hooks if keras_compat.is_keras_3(keras) else hooks
    name = f"Castwise{public.__name__}" if public in (FusedAdam, FusedSGD) else public.__name__
    return keras_compat.joined(name, (public, hooks, base), _keras=True)
