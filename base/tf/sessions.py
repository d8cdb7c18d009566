"""The private parts of sessions and their graphs."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import tensorflow as tf
from tensorflow.python.client import session
from tensorflow.python.training import session_run_hook

from castwise.base.tf import patches

# Ascend's adapter hands these on to scripts.
MODULES = {"session": session, "session_run_hook": session_run_hook}


def adjust_openings(adjust: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """Passes every later session's target and config, which may be None, through `adjust`."""
    patches.install(patches.SESSION_OPENING, _adjusted, adjust)


def _adjusted(open_session: Callable[..., None], adjust: Callable[..., Any]) -> Callable[..., None]:
    def open_adjusted(sess: Any, target: str = "", graph: Any = None, config: Any = None) -> None:
        target, config = adjust(target, config)
        open_session(sess, target, graph, config)

    return open_adjusted


def innermost(sess: Any) -> tf.compat.v1.Session:
    """The session below a monitored session's wrappers."""
    while not isinstance(sess, session.BaseSession):
        if getattr(sess, "_sess", None) is None:
            raise TypeError(f"sess must be an open Session or MonitoredSession, not {type(sess).__name__}")
        sess = sess._sess
    return sess


def set_config_of(run_config: Any, config: Any) -> None:
    """Changes an Estimator's RunConfig in place."""
    run_config._session_config = config


@contextlib.contextmanager
def unfinalized(graph: tf.Graph) -> Iterator[None]:
    was_finalized = graph.finalized
    graph._unsafe_unfinalize()
    try:
        yield
    finally:
        if was_finalized:
            graph.finalize()
