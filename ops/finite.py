"""Finds inf and NaN in many tensors at once."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import tensorflow as tf

from castwise.ops import arguments, dispatch
from castwise.ops.composites import training


def all_finite(tensors: Iterable[Any]) -> tf.Tensor:
    """A scalar bool: whether no element of `tensors` is inf or NaN.

    Float types may be mixed. `None` is skipped, `IndexedSlices` count by their values, and an empty
    list gives true. On a GPU the result stays on the device, so the call does not wait.
    """
    return _check(_values(arguments.as_list(tensors, "tensors"), "tensors"), None)


def scaled_finite(grads: Iterable[Any], inv_scale: Any) -> tf.Tensor:
    """Like `all_finite` of each `grad * inv_scale`, in float32 or wider, without storing the products."""
    values = _values(arguments.as_list(grads, "grads"), "grads")
    return _check(values, arguments.scalar(inv_scale, "inv_scale"))


def unscale_and_check(tensors: Iterable[Any], loss_scale: Any) -> tuple[list[Any], tf.Tensor]:
    """Divides `tensors` by `loss_scale`, and returns the results and whether all of them are finite.

    The division is done in float32 or wider, and each result has its input's type. `None` stays `None`
    and `IndexedSlices` stay sparse. On a GPU the call does not wait.
    """
    inputs = arguments.as_list(tensors, "tensors")
    values = _values(inputs, "tensors")
    scale = arguments.scalar(loss_scale, "loss_scale")

    def unscale(fused: Any, group: list[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        if fused:
            return fused.castwise_unscale(group, scale, name="unscale")
        return training.unscale(group, scale)

    flags = []
    for positions, (quotients, flag) in _on_each_device(values, unscale):
        flags.append(flag)
        for position, quotient in zip(positions, quotients):
            values[position] = quotient
    unscaled = iter(values)
    return [None if tensor is None else _like(tensor, next(unscaled)) for tensor in inputs], training.all_of(
        flags
    )


@tf.RegisterGradient("CastwiseUnscale")
def _unscale_gradient(op: tf.Operation, *upstream: Any) -> list[tf.Tensor]:
    scale = op.inputs[-1]
    grads = [
        tf.zeros_like(output) if grad is None else training.divide(tf.convert_to_tensor(grad), scale)
        for grad, output in zip(upstream[:-1], op.outputs)
    ]
    terms = [
        tf.reduce_sum(training.widen(grad) * training.widen(output))
        for grad, output in zip(grads, op.outputs)
    ]
    return [*grads, -tf.add_n([tf.cast(term, tf.float32) for term in terms])]


def _check(values: list[tf.Tensor], factor: tf.Tensor | None) -> tf.Tensor:
    def check(fused: Any, group: list[tf.Tensor]) -> tf.Tensor:
        if fused:
            return fused.castwise_all_finite(group, 1.0 if factor is None else factor, name="all_finite")
        return training.all_finite(group, factor)

    return training.all_of([flag for _, flag in _on_each_device(values, check)])


def _on_each_device(
    values: list[tf.Tensor], run: Callable[[Any, list[tf.Tensor]], Any]
) -> list[tuple[list[int], Any]]:
    """For each device, the positions of its `values` and what `run` makes of them with its fused ops."""
    results = []
    for device, positions in dispatch.by_device(values).items():
        with dispatch.on(device):
            results.append((positions, run(dispatch.fused_ops(device), [values[i] for i in positions])))
    return results


def _values(tensors: list[Any], name: str) -> list[tf.Tensor]:
    return [
        arguments.float_values(tensor, f"{name}[{position}]")
        for position, tensor in enumerate(tensors)
        if tensor is not None
    ]


def _like(original: Any, values: tf.Tensor) -> Any:
    if isinstance(original, tf.IndexedSlices):
        return tf.IndexedSlices(values, original.indices, original.dense_shape)
    return values
