"""The finite checks and the optimizer updates in stock ops. They also run where the kernels cannot."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import tensorflow as tf

Tensors = Sequence[tf.Tensor]
# From the coefficients, a gradient, a variable and its slots, the new values of the variable and the slots.
UpdateRule = Callable[..., Tensors]


def all_finite(values: Tensors, factor: tf.Tensor | None = None) -> tf.Tensor:
    if factor is not None:
        values = [wide * tf.cast(factor, wide.dtype) for wide in map(widen, values)]
    # IsFinite has no bfloat16 kernel on some devices.
    values = [widen(tensor) if tensor.dtype == tf.bfloat16 else tensor for tensor in values]
    return all_of([tf.reduce_all(tf.math.is_finite(tensor)) for tensor in values])


def unscale(values: Tensors, scale: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
    quotients = [divide(tensor, scale) for tensor in values]
    return quotients, all_finite(quotients)


def divide(tensor: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    wide = widen(tensor)
    return tf.cast(wide / tf.cast(scale, wide.dtype), tensor.dtype)


def widen(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor


def all_of(flags: Tensors) -> tf.Tensor:
    if not flags:
        return tf.constant(True)
    return flags[0] if len(flags) == 1 else tf.reduce_all(tf.stack(flags))


def adam(coefficients: Tensors, grad: tf.Tensor, variable: tf.Tensor, m: tf.Tensor, v: tf.Tensor) -> Tensors:
    alpha, rate_1, rate_2, epsilon = coefficients
    m += (grad - m) * rate_1
    v += (tf.square(grad) - v) * rate_2
    return variable - m * alpha / (tf.sqrt(v) + epsilon), m, v


def sgd(coefficients: Tensors, grad: tf.Tensor, variable: tf.Tensor) -> Tensors:
    return (variable - grad * coefficients[0],)


def momentum(
    nesterov: bool, coefficients: Tensors, grad: tf.Tensor, variable: tf.Tensor, m: tf.Tensor
) -> Tensors:
    lr, retained = coefficients
    descent = grad * lr
    m = m * retained - descent
    return variable + (m * retained - descent if nesterov else m), m


def packed_momentum(attr: Any, *inputs: tf.Tensor) -> Tensors:
    return packed_update(functools.partial(momentum, attr["nesterov"].b), 2, attr, *inputs)


def packed_update(rule: UpdateRule, coefficient_count: int, attr: Any, *inputs: tf.Tensor) -> Tensors:
    """Takes an update op's inputs: lists of `N` tensors each, the packed scalars, and the finite flag."""
    size = attr["N"].i
    *state, grads = (inputs[start : start + size] for start in range(0, len(inputs) - 2, size))
    inv_scale, decay, *coefficients = tf.unstack(inputs[-2], 2 + coefficient_count)
    update(state, grads, functools.partial(rule, coefficients), decay, inv_scale, tf.reshape(inputs[-1], []))
    return []


def update(
    state: Sequence[Tensors],
    grads: Tensors,
    rule: Callable[..., Tensors],
    decay: tf.Tensor | None,
    inv_scale: tf.Tensor,
    finite: tf.Tensor,
) -> tf.Tensor:
    def apply() -> tf.Tensor:
        writes = []
        for grad, *handles in zip(grads, *state):
            # Raw ops, because `assign` on a distributed variable would aggregate across replicas.
            variable, *slots = (tf.raw_ops.ReadVariableOp(resource=h, dtype=tf.float32) for h in handles)
            if decay is not None:
                variable -= variable * decay
            for handle, value in zip(handles, rule(grad * inv_scale, variable, *slots)):
                writes.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
        with tf.control_dependencies(writes):
            return tf.constant(True)

    return tf.cond(finite, apply, lambda: tf.constant(False))
