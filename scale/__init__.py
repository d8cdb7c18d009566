"""Loss scaling and fused optimizers."""

from castwise.scale.adapters import families
from castwise.scale.fused import FusedAdam, FusedSGD
from castwise.scale.logger import LossScaleLogger
from castwise.scale.managers import ExponentialUpdateLossScaleManager, FixedLossScaleManager
from castwise.scale.optimizer import LossScaleOptimizer

__all__ = [
    "ExponentialUpdateLossScaleManager",
    "FixedLossScaleManager",
    "FusedAdam",
    "FusedSGD",
    "LossScaleLogger",
    "LossScaleOptimizer",
]

families.install()
