"""The session in which Keras 2 runs when eager execution is off, as it is by default in 1.15."""

from __future__ import annotations

import sys
from typing import Any, Sequence

import tensorflow as tf

from castwise.base import notices
from castwise.entry import session
from castwise.graph_rewrite.options.checked import Options

_BACKENDS = ("tensorflow.python.keras.backend", "keras.src.backend", "keras.backend", "tf_keras.src.backend")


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
    for backend in filter(None, map(sys.modules.get, _BACKENDS)):
        holder = getattr(backend, "_SESSION", None)
        old = getattr(holder, "session", None)
        if old is not None and not old._closed and old.graph is tf.compat.v1.get_default_graph():
            backend.set_session(_copy(old, entries, backend))
        elif holder is not None and create:
            config = session.configured(backend.get_default_session_config(), entries)
            backend.set_session(tf.compat.v1.Session(config=config))


def _copy(old: tf.compat.v1.Session, entries: Sequence[Options], backend: Any) -> tf.compat.v1.Session:
    new = tf.compat.v1.Session(old.sess_str, old.graph, session.configured(old._config, entries))
    known = {id(v): v for v in (*tf.compat.v1.global_variables(), *backend._get_variables(old.graph))}
    flags = old.run([tf.compat.v1.is_variable_initialized(variable) for variable in known.values()])
    variables = [variable for variable, initialized in zip(known.values(), flags) if initialized]
    values = {variable.initializer.inputs[1]: value for variable, value in zip(variables, old.run(variables))}
    new.run([variable.initializer for variable in variables], values)
    return new
