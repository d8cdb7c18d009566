"""Takes each eager call of a traced function through the run-time check, to the form that it is to run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from typing import Any, Callable, Container, Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from castwise.base.tf import definitions, eager_context, eager_ops, tapes, tracing
from castwise.base.tf.definitions import Traced
from castwise.entry import precedence, session, sources
from castwise.entry.sources import Run, Source
from castwise.graph_rewrite import bridge, history, pipeline, survey
from castwise.graph_rewrite.analysis.outline import Outline
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import linking, opinfo, sizes
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.findings import Findings
from castwise.graph_rewrite.plan import Plan
from castwise.verification import calls, effects, speed
from castwise.verification.calls import Call, Decided, Shapes
from castwise.verification.peeking import Peek
from castwise.verification.verifier import Verifier

_functions: weakref.WeakValueDictionary[str, _Function] = weakref.WeakValueDictionary()
_rehearsals = itertools.count(1)


def watch(traced: Traced) -> None:
    traced.wrap_calls(_call, innermost=True)


def _call(function: Any, arguments: Sequence[Any], call: Run) -> Any:
    if not tf.executing_eagerly():
        return call(arguments)
    name = definitions.name_of(function)
    known = _functions.get(name)
    if known is None:
        source = sources.of(name)
        traced = Traced.of(function) if source or precedence.process else None
        if traced is None:
            return call(arguments)
        known = _functions[name] = _Function(traced, source or Source(traced, [], []))
        # It lasts as long as the trace.
        traced.graph.castwise_functions = [*getattr(traced.graph, "castwise_functions", ()), known]
    return known.call(arguments, call)


class _Function:
    def __init__(self, traced: Traced, source: Source) -> None:
        self.source, self.meets_grappler = source, not traced.must_compile
        self._graph = weakref.ref(traced.graph)
        self._is_backward = tapes.is_backward(traced.graph)
        forward = tapes.forward_graph(traced.graph)
        self._forward = weakref.ref(forward) if forward else lambda: None
        self.open_arguments = [
            index
            for index, (tensor, shape) in enumerate(zip(traced.graph.inputs, source.shapes))
            if tensor.dtype not in (tf.resource, tf.variant) and (shape is None or min(shape, default=0) < 0)
        ]
        self._verifiers: list[tuple[Options | None, Verifier | None]] = []
        self.argument_names = [argument.name for argument in traced.definition.signature.input_arg]

    def call(self, arguments: Sequence[Any], call: Run) -> Any:
        if self._is_backward:
            # It is planned together with its forward function, whose data has been checked.
            findings = getattr(self._forward(), "castwise_findings", None)
            caller = bridge.Caller(findings, history.announce)
            return bridge.run_for(caller, self.source.run, findings, arguments, call, True)
        verifier = self._verifier(precedence.process)
        if verifier is None:
            return self.source.run(None, arguments, call, True)
        size = sum([sizes.product(eager_ops.shape_of(arguments[index])) for index in self.open_arguments])
        checked = _FunctionCall(self, arguments, call)
        try:
            return verifier.call(checked, size)
        finally:
            checked.close()
            graph: Any = self._graph()
            graph.castwise_findings = verifier.findings

    def _verifier(self, process: Options | None) -> Verifier | None:
        for setting, verifier in self._verifiers:
            if setting is process or setting == process:
                return verifier
        requests = (request for source in self.source.family() for request in source.requests)
        settings = filter(None, (process, *(request.options(process, False) for request in requests)))
        functions = self.source.in_float32().values() if any(map(survey.is_checked, settings)) else ()
        is_checked = any(node.op in opinfo.ALLOW for function in functions for node in function.node_def)
        shown = [planned.plan for planned in self.source.passes_at_tracing]
        self._verifiers.append((process, Verifier(shown) if is_checked else None))
        return self._verifier(process)


class _FunctionCall(Call):
    def __init__(self, function: _Function, arguments: Sequence[Any], call: Run) -> None:
        self._function, self._source = function, function.source
        self._arguments, self._call = arguments, call
        self._peek: Peek | None = None

    def close(self) -> None:
        if self._peek:
            self._peek.close()

    @property
    def name(self) -> str:
        return bridge.readable(self._source.name)

    def shapes(self) -> Shapes:
        names = self._function.argument_names
        return {
            names[index]: eager_ops.shape_of(self._arguments[index])
            for index in self._function.open_arguments
        }

    def outline(self) -> Outline | None:
        if tracing.may_run_elsewhere():
            return None
        name, library = self._source.name, self._source.in_float32()
        signatures = {name: function.signature for name, function in library.items()}
        main = pipeline.body_of(library[name], signatures, self._source.shapes)
        return Outline(main, library.values(), tapes.of(name))

    def decide(self, program: Program, findings: Findings) -> Iterator[Decided]:
        for name, options, plan in self._source.passes(findings):
            own = "" if name == self._source.name else name
            decisions = [
                op._replace(function=linking.original_name(op.function) or own) for op in plan.decisions
            ]
            yield options, decisions, plan.edits
        for options in session.entries_of(eager_context.config()) if self._function.meets_grappler else ():
            yield (options, *survey.decide(program, options, findings))

    def plans(self, findings: Findings | None) -> Sequence[Plan]:
        return [planned.plan for planned in self._source.passes(findings)]

    def peek(self, program: Program) -> Shapes:
        self._peek = self._peek or Peek(program, self._given(program))
        return self._peek.take()

    def next_element(self, node: Node, iterator: Any) -> effects.Values | None:
        return self._peek.element_of(iterator) if self._peek else None

    def values(self, program: Program, needed: Container[object]) -> contextlib.nullcontext:
        return contextlib.nullcontext(self._given(program))

    def _given(self, program: Program) -> dict[Tensor, Any]:
        return dict(zip(program.roots[-1].arguments(), self._arguments))

    @contextlib.contextmanager
    def rehearsal(self, program: Program, findings: Findings) -> Iterator[Callable[[], float] | None]:
        given, written, peek = self._given(program), effects.written_variables(program), self._peek
        assert peek
        silenced = calls.to_silence(program, lambda node: peek.has_read(node, program))
        if silenced is None or not written.keys() <= given.keys():
            yield None
            return
        function = self._source.copy(findings, functools.partial(self._detach, silenced)) or self._call
        caller = bridge.Caller(findings, lambda plan: None)
        with contextlib.ExitStack() as stack:
            for handle, dtype in written.items():
                with tf.device(given[handle].device):
                    value = eager_ops.call("ReadVariableOp", given[handle], dtype=dtype)
                    given[handle] = eager_ops.variable(value)
                stack.callback(eager_ops.destroy, given[handle])

            def seconds() -> float:
                with peek.replaying(given.values()) as arguments:
                    return speed.timed(lambda: bridge.run_for(caller, function, arguments))()

            yield seconds

    def _detach(self, silenced: set[tuple[str, str]], function: FunctionDef) -> None:
        """A function of another name has kernels of its own, and so other generators of random numbers."""
        name = linking.original_name(function.signature.name)
        if name == self._source.name and self._function.meets_grappler:
            function.attr["_castwise_rehearsal"].i = next(_rehearsals)
        for node in function.node_def:
            if ("" if name == self._source.name else name, node.name) in silenced:
                calls.silence(node)

    def run(self, findings: Findings | None) -> Any:
        arguments = self._peek.handing_back(self._arguments) if self._peek else self._arguments
        return self._source.run(findings, arguments, self._call)
