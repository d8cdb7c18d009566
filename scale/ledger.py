"""Tells whether the gradients that reach `apply_gradients` still carry the loss scale.

Keras 3 loops hand over scaled gradients, Keras 2 loops unscale them first, and some loops never scale the
loss. The gradients cannot show which, so the calls that came before them do.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Callable, Hashable, Sequence

import tensorflow as tf

from castwise.base import notices
from castwise.scale import replicas


@dataclasses.dataclass
class _Entry:
    """One scaled loss."""

    scale: tf.Tensor | None
    unscaled: list[weakref.ref[Any]] | None = None
    applied: bool = False


class Ledger:
    """The latest scaled loss of each replica, in each graph and in eager mode."""

    def __init__(self, current_scale: Callable[[], tf.Tensor]) -> None:
        self._current_scale = current_scale
        self._entries: dict[tuple[Hashable, int], _Entry] = {}

    def scale(self) -> tf.Tensor:
        """The scale for a new loss."""
        place = _place()
        self._entries.pop(place, None)
        entry = self._entries[place] = _Entry(self._current_scale())
        return entry.scale

    def unscale(self, grads: Sequence[Any], divide: Callable[[tf.Tensor], list[Any]]) -> list[Any]:
        """`divide(scale)`, where `scale` is the one that `grads` carry."""
        entry = self._open_entry()
        if entry is None:
            raise RuntimeError(
                "get_unscaled_gradients would shrink these gradients, because their loss was not scaled. "
                "Differentiate optimizer.get_scaled_loss(loss), called under the tape on every step."
            )
        earlier = [ref() for ref in entry.unscaled or ()]
        if not {id(grad) for grad in grads if grad is not None}.isdisjoint(map(id, earlier)):
            raise RuntimeError("These gradients are already unscaled: call get_unscaled_gradients only once.")
        results = divide(self._scale_of(entry))
        entry.unscaled = [weakref.ref(grad) for grad in (*earlier, *results) if grad is not None]
        return results

    def settle(self) -> tf.Tensor | None:
        """The scale that the gradients being applied carry, or None if they carry none."""
        entry, own = self._open_entry(), self._entries.get(_place())
        if entry is None:
            if own is None:
                notices.warn_once(
                    "LossScaleOptimizer did not scale the loss behind these gradients, so it applies them as "
                    "they are, and small float16 gradients may have become zero. Differentiate "
                    "optimizer.scale_loss(loss), or let the optimizer compute the gradients."
                )
            elif own.unscaled is None:
                raise RuntimeError(
                    "The gradients of the last scaled loss have been applied already, so LossScaleOptimizer "
                    "cannot tell whether these are scaled. Call optimizer.scale_loss(loss) on every step, "
                    "and apply all its gradients in one call."
                )
            return None
        scale = self._scale_of(entry) if entry.unscaled is None else None
        # A loss that another function scales is scaled again on every call, without a word to the ledger.
        if entry is own:
            entry.applied, entry.scale = True, None
        return scale

    def _open_entry(self) -> _Entry | None:
        place = _place()
        own = self._entries.get(place)
        if own is not None and not own.applied:
            return own
        others = [entry for (graph, _), entry in self._entries.items() if graph != place[0]]
        return next((entry for entry in reversed(others) if not entry.applied), None)

    def _scale_of(self, entry: _Entry) -> tf.Tensor:
        # Another optimizer on the same manager may have changed the scale since the loss took it.
        return entry.scale if entry is self._entries.get(_place()) else self._current_scale()


def _place() -> tuple[Hashable, int]:
    graph = None if tf.executing_eagerly() else weakref.ref(tf.compat.v1.get_default_graph())
    return graph, replicas.index()
