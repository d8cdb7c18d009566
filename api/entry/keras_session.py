"""The session in which Keras 2 runs when eager execution is off, as it is by default in 1.15."""

from __future__ import annotations

import weakref
from typing import Sequence

import tensorflow as tf

from castwise.base import notices
from castwise.base.keras import backend_session
from castwise.entry import precedence, session
from castwise.graph_rewrite.options.checked import Options

_models: weakref.WeakKeyDictionary[tf.Graph, Sequence[Options]] = weakref.WeakKeyDictionary()


def in_use() -> bool:
    return not tf.executing_eagerly() and not tf.compat.v1.get_default_graph().building_function


def reconfigure(models: Sequence[Options] | None = None) -> None:
    """Moves Keras to a session for the models' and the process's options: a session's config is fixed."""
    graph = tf.compat.v1.get_default_graph()
    if models is not None:
        _models[graph] = models
    entries = [*_models.get(graph, ()), *filter(None, [precedence.process])]
    if tf.compat.v1.get_default_session() is not None:
        notices.warn(
            "the default session is open already and keeps its precision: create it with "
            "config=castwise.session_config(...)"
        )
        return
    backend_session.reopen(lambda config: session.configured(config, entries), create=models is not None)
