"""apex's `opt_level` and `loss_scale`, in castwise's terms."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

from castwise.scale import FixedLossScaleManager
from castwise.scale.managers import LossScaleManager, default_manager


class Level(NamedTuple):
    # Unless the caller gives another.
    precision_mode: str | None = None
    half_weights: bool = False
    # Nothing is kept in float32: no masters, no normalisation weights, and no loss scaling unless asked for.
    pure: bool = False


LEVELS = {
    "O0": Level("must_keep_origin_dtype"),
    "O1": Level("allow_mix_precision"),
    "O2": Level("allow_mix_precision", half_weights=True),
    "O3": Level("force_fp16", half_weights=True, pure=True),
}


def level_named(opt_level: Any) -> Level:
    if opt_level is None:
        return Level()
    if isinstance(opt_level, str) and opt_level in LEVELS:
        return LEVELS[opt_level]
    message = f"opt_level must be one of {', '.join(map(repr, LEVELS))}, not {opt_level!r}"
    if isinstance(opt_level, str) and opt_level.startswith("0"):
        message += ": it begins with the letter O, not with the digit zero"
    raise ValueError(message)


def manager_for(loss_scale: Any) -> LossScaleManager:
    """A new manager for "dynamic" or for a number, which apex also takes as a string."""
    if isinstance(loss_scale, str) and loss_scale == "dynamic":
        return default_manager()
    problem = f'loss_scale must be "dynamic" or a number, not {loss_scale!r}'
    if isinstance(loss_scale, bool) or not isinstance(loss_scale, (str, numbers.Real)):
        raise TypeError(problem)
    try:
        number = float(loss_scale)
    except ValueError:
        raise ValueError(problem) from None
    return FixedLossScaleManager(number)
