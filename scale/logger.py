"""A Keras callback that shows the loss scale at work."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.scale.optimizer import LossScaleOptimizer

_KEYS = ("loss_scale", "skipped_steps")


class LossScaleLogger:
    """Adds `loss_scale` and `skipped_steps` to the logs of `fit`, and so to the progress bar and the history.

    List it before `TensorBoard` or `CSVLogger` for them to see the values. It is a callback of `tf.keras`,
    or of the library given as `keras`. Reading the values waits for the device.
    """

    model: Any
    params: dict[str, Any]

    def __new__(cls: Any, keras: Any = None) -> Any:
        return object.__new__(cls if hasattr(cls, "_keras") else _concrete_class(cls, keras or tf.keras))

    def __init__(self: Any, keras: Any = None) -> None:
        options = {"count_mode": "steps", "stateful_metrics": _KEYS} if self._is_progress_bar else {}
        super().__init__(**options)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)  # type: ignore[misc]
        self.params = params

    def on_train_begin(self, logs: Any = None) -> None:
        if not isinstance(self.model.optimizer, LossScaleOptimizer):
            raise TypeError(
                "LossScaleLogger needs a model compiled with castwise.LossScaleOptimizer, not with "
                f"{type(self.model.optimizer).__name__}."
            )
        # The oldest progress bar shows only the keys that are listed here.
        listed = self.params.get("metrics", [])
        listed.extend(key for key in _KEYS if key not in listed)
        super().on_train_begin(logs)  # type: ignore[misc]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # The oldest progress bar would also show an average of the values, in place of the latest.
        if self.params.get("verbose") in (1, "auto") and "metrics" not in self.params:
            self._add(logs)
        super().on_train_batch_end(batch, logs)  # type: ignore[misc]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._add(logs)
        super().on_epoch_end(epoch, logs)  # type: ignore[misc]

    def _add(self: Any, logs: dict[str, Any] | None) -> None:
        if logs is not None:
            for key in _KEYS:
                value = getattr(self.model.optimizer, key)
                logs[key] = float(value if hasattr(value, "numpy") else self._keras.backend.get_value(value))


def _concrete_class(public: type, keras: Any) -> type:
    is_bar = keras_compat.averages_logs(keras)
    base = keras.callbacks.ProgbarLogger if is_bar else keras.callbacks.Callback
    return keras_compat.joined(public.__name__, (public, base), _keras=keras, _is_progress_bar=is_bar)
