"""Tells which loss scale each gradient carries, so that it is unscaled exactly once.

Keras 3 loops hand over scaled gradients, Keras 2 loops unscale them first, and some loops never scale the
loss. A gradient's marks show which. For one that has none, having been through NumPy or a feed, the calls
that came before it do.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Hashable, Sequence

import tensorflow as tf

from castwise.base import notices
from castwise.scale import marks, origins, replicas
from castwise.scale.managers import FixedLossScaleManager, LossScaleManager
from castwise.scale.marks import Kind, Marks, Scale

_NOT_SCALED = (
    "get_unscaled_gradients would shrink these gradients, because their loss was not scaled. "
    "Differentiate optimizer.get_scaled_loss(loss), called under the tape on every step."
)


class _Period:
    """The part of a graph between two updates of a manager. `last` is the scale at its end."""

    last: tf.Tensor | None = None


_periods: weakref.WeakKeyDictionary[LossScaleManager, _Period] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Entry:
    """One scaled loss."""

    scale: Scale | None
    differentiated: bool = False
    unscaled: bool = False


class Ledger:
    """It keeps each replica's latest scaled loss, in each graph and in eager mode, until it is applied."""

    def __init__(self, manager: LossScaleManager) -> None:
        self._manager = manager
        self._scales = not (isinstance(manager, FixedLossScaleManager) and manager.loss_scale == 1)
        self._entries: dict[tuple[Hashable, int], _Entry] = {}
        if self._scales:
            origins.follow_for(self)

    def scaled(self, loss: tf.Tensor) -> tf.Tensor:
        if not self._scales:
            return loss
        if marks.among(origins.of([loss])[0], Kind.LOSS):
            raise RuntimeError(
                "This loss is scaled already, or is made from one that is. Call scale_loss once, on the "
                "whole loss: every castwise optimizer can apply its gradients."
            )
        scale, entry = self._read(), self._entries.get(_place())
        if not (entry and entry.scale and (entry.differentiated or entry.unscaled)):
            self._open(_Entry(scale))
        scaled = loss * tf.cast(scale.tensor, loss.dtype)
        origins.mark([scaled], marks.one(Kind.LOSS, scale))
        return scaled

    def to_unscale(self, grads: Sequence[Any]) -> list[Scale | None]:
        """The scale of each gradient, for `get_unscaled_gradients`."""
        entry, scales = self._open_entry(), []
        for grad, found in zip(grads, origins.of(grads)):
            scale = _carried(found)
            if grad is not None and not scale and self._scales:
                if marks.among(found, Kind.UNSCALED):
                    raise RuntimeError(
                        "These gradients are already unscaled: call get_unscaled_gradients only once."
                    )
                if entry is None or marks.among(found, Kind.PLAIN):
                    raise RuntimeError(_NOT_SCALED)
                scale = self._scale_of(entry)
                origins.assume(found, scale)
            scales.append(scale)
        if entry:
            entry.unscaled = True
        return scales

    def to_apply(self, grads: Sequence[Any]) -> list[Scale | None]:
        """The scale of each gradient that is being applied, or None if it carries none."""
        entry, own, scales = self._open_entry(), self._entries.get(_place()), []
        for grad, found in zip(grads, origins.of(grads)):
            scale = _carried(found)
            if grad is not None and not scale and self._scales and not marks.among(found, Kind.UNSCALED):
                scale = self._unmarked(found, entry, own)
            scales.append(scale)
        # A loss that another function scales is scaled again on every call, without a word to the ledger.
        if own:
            own.scale = None
        return scales

    def before_update(self) -> None:
        """Another optimizer on the same manager may still have gradients with the present scale."""
        if not tf.executing_eagerly() and self._manager in _periods:
            _periods.pop(self._manager).last = self._manager.get_loss_scale()

    def _unmarked(self, found: Marks, entry: _Entry | None, own: _Entry | None) -> Scale | None:
        if entry is None and own and not own.unscaled:
            raise RuntimeError(
                "The gradients of the last scaled loss have been applied already, and these do not come from "
                "a scaled loss as far as LossScaleOptimizer can tell. Call optimizer.scale_loss(loss) on "
                "every step."
            )
        if marks.among(found, Kind.PLAIN) or not (entry or own):
            notices.warn_once(
                "LossScaleOptimizer did not scale the loss behind these gradients, so it applies them as "
                "they are, and small float16 gradients may have become zero. Differentiate "
                "optimizer.scale_loss(loss), or let the optimizer compute the gradients."
            )
            entry = None
        scale = self._scale_of(entry) if entry and not entry.unscaled else None
        if not marks.among(found, Kind.PLAIN):
            origins.assume(found, scale)
        return scale

    def _read(self) -> Scale:
        manager, tensor = self._manager, tf.identity(self._manager.get_loss_scale())
        key: Hashable
        if isinstance(manager, FixedLossScaleManager):
            key = manager.loss_scale
        else:
            key = float(tensor) if tf.executing_eagerly() else _periods.setdefault(manager, _Period())
        scale = Scale(key, tensor, self._read, lambda used: self._open(_Entry(used, differentiated=True)))
        origins.mark([tensor], marks.one(Kind.LOSS, scale))
        return scale

    def _open(self, entry: _Entry) -> None:
        self._entries.pop(_place(), None)
        self._entries[_place()] = entry

    def _open_entry(self) -> _Entry | None:
        place = _place()
        own = self._entries.get(place)
        if own and own.scale:
            return own
        others = [entry for (graph, _), entry in self._entries.items() if graph != place[0]]
        return next((entry for entry in reversed(others) if entry.scale), None)

    def _scale_of(self, entry: _Entry) -> Scale | None:
        return entry.scale if entry is self._entries.get(_place()) else self._read()


def _carried(found: Marks) -> Scale | None:
    if marks.among(found, Kind.UNSCALED_TWICE):
        raise RuntimeError(
            "These gradients have been divided by the loss scale twice: leave one division out."
        )
    scales = {mark.of for mark in marks.among(found, Kind.LOSS, Kind.GRADIENT)}
    stored = marks.among(found, Kind.STORED)
    if stored and not scales:
        scale = next(iter(stored)).of
        # A function reads the variable anew on each call.
        scales = {scale if tf.executing_eagerly() and isinstance(scale.key, float) else scale.again()}
    is_true = marks.among(found, Kind.UNSCALED) or (
        marks.among(found, Kind.PLAIN) and not marks.among(found, Kind.LOSS)
    )
    if scales and is_true:
        raise RuntimeError(
            "A gradient is made from both scaled and unscaled ones, so no division gives its true size. Call "
            "get_unscaled_gradients on each scaled part before combining them."
        )
    if len(scales) > 1:
        raise RuntimeError(
            "A gradient is made from losses with different scales. Scale the whole loss with one call, or "
            "call get_unscaled_gradients on each part before combining them."
        )
    return next(iter(scales), None)


def _place() -> tuple[Hashable, int]:
    graph = None if tf.executing_eagerly() else weakref.ref(tf.compat.v1.get_default_graph())
    return graph, replicas.index()
