"""The decomposition of CastwiseMatMul. ops/csrc/gemm/forms.h defines its forms."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from castwise.ops.composites import programs


def run(attr: Any, *inputs: tf.Tensor) -> list[tf.Tensor]:
    a, b = (tf.cast(tf.cast(x, tf.bfloat16), attr["T"].type) for x in inputs[:2])
    product = _matmul(attr, a, b) if attr["form"].s == b"matmul" else _convolution(attr, a, b, inputs)
    return programs.run(attr, *inputs, product=product)


def _matmul(attr: Any, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    (left, right), (flips_a, flips_b), axes = attr["ranks"].list.i, attr["transposes"].list.b, attr["axes"].i
    b = tf.reshape(b, tf.shape(b)[-right:]) if left != 2 else b
    if (left, right, axes) == (2, 2, 1):
        return tf.raw_ops.MatMul(a=a, b=b, transpose_a=flips_a, transpose_b=flips_b)
    # Not an Einsum: without oneDNN's kernel, TensorFlow's sums in bfloat16.
    a, rows = _as_matrix(a, axes, is_summed_first=flips_a)
    b, columns = _as_matrix(b, axes, is_summed_first=not flips_b)
    product = tf.raw_ops.MatMul(a=a, b=b, transpose_a=flips_a, transpose_b=flips_b)
    return tf.reshape(product, tf.concat([rows, columns], 0))


def _as_matrix(x: tf.Tensor, axes: int, is_summed_first: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Also gives the sizes of the axes that are not summed."""
    shape, split = tf.shape(x), axes if is_summed_first else -axes
    first, last = shape[:split], shape[split:]
    return tf.reshape(x, [tf.reduce_prod(first), tf.reduce_prod(last)]), last if is_summed_first else first


def _convolution(attr: Any, a: tf.Tensor, b: tf.Tensor, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
    paddings = list(attr["paddings"].list.i)
    if attr["form"].s == b"convolution" and any(paddings):
        # An explicit padding has no gradient in bfloat16.
        a, paddings = tf.pad(a, [[0, 0], paddings[:2], paddings[2:], [0, 0]]), [0] * 4
    window = {
        "strides": [1, *attr["strides"].list.i, 1],
        "dilations": [1, *attr["dilations"].list.i, 1],
        "padding": "EXPLICIT" if any(paddings) else "VALID" if paddings else "SAME",
        "explicit_paddings": [0, 0, *paddings, 0, 0] * any(paddings),
    }
    if attr["form"].s == b"convolution":
        return tf.raw_ops.Conv2D(input=a, filter=b, **window)
    if attr["form"].s == b"input_gradient":
        return tf.raw_ops.Conv2DBackpropInput(input_sizes=inputs[2], filter=a, out_backprop=b, **window)
    return tf.raw_ops.Conv2DBackpropFilter(input=a, filter_sizes=inputs[2], out_backprop=b, **window)
