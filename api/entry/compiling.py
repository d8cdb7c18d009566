"""Turns on XLA's auto-clustering."""

from __future__ import annotations

import dataclasses

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto, OptimizerOptions

from castwise.base import notices
from castwise.base.tf import internals
from castwise.graph_rewrite.devices import device, switches
from castwise.graph_rewrite.options.checked import SETS_XLA_KEY, Options

_HAS_CPU_SWITCH = hasattr(OptimizerOptions, "CPU_GLOBAL_JIT_FIELD_NUMBER")


def is_wanted(options: Options, where: device.Device) -> bool:
    """Without a compiler, TensorFlow's elementwise kernels take most of a GPU's step, in any type."""
    has_xla = getattr(tf.test, "is_built_with_xla", lambda: True)()
    by_default = options.mode.automatic and where.kind == "GPU" and bool(where.fast) and has_xla
    # Some ops, such as a max pool's gradient, have a deterministic kernel only without XLA.
    by_default = by_default and not internals.is_deterministic()
    return by_default if options.xla is None else options.xla


def device_of(options: Options, config: ConfigProto) -> device.Device:
    hides_gpus = config.device_count.get("GPU") == 0 and not options.target
    return device.local_cpu() if hides_gpus else device.Machine(options.target).device()


def settle(options: Options, config: ConfigProto, unasked: bool = True) -> Options:
    """Sets the config's switches, unless the user has. The result's `xla` says what will happen."""
    switch = config.graph_options.optimizer_options
    where = device_of(options, config)
    is_open = switches.xla_level(switch) is None and not switches.clusters_on(where, switch)
    if is_open and (is_wanted(options, where) if unasked else options.xla):
        switch.global_jit_level = OptimizerOptions.ON_1
        if where.kind == "CPU" and _HAS_CPU_SWITCH:
            switch.cpu_global_jit = True
    clusters = switches.clusters_on(where, switch)
    if options.xla not in (None, clusters):
        notices.warn_once(
            f"xla={options.xla} has no effect, since your own XLA setting wins: see global_jit_level, "
            "tf.config.optimizer.set_jit and TF_XLA_FLAGS. A CPU needs --tf_xla_cpu_global_jit there too."
        )
    return dataclasses.replace(options, xla=clusters)


def restore(config: ConfigProto) -> None:
    """Takes back what the config's castwise entries have set, unless the user has changed it since."""
    switch, rewriter = config.graph_options.optimizer_options, config.graph_options.rewrite_options
    is_ours = any(SETS_XLA_KEY in entry.parameter_map for entry in rewriter.custom_optimizers)
    if is_ours and switch.global_jit_level == OptimizerOptions.ON_1:
        for name in ("global_jit_level", "cpu_global_jit")[: 1 + _HAS_CPU_SWITCH]:
            switch.ClearField(name)
