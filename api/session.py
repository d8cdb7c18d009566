"""The entry point for `Session` and Estimator: a ConfigProto that names our optimizer."""

from __future__ import annotations

from typing import Any, Sequence

from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.options import Options, from_keywords


def session_config(
    precision_mode: str | None = None, base: ConfigProto | None = None, **options: Any
) -> ConfigProto:
    """A copy of `base` that makes a session run in mixed precision. The mode defaults to "auto".

    with tf.compat.v1.Session(config=castwise.session_config("allow_mix_precision")) as sess: ...
    """
    if base is not None and not isinstance(base, ConfigProto):
        raise TypeError(f"base must be a ConfigProto, not {type(base).__name__}")
    return configured(base, [from_keywords(precision_mode, **options)])


def configured(base: ConfigProto | None, entries: Sequence[Options]) -> ConfigProto:
    """A copy of `base` whose castwise entries are `entries`, which may be none."""
    config = ConfigProto()
    if base is not None:
        config.CopyFrom(base)
    rewriter = config.graph_options.rewrite_options
    for entry in [e for e in rewriter.custom_optimizers if bridge.answers_to(e.name)]:
        rewriter.custom_optimizers.remove(entry)
    for options in entries:
        bridge.register()
        options.write_to(rewriter.custom_optimizers.add(name=bridge.NAME).parameter_map)
        # Grappler would pass over a function of fewer than four nodes without a word.
        rewriter.min_graph_nodes = -1
        # The remapper runs before us, and the names of the ops that it fuses are lost.
        if options.policy.nodes:
            rewriter.remapping = RewriterConfig.OFF
    return config
