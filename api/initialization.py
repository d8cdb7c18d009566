"""The entry point for one Keras model and its optimizer."""

from __future__ import annotations

from typing import Any

from castwise.graph_rewrite.device import Machine
from castwise.graph_rewrite.options import Options, from_keywords
from castwise.graph_rewrite.precision import FLOAT16
from castwise.one_model import lower
from castwise.scale import LossScaleOptimizer

_OMITTED: Any = object()


def initialize(
    model: Any, optimizer: Any = _OMITTED, precision_mode: str | None = None, **options: Any
) -> Any:
    """Makes a Keras model run in mixed precision, in its own steps and in any tf.function that calls it.

    Returns `(model, optimizer)`, or only the model if no optimizer is passed. The model is the same
    object, with the same float32 weights. The optimizer gets loss scaling if the type is float16, as
    does the one that the model is already compiled with. The mode defaults to "auto".
    """
    if not (hasattr(model, "fit") and hasattr(model, "call")):
        raise TypeError(
            f"expected a Keras model, not {type(model).__name__}; for other code use castwise.function"
        )
    chosen = from_keywords(precision_mode, **options)
    compiled_with = getattr(model, "optimizer", None)
    result = compiled_with if optimizer is _OMITTED else optimizer
    if result is not None and _needs_scaling(chosen) and not isinstance(result, LossScaleOptimizer):
        unscaled, result = result, LossScaleOptimizer(result)
        if unscaled is compiled_with:
            model.optimizer = result
    lower(model, chosen)
    return model if optimizer is _OMITTED else (model, result)


def _needs_scaling(options: Options) -> bool:
    rules = (*options.policy.nodes.values(), *options.policy.ops.values())
    return FLOAT16 in (options.dtype_on(Machine(options.target).device()), *(rule.compute for rule in rules))
