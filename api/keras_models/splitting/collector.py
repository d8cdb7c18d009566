"""Stands in for a model's optimizer during one part of a batch, and keeps the gradients for later."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.scale import LossScaleOptimizer


def current_scale(optimizer: Any) -> tf.Tensor:
    """The factor that `apply_scaled` expects in its gradients."""
    scale_loss = getattr(optimizer, "scale_loss", None) or getattr(optimizer, "get_scaled_loss", tf.identity)
    return scale_loss(tf.constant(1.0))


def apply_scaled(optimizer: Any, grads: Sequence[tf.Tensor], variables: Sequence[Any]) -> None:
    if not isinstance(optimizer, LossScaleOptimizer):
        # Keras 2's own wrapper leaves the unscaling to its caller.
        grads = getattr(optimizer, "get_unscaled_gradients", list)(grads)
        grads = [tf.cast(grad, variable.dtype) for grad, variable in zip(grads, variables)]
    optimizer.apply_gradients(list(zip(grads, variables)))


class Collector:
    """`factor` is the loss scale times the part's share, so the parts' gradients only need adding up."""

    def __init__(self, optimizer: Any, factor: Any, on_update: Callable[[list[Any]], Any]) -> None:
        self._optimizer = optimizer
        self._on_update = on_update
        self._factor = factor
        self._is_scaled = False
        self._updates: list[list[tuple[tf.Tensor, Any]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def collected(self) -> tuple[list[tf.Tensor], list[Any]]:
        """The gradients, dense and in at least float32, and their variables."""
        if len(self._updates) != 1:
            raise ValueError(
                "memory_limit needs a train_step that updates the weights with one call of self.optimizer; "
                f"this one makes {len(self._updates)}. Use LossScaleOptimizer(accumulation_steps=...)."
            )
        graph = tf.compat.v1.get_default_graph()
        if any(grad.graph is not graph for grad, _ in self._updates[0]):
            raise ValueError(
                "memory_limit needs a train_step that calls self.optimizer outside any tf.function, loop or "
                "branch of its own. Remove its @tf.function: Keras traces the step itself."
            )
        return [grad for grad, _ in self._updates[0]], [variable for _, variable in self._updates[0]]

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        self._is_scaled = True
        loss = _wide(loss)
        return loss * tf.cast(self._factor, loss.dtype)

    get_scaled_loss = scale_loss

    def get_unscaled_gradients(self, grads: Iterable[Any]) -> list[Any]:
        self._is_scaled = False
        return [self._times(grad, 1 / self._factor) for grad in grads]

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> list[tuple[Any, Any]]:
        with tape or tf.GradientTape() as recording:
            scaled = self.scale_loss(loss() if callable(loss) else loss)
        return list(zip(self.get_unscaled_gradients(recording.gradient(scaled, var_list)), var_list))

    def minimize(self, loss: Any, var_list: Any, tape: Any = None) -> None:
        self.apply_gradients(self.compute_gradients(loss, var_list, tape))

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        self.apply_gradients(zip(grads, trainable_variables or keras_compat.trained_by(self._optimizer)))

    def apply_gradients(self, grads_and_vars: Iterable[Any]) -> None:
        pairs = [(grad, variable) for grad, variable in grads_and_vars if grad is not None]
        self._updates.append(
            [(_wide(g) if self._is_scaled else self._times(g, self._factor), v) for g, v in pairs]
        )
        self._on_update([variable for _, variable in pairs])

    def _times(self, grad: Any, factor: Any) -> tf.Tensor | None:
        if grad is None:
            return None
        grad = _wide(grad)
        return grad * tf.cast(factor, grad.dtype)


def _wide(value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    return tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor
