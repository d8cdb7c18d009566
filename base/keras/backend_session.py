"""The session that each Keras 2 keeps for itself."""

from __future__ import annotations

import sys
from typing import Any, Callable

import tensorflow as tf

v1 = tf.compat.v1
# TensorFlow 2 still holds an old copy of Keras, which scripts import by this private name.
BUNDLED = "tensorflow.python.keras.backend"
_BACKENDS = (BUNDLED, "keras.src.backend", "keras.backend", "tf_keras.src.backend")


def reopen(adjust: Callable[[Any], Any], create: bool) -> None:
    """Gives each Keras a session with an adjusted config. Without `create`, it only replaces open ones."""
    for backend in filter(None, map(sys.modules.get, _BACKENDS)):
        holder = getattr(backend, "_SESSION", None)
        old = getattr(holder, "session", None)
        if old is not None and not old._closed and old.graph is v1.get_default_graph():
            new = v1.Session(old.sess_str, old.graph, adjust(old._config))
            _copy([*v1.global_variables(), *backend._get_variables(old.graph)], old, new)
            backend.set_session(new)
        elif holder is not None and create:
            backend.set_session(v1.Session(config=adjust(backend.get_default_session_config())))


def _copy(variables: list[Any], old: tf.compat.v1.Session, new: tf.compat.v1.Session) -> None:
    known = {id(variable): variable for variable in variables}.values()
    flags = old.run([v1.is_variable_initialized(variable) for variable in known])
    variables = [variable for variable, initialized in zip(known, flags) if initialized]
    values = {variable.initializer.inputs[1]: value for variable, value in zip(variables, old.run(variables))}
    new.run([variable.initializer for variable in variables], values)
