"""Automatic mixed precision for TensorFlow 1.15 and 2.x.

Importing it registers the Grappler optimizer "CastwiseOptimizer" and its alias "NpuOptimizer".
"""

from castwise import ops
from castwise.comparison import compare
from castwise.entry.graphs import rewrite
from castwise.entry.keep_dtype import keep_dtype_scope
from castwise.entry.one_function import function
from castwise.entry.process import disable, enable
from castwise.entry.session import session_config
from castwise.graph_rewrite import bridge as _bridge
from castwise.graph_rewrite.history import plans
from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.policy import Policy
from castwise.keras_models.initialization import initialize
from castwise.scale import (
    ExponentialUpdateLossScaleManager,
    FixedLossScaleManager,
    FusedAdam,
    FusedSGD,
    LossScaleLogger,
    LossScaleOptimizer,
)

__version__ = "0.1.0"

__all__ = [
    "ExponentialUpdateLossScaleManager",
    "FixedLossScaleManager",
    "FusedAdam",
    "FusedSGD",
    "LossScaleLogger",
    "LossScaleOptimizer",
    "Plan",
    "Policy",
    "compare",
    "disable",
    "enable",
    "function",
    "initialize",
    "keep_dtype_scope",
    "ops",
    "plans",
    "rewrite",
    "session_config",
]

_bridge.register_or_warn()
