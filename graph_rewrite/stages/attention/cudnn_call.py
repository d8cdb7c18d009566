"""Writes attention as XLA's calls of cuDNN, whose operands have the axes [batch, heads, tokens, width].

cuDNN adds a 16-bit bias to float32 scores. The rest of this file gives masks the meaning that they have in
float32, also in a row that they cover as a whole.
"""

from __future__ import annotations

import json
import operator
from typing import Any, Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from castwise.graph_rewrite.graph.sizes import product

from . import spec
from .spec import Cudnn, Step

# For each of the call's products, the axes that it sums over.
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {
    "bmm1_grad_gemm1": (2, 2),
    "bmm1_grad_gemm2": (3, 2),
    "bmm2_grad_gemm1": (2, 2),
    "bmm2_grad_gemm2": (3, 3),
}
_ARITHMETIC = {"mul": operator.mul, "div": operator.truediv, "add": operator.add, "sub": operator.sub}
_LOWEST = -3e38
# It fits either type, and no score makes up for it.
_NO_WEIGHT = -3e4
# Beside a mask of this size, float32 has no room for a score of a few units.
_SWALLOWS = -(2.0**26)

_where = tf.compat.v2.where


def attend(
    form: Cudnn, operands: dict[str, tf.Tensor], steps: Sequence[Step], step_operands: Sequence[Any]
) -> dict[str, tf.Tensor]:
    batch = list(form.sizes[:-3])
    given = {role: _in_four_axes(tensor, batch) for role, tensor in operands.items()}
    if form.mask == "bias":
        masks = [
            None if operand is None else _in_four_axes(_sized(operand, form), batch)
            for operand in step_operands
        ]
        results = _with_bias(form, given, list(zip(steps, masks)))
    else:
        call = _CustomCall(form, given["q"], given["k"], given["v"])
        out, statistics = call.forward()
        results = [out, *(call.backward(statistics, given["dy"], out) if "dy" in given else ())]
    shaped = (tf.reshape(result, [*batch, *result.shape[2:]]) for result in results)
    return dict(zip(spec.RESULTS, shaped))


def _sized(operand: tf.Tensor, form: Cudnn) -> tf.Tensor:
    """A size that only XLA will work out is either 1 or that of the scores."""
    return tf.broadcast_to(operand, [size or whole for size, whole in zip(operand.shape, form.sizes)])


def _in_four_axes(tensor: tf.Tensor, batch: list[int]) -> tf.Tensor:
    """A lone axis before the matrices is the batch. Of several, the last is the heads."""
    shape = tensor.shape.as_list()
    if len(batch) < 2:
        return tf.reshape(tensor, [product(shape[:-2]), 1, *shape[-2:]])
    whole = tf.broadcast_to(tensor, [*batch[:-1], *shape[-3:]]) if shape[:-3] != batch[:-1] else tensor
    return tf.reshape(whole, [product(batch[:-1]), *shape[-3:]]) if len(batch) > 2 else whole


class _CustomCall:
    def __init__(self, form: Cudnn, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *bias: tf.Tensor) -> None:
        self._form, self._operands, self._bias = form, [q, k, v], bias

    def forward(self) -> list[tf.Tensor]:
        """The result, and the logarithm of each row's sum of exponentials."""
        q = self._operands[0]
        results = [(q.dtype, q.shape), (tf.float32, q.shape[:3])]
        return self._call("", [*self._operands, *self._bias], results, _FORWARD)

    def backward(self, statistics: tf.Tensor, dy: tf.Tensor, out: tf.Tensor) -> list[tf.Tensor]:
        results = [(tensor.dtype, tensor.shape) for tensor in self._operands]
        return self._call("Backward", [*self._operands, statistics, dy, *self._bias, out], results, _BACKWARD)

    def _call(
        self, suffix: str, inputs: list[Any], results: list[Any], products: dict[str, Any]
    ) -> list[Any]:
        q, k, _ = self._operands
        config = {
            "algorithm": {"algo_id": 0, "math_type": "TENSOR_OP_MATH", "is_cudnn_frontend": True},
            "fmha_scale": self._form.scale,
            "intermediate_tensor_shape": {
                "element_type": {tf.bfloat16: "BF16", tf.float16: "F16"}[q.dtype],
                "dimensions": [*q.shape[:3], k.shape[2]],
                "is_dynamic_dimension": [False] * 4,
                "layout": {"minor_to_major": [3, 2, 1, 0]},
            },
            "is_flash_attention": True,
            "mask_type": "CAUSAL" if self._form.mask == "causal" else "NO_MASK",
            "max_seg_per_batch": 1,
        }
        for name, summed in products.items():
            numbers = config[f"{name}_dot_dimension_numbers"] = {}
            for hand, axis in zip(("lhs", "rhs"), summed):
                numbers.update({f"{hand}_contracting_dimensions": [axis], f"{hand}_batch_dimensions": [0, 1]})
        # XLA gives the last result, the workspace, its size.
        dtypes, shapes = zip(*results, (tf.uint8, [0]))
        outputs = gen_xla_ops.xla_custom_call_v2(
            inputs,
            call_target_name=f"__cudnn$fmha{'ScaleBias' if self._bias else ''}Softmax{suffix}",
            backend_config=json.dumps({"cudnn_fmha_backend_config": config}),
            has_side_effect=False,
            result_dtypes=dtypes,
            result_shapes=shapes,
        )
        return list(outputs[:-1])


def _with_bias(form: Cudnn, given: dict[str, tf.Tensor], steps: list[tuple[Step, Any]]) -> list[tf.Tensor]:
    q, k, v, dy = given["q"], given["k"], given["v"], given.get("dy")
    dtype, width = q.dtype, form.sizes[-1]
    offsets, is_live = _mask(steps, [q.shape[0], 1, q.shape[2], k.shape[2]])
    if any(step.op in spec.SELECTIONS for step, _ in steps):
        # No bias hides a NaN. It moves from its key to the queries that select that key.
        is_bad = ~tf.reduce_all(tf.math.is_finite(k), -1, keepdims=True)
        meets = tf.reduce_any(is_live & tf.linalg.matrix_transpose(is_bad), -1, keepdims=True)
        q, k = _where(meets, tf.cast(float("nan"), dtype), q), _where(is_bad, tf.zeros([], dtype), k)
    # With each row's largest offset taken out, 16 bits hold the differences that matter.
    has_live = tf.reduce_any(is_live, -1, keepdims=True)
    top = _where(has_live, _largest(offsets, is_live), _largest(offsets, ~is_live))
    bias = tf.maximum(_where(is_live, offsets - top, _where(has_live, _NO_WEIGHT, 0.0)), _NO_WEIGHT)
    widens = form.swallows and dy is not None
    if form.swallows:
        is_lost = tf.cast(top < _SWALLOWS, dtype)
        # A lost query adds nothing to the scores, yet it does to the keys' gradient.
        # In a second half of the width, against keys of zero, it does just that.
        q = tf.concat([q * (1 - is_lost), q * is_lost], -1) if widens else q * (1 - is_lost)
    call = _CustomCall(form, q, *(_doubled(x) if widens else x for x in (k, v)), tf.cast(bias, dtype))
    out, statistics = call.forward()
    out, weights = out[..., :width], None
    if form.weighs_masked:
        # Keys that are selected out have weights that no head changes, so they join the softmax afterwards.
        masked_top = tf.maximum(_largest(offsets, ~is_live), _LOWEST)
        masked = _where(is_live, 0.0, tf.exp(offsets - masked_top))
        own, other = _where(has_live, statistics[..., None], -float("inf")), masked_top - top
        others = tf.math.log(tf.reduce_sum(masked, -1, keepdims=True)) + other
        total = tf.maximum(own, others) + tf.math.softplus(-abs(own - others))
        out, statistics = (
            out * tf.cast(_where(has_live, tf.exp(own - total), 0.0), dtype),
            _where(has_live, total, -_NO_WEIGHT)[..., 0],
        )
        if not any(step.phase == spec.PROBABILITIES and step.operand for step, _ in steps):
            weights, share = tf.cast(masked, dtype), tf.cast(tf.exp(other - total), dtype)
            out += share * _per_head(weights, v, "qk,ke->qe")
    if dy is None:
        return [out]
    dq, dk, dv = call.backward(statistics, *(_doubled(x) if widens else x for x in (dy, out)))
    if widens:
        dq, dk, dv = dq[..., :width], dk[..., :width] + dk[..., width:], dv[..., :width]
    return [out, dq, dk, dv if weights is None else dv + _per_head(weights, dy * share, "qk,qe->ke")]


def _mask(steps: list[tuple[Step, Any]], least: list[int]) -> tuple[tf.Tensor, tf.Tensor]:
    """What the steps make of scores of zero, and where the scores count at all."""
    offsets, is_live = tf.zeros(least), tf.ones(least, tf.bool)
    for step, operand in (pair for pair in steps if pair[0].phase == spec.SCORES):
        constant = float(step.constant)
        if step.op in spec.SELECTIONS:
            is_kept = operand if step.op == "keep" else ~operand
            offsets, is_live = _where(is_kept, offsets, constant), is_live & is_kept
        else:
            offsets = _ARITHMETIC[step.op](offsets, constant if operand is None else operand)
            is_live &= tf.not_equal(operand, 0) if step.op == "mul" and operand is not None else True
    return offsets, tf.broadcast_to(is_live, offsets.shape)


def _largest(offsets: tf.Tensor, among: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(_where(among, offsets, -float("inf")), -1, keepdims=True)


def _doubled(tensor: tf.Tensor) -> tf.Tensor:
    return tf.concat([tensor, tf.zeros_like(tensor)], -1)


def _per_head(weights: tf.Tensor, values: tf.Tensor, equation: str) -> tf.Tensor:
    left, right, result = equation.replace("->", ",").split(",")
    if weights.shape[1] == 1:
        return tf.einsum(f"b{left},bh{right}->bh{result}", weights[:, 0], values)
    return tf.einsum(f"bh{left},bh{right}->bh{result}", weights, values)
