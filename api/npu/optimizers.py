"""The adapter's optimizers, on top of `castwise.LossScaleOptimizer`."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from castwise.base.tf import tf_compat
from castwise.npu.ranks import require_one_process
from castwise.scale import FixedLossScaleManager, LossScaleOptimizer
from castwise.scale.managers import LossScaleManager, default_manager


class NPULossScaleOptimizer(LossScaleOptimizer):
    """Also names each step's finite check `overflow_status_reduce_all`, for scripts to fetch."""

    def __init__(self, opt: Any, loss_scale_manager: LossScaleManager, is_distributed: bool = False) -> None:
        if is_distributed:
            require_one_process("NPULossScaleOptimizer")
        if isinstance(loss_scale_manager, LossScaleManager) and tf_compat.session_graph() is not None:
            # A Keras optimizer would make resource variables, and `loss_scale:0` would be a handle.
            loss_scale_manager.bind(for_session=True)
        super().__init__(opt, loss_scale_manager)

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

    def _step(self, pairs: Sequence[Any], *args: Any) -> tuple[Any, tf.Tensor]:
        done, finite = super()._step(pairs, *args)
        # Scripts loop until `iterations` reaches a number, and count on a skipped step to advance it.
        with tf_compat.after(done):
            counter = self._unwrap(self.iterations)
            counted = counter.assign_add(tf.cast(~finite, counter.dtype), read_value=False)
        return (done, counted), finite


def NPUOptimizer(
    opt: Any,
    loss_scale_manager: LossScaleManager | None = None,
    is_distributed: bool = False,
    is_loss_scale: bool = False,
    is_tailing_optimization: bool = False,
    name: str | None = None,
) -> Any:
    """`opt`, with loss scaling only if `is_loss_scale`."""
    if is_distributed:
        require_one_process("NPUOptimizer")
    if not is_loss_scale:
        return opt
    if loss_scale_manager is None:
        raise ValueError("is_loss_scale=True needs a `loss_scale_manager`.")
    return NPULossScaleOptimizer(opt, loss_scale_manager)


# The mean of one process's gradients is those gradients, so each of these returns its optimizer.


def NPUDistributedOptimizer(
    optimizer: Any, is_weight_update_sharding: bool = False, name: str | None = None
) -> Any:
    require_one_process("NPUDistributedOptimizer")
    return optimizer


def KerasDistributeOptimizer(optimizer: Any, name: str = "NpuKerasOptimizer", **kwargs: Any) -> Any:
    require_one_process("KerasDistributeOptimizer")
    return optimizer


def npu_tf_optimizer(opt: Any) -> Any:
    return NPUDistributedOptimizer(opt)


def npu_keras_optimizer(opt: Any) -> Any:
    return KerasDistributeOptimizer(opt)


def npu_distributed_optimizer_wrapper(optimizer: Any) -> Any:
    require_one_process("npu_distributed_optimizer_wrapper")
    return tf.compat.v1.keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer


def npu_distributed_keras_optimizer_wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    require_one_process("npu_distributed_keras_optimizer_wrapper")
    return tf.keras.optimizers.get(optimizer) if isinstance(optimizer, (str, dict)) else optimizer
