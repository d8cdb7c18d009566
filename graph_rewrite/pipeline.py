"""The pass from top to bottom: view, decide, write, record. Every entry point ends up here.

It guarantees that feeds, fetches, variables, updates and function signatures keep their types, that
its input is not modified, and that a second pass over its output changes nothing.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import TF1, Shape

from . import history
from .analysis import statistics
from .analysis.inputs import Inputs
from .analysis.program import Body, Program
from .devices.device import Machine
from .draft import Draft
from .graph import functions
from .graph.precision import FLOAT16
from .options.checked import Options
from .plan import Edit, Plan
from .policy import Matcher
from .stages import fusion
from .stages.memory import decide as memory
from .stages.precision.apply.writer import Writer
from .stages.precision.decide import record
from .stages.precision.decide.choice import Choices
from .stages.precision.decide.planner import Planner
from .stages.products import decide as products

_CLONE = "_castwise_"


class Rewritten(NamedTuple):
    graph_def: GraphDef
    plan: Plan


class RewrittenFunction(NamedTuple):
    function: FunctionDef
    # New functions that it calls, callees first.
    library: list[FunctionDef]
    plan: Plan


class _Outcome(NamedTuple):
    # None if nothing changed.
    nodes: list[NodeDef] | None
    library: list[FunctionDef]
    plan: Plan


def _never() -> bool:
    return False


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """The view is many linked objects and no garbage; scanning it again and again is wasted time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def rewrite_graph(
    graph_def: GraphDef,
    options: Options,
    feeds: Iterable[str] = (),
    fetches: Iterable[str] | None = None,
    name: str = "graph",
    machine: Machine | None = None,
    may_use_own_ops: Callable[[], bool] = _never,
    is_only_graph: bool = False,
) -> Rewritten:
    """Returns `graph_def` itself if nothing changes. By default the result has only stock ops.

    If the options are for this graph alone, `input_shapes` that do not fit it are an error.
    """
    program = Program(graph_def.library.function, Inputs(options.input_shapes))
    program.add_graph(graph_def.node, feeds, fetches)
    if is_only_graph and program.inputs.mistakes():
        raise ValueError(program.inputs.mistakes()[0])
    nodes, library, plan = _run(program, options, name, machine or Machine(options.target), may_use_own_ops)
    if nodes is None:
        return Rewritten(graph_def, plan)
    rewritten = GraphDef(node=nodes, library=graph_def.library, versions=graph_def.versions)
    rewritten.library.function.extend(library)
    return Rewritten(rewritten, plan)


@_without_cycle_collection()
def rewrite_function(
    function: FunctionDef,
    library: Iterable[FunctionDef],
    shapes: Sequence[Shape],
    options: Options,
    name: str,
    may_use_own_ops: Callable[[], bool] = _never,
) -> RewrittenFunction:
    """Returns `function` itself if nothing changes. `shapes` are those of its arguments."""
    machine = Machine(options.target)
    program = Program(library, Inputs(options.input_shapes), keep_alternatives=machine.device().kind == "GPU")
    program.add_function(function, shapes)
    nodes, clones, plan = _run(program, options, name, machine, may_use_own_ops)
    if nodes is not None:
        function = functions.from_nodes(nodes, function, program.signatures)
    return RewrittenFunction(function, clones, plan)


def _run(
    program: Program, options: Options, name: str, machine: Machine, may_use_own_ops: Callable[[], bool]
) -> _Outcome:
    matcher = Matcher(options.policy)
    fuses = options.mode.automatic and not TF1 and may_use_own_ops()
    planned = {body: Planner(body, options, machine, matcher).decide(fuses) for body in program.bodies}
    if any(choice.dtype == FLOAT16 for choices in planned.values() for choice in choices.of.values()):
        for body, choices in planned.items():
            choices.guarded.update(statistics.moving_averages(body))

    output = _Output(program, options, machine, may_use_own_ops)
    if any(choices.change_numbers for choices in planned.values()):
        for body, choices in planned.items():
            output.write(body, choices)

    decisions = tuple(record.decisions(planned, program.runs()))
    edits = (*record.edits(planned), *output.edits)
    why_unchanged = "" if output.nodes else record.why_unchanged(decisions)
    assumed = tuple(program.inputs.assumed.items())
    plan = Plan(
        name,
        options.precision_mode,
        machine.description(),
        decisions,
        edits,
        output.casts,
        why_unchanged,
        assumed,
    )
    history.announce(plan, matcher.unused, program.inputs.mistakes())
    return _Outcome(output.nodes, output.library, plan)


class _Output:
    """The main body's new nodes, and a clone of each function that changes.

    The originals stay: tf.data or another graph may call them, and XLA caches by function name.
    """

    def __init__(
        self, program: Program, options: Options, machine: Machine, may_use_own_ops: Callable[[], bool]
    ) -> None:
        self.nodes: list[NodeDef] | None = None
        self.library: list[FunctionDef] = []
        self.edits: list[Edit] = []
        self.casts = 0
        self._program = program
        self._options = options
        self._machine = machine
        self._may_use_own_ops = may_use_own_ops
        self._clones: dict[Body, str] = {}

    def write(self, body: Body, choices: Choices) -> None:
        calls_clone = any(c in self._clones for callees in body.callees.values() for c in callees.values())
        if body.caller and not (choices.change_numbers or choices.settled or choices.guarded or calls_clone):
            return
        may_use_own_ops = _never if body.compiled else self._may_use_own_ops
        # Only in 1.15 are casts slow enough to be worth a rounding op of our own.
        nodes, casts = Writer(body, choices, self._clones, fused_rounding=TF1 and may_use_own_ops()).write()
        draft = Draft(nodes, body, self._program, self._options, self._machine, may_use_own_ops)
        products.apply(draft)
        memory.apply(draft)
        fusion.apply(draft)
        self.casts += casts
        self.edits += draft.edits
        if body.caller and body.function:
            self._add_clone(body, functions.from_nodes(draft.nodes, body.function, self._program.signatures))
        else:
            self.nodes = draft.nodes

    def _add_clone(self, body: Body, clone: FunctionDef) -> None:
        name = self._clones[body] = _named_by_content(clone).signature.name
        if name not in self._program.library:
            self._program.library[name] = clone
            self._program.signatures[name] = clone.signature
            self.library.append(clone)


def _named_by_content(clone: FunctionDef) -> FunctionDef:
    # Grappler would swap a function with these attributes for another float32 implementation.
    for key in ("api_implements", "api_preferred_device", "forward_function_name", "backward_function_name"):
        if key in clone.attr:
            del clone.attr[key]
    digest = hashlib.sha256(clone.SerializeToString(deterministic=True)).hexdigest()
    clone.signature.name += _CLONE + digest[:8]
    return clone


def original_name(clone_name: str) -> str:
    return clone_name.rpartition(_CLONE)[0]
