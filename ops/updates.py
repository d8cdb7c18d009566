"""Optimizer updates of many variables in one op, with unscaling and skipping folded in.

Variables and slots are float32 resource variables, and gradients are dense. Every other argument is a
number or a scalar tensor. Each gradient is multiplied by `inv_scale` as it is read, decoupled weight decay
(`variable -= lr * weight_decay * variable`) comes first, and nothing is written when `finite` is false.
Under tf.distribute, pass one replica's variables: nothing is aggregated here.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable

import tensorflow as tf

from castwise.ops import arguments, dispatch
from castwise.ops.composites import training
from castwise.ops.composites.training import Tensors, UpdateRule
from castwise.ops.finite import scaled_finite

__all__ = ["adam", "scaled_finite", "sgd"]


def adam(
    variables: Iterable[Any],
    ms: Iterable[Any],
    vs: Iterable[Any],
    grads: Iterable[Any],
    *,
    lr: Any,
    beta_1: Any,
    beta_2: Any,
    epsilon: Any,
    step: Any,
    weight_decay: Any = None,
    inv_scale: Any = 1.0,
    finite: Any = True,
) -> tf.Operation | None:
    """Keras's Adam update; `step` counts from 1. Returns the op, or None when executing eagerly."""
    lr = arguments.scalar(lr, "lr")
    step = arguments.scalar(step, "step")
    power_1 = tf.pow(arguments.scalar(beta_1, "beta_1"), step)
    power_2 = tf.pow(arguments.scalar(beta_2, "beta_2"), step)
    alpha = lr * tf.sqrt(1 - power_2) / (1 - power_1)
    # Subtracting before the conversion to float32, as Keras does, keeps five more digits of 1 - 0.999.
    rate_1 = arguments.scalar(1 - beta_1, "beta_1")
    rate_2 = arguments.scalar(1 - beta_2, "beta_2")
    epsilon = arguments.scalar(epsilon, "epsilon")
    return _update(
        {"variables": variables, "ms": ms, "vs": vs},
        grads,
        lambda fused, state, *rest: fused.castwise_adam(*state, *rest, name="adam"),
        training.adam,
        coefficients=[alpha, rate_1, rate_2, epsilon],
        decay=_decay(lr, weight_decay),
        inv_scale=inv_scale,
        finite=finite,
    )


def sgd(
    variables: Iterable[Any],
    momentums: Iterable[Any] | None,
    grads: Iterable[Any],
    *,
    lr: Any,
    momentum: Any = 0.0,
    nesterov: bool = False,
    weight_decay: Any = None,
    inv_scale: Any = 1.0,
    finite: Any = True,
) -> tf.Operation | None:
    """Keras's SGD update. Returns the op, or None when executing eagerly.

    Without momentum, `momentums` may be None or empty.
    """
    variables = arguments.as_list(variables, "variables")
    slots = [] if momentums is None else arguments.as_list(momentums, "momentums")
    has_slots = any(slot is not None for slot in slots)
    if variables and not has_slots and not _is_zero(momentum):
        raise ValueError("`momentum` is not 0, so `momentums` must hold one slot for each variable.")
    lr = arguments.scalar(lr, "lr")
    momentum = arguments.scalar(momentum, "momentum")

    def fused_op(fused: Any, state: list[Tensors], *rest: Any) -> Any:
        if has_slots:
            return fused.castwise_momentum(*state, *rest, nesterov=bool(nesterov), name="momentum")
        return fused.castwise_sgd(*state, *rest, name="sgd")

    return _update(
        {"variables": variables, "momentums": slots} if has_slots else {"variables": variables},
        grads,
        fused_op,
        functools.partial(training.momentum, nesterov) if has_slots else training.sgd,
        coefficients=[lr, momentum] if has_slots else [lr],
        decay=_decay(lr, weight_decay),
        inv_scale=inv_scale,
        finite=finite,
    )


def _update(
    state: dict[str, Iterable[Any]],
    grads: Iterable[Any],
    fused_op: Callable[..., Any],
    rule: UpdateRule,
    *,
    coefficients: Tensors,
    decay: tf.Tensor | None,
    inv_scale: Any,
    finite: Any,
) -> tf.Operation | None:
    """Applies an update to `state`, the variables and then their slots, with one op per device."""
    dense = [_dense(grad, f"grads[{i}]") for i, grad in enumerate(arguments.as_list(grads, "grads"))]
    handles = _handles(state, dense)
    inv_scale = arguments.scalar(inv_scale, "inv_scale")
    finite = arguments.scalar(finite, "finite", tf.bool)
    done = []
    for device, positions in dispatch.by_device(handles[0]).items():
        *local_state, local_grads = ([column[i] for i in positions] for column in (*handles, dense))
        fused = dispatch.fused_ops(device)
        with dispatch.on(device):
            if fused:
                # The order is that of the rules in csrc/elements.h.
                packed = tf.stack([inv_scale, 0.0 if decay is None else decay, *coefficients])
                done.append(fused_op(fused, local_state, local_grads, packed, finite))
            else:
                bound = functools.partial(rule, coefficients)
                done.append(training.update(local_state, local_grads, bound, decay, inv_scale, finite))
    return None if tf.executing_eagerly() else tf.group(done)


def _handles(state: dict[str, Iterable[Any]], grads: Tensors) -> list[list[tf.Tensor]]:
    columns = []
    seen: dict[int, str] = {}
    for argument, values in state.items():
        variables = arguments.as_list(values, argument)
        if len(variables) != len(grads):
            raise ValueError(f"`{argument}` has {len(variables)} entries, but `grads` has {len(grads)}.")
        handles = []
        for position, (variable, grad) in enumerate(zip(variables, grads)):
            name = f"{argument}[{position}]"
            handles.append(_handle(variable, grad, name))
            first = seen.setdefault(id(handles[-1]), name)
            if first != name:
                raise ValueError(f"`{name}` is the same variable as `{first}`: list each variable once.")
        columns.append(handles)
    return columns


def _handle(variable: Any, grad: tf.Tensor, name: str) -> tf.Tensor:
    if not hasattr(variable, "handle"):
        raise TypeError(f"`{name}` must be a resource variable, not a {type(variable).__name__}.")
    if tf.as_dtype(variable.dtype) != tf.float32:
        raise TypeError(f"`{name}` is {tf.as_dtype(variable.dtype).name}; it must be float32.")
    if not grad.shape.is_compatible_with(variable.shape):
        raise ValueError(f"`{name}` has shape {variable.shape}, but its gradient has shape {grad.shape}.")
    return variable.handle


def _dense(grad: Any, name: str) -> tf.Tensor:
    if grad is None or isinstance(grad, tf.IndexedSlices):
        raise TypeError(f"`{name}` must be a dense tensor, not {type(grad).__name__}.")
    values = arguments.float_values(grad, name)
    if values.dtype == tf.float64:
        # A value that passed the finite check could overflow on its way to float32.
        raise TypeError(f"`{name}` is float64, which is wider than its float32 variable.")
    return tf.cast(values, tf.float32)


def _decay(lr: tf.Tensor, weight_decay: Any) -> tf.Tensor | None:
    return None if _is_zero(weight_decay) else lr * arguments.scalar(weight_decay, "weight_decay")


def _is_zero(value: Any) -> bool:
    return value is None or bool(tf.get_static_value(value) == 0)
