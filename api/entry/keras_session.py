"""The session in which Keras 2 runs when eager execution is off, as it is by default in 1.15."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from castwise.base import notices
from castwise.base.keras import backend_session
from castwise.entry import session
from castwise.graph_rewrite.options.checked import Options


def in_use() -> bool:
    return not tf.executing_eagerly() and not tf.compat.v1.get_default_graph().building_function


def reconfigure(entries: Sequence[Options], create: bool = False) -> None:
    """Moves Keras to a session with these options, variables and all: a session's config is fixed."""
    if tf.compat.v1.get_default_session() is not None:
        notices.warn(
            "the default session is open already and keeps its precision: create it with "
            "config=castwise.session_config(...)"
        )
        return
    backend_session.reopen(lambda config: session.configured(config, entries), create)
