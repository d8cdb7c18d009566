"""What the check needs of one call of a function or a session."""

from __future__ import annotations

import abc
from typing import Any, Callable, Container, ContextManager, Dict, Iterable, Iterator, Sequence, Tuple

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite import survey
from castwise.graph_rewrite.analysis.outline import Outline
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.findings import Findings
from castwise.graph_rewrite.plan import Decision, Edit, Plan

from . import effects

Shapes = Dict[str, Tuple[int, ...]]
# A setting, and what it has decided. A decision's `function` is empty only for the outermost one.
Decided = Tuple[Options, Iterable[Decision], Iterable[Edit]]
_ASSERTIONS = ("Assert", "CheckNumerics", "CheckNumericsV2")


class InputError(Exception):
    """Holds the error that an iterator or a queue gave, which is the call's own."""


class Call(abc.ABC):
    """A call that has yet to run. Whatever it takes from an iterator or a queue for the check, `run` gets."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """For messages."""

    @abc.abstractmethod
    def shapes(self) -> Shapes:
        """Those of the arguments or feeds whose sizes the graph leaves open."""

    @abc.abstractmethod
    def outline(self) -> Outline | None:
        """The float32 program. None if this call cannot be checked."""

    @abc.abstractmethod
    def decide(self, program: Program, findings: Findings) -> Iterable[Decided]:
        """The innermost setting first."""

    @abc.abstractmethod
    def peek(self, program: Program) -> Shapes:
        """Takes the elements that the call will read first, and returns their shapes."""

    def supplied(self, program: Program) -> Container[Tensor]:
        """The tensors that `values` can give, beside the arguments."""
        return ()

    @abc.abstractmethod
    def values(self, program: Program, needed: Container[object]) -> ContextManager[dict[Tensor, Any]]:
        """The inputs of a run, as eager tensors."""

    def next_element(self, node: Node, iterator: Any) -> effects.Values | None:
        """What `peek` has taken from this iterator."""
        return None

    @abc.abstractmethod
    def rehearsal(self, program: Program, findings: Findings) -> ContextManager[Callable[[], float] | None]:
        """What times a copy of the call, with copies of its state. None if its effects rule that out."""

    def plans(self, findings: Findings | None) -> Sequence[Plan]:
        """Those that are made before the call, and not by Grappler."""
        return ()

    @abc.abstractmethod
    def run(self, findings: Findings | None) -> Any:
        """Runs it, by the plan that these findings give."""


def lowered_ops(program: Program, decided: Iterable[Decided]) -> dict[Node, survey.Lowering]:
    """A function that is called in several ways counts as lowered wherever it is in one of them."""
    found: dict[tuple[str, str], survey.Lowering | None] = {}
    for options, decisions, edits in decided:
        own: dict[tuple[str, str], survey.Lowering | None] = {}
        for decision, lowering in survey.lowerings(decisions, edits, options):
            own[decision.function, decision.name] = own.get((decision.function, decision.name)) or lowering
        # A setting that names no mode leaves the rest to the next one.
        found = {**{key: value for key, value in own.items() if value or options.claims}, **found}
    pairs = ((node, found.get((body.name, node.name))) for node, body in program.flow.body.items())
    return {node: lowering for node, lowering in pairs if lowering}


def with_effects(program: Program) -> Iterator[Node]:
    """The ops that would change something if they ran once more."""
    for node, body in program.flow.body.items():
        is_harmless = node.op in _ASSERTIONS or node.op in ("_Arg", "_Retval") or node in body.callees
        if not (is_harmless or node.op in opinfo.VARIABLES or effects.is_read_only(node)):
            yield node


def silence(node: NodeDef) -> None:
    """Turns an op whose results nothing reads into one that only waits for its inputs."""
    waits = dict.fromkeys(f"^{name.lstrip('^').partition(':')[0]}" for name in node.input)
    node.CopyFrom(NodeDef(name=node.name, op="NoOp", input=waits, device=node.device))


def to_silence(program: Program, is_private: Callable[[Node], bool]) -> set[tuple[str, str]] | None:
    """The function and name of each op that a rehearsal must not run. None if one of them is needed."""
    found = set()
    for node in with_effects(program):
        if not (effects.changes_variable(node) or effects.is_random(node) or is_private(node)):
            if any(tensor.uses for tensor in node.outputs) or node.op in functions.CALLS:
                return None
            found.add((program.flow.body[node].name, node.name))
    return found
