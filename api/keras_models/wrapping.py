"""Gives loss scaling to the optimizers of an initialized model, whenever it is compiled."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, Sequence

from castwise.keras_models import opt_levels, saved_masters
from castwise.keras_models.opt_levels import Level
from castwise.scale import FixedLossScaleManager, LossScaleOptimizer


class Wrapping:
    """What one call of `initialize` does to optimizers."""

    def __init__(self, loss_scale: Any, level: Level) -> None:
        self._loss_scale = loss_scale
        self._level = level
        self._wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def wrapped(self, optimizer: Any) -> Any:
        """Wraps the optimizer, in the same wrapper each time, unless it needs none."""
        level = self._level
        is_wanted = self._loss_scale is not None or level.precision_mode
        if optimizer is None or isinstance(optimizer, LossScaleOptimizer) or not is_wanted:
            return optimizer
        wrapper = self._wrappers.get(id(optimizer))
        if wrapper is None:
            if self._loss_scale is None:
                manager: Any = FixedLossScaleManager(
                    1, enable_overflow_check=level != opt_levels.LEVELS["O0"]
                )
            else:
                manager = opt_levels.manager_for(self._loss_scale)
            wrapper = LossScaleOptimizer(optimizer, manager, master_weights=not level.pure)
            self._wrappers[id(optimizer)] = wrapper
        return wrapper

    def follow(self, model: Any, optimizers: Sequence[Any]) -> None:
        """Makes the model's `compile` wrap too. The first of `optimizers` has its master weights."""
        hook = vars(model).get("compile")
        if not isinstance(hook, _Compile):
            hook = vars(model)["compile"] = _Compile(model)
        hook.wrapping = self
        saved_masters.hand_to(model, next(iter(optimizers), None))


class _Compile:
    wrapping: Wrapping

    def __init__(self, model: Any) -> None:
        self._model, self._compile = model, model.compile
        functools.update_wrapper(self, model.compile, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        # An overridden `compile` may keep the optimizer elsewhere too.
        bound = inspect.signature(self._compile).bind(*args, **kwargs)
        given = bound.arguments.get("optimizer")
        if hasattr(given, "apply_gradients"):
            bound.arguments["optimizer"] = self._wrapped(given)
        result = self._compile(*bound.args, **bound.kwargs)
        # Keras makes one from a name, or by default.
        made = None if hasattr(given, "apply_gradients") else getattr(model, "optimizer", None)
        if hasattr(made, "apply_gradients"):
            model.optimizer = self._wrapped(made)
        return result

    def _wrapped(self, optimizer: Any) -> Any:
        if _scales_itself(optimizer):
            return optimizer
        wrapper = self.wrapping.wrapped(optimizer)
        saved_masters.hand_to(self._model, wrapper)
        return wrapper


def _scales_itself(optimizer: Any) -> bool:
    """Whether it scales the loss itself. Keras's and TensorFlow's wrappers share only their class name."""
    if isinstance(optimizer, LossScaleOptimizer):
        return False
    wraps = any("LossScaleOptimizer" in kind.__name__ for kind in type(optimizer).__mro__)
    return wraps or bool(getattr(optimizer, "loss_scale_factor", None))
