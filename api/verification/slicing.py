"""Picks the part of a program that some targets depend on, and puts it in an order that holds few tensors."""

from __future__ import annotations

import collections
from typing import Container, Iterable, Iterator, NamedTuple, Tuple, Union

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from castwise.graph_rewrite.analysis import conditions
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor, producers
from castwise.graph_rewrite.graph.walk import reachable, skip

# A loop that is made of Enter, Switch and their like: its name, after those of the loops around it.
Frame = Tuple[bytes, ...]
Part = Union[Node, Tensor]


class Step(NamedTuple):
    """A node or a whole inner loop, and the tensors that nothing reads after it."""

    work: Node | Frame
    last_reads: list[Tensor]


def pivots(node: Node) -> list[Tensor]:
    """The control inputs that say whether the node's branch is taken."""
    found = (control.outputs[0] for control in node.controls if control.op == "Identity")
    return [tensor for tensor in found if skip(tensor, ("Identity",)).node.op in opinfo.SWITCHES]


class Dependencies:
    """What must be computed before a node or a tensor can be, through calls, branches and loops."""

    def __init__(self, program: Program, given: Container[Tensor] = ()) -> None:
        self._body, self._given = program.flow.body, given
        self.callers: dict[Body, list[Node]] = collections.defaultdict(list)
        for body in program.bodies:
            for call, callees in body.callees.items():
                for callee in callees.values():
                    self.callers[callee].append(call)
        self.arguments = {body: body.arguments() for body in program.bodies}
        self.results = {body: body.results() for body in program.bodies}

    def callees(self, node: Node) -> dict[str, Body]:
        return self._body[node].callees.get(node, {})

    def of(self, part: Part) -> Iterator[Part]:
        if isinstance(part, Tensor):
            yield from () if part in self._given else self._of_tensor(part)
            return
        yield from self.callers.get(self._body[part], ())
        yield from pivots(part)
        if part.op in functions.BRANCHES and self.callees(part):
            yield part.inputs[0]
        elif part.op in functions.LOOPS and self.callees(part):
            yield self.results[self.callees(part)[part.attr("cond").func.name]][0]
        elif not self.callees(part) and part.op != "IdentityN":
            yield from part.inputs

    def after(self, nodes: Iterable[Part]) -> set[Part]:
        """All that depends on these, if only through a branch's predicate."""
        dependents: dict[Part, list[Part]] = collections.defaultdict(list)
        parts: list[Part] = [*self._body, *(tensor for node in self._body for tensor in node.outputs)]
        for part in parts:
            for needed in self.of(part):
                dependents[needed].append(part)
        return set(reachable(nodes, dependents.__getitem__))

    def _of_tensor(self, tensor: Tensor) -> Iterator[Part]:
        node = tensor.node
        yield node
        if node.op == "_Arg":
            index = node.attr("index").i
            for call in self.callers.get(self._body[node], ()):
                yield (
                    call.outputs[index] if call.op in functions.LOOPS else functions.arguments_of(call)[index]
                )
        if node.op == "IdentityN" or (node.op in functions.LOOPS and self.callees(node)):
            yield node.inputs[tensor.port]
        for name, callee in self.callees(node).items():
            if functions.returns_from(node, name):
                yield self.results[callee][tensor.port]


class Slice:
    """The targets and all that they depend on. Of the `writes`, it takes those to variables that it reads."""

    def __init__(
        self,
        program: Program,
        targets: Iterable[Part],
        given: Container[Tensor] = (),
        writes: Iterable[Node] = (),
    ) -> None:
        self.dependencies = Dependencies(program, given)
        self.parts: set[Part] = set()
        self._steps: dict[Body, dict[Frame, list[Step]]] = {}
        origin, by_variable = program.flow.origin, collections.defaultdict(list)
        for write in writes:
            by_variable[origin(write.inputs[0])].append(write)

        def needs(part: Part) -> Iterator[Part]:
            yield from self.dependencies.of(part)
            if isinstance(part, Tensor) and part.slot.dtype == DT_RESOURCE:
                yield from by_variable.get(part, ())

        collections.deque(reachable(targets, needs, seen=self.parts), maxlen=0)

    def steps(self, body: Body) -> dict[Frame, list[Step]]:
        """For the body itself, under (), and for each loop in it."""
        if body not in self._steps:
            self._steps[body] = self._scheduled(body)
        return self._steps[body]

    def _scheduled(self, body: Body) -> dict[Frame, list[Step]]:
        graph = body.analysed
        # An Enter runs outside its loop and an Exit inside, whereas their results are the other way round.
        holds = conditions.frames(graph)
        runs = {node: holds[producers(node)[0]] if producers(node) else () for node in graph}
        members: dict[Frame, dict[Node | Frame, list[Node]]] = collections.defaultdict(dict)
        for node, frame in runs.items():
            members[frame][node] = [node]
            for depth in range(len(frame)):
                members[frame[:depth]].setdefault(frame[: depth + 1], []).append(node)
        returned, scheduled = set(self.dependencies.results[body]), {}
        for frame, works in members.items():
            steps = [Step(work, []) for work in _depth_first(works) if not self.parts.isdisjoint(works[work])]
            readers = ((node, step) for step in steps for node in works[step.work] if node in self.parts)
            last_reader = {tensor: step for node, step in readers for tensor in (*node.inputs, *pivots(node))}
            for tensor, step in last_reader.items():
                node = tensor.node
                is_own = (holds if node.op in opinfo.EXITS else runs)[node] == frame
                if is_own and tensor not in returned and node.op not in opinfo.BACK_EDGES:
                    step.last_reads.append(tensor)
            scheduled[frame] = steps
        return scheduled


def _depth_first(works: dict[Node | Frame, list[Node]]) -> Iterator[Node | Frame]:
    """Each after what it depends on. The latest input goes first, so that no mask is made early."""
    owner = {node: work for work, nodes in works.items() for node in nodes}
    place = {work: index for index, work in enumerate(works)}
    seen: set[Node | Frame] = set()
    stack: list[tuple[Node | Frame, bool]] = [(work, False) for work in works]
    while stack:
        work, is_ready = stack.pop()
        if is_ready:
            yield work
        elif work not in seen:
            seen.add(work)
            before = {owner[source] for node in works[work] for source in producers(node) if source in owner}
            stack += [
                (work, True),
                *((other, False) for other in sorted(before - seen, key=place.__getitem__)),
            ]
