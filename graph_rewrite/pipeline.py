"""The pass from top to bottom. For each stage: view, decide, plan, apply, verify.

It guarantees that feeds, fetches, variables, updates and function signatures keep their types, that
its input is not modified, and that a second pass over its output changes nothing. It says nothing: the
caller announces the plan.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import hashlib
import os
from typing import Any, Hashable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.types_pb2 import DT_BFLOAT16

from castwise.base.tf import Shape
from castwise.base.tf.tapes import UNTAPED, Taped

from .analysis.program import Program
from .devices import notes
from .devices.device import Machine
from .graph import functions, opinfo
from .graph.body import Body
from .graph.linking import Linked
from .graph.marks import REWRITTEN
from .graph.precision import FLOAT32
from .graph.scopes import Scopes
from .graph.view import Graph, Node
from .options.checked import Options
from .plan import Call, Decision, Edit, Plan
from .policy.matching import Matcher
from .rewrite import patch, pinning
from .stages import (
    Context,
    CudnnWorks,
    OwnOps,
    Reach,
    Remark,
    Stage,
    as_notes,
    attention,
    checks,
    clusters,
    fusion,
    matmuls,
    memory,
    norms,
    precision,
    products,
    unfuse,
    weights,
)
from .verify import Invalid, verified

STAGES = tuple(
    module.STAGE
    for module in (
        *(unfuse, norms, precision, clusters),
        *(attention, products, memory, checks, matmuls, fusion, weights),
    )
)


class Rewritten(NamedTuple):
    graph_def: GraphDef
    plan: Plan


class RewrittenFunction(NamedTuple):
    function: FunctionDef
    # New functions that it calls, callees first.
    library: list[FunctionDef]
    plan: Plan


@contextlib.contextmanager
def without_cycle_collection() -> Iterator[None]:
    """The view is many linked objects and no garbage; scanning it again and again is wasted time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_cycle_collection()
def rewrite_graph(
    graph_def: GraphDef,
    options: Options,
    feeds: Iterable[str] = (),
    fetches: Iterable[str] | None = None,
    name: str = "graph",
    machine: Machine | None = None,
    own_ops: OwnOps = None,
    is_only_graph: bool = False,
    taped: Taped = UNTAPED,
) -> Rewritten:
    """Returns `graph_def` itself if nothing changes. By default the result has only stock ops.

    If the options are for this graph alone, `input_shapes` that do not fit it are an error.
    """
    work = _Pass(
        graph_def.node, graph_def.library.function, options, machine or Machine(options.target), own_ops
    )
    signatures = work.program.signatures
    main = Body(Graph(graph_def.node, signatures, feeds, fetches), signatures)
    plan = work.run(main, name, taped, is_only_graph)
    return Rewritten(_linked(main, graph_def), plan)


@without_cycle_collection()
def rewrite_function(
    function: FunctionDef,
    library: Iterable[FunctionDef],
    shapes: Sequence[Shape],
    options: Options,
    name: str,
    own_ops: OwnOps = None,
    cudnn_works: CudnnWorks = None,
    taped: Taped = UNTAPED,
) -> RewrittenFunction:
    """Returns `function` itself if nothing changes. `shapes` are those of its arguments."""
    machine = Machine(options.target)
    is_gpu = machine.device().kind == "GPU"
    work = _Pass(
        function.node_def, library, options, machine, own_ops, cudnn_works, is_gpu, function.signature.name
    )
    main = body_of(function, work.program.signatures, shapes)
    plan = work.run(main, name, taped)
    linked = Linked(main)
    if linked.nodes is not None:
        function = functions.from_nodes(linked.nodes, function, linked.signatures)
    return RewrittenFunction(function, linked.clones, plan)


@without_cycle_collection()
def apply_plan(graph_def: GraphDef, plan: Plan) -> GraphDef:
    """Does again what the pass did when it made the plan. Returns `graph_def` itself if that was nothing."""
    if not plan.calls:
        raise ValueError("this plan is of version 1, which can be read but not applied: make it again")
    library = {function.signature.name: function for function in graph_def.library.function}
    if plan.digest != _digest(graph_def.node, [call.function for call in plan.calls], library):
        raise ValueError(
            f"the plan for {plan.graph!r} was made for another graph, or under another release of protobuf"
        )
    signatures = {name: function.signature for name, function in library.items()}
    entries: dict[tuple[str, int], list[Decision | Edit]] = collections.defaultdict(list)
    for decision in plan.decisions:
        entries[precision.STAGE.name, decision.call].append(decision)
    for edit in plan.edits:
        entries[edit.stage, edit.call].append(edit)
    try:
        bodies = [Body(Graph(graph_def.node, signatures, plan.feeds, plan.fetches), signatures)]
        for call in plan.calls[1:]:
            bodies.append(body_of(library[call.function], signatures, number=len(bodies)))
        for body, call in zip(bodies, plan.calls):
            for name, number in call.callees:
                body.callees.setdefault(body.graph.by_name[name], {})[bodies[number].name] = bodies[number]
            for stage in STAGES:
                body.graph = _applied(stage, body, entries.pop((stage.name, body.number), ()), True)
        if entries:
            raise LookupError(f"there is no stage and call {next(iter(entries))}")
        return _linked(bodies[0], graph_def)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"the plan has been changed, and no longer fits its graph: {error!r}") from None


class _Pass:
    def __init__(
        self,
        nodes: Iterable[NodeDef],
        library: Iterable[FunctionDef],
        options: Options,
        machine: Machine,
        own_ops: OwnOps,
        cudnn_works: CudnnWorks = None,
        keep_alternatives: bool = False,
        function: str = "",
    ) -> None:
        library = list(library)
        names = (node.name for body in (nodes, *(f.node_def for f in library)) for node in body)
        rules, scopes = Matcher(options.policy, names), Scopes(options.scopes)

        def call_site(body: Body, call: Node) -> Hashable:
            return rules.begun_by(f"{body.path}{call.name}/"), scopes.below(body, call), body.keeps(call)

        self.program = Program(
            library,
            options.sizes(function),
            keep_alternatives,
            prepare=lambda body: self._run_stages(Reach.UNANALYSED, [body]),
            call_site=call_site,
        )
        entries: dict[Body, list[Decision | Edit]] = collections.defaultdict(list)

        def decisions(body: Body) -> list[Decision]:
            return [entry for entry in entries[body] if isinstance(entry, Decision)]

        def edits(body: Body) -> list[Edit]:
            return [entry for entry in entries[body] if isinstance(entry, Edit)]

        self._context = Context(
            self.program, options, machine, rules, own_ops, scopes, cudnn_works, decisions, edits
        )
        self._entries = entries
        self._warnings: list[str] = []
        self._remarks: list[Remark] = []

    def run(self, main: Body, name: str, taped: Taped, is_only_graph: bool = False) -> Plan:
        """Leaves each body's new nodes in its `graph`."""
        self.program.analyse(main, taped)
        if is_only_graph and self.program.inputs.mistakes():
            raise ValueError(self.program.inputs.mistakes()[0])
        self._run_stages(Reach.ALL, self.program.bodies)
        lowered = self._keep_lowered()
        casts = sum(_casts(body.graph) - _casts(body.analysed) for body in lowered)
        self._run_stages(Reach.LOWERED, lowered)
        self._run_stages(Reach.MAIN, [main])
        for body in self.program.bodies:
            pinning.mark(body, self._context.scopes if self._context.options.claims else None)
        return self._plan(main, name, casts)

    def _run_stages(self, reach: Reach, bodies: Sequence[Body]) -> None:
        for stage in (stage for stage in STAGES if stage.reach is reach):
            if stage.name in self._context.options.skip_stages:
                self._leave_out(stage, bodies, f"the {stage.name} stage is switched off")
                continue
            try:
                self._run_stage(stage, bodies)
            except Exception as fault:
                # The graph computes the same without any of the stages for lowered bodies.
                is_invalid = isinstance(fault, Invalid)
                if os.environ.get("CASTWISE_STRICT") or not (is_invalid or reach is Reach.LOWERED):
                    raise
                what, cause = ("wrote an invalid graph", fault) if is_invalid else ("failed", repr(fault))
                reason = f"the {stage.name} stage {what}, so its work was dropped"
                self._warnings.append(f"{reason}: {cause}. This is a fault of castwise's; please report it.")
                self._leave_out(stage, bodies, reason)

    def _run_stage(self, stage: Stage, bodies: Sequence[Body]) -> None:
        """Changes every body, or none."""
        outcomes = []
        for body, changes in stage.decide(bodies, self._context).items():
            entries: list[Decision | Edit] = []
            for change in changes:
                if isinstance(change, Remark):
                    self._remarks.append(change)
                else:
                    entries.append(
                        change if isinstance(change, Decision) else change.as_edit(stage.name, body)
                    )
            outcomes.append((body, entries, _applied(stage, body, entries, self._context.runs_here(body))))
        for body, entries, graph in outcomes:
            body.graph = graph
            self._entries[body] += entries

    def _leave_out(self, stage: Stage, bodies: Sequence[Body], reason: str) -> None:
        for body, decisions in stage.idle(reason)(bodies, self._context).items() if stage.idle else ():
            self._entries[body] += decisions

    def _keep_lowered(self) -> list[Body]:
        """The bodies with lowered ops, and their callers. Any other goes back to what it was."""
        if precision.STAGE.name in self._context.options.skip_stages:
            return self.program.bodies
        lowered: dict[Body, None] = {}
        for body in self.program.bodies:
            callees = (callee for called in body.callees.values() for callee in called.values())
            is_lowered = body.graph is not body.analysed or self._was_converted(body)
            if is_lowered or any(callee in lowered for callee in callees):
                lowered[body] = None
            elif body.graph is not body.given:
                body.graph = body.given
                self._entries[body] = [*self._context.decisions(body)]
        return list(lowered)

    def _was_converted(self, body: Body) -> bool:
        """Whether an earlier pass has lowered it, and had to leave it in stock ops."""
        context, graph = self._context, body.graph
        if not context.options.precision_mode or any(node.op.startswith("Castwise") for node in graph):
            return False
        marked = (node for node in graph if node.op in opinfo.ALLOW and REWRITTEN in node.proto.attr)
        return any(n.outputs[0].slot.dtype == DT_BFLOAT16 and context.own_form(body, n) for n in marked)

    def _plan(self, main: Body, name: str, casts: int) -> Plan:
        program, options = self.program, self._context.options
        # The main graph was analysed last, and is listed first.
        entries = [entry for body in reversed(program.bodies) for entry in self._entries[body]]
        decisions = tuple(entry for entry in entries if isinstance(entry, Decision))
        bodies = sorted(program.bodies, key=lambda body: body.number)
        has_choice = options.dtype_on(self._context.machine.device()) and any(
            op.flops is not None and op.dtype == FLOAT32 for op in decisions
        )
        return Plan(
            name,
            options.precision_mode,
            self._context.machine.description(),
            decisions,
            tuple(entry for entry in entries if isinstance(entry, Edit)),
            casts,
            _why_unchanged(decisions),
            tuple(program.inputs.assumed.items()),
            options.skip_stages,
            (
                *self._warnings,
                *program.inputs.mistakes(),
                *(() if precision.STAGE.name in options.skip_stages else self._context.rules.complaints()),
                *as_notes(remark for remark in self._remarks if remark.is_warning),
            ),
            _digest(main.given.protos, [body.name for body in bodies], program.library),
            tuple(sorted(node.name for node in main.given.fed)),
            tuple(sorted(node.name for node in main.given.fetched)),
            tuple(map(_call, bodies)),
            bool(options.xla),
            (
                *notes.about({(op.op, op.dtype) for op in decisions}, self._context.machine.device()),
                *as_notes(remark for remark in self._remarks if not remark.is_warning),
            ),
            measured=_why_unmeasured(options) if has_choice or any(op.lowered for op in decisions) else "",
        )


def _applied(stage: Stage, body: Body, entries: Sequence[Decision | Edit], may_hold_own_ops: bool) -> Graph:
    changes: list[Any] = [entry for entry in entries if isinstance(entry, Decision) and entry.is_change]
    changes += [patch.from_edit(entry) for entry in entries if isinstance(entry, Edit)]
    return verified(body, stage.apply(body.graph, changes), may_hold_own_ops) if changes else body.graph


def body_of(
    function: FunctionDef, signatures: Mapping[str, OpDef], shapes: Sequence[Shape] = (), number: int = 0
) -> Body:
    graph = Graph(functions.to_nodes(function, signatures), signatures)
    return Body(graph, signatures, function, shapes, number=number)


def _linked(main: Body, graph_def: GraphDef) -> GraphDef:
    linked = Linked(main)
    if linked.nodes is None:
        return graph_def
    rewritten = GraphDef(node=linked.nodes, library=graph_def.library, versions=graph_def.versions)
    rewritten.library.function.extend(linked.clones)
    return rewritten


def _call(body: Body) -> Call:
    callees = [
        (call.name, callee.number) for call, called in body.callees.items() for callee in called.values()
    ]
    return Call(body.name, body.path, tuple(callees))


def _digest(nodes: Iterable[NodeDef], called: Iterable[str], library: Mapping[str, FunctionDef]) -> str:
    digest = hashlib.sha256()
    for proto in (*nodes, *(library[name] for name in dict.fromkeys(called) if name in library)):
        digest.update(proto.SerializeToString(deterministic=True))
    return digest.hexdigest()


def _casts(graph: Graph) -> int:
    return sum(node.op in ("Cast", "CastwiseRound") for node in graph)


def _why_unmeasured(options: Options) -> str:
    if not options.verifies:
        return "It is unchecked: the run-time check is off."
    if options.findings:
        return "It will be checked on its first call."
    tuned = ", but for what tune has measured" * bool(options.policy.shapes)
    return f"It is unchecked{tuned}: castwise cannot see this graph's data."


def _why_unchanged(decided: tuple[Decision, ...]) -> str:
    if any(decision.lowered for decision in decided):
        return ""
    matrix_ops = [decision for decision in decided if decision.flops is not None]
    if not matrix_ops:
        return "the graph has no matrix ops"
    reasons = collections.Counter(op.reason for op in matrix_ops if op.dtype == FLOAT32)
    if not reasons:
        return "none of its matrix ops is in float32"
    reason, count = reasons.most_common(1)[0]
    return reason if count == len(matrix_ops) else f"{reason} ({count} of {len(matrix_ops)} matrix ops)"
