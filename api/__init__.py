"""Automatic mixed precision for TensorFlow 1.15 and 2.x.

Importing it registers the Grappler optimizer "CastwiseOptimizer" and its alias "NpuOptimizer": at once if
TensorFlow is loaded, and otherwise as soon as it is.
"""

import importlib as _importlib
import typing as _typing

from castwise.base import import_hooks as _import_hooks

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from castwise import ops, scale
    from castwise.entry.eager import autocast
    from castwise.entry.graphs import apply_plan, rewrite
    from castwise.entry.keep_dtype import keep_dtype_scope
    from castwise.entry.one_function import function
    from castwise.entry.process import disable, enable
    from castwise.entry.session import session_config
    from castwise.graph_rewrite.history import plans
    from castwise.graph_rewrite.plan import Plan
    from castwise.graph_rewrite.policy import Policy
    from castwise.keras_models.initialization import initialize
    from castwise.measure.comparison import compare
    from castwise.measure.tuning import tune
    from castwise.scale import (
        ExponentialUpdateLossScaleManager,
        FixedLossScaleManager,
        FusedAdam,
        FusedSGD,
        LossScaleLogger,
        LossScaleOptimizer,
    )

# Each loads on first use, from this module.
_HOMES = {
    "compare": "measure.comparison",
    "tune": "measure.tuning",
    "apply_plan": "entry.graphs",
    "rewrite": "entry.graphs",
    "autocast": "entry.eager",
    "keep_dtype_scope": "entry.keep_dtype",
    "function": "entry.one_function",
    "disable": "entry.process",
    "enable": "entry.process",
    "session_config": "entry.session",
    "plans": "graph_rewrite.history",
    "Plan": "graph_rewrite.plan",
    "Policy": "graph_rewrite.policy",
    "initialize": "keras_models.initialization",
    **dict.fromkeys(("ExponentialUpdateLossScaleManager", "FixedLossScaleManager"), "scale"),
    **dict.fromkeys(("FusedAdam", "FusedSGD", "LossScaleLogger", "LossScaleOptimizer"), "scale"),
}
__all__ = sorted([*_HOMES, "ops"])


def __getattr__(name: str) -> _typing.Any:
    if name in ("ops", "scale"):
        return _importlib.import_module(f"castwise.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'castwise' has no attribute {name!r}")
    from castwise.base.tf import private_api

    # A TensorFlow that fails to load must not be taken for a changed private API.
    _importlib.import_module("tensorflow")
    with private_api(f"provide {name}"):
        return globals().setdefault(name, getattr(_importlib.import_module(f"castwise.{_HOMES[name]}"), name))


def __dir__() -> _typing.List[str]:
    return sorted({*globals(), *__all__})


_import_hooks.when_imported(
    "tensorflow", lambda _: _importlib.import_module("castwise.entry.session_runs").listen()
)
# This tells each Keras how to load our optimizers.
_import_hooks.when_imported("tensorflow", lambda _: _importlib.import_module("castwise.scale"))
