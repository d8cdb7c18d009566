"""Automatic mixed precision for TensorFlow 1.15 and 2.x.

Importing it registers the Grappler optimizer "CastwiseOptimizer" and its alias "NpuOptimizer".
"""

from castwise import ops
from castwise.comparison import compare
from castwise.graph_rewrite import bridge as _bridge
from castwise.graph_rewrite.history import plans
from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.policy import Policy
from castwise.graphs import rewrite
from castwise.initialization import initialize
from castwise.keep_dtype import keep_dtype_scope
from castwise.one_function import function
from castwise.process import disable, enable
from castwise.scale import (
    ExponentialUpdateLossScaleManager,
    FixedLossScaleManager,
    FusedAdam,
    FusedSGD,
    LossScaleLogger,
    LossScaleOptimizer,
)
from castwise.session import session_config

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
