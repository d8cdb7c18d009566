"""Estimates the most memory that one run of a graph holds, from its shape hints and its tensors' lifetimes.

The domain is buffers, each live from its first writer to its last consumer. Lifetimes are found backward, and
buffers are handed out forward. `relu(x @ w)` needs one buffer beside `x` and `w`, since Relu works in place.
Each op is taken to run as soon as its inputs are there, as TensorFlow's executor has it. Kernels' scratch
space and the allocator's waste are not counted, nor what XLA would save.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Iterable, NamedTuple

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.analysis.shapes.inputs import Inputs, InputShapes
from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.graph.walk import dependencies, reachable

from . import buffers


def estimate(
    graph_def: GraphDef, outputs: Iterable[str] | None, batch_size: int, input_shapes: InputShapes = ()
) -> int:
    """The bytes that computing `outputs` holds at its peak, weights and inputs included.

    `batch_size` fills the unknown leading dimensions of the inputs that `input_shapes` does not name.
    Without `outputs`, every node runs.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
    program = Program(graph_def.library.function, Inputs(input_shapes, batch_size))
    main = program.analyse(Body(Graph(graph_def.node, program.signatures, (), outputs), program.signatures))
    usage: dict[Body, _Usage] = {}
    for body in program.bodies:
        usage[body] = _Run(body, usage, program.hints[body].trips).usage()
    return usage[main].peak


class _Usage(NamedTuple):
    peak: int
    # What it leaves in TensorLists, which outlives the call.
    stored: int
    # The bytes of each result; None for an argument that it hands back.
    results: list[int | None]


@dataclasses.dataclass(eq=False)
class _Buffer:
    size: int
    start: int
    end: int


class _Run:
    """Gives each tensor of a body its buffers."""

    def __init__(self, body: Body, usage: dict[Body, _Usage], trips: dict[Node, int]) -> None:
        self._trips = trips
        self._body = body
        self._usage = usage
        self._order = _needed(body)
        self._time = {node: time for time, node in enumerate(self._order)}
        self._never = len(self._order)
        self._bytes = buffers.tensor_bytes(self._order)
        self._buffers: list[_Buffer] = []
        self._held: dict[Tensor, list[_Buffer]] = {}
        self._stored = 0
        self._last_read: dict[Tensor, int] = {}
        for node in reversed(self._order):
            for tensor in node.outputs:
                self._last_read[tensor] = self._end(tensor)

    def usage(self) -> _Usage:
        for node in self._order:
            self._allocate(node)
        change = [0] * (self._never + 2)
        for buffer in self._buffers:
            change[buffer.start] += buffer.size
            change[buffer.end + 1] -= buffer.size
        results = [self._bytes[t] if self._held.get(t) else None for t in self._body.results()]
        return _Usage(max(itertools.accumulate(change)), self._stored, results)

    def _end(self, tensor: Tensor) -> int:
        end = self._never if tensor.node in self._body.graph.fetched else self._time[tensor.node]
        for user, _ in tensor.uses:
            if user.op == "_Retval":
                return self._never
            end = max(end, self._time.get(user, 0))
            if buffers.shares_input(user):
                end = max([end, *(self._last_read.get(alias, 0) for alias in user.outputs)])
        return end

    def _allocate(self, node: Node) -> None:
        now = self._time[node]
        if node.op in buffers.RESIDENT:
            self._new(buffers.resident_bytes(node), 0, self._never)
        elif node in self._body.callees:
            self._call(node)
        elif node.op in opinfo.ADDS_ITEM:
            self._store(node)
        elif buffers.shares_input(node):
            for tensor in node.outputs:
                self._hold(tensor, self._held.get(node.inputs[0], []))
        elif node.op not in buffers.SOURCES:
            for tensor in node.outputs:
                lists = self._lists(node.inputs) if _is_list(tensor) else []
                self._hold(tensor, [self._reusable(tensor) or self._new(self._bytes[tensor], now), *lists])

    def _call(self, node: Node) -> None:
        now, callees = self._time[node], self._body.callees[node]
        is_loop = node.op in functions.LOOPS
        candidates = [callees[node.attr("body").func.name]] if is_loop else callees.values()
        usage = max((self._usage[callee] for callee in candidates), key=lambda usage: usage.peak)
        stored = usage.stored * self._trips.get(node, 1)
        self._stored += stored
        lists = [self._new(stored, now), *self._lists(functions.arguments_of(node))]
        returned = usage.stored
        for tensor, size in zip(node.outputs, usage.results):
            if _is_list(tensor):
                self._hold(tensor, lists)
            elif size is not None:
                returned += size
                self._hold(tensor, [self._new(size, now)])
            elif is_loop:
                self._hold(tensor, self._held.get(node.inputs[tensor.port], []))
        self._new(max(usage.peak - returned, 0), now)

    def _store(self, node: Node) -> None:
        """A TensorList shares its items' buffers, so it keeps one for each iteration that writes to it."""
        item = node.inputs[opinfo.ADDS_ITEM[node.op]]
        kept = self._held.get(item, [])
        size = sum(buffer.size for buffer in kept) if kept else self._bytes[item] * _is_loop_state(item)
        size *= node.runs
        for buffer in kept:
            buffer.size = 0
        self._stored += size
        # A stack or an array is read through its handle, which says nothing about when.
        end = self._time[node] if _is_list(node.outputs[0]) else self._never
        self._hold(node.outputs[0], [self._new(size, self._time[node], end), *self._lists(node.inputs)])

    def _reusable(self, tensor: Tensor) -> _Buffer | None:
        """An elementwise op writes over an input that nothing reads after it."""
        node = tensor.node
        for source in node.inputs if node.op in opinfo.IN_PLACE else ():
            for buffer in self._held.get(source, ()):
                fits = buffer.size == self._bytes[tensor] and source.slot.dtype == tensor.slot.dtype
                if fits and buffer.end == self._time[node]:
                    return buffer
        return None

    def _lists(self, tensors: Iterable[Tensor]) -> list[_Buffer]:
        return list({b: None for tensor in tensors if _is_list(tensor) for b in self._held.get(tensor, ())})

    def _new(self, size: int, start: int, end: int | None = None) -> _Buffer:
        self._buffers.append(_Buffer(size, start, start if end is None else end))
        return self._buffers[-1]

    def _hold(self, tensor: Tensor, held: list[_Buffer]) -> None:
        self._held[tensor] = held
        for buffer in held:
            buffer.end = max(buffer.end, self._last_read[tensor])


def _is_list(tensor: Tensor) -> bool:
    return bool(tensor.slot.dtype == types_pb2.DT_VARIANT)


def _is_loop_state(tensor: Tensor) -> bool:
    """Whether a tensor that this body did not allocate is a new one in each iteration."""
    node = tensor.node
    while buffers.shares_input(node):
        node = node.inputs[0].node
    return node.op == "_Arg" and not any(
        user.op in ("Identity", "_Retval") for user, _ in node.outputs[0].uses
    )


def _needed(body: Body) -> list[Node]:
    """The nodes that run. A function also runs those with side effects, so all of its nodes count."""
    if body.caller:
        return body.graph.nodes
    needed = set(reachable(body.graph.fetched, dependencies))
    return [node for node in body.graph if node in needed]
