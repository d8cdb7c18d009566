"""Takes each run of a session whose config names castwise through the run-time check."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Callable, Container, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base.tf import eager_ops, gpus, sessions
from castwise.base.tf.sessions import Run, Signature
from castwise.entry import session
from castwise.graph_rewrite import bridge, survey
from castwise.graph_rewrite.analysis.outline import Outline
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import graph_state, naming, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor, node_name
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.findings import Findings
from castwise.verification import calls, speed
from castwise.verification.calls import Call, Decided, InputError, Shapes
from castwise.verification.subgraph import Prefix, Subgraph
from castwise.verification.verifier import Verifier


def listen() -> None:
    if bridge.register_or_warn():
        sessions.wrap_runs(_around_for)


def _around_for(sess: Any, config: ConfigProto) -> _Session | None:
    entries = config.graph_options.rewrite_options.custom_optimizers
    return _Session(sess, config) if any(bridge.answers_to(entry.name) for entry in entries) else None


def check_only(sess: Any, batches: Sequence[Mapping[str, Any]], fetches: Sequence[str]) -> Verifier | None:
    """Checks the runs on these feeds, and makes none of them. None if there is nothing to check."""
    owner, signature = sess.castwise_around, Signature(tuple(batches[0]), tuple(fetches), ())
    checked = owner.checked(signature)
    for feeds in batches if checked else ():
        values = [np.asarray(feeds[name]) for name in signature.feeds]
        checked[0].check(
            _SessionRun(owner, checked[1], signature, values, functools.partial(sessions.run, sess))
        )
    return checked[0] if checked else None


class _Session:
    def __init__(self, sess: Any, config: ConfigProto) -> None:
        self.graph, self.config = sess.graph, ConfigProto()
        self.config.CopyFrom(config)
        self._session = weakref.ref(sess)
        self._graphs: dict[Signature, tuple[Verifier, Subgraph] | None] = {}

    def __call__(self, signature: Signature, values: Sequence[Any], run: Run) -> list[Any]:
        if signature not in self._graphs:
            self._graphs.setdefault(signature, self.checked(signature))
        checked = self._graphs[signature]
        if checked is None:
            return run(signature, values)
        verifier, subgraph = checked
        size = sum([np.size(values[index]) for index in subgraph.open_feeds])
        return list(verifier.call(_SessionRun(self, subgraph, signature, values, run), size))

    def settings(self) -> list[Options]:
        try:
            return session.entries_of(self.config)
        except (ValueError, TypeError, OSError):
            # The pass reports it.
            return []

    def checked(self, signature: Signature) -> tuple[Verifier, Subgraph] | None:
        # The eager runtime, which runs the checks, would take the GPUs that this session leaves alone.
        is_narrowed = "GPU" in self.config.device_count or self.config.gpu_options.visible_device_list
        if not any(map(survey.is_checked, self.settings())) or (is_narrowed and gpus.visible()):
            return None
        subgraph = Subgraph(self.graph, signature)
        return (Verifier([]), subgraph) if subgraph.has_matrix_ops() else None

    def fetch(self, signature: Signature, values: Sequence[Any]) -> list[Any]:
        """A run of the check's own."""
        return bridge.run_for(
            bridge.Caller(None, lambda plan: None), sessions.run, self._session(), signature, values
        )


class _SessionRun(Call):
    name = "session graph"

    def __init__(
        self, owner: _Session, subgraph: Subgraph, signature: Signature, values: Sequence[Any], run: Run
    ):
        self._owner, self._subgraph = owner, subgraph
        self._signature, self._values, self._run = signature, values, run
        # What has been taken from iterators, queues and Python functions, by the tensor's name.
        self._taken: dict[str, Any] = {}

    def shapes(self) -> Shapes:
        feeds, stand_ins = self._signature.feeds, self._subgraph.stand_ins
        return {
            name[:-2] if name.endswith(":0") else name: np.shape(self._values[index])
            for index in self._subgraph.open_feeds
            for name in (feeds[index], stand_ins[index])
        }

    def outline(self) -> Outline:
        return self._subgraph.outline()

    def decide(self, program: Program, findings: Findings) -> Iterator[Decided]:
        return ((options, *survey.decide(program, options, findings)) for options in self._owner.settings())

    def peek(self, program: Program) -> Shapes:
        tensors = [
            tensor for node in Prefix(program, self._signature.targets).sources for tensor in node.outputs
        ]
        names = list(map(_name, tensors))
        if names and not self._taken:
            try:
                self._taken = dict(zip(names, self._fetched(names)))
            except tf.errors.OpError as error:
                raise InputError(error) from None
        return {naming.as_written(tensor.name): np.shape(self._taken[_name(tensor)]) for tensor in tensors}

    def _fetched(self, names: Sequence[str]) -> list[Any]:
        feeds = (*self._signature.feeds, *self._taken)
        wanted = Signature(feeds, tuple(names), (), self._signature.connections)
        return self._owner.fetch(wanted, [*self._values, *self._arrays()]) if names else []

    def _arrays(self) -> list[np.ndarray]:
        return [
            np.asarray(value, object if isinstance(value, bytes) else None) for value in self._taken.values()
        ]

    def _fed(self) -> dict[str, Any]:
        return {**dict(zip(self._subgraph.stand_ins, self._values)), **dict(zip(self._taken, self._arrays()))}

    def supplied(self, program: Program) -> Container[Tensor]:
        return Prefix(program, self._signature.targets).tensors

    @contextlib.contextmanager
    def values(self, program: Program, needed: Container[object]) -> Iterator[dict[Tensor, Any]]:
        known = self._fed()
        names = {
            tensor: self._source_of(tensor)
            for tensor in Prefix(program, self._signature.targets).tensors
            if tensor in needed
        }
        unknown = sorted({name for name in names.values() if name and name not in known})
        # If that fails, as on a variable that has no value yet, so will the run.
        with contextlib.suppress(tf.errors.OpError):
            known.update(zip(unknown, self._fetched(unknown)))
        values = {}
        with contextlib.ExitStack() as stack:
            for tensor, name in ((tensor, name) for tensor, name in names.items() if name in known):
                is_variable = tensor.slot.dtype == tf.resource
                dtype = tensor.node.attr("dtype").type if is_variable else tensor.slot.dtype
                values[tensor] = tf.constant(known[name], tf.as_dtype(dtype))
                if is_variable:
                    values[tensor] = eager_ops.variable(values[tensor])
                    stack.callback(eager_ops.destroy, values[tensor])
            known.clear()
            yield values

    def _source_of(self, tensor: Tensor) -> str | None:
        """The tensor of the user's graph that has its value."""
        is_variable = tensor.node.op == "VarHandleOp"
        return sessions.plain_read(self._owner.graph, tensor.node.name) if is_variable else _name(tensor)

    @contextlib.contextmanager
    def rehearsal(self, program: Program, findings: Findings) -> Iterator[Callable[[], float] | None]:
        prefix, main = Prefix(program, self._signature.targets), program.roots[-1].analysed
        silenced = calls.to_silence(program, lambda node: node in prefix.nodes or _is_local(node))
        variables = {
            node.name: self._source_of(node.outputs[0]) for node in main if node.op in opinfo.VARIABLES
        }
        if silenced is None or None in variables.values():
            yield None
            return
        graph_def = GraphDef()
        graph_def.CopyFrom(self._subgraph.graph_def())
        for name, nodes in (
            ("", graph_def.node),
            *((f.signature.name, f.node_def) for f in graph_def.library.function),
        ):
            for node in (node for node in nodes if (name, node.name) in silenced):
                calls.silence(node)
        state = {
            name: (value,) for name, value in zip(variables, self._fetched([*map(str, variables.values())]))
        }
        writers, contents = graph_state.add_writers(graph_def, state)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        fed = {name: value for name, value in self._fed().items() if node_name(name) in main.by_name}
        fetches = tuple(name for name in self._signature.fetches if name not in fed)
        with contextlib.closing(tf.compat.v1.Session(graph=graph, config=self._owner.config)) as sess:
            run = functools.partial(
                bridge.run_for, bridge.Caller(findings, lambda plan: None), sessions.run, sess
            )
            run(Signature(tuple(contents), (), tuple(writers)), [*map(np.asarray, contents.values())])
            yield speed.timed(
                lambda: run(Signature(tuple(fed), fetches, self._signature.targets), [*fed.values()])
            )

    def run(self, findings: Findings | None) -> list[Any]:
        signature, taken, generation = self._signature, self._taken, findings.generation if findings else 0
        if not (taken or generation):
            return self._run(signature, self._values)
        fetches = tuple(name for name in signature.fetches if name not in taken)
        # A session keeps one prepared graph for each list of targets, even if they only repeat each other.
        targets = signature.targets + (*signature.targets, *map(node_name, fetches))[:1] * generation
        changed = Signature((*signature.feeds, *taken), fetches, targets, signature.connections)
        results = {**dict(zip(fetches, self._run(changed, [*self._values, *self._arrays()]))), **taken}
        return [results[name] for name in signature.fetches]


def _name(tensor: Tensor) -> str:
    return f"{tensor.node.name}:{tensor.port}"


def _is_local(node: Node) -> bool:
    """Whether its only state is in its session: a reference variable, or a loop's own."""
    return node.op.startswith(("TensorArray", "Stack")) or any(slot.is_ref for slot in node.slots)
