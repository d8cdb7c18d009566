"""The adapter's optimizers, on top of `castwise.LossScaleOptimizer`."""

from __future__ import annotations

import numbers
from typing import Any, Sequence

import tensorflow as tf

from castwise.base.tf import tf_compat
from castwise.npu import averaging, collectives, ranks
from castwise.scale import (
    ExponentialUpdateLossScaleManager,
    FixedLossScaleManager,
    LossScaleOptimizer,
    managers,
)
from castwise.scale.managers import LossScaleManager, default_manager


class NPULossScaleOptimizer(LossScaleOptimizer):
    """Also names each step's finite check `overflow_status_reduce_all`, for scripts to fetch."""

    def __init__(self, opt: Any, loss_scale_manager: Any, is_distributed: bool = False) -> None:
        manager = _manager_for(loss_scale_manager)
        if tf_compat.session_graph() is not None:
            # A Keras optimizer would make resource variables, and `loss_scale:0` would be a handle.
            manager.bind(for_session=True)
        vars(self)["_is_distributed"] = is_distributed
        super().__init__(opt, manager)

    def _agreed(self, finite: tf.Tensor) -> tf.Tensor:
        return collectives.everywhere(finite) if self._is_distributed else finite

    def _step(self, pairs: Sequence[Any], *args: Any) -> tuple[Any, tf.Tensor]:
        done, finite = super()._step(pairs, *args)
        return done, tf.identity(finite, name="overflow_status_reduce_all")


class NpuLossScaleOptimizer(LossScaleOptimizer):
    """`npu_device`'s wrapper, which has the arguments and the step count of Keras 2's."""

    def __init__(
        self,
        inner_optimizer: Any,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
    ) -> None:
        if isinstance(inner_optimizer, tf.compat.v1.train.Optimizer):
            raise TypeError(
                "`inner_optimizer` must be a Keras optimizer; NPULossScaleOptimizer takes this one."
            )
        manager: LossScaleManager
        if dynamic:
            manager = default_manager(initial_scale, dynamic_growth_steps)
        elif initial_scale is None or dynamic_growth_steps is not None:
            raise ValueError("With dynamic=False, give `initial_scale` and no `dynamic_growth_steps`.")
        else:
            manager = FixedLossScaleManager(initial_scale)
        super().__init__(inner_optimizer, manager)

    def _agreed(self, finite: tf.Tensor) -> tf.Tensor:
        return collectives.everywhere(finite)

    def _step(self, pairs: Sequence[Any], *args: Any) -> tuple[Any, tf.Tensor]:
        done, finite = super()._step(pairs, *args)
        # Scripts loop until `iterations` reaches a number, and count on a skipped step to advance it.
        with tf_compat.after(done):
            counter = self._unwrap(self.iterations)
            counted = counter.assign_add(tf.cast(~finite, counter.dtype), read_value=False)
        return (done, counted), finite


class NpuExperimentalLossScaleOptimizer(NpuLossScaleOptimizer):
    """With the arguments of `tf.keras.mixed_precision.experimental.LossScaleOptimizer`."""

    def __init__(self, optimizer: Any, loss_scale: Any) -> None:
        LossScaleOptimizer.__init__(self, optimizer, _manager_for(loss_scale))


def _manager_for(given: Any) -> LossScaleManager:
    """A manager for whatever TensorFlow's own wrappers take as a `loss_scale`, which converters pass on."""
    if given is None or (isinstance(given, str) and given == "dynamic"):
        return default_manager()
    if isinstance(given, numbers.Real):
        return FixedLossScaleManager(float(given))
    if type(given).__name__ == "FixedLossScale":
        return FixedLossScaleManager(given.get_config()["loss_scale_value"])
    if type(given).__name__ == "DynamicLossScale":
        return ExponentialUpdateLossScaleManager(
            given.initial_loss_scale, given.increment_period, 1, given.multiplier, 1 / given.multiplier
        )
    return managers.own(given)


def NPUOptimizer(
    opt: Any,
    loss_scale_manager: LossScaleManager | None = None,
    is_distributed: bool = False,
    is_loss_scale: bool = False,
    is_tailing_optimization: bool = False,
    name: str | None = None,
) -> Any:
    """`opt`, with loss scaling only if `is_loss_scale`."""
    if is_loss_scale and loss_scale_manager is None:
        raise ValueError("is_loss_scale=True needs a `loss_scale_manager`.")
    opt = averaging.added_to(opt) if is_distributed else opt
    return NPULossScaleOptimizer(opt, loss_scale_manager, is_distributed) if is_loss_scale else opt


# Each of these returns its optimizer, which from then on averages its gradients over the ranks.


def NPUDistributedOptimizer(
    optimizer: Any, is_weight_update_sharding: bool = False, name: str | None = None
) -> Any:
    return averaging.added_to(optimizer)


def KerasDistributeOptimizer(optimizer: Any, name: str = "NpuKerasOptimizer", **kwargs: Any) -> Any:
    return averaging.added_to(optimizer)


def npu_tf_optimizer(opt: Any) -> Any:
    return averaging.added_to(opt)


def npu_keras_optimizer(opt: Any) -> Any:
    return averaging.added_to(opt)


def npu_distributed_optimizer_wrapper(optimizer: Any = "rmsprop") -> Any:
    """The converter puts it around every call with "Optimizer" in its name, so others are let through."""
    return averaging.added_to(
        tf.compat.v1.keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    )


def npu_distributed_keras_optimizer_wrapper(
    optimizer: Any, reduce_reduction: str = "mean", *args: Any, **kwargs: Any
) -> Any:
    group = ranks.group_of(None, args, kwargs)
    optimizer = tf.keras.optimizers.get(optimizer) if isinstance(optimizer, (str, dict)) else optimizer
    return averaging.added_to(optimizer, reduce_reduction, group)
