"""Which Keras libraries this process has, and how their optimizers differ."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from typing import Any, Callable, Sequence

import tensorflow as tf

_PACKAGES = ("keras", "tf_keras")
_BUNDLED = tuple(int(part) for part in tf.__version__.split(".")[:2]) < (2, 6)


def loaded() -> list[Any]:
    """The Keras libraries that have been imported. Without one, none of its optimizers can exist."""
    if _BUNDLED:
        return [tf.keras]
    modules = [sys.modules.get(name) for name in _PACKAGES]
    return [module for module in modules if hasattr(module, "optimizers")]


def is_keras_3(keras: Any) -> bool:
    return hasattr(keras, "ops")


def legacy_base(keras: Any) -> type | None:
    """The base of the optimizers that keep slots by name, which were the only kind until Keras 2.9."""
    if is_keras_3(keras):
        return None
    return getattr(keras.optimizers, "legacy", keras.optimizers).Optimizer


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


def tf_variable(variable: Any) -> Any:
    return variable if isinstance(variable, tf.Variable) or not hasattr(variable, "path") else variable.value


def keras_3_variable(keras: Any, variable: Any, name: str) -> Any:
    """A Keras variable that shares the storage of a `tf.Variable`."""
    with tf.init_scope():
        wrapper = keras.Variable(0, dtype=variable.dtype.name, trainable=False, name=name)
    wrapper._value, wrapper._shape, wrapper._ndim = variable, tuple(variable.shape), len(variable.shape)
    return wrapper


def initialise_in_session(keras: Any, variable: Any) -> None:
    """In graph mode, Keras initialises only the variables that it knows of."""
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
    for keras in loaded():
        action(keras)
    if not _BUNDLED:
        sys.meta_path.insert(0, _ImportWatcher(action))


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name not in _PACKAGES:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _ImportWatcher))
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, importlib.abc.FileLoader):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                self._action(module)

            loader.exec_module = execute_and_act
        return spec
