"""Applies `castwise run`'s precision flags to the whole process, over whatever the script asks for."""

from __future__ import annotations

import functools
from typing import Any, Mapping

from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.python.client.session import BaseSession
from tensorflow.python.eager.context import Context

import castwise
from castwise.base import notices
from castwise.entry import process, session
from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.devices.device import Machine
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.options import checked
from castwise.graph_rewrite.options.checked import Options


def install(flags: Mapping[str, str]) -> None:
    _Overrides(flags).install()


class _Overrides:
    def __init__(self, flags: Mapping[str, str]) -> None:
        self._mode = flags.get("precision_mode")
        self._flags = checked.from_keywords(**flags)
        self._plain_enable = process.enable
        self._enabled = False

    def install(self) -> None:
        open_session, start_runtime = BaseSession.__init__, Context.ensure_initialized

        @functools.wraps(open_session)
        def open_configured(sess: Any, target: str = "", graph: Any = None, config: Any = None) -> None:
            self._enable_once()
            open_session(
                sess, target, graph, self._config(config) if isinstance(config, ConfigProto) else config
            )

        # Enabling lists the GPUs, which must wait until the script has set CUDA_VISIBLE_DEVICES.
        def start_enabled(runtime: Any) -> None:
            Context.ensure_initialized = start_runtime
            self._enable_once()
            start_runtime(runtime)

        BaseSession.__init__, Context.ensure_initialized = open_configured, start_enabled
        castwise.enable = process.enable = self._enable

    def _enable_once(self) -> None:
        if not self._enabled:
            self._enable()

    def _enable(self, precision_mode: str | None = None, **keywords: Any) -> None:
        chosen = self._over(checked.from_keywords(precision_mode, **keywords))
        self._enabled = True
        self._plain_enable(
            chosen.precision_mode,
            policy=chosen.policy,
            target=chosen.target,
            input_shapes=dict(chosen.input_shapes),
        )
        if self._mode and self._flags.dtype_on(Machine(chosen.target).device()) == FLOAT16:
            notices.info_once(
                "run adds no loss scaling: a script that trains in float16 needs its own, such as "
                "castwise.LossScaleOptimizer. bfloat16 needs none."
            )

    def _config(self, config: ConfigProto) -> ConfigProto:
        entries = config.graph_options.rewrite_options.custom_optimizers
        own = [checked.from_parameter_map(e.parameter_map) for e in entries if bridge.answers_to(e.name)]
        return session.configured(config, [self._over(*own)])

    def _over(self, *own: Options) -> Options:
        """The script's rules stay in force, below those of the flags."""
        mode, policy, target = None, castwise.Policy(), None
        for each in own:
            mode, target = each.precision_mode or mode, each.target or target
            policy = policy.merged(each.policy)
        shapes = {name: shape for each in (*own, self._flags) for name, shape in each.input_shapes}
        return Options(
            self._mode or mode or "auto",
            policy.merged(self._flags.policy),
            self._flags.target or target,
            input_shapes=tuple(shapes.items()),
        )
