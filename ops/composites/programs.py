"""The decomposition of a fused program. ops/csrc/fusion/program.h defines its steps."""

from __future__ import annotations

import itertools
from typing import Any

import tensorflow as tf


def rounded(x: tf.Tensor, dtype: Any) -> tf.Tensor:
    return tf.cast(tf.cast(x, dtype), tf.float32)


def _write(variable: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=variable, value=value)]):
        return tf.identity(value)


def _part(x: tf.Tensor, index: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.split(x, int(tf.get_static_value(count)), -1)[int(tf.get_static_value(index))]


def _one_hot(like: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """A label that is out of range gives NaN, as TensorFlow's cross-entropy does on a GPU and under XLA."""
    hot = tf.one_hot(labels, tf.shape(like)[1])
    return hot / tf.reduce_sum(hot, -1, keepdims=True)


# By their number of operands.
_STEPS: dict[int, dict[str, Any]] = {
    1: {
        "Copy": tf.identity,
        "Neg": tf.negative,
        "Abs": tf.abs,
        "Relu": tf.nn.relu,
        "Sqrt": tf.sqrt,
        "Exp": tf.exp,
        "Log": tf.math.log,
        "Tanh": tf.tanh,
        "Sigmoid": tf.sigmoid,
        "Erf": tf.math.erf,
        "Erfc": tf.math.erfc,
        "RoundHalf": lambda x: rounded(x, tf.float16),
        "RoundBfloat16": lambda x: rounded(x, tf.bfloat16),
        "Read": lambda variable: tf.raw_ops.ReadVariableOp(resource=variable, dtype=tf.float32),
        "RowMax": lambda x: tf.reduce_max(x, -1, keepdims=True),
        "RowSum": lambda x: tf.reduce_sum(x, -1, keepdims=True),
        "Squeeze": lambda x: tf.squeeze(x, -1),
        "Shape": tf.shape,
        "BiasGradient": lambda x: tf.reduce_sum(x, tf.range(tf.rank(x) - 1)),
    },
    2: {
        "Add": tf.add,
        "Sub": tf.subtract,
        "Mul": tf.multiply,
        "Div": tf.realdiv,
        "Maximum": tf.maximum,
        "Minimum": tf.minimum,
        "Less": tf.less,
        "LessEqual": tf.less_equal,
        "Equal": tf.equal,
        # These two only check a shape.
        "Match": lambda x, like: x,
        "Bias": lambda bias, x: bias,
        "BroadcastTo": tf.broadcast_to,
        "OneHot": _one_hot,
        "Tile": tf.tile,
        "Reshape": tf.reshape,
        "Write": _write,
        "Sum": tf.reduce_sum,
        "Mean": tf.reduce_mean,
        "SumKeepDims": lambda x, axes: tf.reduce_sum(x, axes, keepdims=True),
        "MeanKeepDims": lambda x, axes: tf.reduce_mean(x, axes, keepdims=True),
    },
    3: {
        "Part": _part,
        "MulAdd": lambda a, b, c: a * b + c,
        "Select": lambda condition, a, b: tf.compat.v2.where(tf.cast(condition, tf.bool), a, b),
    },
}
STEPS = {name: (count, step) for count, steps in _STEPS.items() for name, step in steps.items()}


def run(attr: Any, *inputs: tf.Tensor, product: tf.Tensor | None = None) -> list[tf.Tensor]:
    values, constants = list(map(_widened, inputs)), iter(attr["constants"].list.f)
    sources = {"Constant": lambda: tf.constant(next(constants)), "Product": lambda: product}
    # Two inputs may be the same variable, so reads and writes keep their order.
    last_access: list[tf.Tensor] = []
    operands = iter(attr["operands"].list.i)
    for name in map(bytes.decode, attr["steps"].list.s):
        count, step = (0, sources[name]) if name in sources else STEPS[name]
        is_access = name in ("Read", "Write")
        with tf.control_dependencies(last_access if is_access else []):
            values.append(_widened(step(*(values[i] for i in itertools.islice(operands, count)))))
        last_access = values[-1:] if is_access else last_access
    return [tf.cast(values[i], dtype) for i, dtype in zip(attr["results"].list.i, attr["Tout"].list.type)]


def _widened(x: tf.Tensor) -> tf.Tensor:
    """Every step computes in float32, where a boolean is 0 or 1."""
    return tf.cast(x, tf.float32) if x.dtype.is_floating or x.dtype.is_bool else x
