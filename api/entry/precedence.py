"""Which setting holds where several do.

The innermost wins: `keep_dtype_scope`, then a function or model, then `autocast`, then the process. One that
names a mode stands alone, and one that does not builds on the next. A flag of `castwise run` beats the same
option in any of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from typing import Any, Iterator, NamedTuple

import tensorflow as tf

from castwise.base.tf import tracing
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.table import STAGES

NO_SETTING = Options(names_mode=False)
# Those of `castwise run`, and those of `enable`.
flags: Options | None = None
process: Options | None = None
# Whether Grappler applies `process`. Otherwise each outermost function is rewritten as it is traced.
by_grappler = True


class Setting(NamedTuple):
    """That of a function or model whose code is being traced, as it is `stated`."""

    owner: Any
    options: Options
    # None for an `autocast` around the outermost function.
    graph: tf.Graph | None


class _Thread(threading.local):
    # That of the innermost `autocast`, as it is stated.
    autocast: Options | None = None


_thread = _Thread()
_open: dict[tf.Graph, list[Setting]] = {}


def in_force(own: Options) -> Options:
    """What holds here and now for a function or model with these options."""
    return under(process, stated(own))


def stated(own: Options) -> Options:
    """The options with those of the functions and models around them, and without the process's."""
    outer = next((setting.options for setting in around()), autocast())
    return own if own.names_mode or outer is None else _over(own, outer)


def under(setting: Options | None, own: Options) -> Options:
    """What `stated` options come to, if the process has this setting."""
    return flagged(own if own.names_mode or setting is None else _over(own, setting))


def flagged(own: Options) -> Options:
    return own if flags is None else _over(flags, own)


def around() -> list[Setting]:
    """Innermost first."""
    graphs = tracing.enclosing_graphs() if _open and not tf.executing_eagerly() else ()
    settings = [setting for graph in graphs for setting in reversed(_open.get(graph, ()))]
    scope = None if tf.executing_eagerly() else autocast()
    return [*settings, Setting(None, scope, None)] if scope else settings


def autocast() -> Options | None:
    """The setting of the `autocast` that this thread is in. An export gets nothing of it."""
    return None if _thread.autocast is None or tracing.is_exporting() else _thread.autocast


@contextlib.contextmanager
def autocasting(own: Options) -> Iterator[Options]:
    outer, _thread.autocast = _thread.autocast, stated(own)
    try:
        yield _thread.autocast
    finally:
        _thread.autocast = outer


@contextlib.contextmanager
def opened(setting: Setting) -> Iterator[None]:
    # By graph, because tf.distribute traces each replica in a thread of its own.
    settings = _open.setdefault(setting.graph, [])
    settings.append(setting)
    try:
        yield
    finally:
        settings[:] = [other for other in settings if other is not setting]
        if not settings:
            del _open[setting.graph]


def _over(strong: Options, weak: Options) -> Options:
    """Option by option. The rules of both stay in force."""
    return dataclasses.replace(
        weak,
        precision_mode=strong.precision_mode if strong.names_mode else weak.precision_mode or "auto",
        names_mode=strong.names_mode or weak.names_mode,
        policy=weak.policy.merged(strong.policy),
        target=strong.target or weak.target,
        input_shapes=tuple(dict((*weak.input_shapes, *strong.input_shapes)).items()),
        skip_stages=tuple(name for name in STAGES if name in (*weak.skip_stages, *strong.skip_stages)),
        xla=weak.xla if strong.xla is None else strong.xla,
        verify=weak.verify if strong.verify is None else strong.verify,
        check_finite=weak.check_finite if strong.check_finite is None else strong.check_finite,
        limits_memory=weak.limits_memory or strong.limits_memory,
    )
