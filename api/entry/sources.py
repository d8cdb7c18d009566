"""Keeps the float32 source of each function that is rewritten as it is traced, to derive other forms of it.

The function itself is rewritten for the setting in force at that time. A call under another setting, with
findings of the run-time check, or without the GPU that was planned for, runs a variant under a new name,
since XLA caches by name. An export gets a form without cuDNN's calls, without what `enable` or `initialize`
has lowered, and planned for no check.

A function may hold castwise's own ops. A caller that XLA compiles or tf.data runs gets them expanded, and so
does an export. The analyses cannot see into them, so the pass of an outer setting gets a form that is derived
without them, as does a call in a cluster.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import weakref
from typing import Any, Callable, Dict, Iterable, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base import notices
from castwise.base.tf import definitions, eager_context, exporting, gpus, tapes, tracing
from castwise.base.tf.definitions import Traced
from castwise.entry import compiling, cudnn_proof, precedence
from castwise.entry.compiled_checks import Reporting, Run
from castwise.entry.requests import BY_ENABLE, Caller, Request
from castwise.graph_rewrite import bridge, history
from castwise.graph_rewrite.graph import functions, linking
from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.walk import reachable
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.findings import Findings
from castwise.graph_rewrite.pipeline import rewrite_function
from castwise.graph_rewrite.plan import Plan
from castwise.graph_rewrite.stages import checks
from castwise.ops import composites

Library = Dict[str, FunctionDef]
_MOST_VARIANTS = 8
# The attributes of the nodes that `xla.experimental.compile` or a TPU compiles.
_COMPILED_NODE = ("_xla_compile_id", "_tpu_replicate")


class _Purpose(NamedTuple):
    process: Options | None
    may_call_cudnn: bool
    is_export: bool = False
    announces: bool = True
    leaves_process: bool = False
    findings: Findings | None = None


class Planned(NamedTuple):
    """One pass over the function of this name."""

    name: str
    options: Options
    plan: Plan


class _Variant(NamedTuple):
    purpose: _Purpose
    # None if it is the same as the function itself.
    function: Run | None
    clusters: bool
    passes: list[Planned]


class _Derived(NamedTuple):
    clusters: bool
    passes: list[Planned]


_sources: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()


def adopt(traced: Traced, requests: list[Request], is_new: bool = True) -> None:
    """Takes each function that TensorFlow defines. One that may have run already is left as it is."""
    callees = [_sources[name] for name in traced.callee_names() if name in _sources] if _sources else []
    if not (requests or callees):
        return
    source = _sources[traced.name] = Source(traced, requests, callees)
    # It lasts as long as the trace.
    traced.graph.castwise_sources = [*getattr(traced.graph, "castwise_sources", ()), source]
    if is_new:
        source.rewrite_in_place(traced)
    exporting.on_graph_def(exporting.drop_stale_shapes)
    exporting.on_meta_graph(_export)


def of(name: str) -> Source | None:
    return _sources.get(name)


def requests_of(name: str) -> list[Request]:
    source = _sources.get(name)
    return source.requests if source else []


def is_lowered(name: str) -> bool:
    """Whether a mode has been applied to the function of this name."""
    source = _sources.get(name)
    return bool(source and source.has_mode)


class Source:
    def __init__(self, traced: Traced, requests: list[Request], callees: list[Source]) -> None:
        self.name, self.requests, self.callees = traced.name, requests, callees
        self.original, self.shapes = traced.definition, traced.argument_shapes()
        self._graph, self._must_compile = weakref.ref(traced.graph), traced.must_compile
        self._variants: collections.deque[_Variant] = collections.deque(maxlen=_MOST_VARIANTS)
        self._is_for_session = tracing.is_for_session()
        self._needs_stock_ops = (
            traced.must_compile or traced.is_for_dataset or _has_compiled_nodes(self.original)
        )
        # Whether a caller's pass reads it, or a caller needs stock ops. Its variants then have only those.
        self.is_wanted_in_stock_ops = False
        for callee in callees if requests or self._needs_stock_ops else ():
            callee.is_wanted_in_stock_ops = True
        # The rest describes the function as it is in the runtime, with all that it calls.
        self._definition = self.original
        self.has_mode = self.clusters = self._is_export = False
        self.calls_cudnn: bool = any(callee.calls_cudnn for callee in callees)
        self.holds_own_ops: bool = any(callee.holds_own_ops for callee in callees)
        # Whether some of those are in a part that the pass of `enable` has to read.
        self.hides_from_enable: bool = any(
            callee.hides_from_enable or (callee.holds_own_ops and callee.is_covered_by(Caller.FUNCTION))
            for callee in callees
        )
        # Whether XLA would drop its tests for an overflow.
        self.hides_checks: bool = any(callee.hides_checks for callee in callees)
        self.settings: list[Options | None] = []
        found = {id(planned): planned for callee in callees for planned in callee.passes_at_tracing}
        self.passes_at_tracing: list[Planned] = list(found.values())
        self._note_settings(None)

    def _note_settings(self, process: Options | None) -> None:
        """Lists the process's settings that it and its callees are rewritten for, if they follow any."""
        own = [process] * any(request.follows_process for request in self.requests)
        self.settings = []
        for setting in (*own, *(other for callee in self.callees for other in callee.settings)):
            self.settings += [setting] * (setting not in self.settings)

    def is_covered_by(self, *callers: Caller) -> bool:
        return any(request.covers_function and request.caller in callers for request in self.requests)

    def rewrite_in_place(self, traced: Traced) -> None:
        is_export = self._is_export = tracing.is_exporting()
        may_call_cudnn, is_remote = not (is_export or self._is_for_session), tracing.may_run_elsewhere()
        findings = Findings() if may_call_cudnn and not (is_remote or traced.is_for_dataset) else None
        purpose = _Purpose(precedence.process, may_call_cudnn, is_export, True, is_remote, findings)
        chosen = self._options(purpose, any(callee.clusters for callee in self.callees))
        self._note_settings(purpose.process)
        self.has_mode = any(options.precision_mode for options in chosen)
        self.clusters = self._clusters(chosen)
        replaces_callees = self.holds_own_ops and bool(chosen or self._needs_stock_ops)
        if not (chosen or replaces_callees):
            return
        current = _by_name(definitions.library_of(traced.graph))
        library: Library = dict(current)
        done: dict[Source, _Derived] = {}
        for callee in self.callees if replaces_callees and chosen else ():
            callee.derive(library, purpose._replace(announces=False), done, bool(self.requests))
        is_last_pass = self._is_last_pass(purpose, is_called=not tf.executing_eagerly())
        is_last_pass = is_last_pass and not (precedence.around() or tracing.in_xla())
        made, passes = self._rewritten(chosen, list(library.values()), purpose, is_last_pass)
        self.passes_at_tracing += passes
        self.hides_checks |= self._must_compile and _has_checks(self.passes_at_tracing)
        if replaces_callees:
            made = self._relinked({**library, **_by_name(made)}, current)
            self.holds_own_ops = self.hides_from_enable = False
        if made[0] is not self.original:
            self._definition = made[0]
            traced.replace(made[0], made[1:], linking.original_name)
            nodes = [node for function in made for node in function.node_def]
            self.calls_cudnn |= any(node.op == "XlaCustomCallV2" and REWRITTEN in node.attr for node in nodes)
            if is_last_pass and any(node.op.startswith(bridge.STAGE_OPS) for node in nodes):
                self.holds_own_ops, self.hides_from_enable = True, not self.is_covered_by(*Caller)

    def _relinked(self, library: Library, current: Library) -> list[FunctionDef]:
        """The function under its own name, followed by clones of the callees that have changed."""
        library = _expanded(library) if self._needs_stock_ops else library
        *clones, definition = linking.renamed_where_changed(self.name, library, current)
        definition.signature.name = self.name
        for key, value in self.original.attr.items():
            definition.attr[key].CopyFrom(value)
        return [definition, *clones]

    def _is_last_pass(self, purpose: _Purpose, is_called: bool = False) -> bool:
        """Whether it may get our own ops: it runs on our kernels, and no other pass has to read it."""
        # A session may be connected to another process.
        if (
            self._is_for_session
            or purpose.leaves_process
            or self._needs_stock_ops
            or self.is_wanted_in_stock_ops
        ):
            return False
        # `enable` has nothing to add to an outermost function, or to one of Keras's steps.
        return not purpose.process or self.is_covered_by(*([Caller.MODEL] if is_called else Caller))

    def run(
        self, findings: Findings | None, arguments: Sequence[Any], call: Run, announces: bool = False
    ) -> Any:
        """Makes an eager call. `call` runs the function itself."""
        variant = self._variant(findings, announces)
        run = variant.function if variant and variant.function else call
        if not (variant or self).clusters:
            return run(arguments)
        with eager_context.calls_configured(_clustered):
            return run(arguments)

    def passes(self, findings: Findings | None) -> list[Planned]:
        """Those that make what an eager call runs, callees first."""
        variant = self._variant(findings, False)
        return variant.passes if variant else self.passes_at_tracing

    def family(self) -> list[Source]:
        """It and all the sources that it calls."""
        return list(reachable([self], lambda source: source.callees))

    def in_float32(self) -> Library:
        """It and its callees as they were traced."""
        return {**self._current(), **{source.name: source.original for source in self.family()}}

    def copy(self, findings: Findings, edit: Callable[[FunctionDef], None]) -> Run | None:
        """What an eager call would run, with `edit` applied to each function. None if that is the same."""
        return self._derived(self._purpose(findings, False), edit).function

    def _current(self) -> Library:
        return _by_name([*definitions.library_of(self._graph()), self._definition])

    def _purpose(self, findings: Findings | None, announces: bool) -> _Purpose:
        has_gpu = cudnn_proof.is_trial or (bool(gpus.visible()) and "CPU" not in eager_context.device())
        return _Purpose(precedence.process, has_gpu, False, announces, tracing.may_run_elsewhere(), findings)

    def _is_changed_by(self, findings: Findings | None) -> bool:
        if findings and (
            findings.generation or (self.passes_at_tracing and (findings.kept or findings.slower))
        ):
            return True
        for _, options, plan in self.passes_at_tracing:
            has_sizes = findings and findings.shapes and plan.assumed_shapes
            if (
                options.mode.automatic
                and options.verifies
                and (has_sizes or bool(findings) != bool(options.findings))
            ):
                return True
        return False

    def _variant(self, findings: Findings | None, announces: bool) -> _Variant | None:
        """What an eager call is to run, unless that is the function itself."""
        process = precedence.process
        is_stale = self.settings not in ([], [process]) or self._is_changed_by(findings)
        is_hidden = bool(process and self.hides_from_enable) or self.hides_checks
        is_remote = self.holds_own_ops and tracing.may_run_elsewhere()
        if not (is_stale or is_hidden or is_remote or self.calls_cudnn):
            return None
        purpose = self._purpose(findings, is_stale and announces)
        if self.calls_cudnn and not purpose.may_call_cudnn:
            notices.warn_once(
                "a function that was planned for a GPU is called without one, so its attention is unfused"
            )
        elif not (is_stale or is_hidden or is_remote):
            return None
        for variant in tuple(self._variants):
            if variant.purpose == purpose:
                return variant
        generation = findings.generation if findings else 0
        variant = self._derived(purpose, functools.partial(self._renew, generation) if generation else None)
        self._variants.append(variant)
        return variant

    def _derived(self, purpose: _Purpose, edit: Callable[[FunctionDef], None] | None) -> _Variant:
        current = self._current()
        library = dict(current)
        done: dict[Source, _Derived] = {}
        self.derive(library, purpose, done)
        if edit:
            library = copy.deepcopy(library)
            for function in library.values():
                edit(function)
        passes = [planned for derived in done.values() for planned in derived.passes]
        reporting = Reporting(library, self.name) if _has_checks(passes) else None
        new = linking.renamed_where_changed(self.name, library, current)
        run: Run | None = definitions.Installed(new) if new else None
        return _Variant(
            purpose, reporting.around(run) if reporting and run else run, done[self].clusters, passes
        )

    def _renew(self, generation: int, function: FunctionDef) -> None:
        """Has Grappler take it for a new function. Its random ops start over, so they get other seeds."""
        if function.signature.name == self.name and not self._must_compile:
            function.attr["_castwise_generation"].i = generation
        for node in function.node_def:
            if "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i):
                node.attr["seed2"].i ^= generation << 40

    def derive(
        self,
        library: Library,
        purpose: _Purpose,
        done: dict[Source, _Derived],
        is_covered: bool | None = None,
    ) -> None:
        """Puts it and its callees into `library` anew. `done` notes what became of each.

        If it `is_covered`, a caller has a setting or a scope of its own, which wins over `enable`. That is
        None for the outermost function.
        """
        if self in done or self.name not in library:
            return
        for callee in self.callees:
            callee.derive(library, purpose, done, bool(is_covered or self.requests))
        calls_clusters = any(done[callee].clusters for callee in self.callees if callee in done)
        chosen = self._options(purpose, calls_clusters, bool(is_covered))
        is_last_pass = self._is_last_pass(purpose, is_called=is_covered is not None)
        made, passes = self._rewritten(chosen, list(library.values()), purpose, is_last_pass)
        library.update(_by_name(made))
        done[self] = _Derived(self._clusters(chosen), passes)

    def differs_in_export(self, is_saved_model: bool) -> bool:
        is_local = any(request.follows_process or request.caller is Caller.MODEL for request in self.requests)
        is_local |= self._is_changed_by(None)
        return self.calls_cudnn or (is_saved_model and is_local and self.has_mode and not self._is_export)

    def _options(self, purpose: _Purpose, calls_clusters: bool, is_covered: bool = False) -> list[Options]:
        wanted = (request for request in self.requests if not (is_covered and request == BY_ENABLE))
        found = (request.options(purpose.process, purpose.is_export) for request in wanted)
        chosen = [options for options in found if options]
        # Only the outermost function's config counts, so a caller's own ops may be clustered too.
        if calls_clusters and not self._must_compile and not any(options.xla for options in chosen):
            chosen.append(Options(None, xla=True, quiet=True))
        return chosen

    def _clusters(self, chosen: list[Options]) -> bool:
        return not self._must_compile and any(options.xla for options in chosen)

    def _rewritten(
        self, chosen: list[Options], library: list[FunctionDef], purpose: _Purpose, is_last_pass: bool
    ) -> tuple[list[FunctionDef], list[Planned]]:
        """The function followed by the new ones that it calls, and the passes that made them."""
        definition, name, taped = self.original, bridge.readable(self.name), tapes.of(self.name)
        own_ops = bridge.own_ops(node for function in (definition, *library) for node in function.node_def)
        cudnn_works = cudnn_proof.works if purpose.may_call_cudnn else None
        clones: list[FunctionDef] = []
        passes = []
        for index, given in enumerate(chosen):
            options = dataclasses.replace(given, findings=purpose.findings)
            is_followed = any(later.precision_mode or later.xla for later in chosen[index + 1 :])
            allowed = own_ops if is_last_pass and not is_followed else None
            definition, new, plan = rewrite_function(
                definition, library + clones, self.shapes, options, name, allowed, cudnn_works, taped
            )
            if purpose.announces and not options.quiet:
                history.announce(plan)
            clones += new
            passes += [Planned(self.name, options, plan)] * (not options.quiet)
        return [definition, *clones], passes


def _by_name(functions: Iterable[FunctionDef]) -> Library:
    return {function.signature.name: function for function in functions}


def _has_checks(passes: list[Planned]) -> bool:
    return any(edit.stage == checks.STAGE.name for planned in passes for edit in planned.plan.edits)


def _expanded(library: Library) -> Library:
    copied = FunctionDefLibrary(function=library.values())
    composites.expand(copied)
    return _by_name(copied.function)


def _has_compiled_nodes(function: FunctionDef) -> bool:
    return any(key in node.attr for node in function.node_def for key in _COMPILED_NODE)


@functools.lru_cache(maxsize=8)
def _clustered(serialized: bytes) -> bytes:
    config = ConfigProto.FromString(serialized)
    compiling.settle(Options(None, xla=True), config)
    return bytes(config.SerializeToString(deterministic=True))


def _export(graph_def: GraphDef, is_saved_model: bool) -> bool:
    library = _by_name(graph_def.library.function)
    sources = [source for source in map(_sources.get, library) if source]
    stale = {source for source in sources if source.differs_in_export(is_saved_model)}
    if not stale:
        return False
    purpose = _Purpose(precedence.process, False, is_saved_model, announces=False, leaves_process=True)
    done: dict[Source, _Derived] = {}
    for source in (source for source in sources if stale.intersection((source, *source.callees))):
        source.derive(library, purpose, done)
    originals = [function for name, function in library.items() if linking.original_name(name) == name]
    nodes = [*graph_def.node, *(node for function in originals for node in function.node_def)]
    kept = _by_name([*originals, *functions.reachable(nodes, library)])
    derived = FunctionDefLibrary(function=kept.values())
    del graph_def.library.function[:]
    graph_def.library.MergeFrom(derived)
    composites.expand(graph_def.library)
    return True
