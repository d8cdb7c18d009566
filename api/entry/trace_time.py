"""Rewrites functions as they are traced: those that ask for it, and those that XLA will compile."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base import notices
from castwise.base.tf import eager_context, traced_functions, tracing
from castwise.base.tf.traced_functions import Traced
from castwise.entry import compiling
from castwise.graph_rewrite import bridge, history
from castwise.graph_rewrite.graph import lists
from castwise.graph_rewrite.graph.linking import original_name
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import rewrite_function

# A request is a tag in the function's name, because TensorFlow names the functions that it derives
# for a gradient after the original, and lets them inherit no attribute of ours.
_requests: dict[str, list[Options]] = {}
_lowered_by_enable: set[str] = set()
_for_compiled: Options | None = None


@functools.lru_cache(maxsize=None)
def _listen() -> None:
    traced_functions.on_definition(_rewrite)


def rewrite_compiled_functions(options: Options | None) -> None:
    """Sets the options for each jit_compile=True function traced from now on; None stops it."""
    global _for_compiled
    _listen()
    _for_compiled = options


def request(options: Options, what: str, compiles_unasked: bool = True) -> None:
    """Asks for the function that is being traced to be rewritten; `what` names the asker in a warning."""
    graph = traced_functions.function_being_traced()
    if graph is not None:
        _listen()
        requests = merged(_requested(graph.name), _settled(options, compiles_unasked))
        # By content, so that a function loaded from a file cannot pick up another's options.
        tag = "_cw" + hashlib.sha256(repr(requests).encode()).hexdigest()[:8]
        _requests[tag] = requests
        graph.name = bridge.TAG.sub("", graph.name) + tag
    elif tf.executing_eagerly():
        notices.warn_once(
            f"{what} is running eagerly, so in float32: castwise rewrites graphs. Call it inside a "
            "tf.function, and turn off run_eagerly and run_functions_eagerly."
        )


def _settled(options: Options, unasked: bool) -> Options:
    if tracing.is_for_session() and options.xla:
        notices.warn_once("xla=True has no effect on a function in a session: give it to session_config")
    if tracing.is_for_session() or tracing.in_xla():
        return dataclasses.replace(options, xla=False)
    config = copy.deepcopy(eager_context.config())
    return compiling.settle(options, config, unasked)


@functools.lru_cache(maxsize=8)
def _clustered(serialized: bytes) -> bytes:
    config = ConfigProto.FromString(serialized)
    compiling.settle(Options(None, xla=True), config)
    return bytes(config.SerializeToString(deterministic=True))


def merged(requests: list[Options], new: Options) -> list[Options]:
    """Joins requests that differ only in their scopes, so that one pass serves them."""
    for index, old in enumerate(requests):
        if dataclasses.replace(old, scopes=new.scopes, stays_in_process=new.stays_in_process) == new:
            scopes = tuple(sorted({*old.scopes, *new.scopes})) if old.scopes and new.scopes else ()
            return [*requests[:index], dataclasses.replace(old, scopes=scopes), *requests[index + 1 :]]
    return [*requests, new]


def compiled_functions(lowered_by_enable: bool) -> list[str]:
    """The names of the live compiled functions that `enable` has lowered, or else that nothing has."""

    def matches(function: FunctionDef) -> bool:
        if lowered_by_enable:
            return function.signature.name in _lowered_by_enable
        compiled = tracing.asks_for_xla(function.attr)
        may_multiply = any(
            n.op in lists.ALLOW or "f" in n.attr or "body" in n.attr for n in function.node_def
        )
        return compiled and may_multiply and not _is_rewritten(function.signature.name)

    return sorted(
        {bridge.readable(f.signature.name) for f in traced_functions.live_functions() if matches(f)}
    )


def _is_rewritten(name: str) -> bool:
    return name in _lowered_by_enable or bool(_requested(name))


def _requested(function_name: str) -> list[Options]:
    tag = bridge.TAG.search(function_name)
    return _requests.get(tag.group(), []) if tag else []


def _rewrite(traced: Traced) -> None:
    requests = _requested(traced.graph.name)
    by_enable = not requests and traced.must_compile and not tracing.is_exporting()
    if by_enable and _for_compiled:
        requests = [dataclasses.replace(_for_compiled, xla=False)]
    if not traced.must_compile and (traced.calls_adjusted or any(options.xla for options in requests)):
        traced.adjust_config(_clustered)
        # A caller's own random ops must stay out of the clusters too.
        requests = requests or [Options(None, xla=True, quiet=True)]
    if not requests:
        return
    original = definition = traced.definition
    library, shapes = traced.library(), traced.argument_shapes()
    clones: list[FunctionDef] = []
    name = original.signature.name
    own_ops = bridge.own_ops(node for function in (original, *library) for node in function.node_def)
    for options in requests:
        allowed = own_ops if options.stays_in_process else None
        definition, new, plan = rewrite_function(
            definition, library + clones, shapes, options, bridge.readable(name), allowed
        )
        if not options.quiet:
            history.announce(plan)
        clones += new
    if definition is not original:
        traced.replace(definition, clones, original_name)
        if by_enable:
            _lowered_by_enable.add(name)
