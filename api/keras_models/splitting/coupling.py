"""Finds what makes an example's loss depend on the rest of its batch, so that splitting changes it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from castwise.base.keras import keras_model
from castwise.keras_models.splitting import losses
from castwise.keras_models.splitting.batches import Batch

_TOLERANCE = 2e-3
_UNKNOWN_LENGTH = 32


def reasons(model: Any, batch: Batch, has_divisors: bool) -> list[str]:
    found = []
    norms = [
        layer.name
        for layer in keras_model.layers_of(model)
        if hasattr(layer, "moving_mean") and layer.trainable
    ]
    if norms:
        names = ", ".join(norms[:3]) + ", ..." * (len(norms) > 3)
        found.append(f"batch normalisation ({names}) takes its statistics from each part")
    if keras_model.overrides(model, "train_step"):
        found.append("the model's own train_step runs on each part, so its loss must be a mean over examples")
    elif _loss_couples_examples(model, batch, has_divisors):
        found.append("the loss couples the examples of a batch, or is not a mean over them")
    return found


def _loss_couples_examples(model: Any, like: Batch, has_divisors: bool) -> bool:
    """Compares the loss of three made-up examples with that of one and two of them."""

    def compare(rows: list[tf.Tensor]) -> list[tf.Tensor]:
        batch = Batch(like.holding(rows))
        parts = {1 / 3: batch.part(0, 1), 2 / 3: batch.part(1, 2)}
        first, second = (losses.divisors(model, part) if has_divisors else {} for part in parts.values())
        totals = {index: first[index] + second[index] for index in first}
        results = [keras_model.inference_loss(model, like.holding(rows))]
        for share, part in parts.items():
            with losses.of_part(model, share, totals, {}):
                results.append(share * keras_model.inference_loss(model, part))
        return results

    if not all(t.dtype.is_floating or t.dtype.is_integer or t.dtype.is_bool for t in like.tensors):
        return False
    with tf.init_scope(), keras_model.metrics_watched(model, None):
        try:
            traced, rows = tf.function(compare, autograph=False), _made_up(like)
            (whole, *parts), (again, *_) = (map(float, traced(rows)) for _ in range(2))
        except (tf.errors.InvalidArgumentError, ValueError):
            # The model may well refuse such examples, which says nothing about real ones.
            return False
    # A model that samples at inference gives no verdict either.
    return whole == again and abs(sum(parts) - whole) > _TOLERANCE * abs(whole)


def _made_up(like: Batch) -> list[tf.Tensor]:
    """Values from 0 to 1, which suit most inputs and labels, with another mean in each example."""
    random, rows = np.random.RandomState(0), []
    for tensor in like.tensors:
        shape = [size or _UNKNOWN_LENGTH for size in tensor.shape[1:]]
        values = np.stack([random.random_sample(shape) ** power for power in (0.1, 1, 8)])
        rows.append(tf.cast(values if tensor.dtype.is_floating else values.round(), tensor.dtype))
    return rows
