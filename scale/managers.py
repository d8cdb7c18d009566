"""How the loss scale is chosen."""

from __future__ import annotations

import abc
import math
import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from castwise.base.tf import internals, tf_compat
from castwise.scale import tracking
from castwise.scale.state import State

_LARGEST = float(np.finfo(np.float32).max)
# Processors flush anything smaller to zero.
_SMALLEST = float(np.finfo(np.float32).tiny)


class LossScaleManager(abc.ABC):
    """Holds a loss scale. Its variables are made on first use, in the graph and strategy of that moment."""

    enable_overflow_check = True
    is_dynamic = True
    # False if the scale is always 1.
    scales = True
    _state: State | None = None

    def get_loss_scale(self) -> tf.Tensor:
        """The current scale, a float32 scalar."""
        return (self._state or self.bind(for_session=True)).fetchable("loss_scale", self._read_marked)

    @abc.abstractmethod
    def update_loss_scale(self, finite_grads: Any) -> tf.Operation | None:
        """Records one update, and whether its gradients were all finite."""

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""

    @abc.abstractmethod
    def at_floor(self) -> tf.Tensor:
        """Whether the scale can fall no further."""

    def bind(self, for_session: bool) -> State:
        """The manager's variables in the current graph. An Estimator builds a new graph for each call."""
        if self._state is None or not self._state.is_current():
            self._state = State(for_session)
            self._create_variables(self._state)
            self._state.finish()
            self._state.prepare_fetch("loss_scale", self._read_marked)
        return self._state

    def _read_marked(self) -> tf.Tensor:
        if not self.scales:
            return self._read()
        scale = internals.as_loss_scale(self._read)
        tracking.mark(scale, lambda current: current.scale(self, scale))
        return scale

    @abc.abstractmethod
    def _create_variables(self, state: State) -> None: ...

    @abc.abstractmethod
    def _read(self) -> tf.Tensor: ...

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


class FixedLossScaleManager(LossScaleManager):
    """A scale that never changes. With `enable_overflow_check=False`, no update is ever skipped."""

    is_dynamic = False

    def __init__(self, loss_scale: float, enable_overflow_check: bool = True) -> None:
        self.loss_scale = _number("loss_scale", loss_scale, 1.0, _LARGEST)
        self.enable_overflow_check = bool(enable_overflow_check)
        self.scales = self.loss_scale != 1

    def get_enable_overflow_check(self) -> bool:
        return self.enable_overflow_check

    def update_loss_scale(self, finite_grads: Any) -> tf.Operation | None:
        return tf_compat.group()

    def get_config(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale, "enable_overflow_check": self.enable_overflow_check}

    def at_floor(self) -> tf.Tensor:
        return tf.constant(True)

    def _create_variables(self, state: State) -> None:
        if state.graph is not None:
            # Scripts fetch `loss_scale:0` whichever manager they use.
            with tf.init_scope(), tf_compat.name_scope(""):
                tf.constant(self.loss_scale, tf.float32, name="loss_scale")

    def _read(self) -> tf.Tensor:
        return tf.constant(self.loss_scale, tf.float32)


class ExponentialUpdateLossScaleManager(LossScaleManager):
    """A scale that grows while gradients are finite, and shrinks when they overflow.

    After `incr_every_n_steps` finite steps in a row the scale is multiplied by `incr_ratio`, unless that
    overflows float32. After `decr_every_n_nan_or_inf` overflows, in a row or not, it is multiplied by
    `decr_ratio`. Either change restarts both counts. The scale stays between `min_loss_scale` and
    `max_loss_scale`.
    """

    def __init__(
        self,
        init_loss_scale: float,
        incr_every_n_steps: int,
        decr_every_n_nan_or_inf: int = 2,
        incr_ratio: float = 2,
        decr_ratio: float = 0.8,
        min_loss_scale: float = 1.0,
        max_loss_scale: float | None = None,
    ) -> None:
        self.min_loss_scale = _number("min_loss_scale", min_loss_scale, _SMALLEST, _LARGEST)
        self.max_loss_scale = (
            None
            if max_loss_scale is None
            else _number("max_loss_scale", max_loss_scale, self.min_loss_scale, _LARGEST)
        )
        self.init_loss_scale = _number(
            "init_loss_scale", init_loss_scale, self.min_loss_scale, self.max_loss_scale or _LARGEST
        )
        self.incr_every_n_steps = count("incr_every_n_steps", incr_every_n_steps)
        self.decr_every_n_nan_or_inf = count("decr_every_n_nan_or_inf", decr_every_n_nan_or_inf)
        self.incr_ratio = _number("incr_ratio", incr_ratio, 1.0, _LARGEST)
        self.decr_ratio = _number("decr_ratio", decr_ratio, _SMALLEST, 1.0)

    def next_state(self, scale: Any, good: Any, bad: Any, finite: Any) -> tuple[Any, Any, Any]:
        """The rule itself: the scale and both counters after a step."""
        grow = finite & (good + 1 >= self.incr_every_n_steps)
        shrink = ~finite & (bad + 1 >= self.decr_every_n_nan_or_inf)
        grown = tf.clip_by_value(scale * self.incr_ratio, 0.0, self.max_loss_scale or math.inf)
        shrunk = tf.maximum(scale * self.decr_ratio, self.min_loss_scale)
        unchanged = ~(grow | shrink)
        return (
            tf.compat.v2.where(
                grow & tf.math.is_finite(grown), grown, tf.compat.v2.where(shrink, shrunk, scale)
            ),
            (good + 1) * tf.cast(unchanged & finite, good.dtype),
            (bad + tf.cast(~finite, bad.dtype)) * tf.cast(unchanged, bad.dtype),
        )

    def update_loss_scale(self, finite_grads: Any) -> tf.Operation | None:
        state = self.bind(for_session=True)
        keys = ("loss_scale", "good_steps", "bad_steps")
        scale, good, bad = map(state.read, keys)
        values = self.next_state(scale, good, bad, tf.convert_to_tensor(finite_grads, tf.bool))
        return tf_compat.group(state.write(dict(zip(keys, values))))

    def get_config(self) -> dict[str, Any]:
        return {
            "init_loss_scale": self.init_loss_scale,
            "incr_every_n_steps": self.incr_every_n_steps,
            "decr_every_n_nan_or_inf": self.decr_every_n_nan_or_inf,
            "incr_ratio": self.incr_ratio,
            "decr_ratio": self.decr_ratio,
            "min_loss_scale": self.min_loss_scale,
            "max_loss_scale": self.max_loss_scale,
        }

    def at_floor(self) -> tf.Tensor:
        return (self._read() <= self.min_loss_scale) | (self.decr_ratio == 1)

    def _create_variables(self, state: State) -> None:
        state.add("loss_scale", lambda: tf.constant(self.init_loss_scale, tf.float32))
        state.add_counters("good_steps", "bad_steps")

    def _read(self) -> tf.Tensor:
        return (self._state or self.bind(for_session=True)).read("loss_scale")


class _Foreign(LossScaleManager):
    """One of tf.contrib's managers, or a script's own like them. It keeps its variables and its rule."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def update_loss_scale(self, finite_grads: Any) -> tf.Operation | None:
        return tf_compat.group(self._manager.update_loss_scale(finite_grads))

    def get_config(self) -> dict[str, Any]:
        return {"manager": self._manager}

    def at_floor(self) -> tf.Tensor:
        return (self._read() <= 1) | ("Fixed" in type(self._manager).__name__)

    def _create_variables(self, state: State) -> None:
        """Creates nothing, since the wrapped manager has its own variables."""

    def _read(self) -> tf.Tensor:
        # A plain read shares the variable's memory, and would change along with it.
        return tf.raw_ops.Snapshot(input=tf.cast(self._manager.get_loss_scale(), tf.float32))


def own(manager: Any) -> LossScaleManager:
    if isinstance(manager, LossScaleManager):
        return manager
    if not all(callable(getattr(manager, name, None)) for name in ("get_loss_scale", "update_loss_scale")):
        raise TypeError(
            "`loss_scale_manager` must be castwise's or tf.contrib's ExponentialUpdateLossScaleManager or "
            f"FixedLossScaleManager, not {manager!r}."
        )
    return _Foreign(manager)


def default_manager(start: float | None = None, growth_steps: int | None = None) -> LossScaleManager:
    start, growth_steps = 2**15 if start is None else start, 2000 if growth_steps is None else growth_steps
    return ExponentialUpdateLossScaleManager(start, growth_steps, decr_every_n_nan_or_inf=1, decr_ratio=0.5)


# The keys are stored in saved models.
_KINDS: dict[str, type[LossScaleManager]] = {
    "fixed": FixedLossScaleManager,
    "exponential": ExponentialUpdateLossScaleManager,
}


def serialize(manager: LossScaleManager) -> dict[str, Any]:
    for kind, cls in _KINDS.items():
        if isinstance(manager, cls):
            return {"kind": kind, **manager.get_config()}
    raise TypeError(f"A {type(manager).__name__} cannot be saved with a model: save the weights instead.")


def deserialize(config: dict[str, Any]) -> LossScaleManager:
    arguments = dict(config)
    kind = arguments.pop("kind", None)
    if kind not in _KINDS:
        raise ValueError(f"Unknown loss scale manager {kind!r}: the file may be from a later castwise.")
    return _KINDS[kind](**arguments)


def count(name: str, value: Any) -> int:
    """Validates `value` as a positive number of steps."""
    number = _number(name, value, 1, 2**31 - 1)
    if not number.is_integer():
        raise ValueError(f"`{name}` must be a whole number, not {value!r}.")
    return int(number)


def _number(name: str, value: Any, lowest: float, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if not (lowest <= value <= highest):  # type: ignore[operator]
        raise ValueError(f"`{name}` must be between {lowest:g} and {highest:g}, not {value!r}.")
    return float(value)
