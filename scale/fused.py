"""Adam and SGD for Keras that update all variables with one op."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.ops import updates
from castwise.scale import gradients
from castwise.scale.adapters.fused_hooks import Keras2Hooks, Keras3Hooks, LegacyHooks


class _Fused:
    """Becomes a subclass of Keras's optimizer of its kind, whose state and config it keeps."""

    def __new__(cls, *args: Any, keras: Any = None, **kwargs: Any) -> Any:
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
        touches_all = self._has_momentum() or common["weight_decay"] is not None
        done, variables, momentums, dense = [], [], [], []
        for (variable, *slots), grad in zip(state, grads):
            if isinstance(grad, tf.IndexedSlices) and not touches_all:
                done.append(_descend_rows(variable, grad, **common))
            else:
                variables.append(variable)
                momentums.extend(slots)
                dense.append(gradients.dense(grad, variable))
        momentum = self.momentum if momentums else 0.0
        done.append(
            updates.sgd(variables, momentums, dense, momentum=momentum, nesterov=self.nesterov, **common)
        )
        return done


def _descend_rows(variable: Any, grad: Any, lr: Any, inv_scale: Any, finite: Any, weight_decay: None) -> Any:
    step = grad.values * inv_scale * lr
    step = tf.compat.v2.where(finite, step, 0.0)
    return tf.raw_ops.ResourceScatterSub(resource=variable.handle, indices=grad.indices, updates=step)


def concrete_class(public: Any, keras: Any) -> type:
    base = keras.optimizers.Adam if issubclass(public, FusedAdam) else keras.optimizers.SGD
    hooks: type = Keras2Hooks if hasattr(base, "update_step") else LegacyHooks
    hooks = Keras3Hooks if keras_compat.is_keras_3(keras) else hooks
    name = f"Castwise{public.__name__}" if public in (FusedAdam, FusedSGD) else public.__name__
    return keras_compat.joined(name, (public, hooks, base), _keras=True)
