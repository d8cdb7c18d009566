"""Makes a run fail at the first lowered op that gives inf or NaN for finite inputs.

float16 ops are tested unless the run-time check is off, and under `check_finite` those of either type. Only
the forward pass is tested, since gradients overflow by design. The tests are stock ops, so they hold in saved
models too. They run beside the computation: only effects, results and control flow wait for them.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
from typing import FrozenSet, Iterator, Sequence

from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import functions, naming, opinfo, precision, walk
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.precision import FLOAT16, FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor, producers
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

_REASON = "its result is tested for an overflow"
_MESSAGE = re.compile(r"castwise: (\S+) \(\w+\) gives inf or NaN")
# They turn an infinite input into a finite result, so the op before them is the one to test.
_BOUNDED = opinfo.op_set("Tanh Sigmoid Softsign Erf Erfc")

_Tests = FrozenSet[str]


@dataclasses.dataclass
class Check(Patch):
    """The op's result gets a test, which fails with `message`."""

    # The tensors that its operands are made from, before any cast.
    sources: tuple[str, ...]
    # The type that its result is yet to be rounded to, if it is emulated.
    rounded_to: str
    message: str


def culprit(message: str) -> str | None:
    """The op that a test's error names, as it was written. None for any other error."""
    match = _MESSAGE.search(message)
    return match.group(1) if match else None


def decide(body: Body, context: Context) -> Iterator[Check]:
    options = context.options
    lowered = {decision.name: decision for decision in context.decisions(body) if decision.lowered}
    tested = {
        name: decision
        for name, decision in lowered.items()
        if options.check_finite or (options.verifies and decision.dtype == FLOAT16)
    }
    if not tested:
        return
    selectors, present = naming.Selectors(body.analysed.by_name), body.graph.by_name

    def made_from(tensor: Tensor) -> list[Tensor] | None:
        """Looks through what is fused away, and through ops that only move values for a consumer's sake."""
        node = tensor.node
        if node.name not in present:
            return [source for source in node.inputs if source.slot.dtype in precision.NAME]
        return node.data() if node.name in lowered and node.op in opinfo.EXACT else None

    def is_frozen(tensor: Tensor) -> bool:
        origin = context.program.flow.origin(tensor)
        return origin.node.op == "Const" and context.program.roles.is_weights(origin)

    for node in body.analysed:
        decision = tested.get(node.name)
        if not (decision and node.name in present and node.results()) or node in context.program.backward.ops:
            continue
        if node.op in opinfo.EXACT or node.op in _BOUNDED or naming.differentiated(node.name):
            continue
        rule = json.dumps({"nodes": {selectors.of(node.name): FLOAT32}})
        message = (
            f"castwise: {naming.as_written(node.name)} ({node.op}) gives inf or NaN in {decision.dtype}, "
            f"though its inputs are finite. Keep it in float32 with policy={rule} "
        )
        before = walk.reachable(node.data(), lambda tensor: made_from(tensor) or ())
        sources = tuple(t.name for t in before if made_from(t) is None and not is_frozen(t))
        rounded_to = decision.dtype if decision.emulated and not decision.results else ""
        yield Check(node.name, _REASON, sources, rounded_to, message)


class _Writer:
    def __init__(self, graph: Graph, checks: Sequence[Check]) -> None:
        self._graph, self._build = graph, Builder(graph)
        self._checks = {graph.by_name[check.name]: check for check in checks}
        self._finite: dict[tuple[str, str], str] = {}
        # For each node, the latest tests of it and its ancestors that nothing has waited for.
        self._pending: dict[Node, _Tests] = {}
        # For each test, a bit of its own and the bits of all that it waits for.
        self._bit: dict[str, int] = {}
        self._earlier: dict[str, int] = {}

    def nodes(self) -> list[NodeDef]:
        for node in self._graph:
            self._build.at(node, f"{node.name}/castwise_check/")
            tests = self._latest([self._pending[producer] for producer in producers(node)])
            if node in self._checks:
                tests = frozenset([self._test(node, tests)])
            elif tests and (node in self._graph.fetched or _is_irrevocable(node)):
                self._wait(node, tests)
                tests = frozenset()
            self._pending[node] = tests
        return self._build.nodes()

    def _latest(self, sets: list[_Tests]) -> _Tests:
        tests: _Tests = frozenset().union(*sets)
        covered = 0
        for test in tests if len(tests) > 1 else ():
            covered |= self._earlier[test]
        return frozenset(test for test in tests if not self._bit[test] & covered) if covered else tests

    def _test(self, node: Node, earlier: _Tests) -> str:
        """It waits for the earlier tests, so that the first op to overflow is the one to be named."""
        build, check, name = self._build, self._checks[node], node.name
        if node in self._graph.fetched:
            name = build.fresh("result")
            build.rename(node.name, name)
            build.at(node, f"{node.name}/castwise_check/", frame=name)
        fails = build.op("LogicalNot", self._is_finite(name, check.rounded_to))
        for source in check.sources:
            fails = build.op("LogicalAnd", fails, self._is_finite(source))
        # Assert would print the rule's quotes with backslashes.
        flag = build.op("Select", fails, math.nan, 0.0)
        test = build.op("CheckNumerics", flag, after=sorted(earlier), message=check.message)
        if name != node.name:
            build.op("Identity", name, name=node.name, after=[test])
        self._bit[test], self._earlier[test] = 1 << len(self._bit), 0
        for other in earlier:
            self._earlier[test] |= self._bit[other] | self._earlier[other]
        return test

    def _is_finite(self, tensor: str, rounded_to: str = "") -> str:
        if (tensor, rounded_to) not in self._finite:
            build = self._build
            values = build.op("Cast", tensor, DstT=precision.ENUM[rounded_to]) if rounded_to else tensor
            # Not every release has the kernel for bfloat16.
            if build.dtype(values) == types_pb2.DT_BFLOAT16:
                values = build.op("Cast", values, DstT=types_pb2.DT_FLOAT)
            # Others share the test, so its constants must depend on nothing but the tensor.
            finite = build.op("IsFinite", values)
            flat = build.op("Reshape", finite, build.constant((-1,), types_pb2.DT_INT32, frame=finite))
            first_axis = build.constant(0, types_pb2.DT_INT32, frame=finite)
            self._finite[tensor, rounded_to] = build.op("All", flat, first_axis)
        return self._finite[tensor, rounded_to]

    def _wait(self, node: Node, tests: _Tests) -> None:
        build = self._build
        if node.op not in opinfo.MERGES and node.op != "_Retval":
            build.edit(node.name).input.extend(f"^{test}" for test in sorted(tests))
            return
        # A Merge has an input from each branch, and a function's result can have no control inputs.
        for index, tensor in enumerate(node.inputs):
            own = self._pending.get(tensor.node)
            if own:
                build.rewire(node.name, index, build.op("Identity", tensor, after=sorted(own)))


def _is_irrevocable(node: Node) -> bool:
    """Whether it has an effect, or hands a value to another part of the program."""
    if node.op in opinfo.CONTROL_FLOW or node.op in functions.CALLS or node.op == "_Retval":
        return True
    is_harmless = node.op in opinfo.VARIABLE_READS or node.op in opinfo.ALLOW or opinfo.info(node.op).random
    is_stateful = node.definition is None or node.definition.is_stateful
    return (is_stateful and not is_harmless) or any(slot.is_ref for slot in node.slots)


def _apply(graph: Graph, checks: Sequence[Check]) -> list[NodeDef]:
    return _Writer(graph, checks).nodes()


STAGE = Stage("checks", Reach.LOWERED, each_body(decide), _apply)
