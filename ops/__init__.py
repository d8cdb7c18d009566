"""Fused multi-tensor ops. Each falls back to TensorFlow's stock ops wherever it cannot run."""

from castwise.ops import updates
from castwise.ops.dispatch import stock_ops
from castwise.ops.finite import all_finite, unscale_and_check

__all__ = ["all_finite", "stock_ops", "unscale_and_check", "updates"]
