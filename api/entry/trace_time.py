"""Has functions rewritten as they are traced: those that ask for it, and those that XLA will compile."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, Iterator

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base import notices
from castwise.base.tf import UnsupportedRelease, definitions, exporting, tapes, traced_functions, tracing
from castwise.base.tf.definitions import Traced
from castwise.entry import function_calls, precedence, requests, sources
from castwise.entry.requests import BY_ENABLE, Caller, Request
from castwise.graph_rewrite import bridge, history
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import rewrite_graph


@functools.lru_cache(maxsize=None)
def listen() -> None:
    traced_functions.trace_by(_trace_key)
    for traced in definitions.defined_so_far():
        tapes.remember(traced.name, traced.graph)
        if traced.must_compile:
            sources.adopt(traced, [BY_ENABLE], is_new=False)
        function_calls.watch(traced)
    definitions.on_definition(_rewrite)
    try:
        exporting.on_freezing(_rewrite_frozen)
    except UnsupportedRelease as error:
        notices.warn(f"a function that is frozen will be float32: {error}")


def _trace_key() -> str | None:
    if tf.executing_eagerly() and precedence.autocast():
        return repr(precedence.autocast())
    if _stands_in_for_grappler():
        return repr(precedence.process)
    return next((repr(setting.options) for setting in precedence.around()), None)


def _stands_in_for_grappler() -> bool:
    """Whether a function that is defined now is an outermost one, for which `enable` has no Grappler."""
    is_wanted = precedence.process and not precedence.by_grappler
    return bool(is_wanted and tf.executing_eagerly() and not tracing.is_exporting())


@contextlib.contextmanager
def requested(caller: Caller, own: Options, owner: Any, what: str, scope: str = "") -> Iterator[None]:
    """Marks the function being traced, or one of its name scopes, for rewriting. `what` names the owner."""
    graph = traced_functions.function_being_traced()
    if graph is None:
        if tf.executing_eagerly() and not precedence.autocast():
            notices.warn_once(
                f"{what} is running eagerly, so in float32: castwise rewrites graphs. Call it inside a "
                "tf.function, and turn off run_eagerly and run_functions_eagerly. Or use castwise.autocast."
            )
        yield
        return
    options, here = (
        precedence.stated(own),
        [setting for setting in precedence.around() if setting.graph is graph],
    )
    if not here or here[0].options != options:
        if tracing.is_for_session() and precedence.in_force(own).xla:
            notices.warn_once("xla=True has no effect on a function in a session: give it to session_config")
        scopes = (f"/{scope}",) if scope else ()
        listen()
        requests.add(graph, len(here), Request(caller, options, scopes, True, _may_cluster()))
    with precedence.opened(precedence.Setting(owner, options, graph)):
        yield


def request_marks(graph: tf.Graph) -> None:
    """Has the marks of a function's calls passed on to their callees."""
    listen()
    requests.add(graph, -1, Request(Caller.SCOPE, Options(None, quiet=True)))


def _may_cluster() -> bool:
    return not (tracing.is_for_session() or tracing.in_xla())


def _rewrite(traced: Traced) -> None:
    graph = traced.graph
    tapes.remember(traced.name, graph)
    is_covered = any(request.covers_function for request in requests.of(graph))
    untagged = []
    scope = precedence.autocast() if tf.executing_eagerly() and traced.is_from_python else None
    if scope and not (traced.is_for_dataset or is_covered):
        requests.add(
            graph, -1, Request(Caller.FUNCTION, scope, claims=True, may_cluster=not traced.must_compile)
        )
    # Grappler will not see a compiled function, so what no inner setting covers is rewritten here.
    elif traced.must_compile and not is_covered and precedence.around():
        stated = precedence.stated(precedence.NO_SETTING)
        requests.add(graph, -1, Request(Caller.ENABLE, stated, claims=True))
    elif traced.must_compile and not is_covered:
        untagged.append(BY_ENABLE)
    elif _stands_in_for_grappler() and not (traced.is_for_dataset or is_covered):
        requests.add(graph, -1, dataclasses.replace(BY_ENABLE, may_cluster=_may_cluster()))
    sources.adopt(traced, [*requests.of(graph), *untagged])
    function_calls.watch(traced)


def _rewrite_frozen(function: Any, graph_def: GraphDef) -> None:
    """Freezing starts from the float32 trace, not from the function that was made of it."""
    name, outputs = f"{bridge.readable(function.graph.name)}, frozen", [t.name for t in function.outputs]
    wanted = sources.requests_of(tf.compat.as_str(function.name))
    for options in filter(None, (request.options(precedence.process, False) for request in wanted)):
        claims = options.claims and not options.mode.automatic
        options = dataclasses.replace(options, xla=False, claims=claims)
        rewritten, plan = rewrite_graph(graph_def, options, (), outputs, name)
        if rewritten is not graph_def:
            graph_def.CopyFrom(rewritten)
        if not options.quiet:
            history.announce(plan)
