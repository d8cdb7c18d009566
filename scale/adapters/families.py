"""Matches an optimizer to its adapter, and tells each Keras how to load castwise's optimizers."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import tensorflow as tf

from castwise.base.keras import backends, keras_compat
from castwise.scale import fused
from castwise.scale.adapters import guards
from castwise.scale.adapters.keras_adapters import Keras2Adapter, Keras3Adapter, LegacyAdapter
from castwise.scale.adapters.session_adapter import SessionAdapter
from castwise.scale.optimizer import LossScaleOptimizer, concrete_class


def bases_for(candidates: Sequence[Any]) -> tuple[type, ...]:
    """The base classes of a wrapper for the first optimizer among `candidates`."""
    backends.require_tensorflow("LossScaleOptimizer", *candidates)
    guards.install()
    for candidate in candidates:
        if isinstance(candidate, tf.compat.v1.train.Optimizer):
            return SessionAdapter, tf.compat.v1.train.Optimizer
        for keras in keras_compat.loaded():
            for base, bases in _keras_families(keras).items():
                if isinstance(candidate, base):
                    return bases
        # Some of tf.contrib's wrappers have no base class, and hand every call on to an optimizer.
        if isinstance(
            getattr(getattr(candidate, "minimize", None), "__self__", None), tf.compat.v1.train.Optimizer
        ):
            return SessionAdapter, tf.compat.v1.train.Optimizer
    raise TypeError(
        "`optimizer` must be an instance of a tf.compat.v1.train or Keras optimizer, such as "
        f"keras.optimizers.Adam(), not {candidates[0] if candidates else None!r}."
    )


@functools.lru_cache(maxsize=None)
def _keras_families(keras: Any) -> dict[type, tuple[type, ...]]:
    modern = Keras3Adapter if keras_compat.is_keras_3(keras) else Keras2Adapter
    adapters = {keras_compat.modern_base(keras): modern, keras_compat.legacy_base(keras): LegacyAdapter}
    # `compile` wraps anything but Keras's own wrapper, and 1.15 scales the loss for nothing else.
    wrapper = keras_compat.own_wrapper(keras)
    families: dict[type, tuple[type, ...]] = {}
    for base, adapter in adapters.items():
        if base is not None:
            bound = type(adapter.__name__, (adapter,), {"_keras": keras})
            families[base] = (bound, wrapper) if issubclass(wrapper, base) else (bound, base, wrapper)
    return families


def install() -> None:
    LossScaleOptimizer._bases_for = bases_for
    keras_compat.for_every_keras(_register)


def _register(keras: Any) -> None:
    bases = next(iter(_keras_families(keras).values()))
    classes = [fused.concrete_class(public, keras) for public in (fused.FusedAdam, fused.FusedSGD)]
    for cls in (concrete_class(LossScaleOptimizer, bases), *classes):
        keras.utils.get_custom_objects()[cls.__name__] = cls
