"""Applies `castwise run`'s precision flags to the whole process, over whatever the script asks for."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base.tf import eager_context, sessions
from castwise.entry import precedence, process, session
from castwise.graph_rewrite.options import checked

_has_enabled = False


def install(flags: Mapping[str, str]) -> None:
    precedence.flags = checked.from_keywords(flags)
    sessions.adjust_openings(lambda target, config: (target, _config(config)))
    # Enabling lists the GPUs, which must wait until the script has set CUDA_VISIBLE_DEVICES.
    eager_context.before_start(_enable_once)


def _enable_once() -> None:
    global _has_enabled
    if not _has_enabled:
        _has_enabled = True
        if precedence.process is None:
            process.turn_on(precedence.NO_SETTING)


def _config(config: Any) -> Any:
    _enable_once()
    if not isinstance(config, ConfigProto):
        return config
    own = session.entries_of(config)
    # An entry holds what was settled for the script's mode, which the flags may change.
    if precedence.flags and precedence.flags.names_mode:
        own = [dataclasses.replace(options, xla=None) for options in own]
    if all(options.scopes for options in own):
        own.append(precedence.NO_SETTING)
    return session.configured(config, [precedence.flagged(options) for options in own])
