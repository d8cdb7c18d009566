"""The decomposition of CastwiseMatMul. ops/csrc/gemm/forms.h defines its forms."""

from __future__ import annotations

import string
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
    letters = string.ascii_letters
    summed, columns = letters[:axes], letters[axes:right]
    rows = "..." if left < 0 else letters[right : right + left - axes]
    terms = summed + rows if flips_a else rows + summed, columns + summed if flips_b else summed + columns
    return tf.raw_ops.Einsum(inputs=[a, b], equation=f"{','.join(terms)}->{rows}{columns}")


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
