"""Tells which loss scale each gradient carries, so that it is unscaled exactly once.

Keras 3 loops hand over scaled gradients, Keras 2 loops unscale them first, and some loops never scale the
loss. A gradient's unit shows which. For one that has been through NumPy or a feed, the earlier calls do.
"""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from castwise.base.tf import tracing
from castwise.scale import gradients, tracking, units
from castwise.scale.interpreter import Interpreter
from castwise.scale.managers import LossScaleManager
from castwise.scale.units import PLAIN, UNSCALED, ZERO, ScaleUnit

_NOT_SCALED = (
    "get_unscaled_gradients would shrink these gradients: they are already unscaled, or their loss was not "
    "scaled. Differentiate optimizer.get_scaled_loss(loss) on every step, and unscale in one call."
)
_IN_DOUBT = (
    "Whether these gradients carry the loss scale is in doubt. Call optimizer.scale_loss(loss) on every "
    "step, and get_unscaled_gradients before gradients go through NumPy."
)
_TRACED_FOR = (
    "This function was traced for {} gradients, and these are not, or carry another scale. Compute and "
    "apply the gradients in one tf.function, or apply them outside any."
)


class Ledger:
    def __init__(self, manager: LossScaleManager) -> None:
        self._manager = manager
        # What a gradient that could not be followed is taken for, and the graph that last decided that.
        self._supposed, self._graph = PLAIN, _graph_id()
        if manager.scales:
            tracking.install()
            tracking.ledgers.add(self)

    @property
    def is_waiting(self) -> bool:
        """Whether eager code has scaled gradients that it has neither unscaled nor applied."""
        return self._graph is None and self._supposed.is_followed and self._supposed != UNSCALED

    def scaled(self, loss: tf.Tensor) -> tf.Tensor:
        if not self._manager.scales:
            return loss
        scale = self._manager.get_loss_scale()
        if tracking.of(loss).power:
            raise RuntimeError("This loss is scaled already, or made from one that is. Call scale_loss once.")
        if not self._supposed.is_followed:
            self._supposed, self._graph = tracking.of(scale).but(scale=None), _graph_id()
        scaled = loss * tf.cast(scale, loss.dtype)
        tracking.mark(scaled, lambda current: units.product("Mul", current.of(scaled), UNSCALED))
        return scaled

    def note_gradients(self, unit: ScaleUnit) -> None:
        """Records which kinds of gradient the step has produced."""
        # Once a step has both scaled and true gradients, the order of calls no longer tells them apart.
        if unit.manager in (self._manager, None):
            differs = self._supposed.is_followed and self._supposed.but(reading=unit.reading) != unit
            self._supposed, self._graph = unit.but(scale=None, error=_IN_DOUBT * differs), _graph_id()

    def to_unscale(self, grads: Sequence[Any]) -> list[tf.Tensor | None]:
        """The scale of each gradient, for `get_unscaled_gradients`."""
        scales = self._scales(grads, must_be_scaled=self._manager.scales)
        self._supposed = UNSCALED
        return scales

    def to_apply(self, grads: Sequence[Any]) -> list[tf.Tensor | None]:
        """The scale of each gradient that is being applied, or None if it carries none."""
        scales = self._scales(grads, must_be_scaled=False)
        # A function that applies its arguments may be traced again.
        if self._graph == _graph_id():
            self._supposed = (
                ScaleUnit(error=_IN_DOUBT) if self._supposed.power or self._supposed.error else PLAIN
            )
        return scales

    def before_update(self) -> None:
        """Saves the present scale, which another optimizer's gradients may still carry if they share it."""

        def count(current: Interpreter) -> ScaleUnit:
            current.updates[self._manager] = (*current.updates.get(self._manager, ()), last)
            return current.of(last)

        if self._manager.is_dynamic and not tf.executing_eagerly():
            last = tf.identity(self._manager.get_loss_scale())
            tracking.mark(last, count)

    def _scales(self, grads: Sequence[Any], must_be_scaled: bool) -> list[tf.Tensor | None]:
        """Each gradient's scale. Gradients with one reading share a tensor. Any scale will do for zeros."""
        tensors = [gradients.local(grad) for grad in grads]
        found = [ZERO if x is None else self._unit(tracking.of(x), must_be_scaled) for x in tensors]
        scaled = {unit.reading: unit for unit in found if unit.power}
        numbers = {reading: _number(unit) for reading, unit in scaled.items()}
        spare = next(iter(numbers.values()), None)
        scales = [spare if unit == ZERO else numbers.get(unit.reading) for unit in found]
        require(tensors, scales, _TRACED_FOR.format("scaled" if numbers else "unscaled"))
        return scales

    def _unit(self, unit: ScaleUnit, must_be_scaled: bool) -> ScaleUnit:
        if not (unit.checked().is_followed or unit.power > 0 or unit == ZERO):
            supposed, unscales_again = self._supposed, must_be_scaled and self._supposed == UNSCALED
            # A function's arguments come from other code, and each call checks what is supposed of them.
            if self._graph != _graph_id() and (supposed.power or (unscales_again and _graph_id())):
                supposed = tracking.of(self._manager.get_loss_scale())
            unit = units.product("A gradient", unit, supposed).checked()
        if unit.power not in (0, 1):
            raise RuntimeError("The loss scale is in these gradients twice, or was divided out twice.")
        if must_be_scaled and not unit.power and unit != ZERO:
            raise RuntimeError(_NOT_SCALED)
        return unit


def require(tensors: Sequence[Any], scales: Sequence[Any], message: str) -> None:
    """Raises unless each tensor carries its scale: now, and before each call of a function being traced."""

    def check(of: Any) -> ScaleUnit:
        for unit, scale in zip(map(of, tensors), map(of, scales)):
            is_sure = unit.checked().is_followed or unit.power > 0
            if is_sure and (unit.power, unit.reading) != (scale.power, scale.reading):
                raise RuntimeError(message)
        return PLAIN

    check(tracking.of)
    if tracking.ledgers and not tf.executing_eagerly():
        tracking.mark(tf.constant(False), lambda current: check(current.of))


def _number(unit: ScaleUnit) -> tf.Tensor:
    """The unit's reading, as a tensor that the graph being built can use."""
    if isinstance(unit.reading, float):
        number = tf.constant(unit.reading)
        tracking.mark(number, lambda _: unit.but(is_followed=False))
        return number
    updates = tracking.interpreted(tf.compat.v1.get_default_graph()).updates.get(unit.manager, ())
    same = updates[unit.reading[1]] if unit.reading[1] < len(updates) else unit.manager.get_loss_scale()
    for number in (unit.scale, same):
        if number is not None and tracing.can_read(number):
            return gradients.local(number)
    raise RuntimeError(_TRACED_FOR.format("newly scaled"))


def _graph_id() -> int | None:
    return None if tf.executing_eagerly() else id(tf.compat.v1.get_default_graph())
