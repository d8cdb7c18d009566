"""The entry point for `Session` and Estimator: a ConfigProto that names our optimizer."""

from __future__ import annotations

from typing import Sequence

from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

from castwise.entry import compiling
from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import (
    SETS_XLA_KEY,
    UNASKED,
    Options,
    from_keywords,
    from_parameter_map,
)

# Grappler's passes that choose kernels and layouts for the types that they find, each with its switch.
# They run after ours, so that we see the ops that the user wrote and they see the final types.
LATE_PASSES = {"layout": "layout_optimizer", "remap": "remapping"}
_SWITCH_WAS = "_castwise_switch_was"


@table.entry_point
def session_config(
    precision_mode: str | None = None,
    base: ConfigProto | None = None,
    *,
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
) -> ConfigProto:
    """A copy of `base` that makes a session run in mixed precision. The mode defaults to "auto".

    Pass the result as the `config` of a `tf.compat.v1.Session`, or as an Estimator's `session_config`.
    """
    if base is not None and not isinstance(base, ConfigProto):
        raise TypeError(f"base must be a ConfigProto, not {type(base).__name__}")
    return configured(base, [from_keywords(locals())])


def configured(base: ConfigProto | None, entries: Sequence[Options]) -> ConfigProto:
    """A copy of `base` whose castwise entries are `entries`, which may be none."""
    config = ConfigProto()
    if base is not None:
        config.CopyFrom(base)
    compiling.restore(config)
    rewriter, switch = config.graph_options.rewrite_options, config.graph_options.optimizer_options
    for entry in [e for e in rewriter.custom_optimizers if bridge.answers_to(e.name)]:
        rewriter.custom_optimizers.remove(entry)
    _restore_late_passes(rewriter)
    entries = [options for options in entries if _is_served(options, config)]
    for options in entries:
        parameters, level = (
            rewriter.custom_optimizers.add(name=bridge.NAME).parameter_map,
            switch.global_jit_level,
        )
        compiling.settle(options, config).write_to(parameters)
        if switch.global_jit_level != level:
            parameters[SETS_XLA_KEY].s = b"yes" if options.xla else UNASKED
    if entries:
        # Grappler would pass over a function of fewer than four nodes without a word.
        rewriter.min_graph_nodes = -1
        _delay_late_passes(rewriter)
    return config


def entries_of(config: ConfigProto) -> list[Options]:
    entries = config.graph_options.rewrite_options.custom_optimizers
    return [from_parameter_map(entry.parameter_map) for entry in entries if bridge.answers_to(entry.name)]


def _is_served(options: Options, config: ConfigProto) -> bool:
    """Raises `BuildError` if Grappler lacks our optimizer, unless that would have lowered nothing."""
    if bridge.register_or_warn():
        return True
    if not means_float32(options, config):
        bridge.register()
    return False


def means_float32(options: Options, config: ConfigProto) -> bool:
    is_plain = not (options.policy or options.xla or options.check_finite)
    return is_plain and options.mode.automatic and not options.dtype_on(compiling.device_of(options, config))


def _delay_late_passes(rewriter: RewriterConfig) -> None:
    """Custom optimizers run last and in order, and may name a built-in pass, even one that is off."""
    # A list of optimizers replaces the built-in passes, whatever their switches say.
    for name, switch in LATE_PASSES.items() if not rewriter.optimizers else ():
        if getattr(rewriter, switch) != RewriterConfig.OFF:
            rewriter.custom_optimizers.add(name=name).parameter_map[_SWITCH_WAS].i = getattr(rewriter, switch)
            setattr(rewriter, switch, RewriterConfig.OFF)


def _restore_late_passes(rewriter: RewriterConfig) -> None:
    for entry in [e for e in rewriter.custom_optimizers if _SWITCH_WAS in e.parameter_map]:
        setattr(rewriter, LATE_PASSES[entry.name], entry.parameter_map[_SWITCH_WAS].i)
        rewriter.custom_optimizers.remove(entry)
