"""Keras 3 can run on JAX, PyTorch or NumPy, where it builds no TensorFlow graph to rewrite.

A script that `castwise run` starts may never import TensorFlow, so this module does not either.
"""

from __future__ import annotations

import sys
from typing import Any, Callable

from castwise.base import import_hooks, notices
from castwise.base.tf import patches

# The entry point that applies to every model now, if one does.
_process_wide: str | None = None


def require_tensorflow(caller: str, *subjects: Any) -> None:
    """Raises if a subject is Keras 3, or one of its layers or optimizers, on another backend."""
    keras: Any = sys.modules.get("keras")
    if _other_backend(keras):
        kinds = (keras.Layer, keras.optimizers.Optimizer)
        # `tf.keras` is another module with the same classes.
        if any(
            isinstance(given, kinds) or getattr(given, "Layer", None) is keras.Layer for given in subjects
        ):
            raise ValueError(_problem(caller, keras))


def require_for_every_model(caller: str | None) -> None:
    """Makes every model's steps raise on another backend, or with None stops that. `caller` is named."""
    global _process_wide
    _process_wide = caller
    if caller:
        import_hooks.when_imported("keras", _guard_steps)


def warn_of_other_backend(caller: str, keras: Any) -> None:
    if _other_backend(keras):
        notices.warn_once(_problem(caller, keras), key="Keras backend")


def _guard_steps(keras: Any) -> None:
    if _process_wide and _other_backend(keras):
        warn_of_other_backend(_process_wide, keras)
        patches.install(patches.KERAS_STEPS, _guarded, keras=keras)


def _guarded(make_step: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _process_wide:
            require_tensorflow(_process_wide, model)
        return make_step(model, *args, **kwargs)

    return guarded


def _other_backend(keras: Any) -> bool:
    return hasattr(keras, "ops") and keras.backend.backend() != "tensorflow"


def _problem(caller: str, keras: Any) -> str:
    return (
        f"{caller} cannot work with Keras on its {keras.backend.backend()} backend, because castwise "
        "rewrites TensorFlow graphs: set KERAS_BACKEND=tensorflow before Keras is imported"
    )
