"""The entry point for Keras models and their optimizers."""

from __future__ import annotations

import dataclasses
from typing import Any

from castwise.base import amounts, notices
from castwise.base.keras import backends, keras_compat
from castwise.base.tf import TF1
from castwise.entry import keras_session, precedence
from castwise.graph_rewrite.devices.device import Machine
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import Options, from_keywords
from castwise.keras_models import half_weights, opt_levels, splitting
from castwise.keras_models.one_model import lower
from castwise.keras_models.opt_levels import Level
from castwise.keras_models.wrapping import Wrapping
from castwise.scale import LossScaleOptimizer

_OMITTED: Any = object()


@table.entry_point
def initialize(
    model: Any,
    optimizer: Any = _OMITTED,
    precision_mode: str | None = None,
    *,
    opt_level: str | None = None,
    loss_scale: str | float | None = None,
    memory_limit: str | float | None = None,
    batch_norm_per_part: bool = False,
    precision_mode_v2: str | None = None,
    policy: table.PolicyOption = None,
    modify_mixlist: table.PathOption = None,
    customize_dtypes: table.PathOption = None,
    target: str | None = None,
    input_shapes: table.ShapesOption = None,
    xla: bool | None = None,
    skip_stages: table.StagesOption = None,
    verify: bool | None = None,
    check_finite: bool | None = None,
) -> Any:
    """Makes a Keras model run in mixed precision, in its own steps and in any tf.function that calls it.

    Returns `(model, optimizer)`, or only the model if no optimizer is passed. The model is the same
    object. The optimizer gets loss scaling if the type is float16, as does any that the model is
    compiled with, now or later. Either may be a list; each optimizer then has a scale of its own.

    Args:
        precision_mode: Defaults to "auto", or with `opt_level` to that level's float16 mode.
        opt_level: As in apex. "O0" is float32, "O1" follows the op lists, "O2" also stores the weights
            in 16 bits with float32 masters in the optimizer, and "O3" is pure 16-bit. At every level the
            optimizer becomes a `LossScaleOptimizer`, so that one training loop serves them all.
        loss_scale: "dynamic" or a fixed number. By default it is dynamic for float16, except at "O3".
        memory_limit: Bytes, or like "300MB". `fit` and `evaluate` split a batch that would need more,
            or raise a ValueError if the parts cannot give the whole batch's update and metrics.
        batch_norm_per_part: Lets batch normalisation take its statistics from each part of a split batch.
    """
    models, level = _listed(model), opt_levels.level_named(opt_level)
    backends.require_tensorflow("initialize", *models, *_listed(optimizer))
    chosen = _options(opt_level, level, locals())
    limit = None if memory_limit is None else amounts.to_bytes(memory_limit)
    if batch_norm_per_part and limit is None:
        raise ValueError("batch_norm_per_part needs a memory_limit: without one, no batch is split")
    own = dataclasses.replace(chosen, limits_memory=limit is not None)
    chosen = precedence.in_force(own)
    dtype = chosen.dtype_on(Machine(chosen.target).device())
    weights = dtype if level.half_weights else None
    for network in models:
        _check_model(network, weights, limit)
    compiled = [getattr(network, "optimizer", None) for network in models]
    given = compiled if optimizer is _OMITTED else _listed(optimizer)
    to_cast = [network for network in models if weights and not half_weights.stored_dtype(network)]
    if to_cast:
        _check_optimizers_for_cast(models, given, level)
    if loss_scale is not None:
        _check_loss_scale(loss_scale, given)
    elif FLOAT16 in (dtype, *_types_in_rules(chosen)) and not level.pure:
        loss_scale = "dynamic"
    wrapping = Wrapping(loss_scale, level)
    wrapped = [wrapping.wrapped(inner) for inner in given]

    # Nothing has changed so far, so that a mistake above leaves everything as it was.
    if weights and to_cast:
        _cast_weights(models, wrapped, weights, level)
    _warn_of_level(opt_level, level, weights)
    for network, unscaled in zip(models, compiled):
        for before, after in zip(given, wrapped):
            if before is unscaled and after is not before:
                network.optimizer = after
        wrapping.follow(network, wrapped if len(wrapped) != len(models) else [wrapped[models.index(network)]])
        lower(network, own)
        splitting.limit_memory(
            network, splitting.Settings(limit, batch_norm_per_part, chosen) if limit else None
        )
    if optimizer is _OMITTED:
        return model
    return model, type(optimizer)(wrapped) if isinstance(optimizer, (list, tuple)) else wrapped[0]


def _listed(one_or_many: Any) -> list[Any]:
    return list(one_or_many) if isinstance(one_or_many, (list, tuple)) else [one_or_many]


def _options(opt_level: str | None, level: Level, given: dict[str, Any]) -> Options:
    chosen = from_keywords(given)
    if level.precision_mode and not chosen.names_mode:
        chosen = from_keywords({**given, "precision_mode": level.precision_mode})
    lowers = bool(chosen.mode.dtype or chosen.mode.automatic)
    if opt_level is not None and lowers == (opt_level == "O0"):
        raise ValueError(f"opt_level {opt_level!r} conflicts with precision_mode {chosen.precision_mode!r}")
    return chosen


def _types_in_rules(options: Options) -> list[str]:
    return [rule.compute for rule in (*options.policy.nodes.values(), *options.policy.ops.values())]


def _check_model(model: Any, weights: str | None, limit: int | None) -> None:
    if not (hasattr(model, "fit") and hasattr(model, "call")):
        raise TypeError(
            f"expected a Keras model, not {type(model).__name__}; for other code use castwise.function"
        )
    if limit is not None:
        splitting.check_can_split(model)
    stored = half_weights.stored_dtype(model)
    if stored not in (None, weights):
        raise ValueError(
            f"the weights of {model.name!r} are {stored} already. For another type, build the model again "
            "and call its set_weights(optimizer.get_master_weights(model.weights))."
        )
    if weights and (TF1 or keras_session.in_use()):
        raise ValueError('16-bit weights need TensorFlow 2 with eager execution: use opt_level="O1"')
    if weights and not (model.built and model.trainable_variables):
        raise ValueError(
            f"{model.name!r} has no trainable weights to store in 16 bits: build or call it first"
        )


def _check_optimizers_for_cast(models: list[Any], optimizers: list[Any], level: Level) -> None:
    if not level.pure and (None in optimizers or len(optimizers) not in (1, len(models))):
        raise ValueError(
            'opt_level "O2" keeps the float32 weights in the optimizer: pass one optimizer, or one for '
            "each model in the same order"
        )
    for optimizer in filter(None, optimizers):
        if keras_compat.is_built(optimizer):
            raise ValueError("this optimizer is built for the float32 weights: pass a new one")
        if (
            isinstance(optimizer, LossScaleOptimizer)
            and optimizer.get_config()["master_weights"] == level.pure
        ):
            raise ValueError(
                f"this opt_level needs a LossScaleOptimizer with master_weights={not level.pure}"
            )


def _check_loss_scale(loss_scale: Any, optimizers: list[Any]) -> None:
    opt_levels.manager_for(loss_scale)
    if not any(optimizers):
        raise ValueError("loss_scale needs an optimizer: pass one, or compile the model first")
    if any(isinstance(optimizer, LossScaleOptimizer) for optimizer in optimizers):
        raise ValueError("loss_scale conflicts with the LossScaleOptimizer's own manager: leave one out")


def _cast_weights(models: list[Any], optimizers: list[Any], dtype: str, level: Level) -> None:
    # Models may share weights, so every value is read before any is rounded.
    exact = {id(v): v.numpy() for model in models if not level.pure for v in model.trainable_variables}
    for model in models:
        half_weights.cast(model, dtype, norms=level.pure)
    if not level.pure:
        groups = [models] if len(optimizers) == 1 else [[model] for model in models]
        for optimizer, group in zip(optimizers, groups):
            variables = {id(v): v for model in group for v in model.trainable_variables}
            optimizer.set_master_weights(variables.values(), [exact[key] for key in variables])


def _warn_of_level(opt_level: str | None, level: Level, weights: str | None) -> None:
    if level.half_weights and not weights:
        notices.warn(f"opt_level {opt_level} leaves the weights in float32: no 16-bit type is faster here")
    elif level.pure:
        notices.warn(
            f"opt_level O3 trains in pure {weights}, with no float32 master weights: small updates are lost "
            'and results may be NaN. Use it to measure speed, and "O2" to train.'
        )
