"""Which Keras libraries this process has, and how their optimizers differ."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import Any, Callable, Sequence

import tensorflow as tf

from castwise.base import import_hooks
from castwise.base.tf import VERSION

PACKAGES = ("keras", "tf_keras")
# Until then, `tf.keras` is the only public way to Keras.
_BUNDLED = VERSION < (2, 13)


def loaded() -> list[Any]:
    """The Keras libraries that have been imported. Without one, none of its optimizers can exist."""
    if _BUNDLED:
        return [_bundled()]
    modules = [sys.modules.get(name) for name in PACKAGES]
    return [module for module in modules if hasattr(module, "optimizers")]


def _bundled() -> Any:
    """Loads `tf.keras`, which is a lazy module until it is first used."""
    _ = tf.keras.optimizers
    return tf.keras


def library_of(model: Any) -> Any:
    return next((keras for keras in loaded() if isinstance(model, keras.Model)), tf.keras)


def of_generation(version: str) -> Any | None:
    """Imports the library that has the same major version, if one is installed."""
    for name in () if _BUNDLED else PACKAGES:
        with contextlib.suppress(ImportError):
            keras = importlib.import_module(name)
            if keras.__version__.split(".")[0] == version.split(".")[0]:
                return keras
    return None


def is_keras_3(keras: Any) -> bool:
    return hasattr(keras, "ops")


def private_package(keras: Any) -> str:
    """The name of the package that holds this Keras's sources, which moved to `src` in 2.13."""
    package, *inner = keras.Model.__module__.split(".")
    return f"{package}{'.src' * (inner[0] == 'src')}"


def legacy_base(keras: Any) -> type | None:
    """The base of the optimizers that keep slots by name, which were the only kind until Keras 2.9."""
    if is_keras_3(keras):
        return None
    default = keras.optimizers.Optimizer
    return keras.optimizers.legacy.Optimizer if hasattr(default, "update_step") else default


def modern_base(keras: Any) -> type | None:
    """The base of the optimizers that have `build` and `update_step`."""
    base = getattr(keras.optimizers, "experimental", keras.optimizers).Optimizer
    return base if hasattr(base, "update_step") else None


def own_wrapper(keras: Any) -> type:
    """Keras's own `LossScaleOptimizer`."""
    if is_keras_3(keras):
        return keras.optimizers.LossScaleOptimizer
    module = keras.mixed_precision
    return getattr(module, "LossScaleOptimizer", None) or module.experimental.LossScaleOptimizer


def is_built(optimizer: Any) -> bool:
    return any(getattr(optimizer, name, None) for name in ("built", "_built", "_slots"))


def summing_method(optimizer: Any) -> str:
    """The name of the method in which a Keras 2 optimizer adds up its replicas' gradients."""
    return "aggregate_gradients" if hasattr(optimizer, "aggregate_gradients") else "_aggregate_gradients"


def strategy_of(optimizer: Any) -> Any:
    return getattr(optimizer, "_distribution_strategy", None)


def trained_by(optimizer: Any) -> list[Any]:
    return optimizer._trainable_variables


def averages_logs(keras: Any) -> bool:
    """Whether its progress bar averages whatever is not a metric, unless it was told otherwise."""
    return not is_keras_3(keras) and hasattr(keras.callbacks.ProgbarLogger, "_maybe_init_progbar")


@functools.lru_cache(maxsize=None)
def joined(name: str, bases: tuple[type, ...], **attributes: Any) -> type:
    """A cached subclass of one of our public classes and of Keras's classes, which come last in `bases`."""
    return type(bases[-1])(name, bases, {"__module__": "castwise", "__doc__": bases[0].__doc__, **attributes})


def tf_variable(variable: Any) -> Any:
    return variable if isinstance(variable, tf.Variable) or not hasattr(variable, "path") else variable.value


def keras_3_variable(keras: Any, variable: Any, name: str) -> Any:
    """A Keras variable that shares the storage of a `tf.Variable`."""
    with tf.init_scope():
        wrapper = keras.Variable(0, dtype=variable.dtype.name, trainable=False, name=name)
    wrapper._value, wrapper._shape, wrapper._ndim = variable, tuple(variable.shape), len(variable.shape)
    return wrapper


def keras_3_stand_in(keras: Any, storage: Any, variable: Any) -> Any:
    """A Keras variable with the storage of a `tf.Variable`, which an optimizer takes for `variable`."""
    stand_in = keras_3_variable(keras, storage, "stand_in")
    # The name of a plain `tf.Variable` ends in ":0", which a slot's may not hold.
    path = getattr(variable, "path", variable.name).partition(":")[0]
    stand_in._name, stand_in._path = path.rpartition("/")[2], path
    stand_in._trainable, stand_in._constraint = variable.trainable, variable.constraint
    return stand_in


def warn_of_missing_gradients(keras: Any, optimizer: Any, pairs: Sequence[Any]) -> None:
    if is_keras_3(keras):
        optimizer._filter_empty_gradients(*zip(*pairs))
        return
    base = next(
        kind for kind in (modern_base(keras), legacy_base(keras)) if kind and isinstance(optimizer, kind)
    )
    module: Any = sys.modules[base.apply_gradients.__module__]  # type: ignore[attr-defined]
    (getattr(module, "_filter_grads", None) or module.optimizer_utils.filter_empty_gradients)(pairs)


def initialise_in_session(keras: Any, variable: Any) -> None:
    """Registers the variable with Keras, which in graph mode initialises only those that it knows of."""
    backend = sys.modules[keras.backend.get_value.__module__]
    backend.track_variable(variable)


def share_decay_exclusion(optimizer: Any, variable: Any, master: Any) -> None:
    """Before `optimizer` is built, excludes `master` from weight decay if `variable` is excluded."""
    excludes = getattr(optimizer, "_is_excluded_from_weight_decay", None)
    if excludes(variable) if excludes else not optimizer._use_weight_decay(variable):
        keys = getattr(optimizer, "_exclude_from_weight_decay", ())
        vars(optimizer)["_exclude_from_weight_decay"] = frozenset([*keys, optimizer._var_key(master)])


def for_every_keras(action: Callable[[Any], None]) -> None:
    """Calls `action` on each Keras library, now or when it is imported. Importing one takes seconds."""
    if _BUNDLED:
        import_hooks.when_imported("tensorflow", lambda _: action(_bundled()))
    for name in () if _BUNDLED else PACKAGES:
        import_hooks.when_imported(name, lambda keras: action(keras) if keras in loaded() else None)
