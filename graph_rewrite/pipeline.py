"""The pass from top to bottom: view, decide, write, record. Every entry point ends up here.

It guarantees that feeds, fetches, variables, updates and function signatures keep their types, that
its input is not modified, and that a second pass over its output changes nothing.
"""

from __future__ import annotations

import hashlib
from typing import Iterable, NamedTuple, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from . import functions, history, record, statistics
from .choice import Choices
from .device import Machine
from .options import Options
from .plan import Plan
from .planner import Planner
from .policy import Matcher
from .precision import FLOAT16
from .program import Body, Program
from .tf_internals import Shape
from .writer import Writer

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


def rewrite_graph(
    graph_def: GraphDef,
    options: Options,
    feeds: Iterable[str] = (),
    fetches: Iterable[str] | None = None,
    name: str = "graph",
    machine: Machine | None = None,
    fused_rounding: bool = False,
) -> Rewritten:
    """Returns `graph_def` itself if nothing changes. `fused_rounding` permits our own rounding op."""
    program = Program(graph_def.library.function)
    program.add_graph(graph_def.node, feeds, fetches)
    nodes, library, plan = _run(program, options, name, machine or Machine(options.target), fused_rounding)
    if nodes is None:
        return Rewritten(graph_def, plan)
    rewritten = GraphDef(node=nodes, library=graph_def.library, versions=graph_def.versions)
    rewritten.library.function.extend(library)
    return Rewritten(rewritten, plan)


def rewrite_function(
    function: FunctionDef, library: Iterable[FunctionDef], shapes: Sequence[Shape], options: Options, name: str
) -> RewrittenFunction:
    """Returns `function` itself if nothing changes. `shapes` are those of its arguments."""
    machine = Machine(options.target)
    program = Program(library, keep_alternatives=machine.device().kind == "GPU")
    program.add_function(function, shapes)
    nodes, clones, plan = _run(program, options, name, machine, fused_rounding=False)
    if nodes is not None:
        function = functions.from_nodes(nodes, function, program.signatures)
    return RewrittenFunction(function, clones, plan)


def _run(program: Program, options: Options, name: str, machine: Machine, fused_rounding: bool) -> _Outcome:
    matcher = Matcher(options.policy)
    planned = {body: Planner(body, options, machine, matcher).decide() for body in program.bodies}
    if any(choice.dtype == FLOAT16 for choices in planned.values() for choice in choices.of.values()):
        for body, choices in planned.items():
            choices.guarded.update(statistics.moving_averages(body))

    nodes, library, casts = None, [], 0
    if any(choices.change_numbers for choices in planned.values()):
        nodes, library, casts = _write(program, planned, fused_rounding)

    decisions = tuple(record.decisions(planned))
    why_unchanged = "" if nodes else record.why_unchanged(decisions)
    edits = tuple(record.edits(planned))
    plan = Plan(name, options.precision_mode, machine.description(), decisions, edits, casts, why_unchanged)
    history.announce(plan, matcher.unused)
    return _Outcome(nodes, library, plan)


def _write(
    program: Program, planned: dict[Body, Choices], fused_rounding: bool
) -> tuple[list[NodeDef], list[FunctionDef], int]:
    """Writes the main body, and a clone of each function that changes.

    The originals stay: tf.data or another graph may call them, and XLA caches by function name.
    """
    clones: dict[Body, str] = {}
    library, casts = [], 0
    for body, choices in planned.items():
        calls_clone = any(c in clones for callees in body.callees.values() for c in callees.values())
        if body.caller and not (choices.change_numbers or choices.settled or choices.guarded or calls_clone):
            continue
        nodes, count = Writer(body, choices, clones, fused_rounding and not body.compiled).write()
        casts += count
        if body.caller and body.function:
            clone = _named_by_content(functions.from_nodes(nodes, body.function, program.signatures))
            clones[body] = clone.signature.name
            if clone.signature.name not in program.signatures:
                program.signatures[clone.signature.name] = clone.signature
                library.append(clone)
    return nodes, library, casts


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
