"""Applies `castwise run`'s precision flags to the whole process, over whatever the script asks for."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base import notices
from castwise.base.tf import eager_context, sessions
from castwise.entry import process, session
from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.devices.device import Machine
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.options import checked
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.table import STAGES
from castwise.graph_rewrite.policy import Policy


def install(flags: Mapping[str, str]) -> None:
    _Overrides(flags).install()


class _Overrides:
    def __init__(self, flags: Mapping[str, str]) -> None:
        self._mode = flags.get("precision_mode")
        self._flags = checked.from_keywords(flags)
        self._plain_turn_on = process.turn_on
        self._enabled = False

    def install(self) -> None:
        sessions.adjust_configs(self._config)
        # Enabling lists the GPUs, which must wait until the script has set CUDA_VISIBLE_DEVICES.
        eager_context.before_start(self._enable_once)
        process.turn_on = self._turn_on

    def _enable_once(self) -> None:
        if not self._enabled:
            self._turn_on(Options())

    def _turn_on(self, chosen: Options) -> None:
        chosen = self._over(chosen)
        self._enabled = True
        self._plain_turn_on(chosen)
        if self._mode and self._flags.dtype_on(Machine(chosen.target).device()) == FLOAT16:
            notices.info_once(
                "run adds no loss scaling: a script that trains in float16 needs its own, such as "
                "castwise.LossScaleOptimizer. bfloat16 needs none."
            )

    def _config(self, config: Any) -> Any:
        self._enable_once()
        if not isinstance(config, ConfigProto):
            return config
        entries = config.graph_options.rewrite_options.custom_optimizers
        own = [checked.from_parameter_map(e.parameter_map) for e in entries if bridge.answers_to(e.name)]
        # An entry holds what was settled for the script's mode, which the flags may change.
        own = [dataclasses.replace(each, xla=None) for each in own] if self._mode else own
        return session.configured(config, [self._over(*own)])

    def _over(self, *own: Options) -> Options:
        """The script's rules stay in force, below those of the flags."""
        mode, policy, target = None, Policy(), None
        for each in own:
            mode, target = each.precision_mode or mode, each.target or target
            policy = policy.merged(each.policy)
        shapes = {name: shape for each in (*own, self._flags) for name, shape in each.input_shapes}
        xla = [each.xla for each in (self._flags, *own) if each.xla is not None]
        skipped = {name for each in (*own, self._flags) for name in each.skip_stages}
        return Options(
            self._mode or mode or "auto",
            policy.merged(self._flags.policy),
            self._flags.target or target,
            input_shapes=tuple(shapes.items()),
            skip_stages=tuple(name for name in STAGES if name in skipped),
            xla=next(iter(xla), None),
        )
