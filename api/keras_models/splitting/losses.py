"""Makes the losses of a batch's parts average, by their numbers of examples, to the whole batch's loss.

A plain mean does so by itself. A sum does not, nor does a mean over a mask or over sample weights, whose
divisor must be the whole batch's.
"""

from __future__ import annotations

import contextlib
from typing import Any, Mapping

import tensorflow as tf

from castwise.base.keras import keras_model
from castwise.keras_models.splitting.batches import Batch


def divisors(model: Any, data: Any) -> dict[int, tf.Tensor]:
    """By index, the divisor of each loss for which it depends on the data."""
    found: dict[int, tf.Tensor] = {}
    with keras_model.metrics_watched(model, None), of_part(model, 1.0, {}, found):
        keras_model.inference_loss(model, data)
    return found


def batch_divisors(model: Any, batch: Batch, part_size: Any) -> dict[int, tf.Tensor]:
    """TensorFlow prunes this extra pass down to the ops that the masks need."""
    return dict(batch.sum_over_parts(part_size, lambda part, _: divisors(model, part)))


def of_part(
    model: Any, share: Any, totals: Mapping[int, tf.Tensor], found: dict[int, tf.Tensor]
) -> contextlib.AbstractContextManager:
    """`share` is the part's fraction of the examples. `totals` are the batch's divisors, `found` its own."""
    replicas = tf.distribute.get_strategy().num_replicas_in_sync if keras_model.is_keras_3(model) else 1

    def wrap(index: int, loss: Any) -> Any:
        def call(y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
            if loss.reduction in (None, "none"):
                raise ValueError(
                    f"memory_limit needs a loss that is a sum or a mean; {loss.name} has no reduction"
                )
            terms, divisor = _terms(loss, y_true, y_pred, sample_weight)
            if terms.shape.rank and loss.reduction == "sum":
                return tf.reduce_sum(terms) / tf.cast(share, terms.dtype)
            if divisor is None:
                return loss(y_true, y_pred, sample_weight)
            found[index] = divisor
            scaled = tf.cast(totals.get(index, divisor) * share * replicas, terms.dtype)
            return tf.math.divide_no_nan(tf.reduce_sum(terms), scaled)

        vars(call).update(reduction=loss.reduction, name=loss.name)
        return call

    return keras_model.losses_wrapped(model, wrap)


def _terms(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The weighted, masked terms of a loss, and their divisor unless that is just their number."""
    masks, compute, by_weight = [keras_model.mask_of(y_pred)], loss.call, "sample_weight" in loss.reduction

    def call(*arguments: Any) -> Any:
        values = compute(*arguments)
        masks.append(keras_model.mask_of(values))
        return values

    with keras_model.replaced(loss, "reduction", "none"), keras_model.replaced(loss, "call", call):
        terms = loss(y_true, y_pred, sample_weight)
    factors = [tf.cast(mask, tf.float32) for mask in masks if mask is not None]
    if by_weight and sample_weight is not None:
        factors.append(tf.cast(sample_weight, tf.float32))
    if not factors or not terms.shape.rank or loss.reduction == "sum":
        return terms, None
    weights = factors[0]
    for factor in factors[1:]:
        rank = max(weights.shape.rank, factor.shape.rank)
        weights, factor = (x[(..., *[None] * (rank - x.shape.rank))] for x in (weights, factor))
        weights *= factor
    if by_weight:
        return terms, tf.reduce_sum(weights)
    return terms, tf.reduce_mean(weights) * tf.cast(tf.size(terms), tf.float32)
