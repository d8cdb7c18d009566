"""A Keras callback that shows the loss scale at work."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.scale.optimizer import LossScaleOptimizer

# For each value: the attributes that may hold it, and what it is for an optimizer that does not scale.
_VALUES = {
    "loss_scale": (("loss_scale", "dynamic_scale", "loss_scale_factor"), 1.0),
    "skipped_steps": (("skipped_steps",), 0.0),
}


class LossScaleLogger:
    """Adds `loss_scale` and `skipped_steps` to the logs of `fit`, and so to the progress bar and the history.

    Without loss scaling they are 1 and 0. An optimizer that the model keeps in another attribute gets keys of
    its own, such as `loss_scale_d_optimizer`.

    List it before `TensorBoard` or `CSVLogger` for them to see the values. It is a callback of `tf.keras`,
    or of the library given as `keras`. Reading the values waits for the device.
    """

    model: Any
    params: dict[str, Any]

    def __new__(cls: Any, keras: Any = None) -> Any:
        return object.__new__(cls if hasattr(cls, "_keras") else _concrete_class(cls, keras or tf.keras))

    def __init__(self: Any, keras: Any = None) -> None:
        options = {"count_mode": "steps", "stateful_metrics": tuple(_VALUES)} if self._is_progress_bar else {}
        super().__init__(**options)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)  # type: ignore[misc]
        self.params = params

    def on_train_begin(self: Any, logs: Any = None) -> None:
        found = dict(_optimizers(self.model))
        main = next(
            (optimizer for optimizer in found.values() if isinstance(optimizer, LossScaleOptimizer)),
            self.model.optimizer,
        )
        named = {
            "": main,
            **{f"_{name}": optimizer for name, optimizer in found.items() if name != "optimizer"},
        }
        self._sources = {
            key + suffix: (optimizer, key) for suffix, optimizer in named.items() for key in _VALUES
        }
        # The oldest progress bar shows only the keys that are listed here.
        listed = self.params.get("metrics", [])
        listed.extend(key for key in self._sources if key not in listed)
        if self._is_progress_bar:
            self.stateful_metrics.update(self._sources)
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
        for name, (optimizer, key) in self._sources.items() if logs is not None else ():
            attributes, default = _VALUES[key]
            values = (getattr(optimizer, attribute, None) for attribute in attributes)
            value = next((known for known in values if known is not None), default)
            # Keras's own wrapper has an object for its scale in 1.15.
            value = value() if callable(value) else value
            is_ready = hasattr(value, "numpy") or not tf.is_tensor(value)
            logs[name] = float(value if is_ready else self._keras.backend.get_value(value))  # type: ignore[index]


def _optimizers(model: Any) -> Iterator[tuple[str, Any]]:
    """The optimizers in the model's attributes, lists and dicts, the compiled one first."""
    own = {name: value for name, value in vars(model).items() if not name.startswith("_")}
    for name, value in {"optimizer": model.optimizer, **own}.items():
        is_group = isinstance(value, (Mapping, list, tuple))
        members = (value.items() if isinstance(value, Mapping) else enumerate(value)) if is_group else ()
        for label, candidate in ((name, value), *((f"{name}_{key}", member) for key, member in members)):
            if hasattr(candidate, "apply_gradients"):
                yield label, candidate


def _concrete_class(public: type, keras: Any) -> type:
    is_bar = keras_compat.averages_logs(keras)
    base = keras.callbacks.ProgbarLogger if is_bar else keras.callbacks.Callback
    return keras_compat.joined(public.__name__, (public, base), _keras=keras, _is_progress_bar=is_bar)
