"""The decompositions of attention and its gradient. ops/csrc/attention/head.h defines the steps."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

_SCORES, _PROBABILITIES, _PROBABILITY_GRADIENT, _SCORE_GRADIENT = range(4)
_STEPS: dict[bytes, Callable[..., tf.Tensor]] = {
    b"mul": lambda x, operand, _: x * operand,
    b"div": lambda x, operand, _: x / operand,
    b"add": lambda x, operand, _: x + operand,
    b"sub": lambda x, operand, _: x - operand,
    b"keep": lambda x, mask, constant: tf.compat.v2.where(mask, x, constant),
    b"drop": lambda x, mask, constant: tf.compat.v2.where(mask, constant, x),
}


def forward(attr: Any, *inputs: tf.Tensor) -> list[tf.Tensor]:
    (q, k, v), sides = [_converted(attr, x, tf.float32) for x in inputs[:3]], inputs[3:]
    weights = _after_steps(attr, sides, _PROBABILITIES, _probabilities(attr, sides, q, k))
    return [_converted(attr, weights @ v, attr["T"].type)]


def backward(attr: Any, *inputs: tf.Tensor) -> list[tf.Tensor]:
    (q, k, v, dy), sides = [_converted(attr, x, tf.float32) for x in inputs[:4]], inputs[4:]
    p = _probabilities(attr, sides, q, k)
    dp = _after_steps(attr, sides, _PROBABILITY_GRADIENT, tf.matmul(dy, v, transpose_b=True))
    ds = _after_steps(attr, sides, _SCORE_GRADIENT, (dp - tf.reduce_sum(dp * p, -1, keepdims=True)) * p)
    weights = _after_steps(attr, sides, _PROBABILITIES, p)
    gradients = ds @ k, tf.matmul(ds, q, transpose_a=True), tf.matmul(weights, dy, transpose_a=True)
    return [_converted(attr, _summed_like(dx, x), attr["T"].type) for dx, x in zip(gradients, (q, k, v))]


def _probabilities(attr: Any, sides: Sequence[tf.Tensor], q: tf.Tensor, k: tf.Tensor) -> tf.Tensor:
    return tf.nn.softmax(_after_steps(attr, sides, _SCORES, tf.matmul(q, k, transpose_b=True)))


def _after_steps(attr: Any, sides: Sequence[tf.Tensor], phase: int, x: tf.Tensor) -> tf.Tensor:
    columns = attr["steps"].list.s, attr["phases"].list.i, attr["operands"].list.i, attr["constants"].list.f
    for name, step_phase, side, constant in zip(*columns):
        if step_phase == phase:
            x = _STEPS[name](x, constant if side < 0 else sides[side], constant)
    return x


def _converted(attr: Any, x: tf.Tensor, dtype: Any) -> tf.Tensor:
    """Casts, and swaps the axes of tokens and heads if the op's tensors have the tokens first."""
    if attr["tokens_first"].b:
        rank = tf.rank(x)
        x = tf.transpose(x, tf.concat([tf.range(rank - 3), rank - tf.constant([2, 3, 1])], 0))
    return tf.cast(x, dtype)


def _summed_like(gradient: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Sums over the axes along which `x` was broadcast."""
    axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(gradient))[0]
    return tf.reduce_sum(gradient, axes, keepdims=True)
