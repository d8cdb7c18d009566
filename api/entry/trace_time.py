"""Rewrites functions as they are traced: those that ask for it, and those that XLA will compile."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import hashlib
from typing import Any, Iterator

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base import notices
from castwise.base.tf import (
    UnsupportedRelease,
    definitions,
    eager_context,
    exporting,
    traced_functions,
    tracing,
)
from castwise.base.tf.definitions import Traced
from castwise.entry import compiling, cudnn_calls, cudnn_proof, precedence
from castwise.graph_rewrite import bridge, history
from castwise.graph_rewrite.graph import lists
from castwise.graph_rewrite.graph.linking import original_name
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import rewrite_function, rewrite_graph
from castwise.graph_rewrite.stages import CudnnWorks

# A request is a tag in the function's name, because TensorFlow names the functions that it derives
# for a gradient after the original, and lets them inherit no attribute of ours.
# Each has the number of settings around it in that function, and the innermost comes first.
_requests: dict[str, list[tuple[int, Options]]] = {}
_lowered_by_enable: dict[str, Options] = {}
_MARKS_ONLY = Options(None, quiet=True)
_OWN_OPS = (
    "This function is one of Keras's steps and holds castwise's fused ops, so the SavedModel would not load "
    "without them. Export the model, or a tf.function of your own that calls it."
)


@functools.lru_cache(maxsize=None)
def listen() -> None:
    traced_functions.trace_by(_trace_key)
    definitions.on_definition(_rewrite)
    try:
        exporting.on_freezing(_rewrite_frozen)
    except UnsupportedRelease as error:
        notices.warn(f"a function that is frozen will be float32: {error}")


def _trace_key() -> str | None:
    if _stands_in_for_grappler():
        return repr(precedence.process)
    return next((repr(each.options) for each in precedence.around()), None)


def _stands_in_for_grappler() -> bool:
    """Whether a function that is defined now is an outermost one, for which `enable` has no Grappler."""
    is_wanted = precedence.process and not precedence.by_grappler
    return bool(is_wanted and tf.executing_eagerly() and not tracing.is_exporting())


@contextlib.contextmanager
def requested(
    own: Options, owner: Any, what: str, scope: str = "", private: bool = False, compiles_unasked: bool = True
) -> Iterator[None]:
    """Has the function that is being traced rewritten, or one name scope of it. `what` names the asker."""
    graph = traced_functions.function_being_traced()
    if graph is None:
        if tf.executing_eagerly():
            notices.warn_once(
                f"{what} is running eagerly, so in float32: castwise rewrites graphs. Call it inside a "
                "tf.function, and turn off run_eagerly and run_functions_eagerly."
            )
        yield
        return
    options, here = precedence.in_force(own), [each for each in precedence.around() if each.graph is graph]
    if not here or here[0].options != options:
        # What `auto` leaves alone on this machine, `castwise convert` may lower for another.
        claims = options.names_mode and not (options.mode.automatic and tracing.is_exporting())
        scopes = (f"/{scope}",) if scope else ()
        request = dataclasses.replace(options, scopes=scopes, stays_in_process=private, claims=claims)
        _add(graph, len(here), _settled(request, compiles_unasked))
    with precedence.opened(precedence.Setting(owner, options, graph)):
        yield


def request_marks(graph: tf.Graph) -> None:
    """Has the marks of a function's calls passed on to their callees."""
    _add(graph, -1, _MARKS_ONLY)


def _add(graph: tf.Graph, depth: int, options: Options) -> None:
    listen()
    earlier = _tagged(graph.name)
    peers = merged([each for level, each in earlier if level == depth], options)
    requests = [*(pair for pair in earlier if pair[0] != depth), *((depth, each) for each in peers)]
    requests.sort(key=lambda pair: (-pair[0], not pair[1].scopes))
    # By content, so that a function loaded from a file cannot pick up another's options.
    tag = "_cw" + hashlib.sha256(repr(requests).encode()).hexdigest()[:8]
    _requests[tag] = requests
    graph.name = bridge.TAG.sub("", graph.name) + tag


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
        return compiled and may_multiply and not is_rewritten(function.signature.name)

    return sorted(
        {bridge.readable(f.signature.name) for f in traced_functions.live_functions() if matches(f)}
    )


def is_rewritten(name: str) -> bool:
    return name in _lowered_by_enable or any(each.precision_mode for _, each in _tagged(name))


def _tagged(function_name: str) -> list[tuple[int, Options]]:
    tag = bridge.TAG.search(function_name)
    return _requests.get(tag.group(), []) if tag else []


def _is_covered(traced: Traced) -> bool:
    return any(options.precision_mode and not options.scopes for _, options in _tagged(traced.graph.name))


def _rewrite(traced: Traced) -> None:
    if _stands_in_for_grappler() and not (
        traced.must_compile or traced.is_for_dataset or _is_covered(traced)
    ):
        _add(traced.graph, -1, _settled(precedence.in_force(precedence.NO_SETTING), unasked=True))
    requests = [options for _, options in _tagged(traced.graph.name)]
    # Grappler will not see it, so what no inner setting covers is rewritten here.
    by_enable = bool(
        precedence.process and traced.must_compile and not (_is_covered(traced) or tracing.is_exporting())
    )
    if by_enable:
        outer = dataclasses.replace(precedence.in_force(precedence.NO_SETTING), xla=False)
        if precedence.around():
            outer, by_enable = dataclasses.replace(outer, claims=outer.names_mode), False
            _add(traced.graph, -1, outer)
        requests.append(outer)
    if not traced.must_compile and (traced.calls_adjusted or any(options.xla for options in requests)):
        traced.adjust_config(_clustered)
        # A caller's own random ops must stay out of the clusters too.
        requests = requests or [Options(None, xla=True, quiet=True)]
    cudnn_calls.watch(traced, _replace(traced, requests, by_enable) if requests else None)


def _replace(traced: Traced, requests: list[Options], by_enable: bool) -> cudnn_calls.Unfused | None:
    """If the new function has cuDNN's calls, returns what makes it without them."""
    original, library, shapes = traced.definition, traced.library(), traced.argument_shapes()

    def rewritten(library: list[FunctionDef], cudnn_works: CudnnWorks, announces: bool) -> list[FunctionDef]:
        """The function, followed by the new ones that it calls."""
        definition, name = original, bridge.readable(original.signature.name)
        own_ops = bridge.own_ops(node for function in (original, *library) for node in function.node_def)
        clones: list[FunctionDef] = []
        for options in requests:
            allowed = own_ops if options.stays_in_process else None
            definition, new, plan = rewrite_function(
                definition, library + clones, shapes, options, name, allowed, cudnn_works
            )
            if announces and not options.quiet:
                history.announce(plan)
            clones += new
        return [definition, *clones]

    may_leave = tracing.is_exporting() or tracing.is_for_session()
    functions = rewritten(library, None if may_leave else cudnn_proof.works, announces=True)
    if functions[0] is original:
        return None
    traced.replace(functions[0], functions[1:], original_name)
    if by_enable:
        _lowered_by_enable[traced.name] = requests[-1]
    if any(node.op.startswith(bridge.FUSION_OPS) for each in functions for node in each.node_def):
        tracing.forbid_export_of(traced.graph, _OWN_OPS)
    if not any(map(cudnn_calls.are_in, functions)):
        return None
    return lambda: rewritten(cudnn_calls.without(library), None, announces=False)


def _rewrite_frozen(function: Any, graph_def: GraphDef) -> None:
    """Freezing starts from the float32 trace, not from the function that was made of it."""
    by_enable = _lowered_by_enable.get(tf.compat.as_str(function.name))
    requests = [options for _, options in _tagged(function.graph.name)] + ([by_enable] if by_enable else [])
    name, outputs = f"{bridge.readable(function.graph.name)}, frozen", [t.name for t in function.outputs]
    for options in requests:
        claims = options.claims and not options.mode.automatic
        options = dataclasses.replace(options, xla=False, claims=claims)
        rewritten, plan = rewrite_graph(graph_def, options, (), outputs, name)
        if rewritten is not graph_def:
            graph_def.CopyFrom(rewritten)
        if not options.quiet:
            history.announce(plan)
