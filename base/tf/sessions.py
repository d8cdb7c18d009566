"""The private parts of sessions and their graphs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator, List, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions, ConfigProto
from tensorflow.python.client import session
from tensorflow.python.training import session_run_hook

from castwise.base.tf import TF1, patches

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


class Signature(NamedTuple):
    """What a run feeds, fetches and executes, by name."""

    feeds: tuple[str, ...]
    fetches: tuple[str, ...]
    targets: tuple[str, ...]
    # Pairs of a tensor, and the placeholder that stands for it.
    connections: tuple[tuple[str, str], ...] = ()


# Runs a signature on the values of its feeds, and returns those of its fetches.
Run = Callable[[Signature, Sequence[Any]], List[Any]]
# Takes a run's signature, its values, and what runs it or a signature like it.
Around = Callable[[Signature, Sequence[Any], Run], List[Any]]


def wrap_runs(around_for: Callable[[Any, ConfigProto], Around | None]) -> None:
    """Routes the runs of each later local session through what `around_for(session, config)` returns."""
    patches.install(patches.SESSION_OPENING, _wrapping_runs, around_for)


def _wrapping_runs(open_session: Callable[..., None], around_for: Callable[..., Any]) -> Callable[..., None]:
    def open_wrapped(sess: Any, target: str = "", graph: Any = None, config: Any = None) -> None:
        open_session(sess, target, graph, config)
        around = None if sess._target or not sess._config else around_for(sess, sess._config)
        if around:
            sess.castwise_around = around
            patches.install(patches.SESSION_RUN, _wrapping_run)
            patches.install(patches.SESSION_CALLABLE, _wrapping_callable)
            patches.install(patches.SESSION_NATIVE_CALLABLE, _wrapping_native_callable)

    return open_wrapped


def _wrapping_run(do_run: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(sess: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *options: Any) -> Any:
        around = getattr(sess, "castwise_around", None)
        if around is None or handle is not None:
            return do_run(sess, handle, targets, fetches, feeds, *options)
        # Older releases have the tensors themselves as keys.
        fed = [key.deref() if hasattr(key, "deref") else key for key in feeds]
        given = Signature(*(tuple([part.name for part in parts]) for parts in (fed, fetches, targets)))

        def run_like(signature: Signature, values: Sequence[Any]) -> Any:
            if signature is given:
                return do_run(sess, None, targets, fetches, feeds, *options)
            return run(sess, signature, values, *options)

        return around(given, list(feeds.values()), run_like)

    return wrapped


def _wrapping_callable(make_callable: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(sess: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
        stock = make_callable(sess, fetches, feed_list, accept_options)
        if feed_list is not None or not hasattr(sess, "castwise_around"):
            return stock
        # Without feeds, the stock one goes past `run`.
        return lambda options=None, run_metadata=None: sess.run(fetches, None, options, run_metadata)

    return wrapped


def _wrapping_native_callable(make_callable: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(sess: Any, options: CallableOptions) -> Any:
        around = getattr(sess, "castwise_around", None)
        if around is None or options.feed_devices or options.fetch_devices:
            return make_callable(sess, options)
        connections = tuple((link.from_tensor, link.to_tensor) for link in options.tensor_connection)
        given = Signature(tuple(options.feed), tuple(options.fetch), tuple(options.target), connections)
        prepared = functools.lru_cache(maxsize=4)(
            lambda signature: _prepared(sess, signature, options.run_options)
        )
        return lambda *values, **more: around(
            given, values, lambda wanted, fed: prepared(wanted)(*fed, **more)
        )

    return wrapped


def run(
    sess: Any, signature: Signature, values: Sequence[Any], options: Any = None, metadata: Any = None
) -> Any:
    """Runs a signature unwrapped, on the values of its feeds."""
    if signature.connections:
        return _prepared(sess, signature, None)(*values)
    fed, fetches, targets = ([*map(sess.graph.as_graph_element, names)] for names in signature[:3])
    feeds = dict(zip(fed if TF1 else (tensor.ref() for tensor in fed), values))
    return inspect.unwrap(type(sess)._do_run)(sess, None, targets, fetches, feeds, options, metadata)


def _prepared(sess: Any, signature: Signature, run_options: Any) -> Callable[..., list[Any]]:
    feeds, fetches, targets, connections = signature
    options = CallableOptions(feed=feeds, fetch=fetches, target=targets, run_options=run_options)
    for source, placeholder in connections:
        options.tensor_connection.add(from_tensor=source, to_tensor=placeholder)
    return inspect.unwrap(type(sess)._make_callable_from_options)(sess, options)


def plain_read(graph: tf.Graph, variable: str) -> str | None:
    """A tensor that has a resource variable's value, and waits for nothing."""
    users = graph.get_operation_by_name(variable).outputs[0].consumers()
    reads = (op for op in users if op.type == "ReadVariableOp" and not op.control_inputs)
    return next((str(op.outputs[0].name) for op in reads), None)


def functions_of(graph: tf.Graph) -> list[Any]:
    # Under eager execution, a `Defun` registers itself when its definition is read.
    with graph.as_default():
        return [function.definition for function in graph._functions.values()]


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
