"""Plans every body, and gives the choices as the Plan's decisions, and as patches."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

from castwise.base.tf import TF1
from castwise.graph_rewrite import policy
from castwise.graph_rewrite.analysis.numerics import statistics
from castwise.graph_rewrite.graph import opinfo, precision, sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.plan import Decision
from castwise.graph_rewrite.rewrite.matmuls import MatMul
from castwise.graph_rewrite.stages import Context, Decide
from castwise.graph_rewrite.stages.precision.patches import Detach, Guard, Hoist, Narrow, Order, Round

from . import scales
from .choice import Choice, Choices
from .planner import Planner, ProgramFacts, written_type


def decide(bodies: Sequence[Body], context: Context) -> dict[Body, list[Any]]:
    facts, planned = ProgramFacts(context), {}
    # A backward function's choices depend on those for its forward function, which is not rewritten here.
    for body in (*context.program.forward_bodies, *bodies):
        planned[body] = Planner(body, context, facts).decide()
        facts.earlier.update(planned[body].of)
    chosen = [choice for body in bodies for choice in planned[body].of.values()]
    lowers = any(choice.lowered or choice.round_results for choice in chosen)
    may_overflow = any(choice.dtype == precision.FLOAT16 for choice in chosen)
    runs = context.program.runs()
    return {
        body: [
            *_decisions(body, planned[body], runs[body], lowers),
            *_patches(body, planned[body], context, may_overflow),
        ]
        for body in bodies
    }


def idle(reason: str) -> Decide:
    """Takes the place of `decide` where the stage is left out, so that the plan still lists every node."""

    def describe(bodies: Sequence[Body], context: Context) -> dict[Body, Iterator[Decision]]:
        runs = context.program.runs()
        choices = {body: Choices(dict.fromkeys(body.graph, Choice(reason))) for body in bodies}
        return {body: _decisions(body, choices[body], runs[body], marks=False) for body in bodies}

    return describe


def _patches(body: Body, choices: Choices, context: Context, may_overflow: bool) -> Iterator[Any]:
    for node in statistics.moving_averages(body) if may_overflow else ():
        yield Guard(node.name, "moving statistics ignore an overflowing step")
    yield from scales.patches(choices)
    for node, choice in choices.of.items():
        form = choice.float32_results and not choice.emulated and context.own_form(body, node)
        if form:
            yield MatMul(node.name, "a matrix op runs on castwise's kernel", *form, is_float32=True)
    for node, inputs in choices.ordered.items():
        if choices.of[node].lowered:
            reason = "a variable is cast only after the writes that its reader waits for"
            yield Order(node.name, reason, tuple(inputs))
    for node in (node for node in body.graph if node in choices.unscaled_infer_ops):
        narrow = tuple(i for i, tensor in enumerate(node.inputs) if choices.is_stored_in_16_bits(tensor))
        if narrow and not context.is_compiled(body):
            yield Order(node.name, "a value waits in 16 bits until its float32 gradient arrives", narrow)
    for tensor, (enter, is_read) in choices.hoisted.items():
        if any(choices.of[user].lowered for user, _ in tensor.uses):
            reason = "a value that a loop never changes is cast once, before the loop"
            yield Hoist(tensor.name, reason, enter.name, is_read)
    for node, dtype in choices.narrowed_lists.items():
        yield Narrow(node.name, "a loop's list of tensors for its gradient holds 16 bits", dtype)
    # Keras 2 marks its recurrent functions so, and Grappler inlines none that has the mark.
    if body.caller and body.function and "api_implements" in body.function.attr:
        for node in choices.apart:
            yield Detach(node.name, "a recurrent op can be lowered only in one graph with its gradient")
    # Only in 1.15 are casts slow enough to be worth a rounding op of our own.
    rounds = TF1 and any(choice.emulated or choice.round_results for choice in choices.of.values())
    if rounds and context.may_hold(body, "CastwiseRound"):
        yield Round("", "values are rounded by one op of castwise's, in place of two casts")


def _decisions(body: Body, choices: Choices, runs: int, marks: bool) -> Iterator[Decision]:
    """The plan's entry for each node. Without `marks`, no float32 node is marked as rewritten."""
    for node in body.graph:
        choice = choices.of[node]
        lowered = choice.lowered
        dtype = choice.dtype if lowered else written_type(node)
        is_matrix_op = dtype and (node.op in opinfo.ALLOW or node.op in opinfo.REMAPPED)
        once = (node.op in opinfo.ALLOW and sizes.flops(node)) or 0
        if node.op == "Const" and dtype == precision.FLOAT32:
            dtype = _type_of_consumers(node, choices.of)
        yield Decision(
            node.name,
            node.op,
            dtype,
            choice.reason,
            choice.detail,
            lowered,
            choice.emulated,
            once * node.runs * runs if is_matrix_op else None,
            body.name,
            tuple([tensor.node.name for tensor in node.inputs]),
            body.number,
            choice.round_results or (precision.FLOAT32 if choice.float32_results else ""),
            node.op in opinfo.ALLOW if lowered else marks and node in choices.to_mark,
            policy.ALLOW if node in choices.open_to_rules and not (lowered or choice.is_final) else "",
        )


def _type_of_consumers(constant: Node, choices: Mapping[Node, Choice]) -> str:
    uses = constant.outputs[0].uses
    types = {choices[user].dtype if user.slots[i].lowerable else precision.FLOAT32 for user, i in uses}
    return types.pop() if len(types) == 1 else precision.FLOAT32
