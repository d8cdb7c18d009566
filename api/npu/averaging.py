"""Makes an optimizer of any family average its gradients over the ranks."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf

from castwise.base import notices
from castwise.base.keras import keras_compat
from castwise.npu import cluster, collectives
from castwise.scale import LossScaleOptimizer
from castwise.scale.optimizer import AVERAGED

_MARK = "castwise_averaging"
_IN_BRANCH = (
    "a distributed optimizer is applied inside tf.cond, so the ranks will wait for ever if they take "
    "different branches. For loss scaling use NpuLossScaleOptimizer, which decides for all of them."
)


def added_to(optimizer: Any, reduction: str = "mean", group: str = collectives.WORLD) -> Any:
    """Adds the averaging to the optimizer in place, and returns it."""
    inner = optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer
    if cluster.size() > 1 and not hasattr(inner, _MARK):
        _Averaging(inner, lambda grads: collectives.reduced(grads, reduction, group)).install()
    return optimizer


class _Averaging:
    def __init__(self, optimizer: Any, average: Callable[[Sequence[Any]], list[Any]]) -> None:
        self._optimizer, self._average = optimizer, average
        self._is_paused = False
        # Keras 2's own loss scaling has the gradients summed, checks them, and only then applies them.
        self._is_summed = False

    def install(self) -> None:
        optimizer = self._optimizer
        if not hasattr(optimizer, "get_config"):
            # A script may clip what `compute_gradients` gives, and expects the means there.
            self._wrap(
                "compute_gradients", lambda plain, *args, **kwargs: self._pairs(plain(*args, **kwargs))
            )
        elif hasattr(optimizer, "apply_gradients"):
            vars(optimizer)[AVERAGED] = self._averaged
            if hasattr(optimizer, "stateless_apply"):
                self._wrap("apply", self._apply)
            else:
                self._wrap("apply_gradients", self._apply_pairs)
                self._wrap(keras_compat.summing_method(optimizer), self._sum_pairs)
        else:
            self._wrap("get_gradients", lambda plain, *args, **kwargs: self._average(plain(*args, **kwargs)))

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        plain = getattr(self._optimizer, name, None)
        if plain is not None:
            wrapper = functools.wraps(plain)(lambda *args, **kwargs: around(plain, *args, **kwargs))
            vars(self._optimizer).update(
                {name: tf.autograph.experimental.do_not_convert(wrapper), _MARK: True}
            )

    def _pairs(self, pairs: Any) -> list[tuple[Any, Any]]:
        pairs = list(pairs)
        return list(zip(self._average([grad for grad, _ in pairs]), (variable for _, variable in pairs)))

    @contextlib.contextmanager
    def _averaged(self, grads: Sequence[Any]) -> Iterator[Sequence[Any]]:
        was_paused, is_done = self._is_paused, self._is_paused or self._is_summed
        if not is_done and type(tf.compat.v1.get_default_graph()).__name__.endswith("BranchFuncGraph"):
            notices.warn_once(_IN_BRANCH)
        means = grads if is_done else self._average(grads)
        self._is_paused, self._is_summed = True, False
        try:
            yield means
        finally:
            self._is_paused = was_paused

    def _apply(self, plain: Callable[..., Any], grads: Any, *args: Any, **kwargs: Any) -> Any:
        with self._averaged(list(grads)) as means:
            return plain(means, *args, **kwargs)

    def _apply_pairs(self, plain: Callable[..., Any], grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        with self._averaged([grad for grad, _ in pairs]) as means:
            return plain(list(zip(means, (variable for _, variable in pairs))), *args, **kwargs)

    def _sum_pairs(self, plain: Callable[..., Any], grads_and_vars: Any) -> Any:
        if self._is_paused:
            return plain(grads_and_vars)
        self._is_summed = True
        return plain(self._pairs(grads_and_vars))
