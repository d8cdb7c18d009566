"""Reads the switches of TensorFlow's that decide how a graph is compiled."""

from __future__ import annotations

import os
import re

from tensorflow.core.protobuf.config_pb2 import OptimizerOptions

from .device import Device


def xla_level(options: OptimizerOptions) -> bool | None:
    """Whether auto-clustering is switched on; None if nothing says. The flag overrides the config."""
    level = _flag("tf_xla_auto_jit")
    if level not in (None, "0"):
        return level != "-1"
    return options.global_jit_level > 0 if options.global_jit_level else None


def clusters_on(device: Device, options: OptimizerOptions) -> bool:
    """A CPU has switches of its own: one in the config, and a flag that makes it follow the level."""
    if device.kind == "CPU" and getattr(options, "cpu_global_jit", False):
        return True
    follows = device.kind == "GPU" or _flag("tf_xla_cpu_global_jit") in ("", "true", "1")
    return follows and bool(xla_level(options))


def _flag(name: str) -> str | None:
    values = re.findall(rf"--{name}(?:=(\S+))?(?!\S)", os.environ.get("TF_XLA_FLAGS", ""))
    return values[-1] if values else None
