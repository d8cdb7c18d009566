"""Plans every body, and gives the choices as the Plan's decisions and edits."""

from __future__ import annotations

import functools
from typing import Any, Container, Iterator, Mapping, Sequence

from tensorflow.core.framework import types_pb2

from castwise.base.tf import TF1
from castwise.graph_rewrite import policy
from castwise.graph_rewrite.analysis import statistics
from castwise.graph_rewrite.analysis.network import Network
from castwise.graph_rewrite.analysis.scaling import Unscaled
from castwise.graph_rewrite.analysis.sensitivity import Sensitivity
from castwise.graph_rewrite.graph import opinfo, precision, sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.plan import Decision
from castwise.graph_rewrite.stages import Context, Decide
from castwise.graph_rewrite.stages.precision.edits import Detach, Guard, Hoist, Narrow, Order, Round

from . import scales
from .choice import Choice, Choices, Shared
from .planner import Planner

_FLOAT_NAMES = {**precision.NAME, types_pb2.DT_DOUBLE: "float64"}


def decide(bodies: Sequence[Body], context: Context) -> dict[Body, list[Any]]:
    shared = _shared(context)
    for body in context.program.forward_bodies:
        shared.earlier.update(Planner(body, context, shared).decide().of)
    planned = {}
    for body in bodies:
        planned[body] = Planner(body, context, shared).decide()
        shared.earlier.update(planned[body].of)
    chosen = [choice for choices in planned.values() for choice in choices.of.values()]
    lowers = any(choice.lowered or choice.round_results for choice in chosen)
    may_overflow = any(choice.dtype == precision.FLOAT16 for choice in chosen)
    runs = context.program.runs()
    return {
        body: [
            *_decisions(
                body, choices.of, choices.settled if lowers else (), choices.open_to_rules, runs[body]
            ),
            *_edits(body, choices, context, may_overflow),
        ]
        for body, choices in planned.items()
    }


def _shared(context: Context) -> Shared:
    program = context.program
    needs = Sensitivity(program)
    logits = needs.logits() if any(body.compiled for body in program.bodies) else set()
    last: set[Node] = set()
    outside: set[Node] = set()
    if context.options.mode.automatic and program.backward.forward:
        network = Network(program.flow, program.backward, program.roles, program.outputs)
        last, outside = network.last, network.outside
    authored = next(filter(_is_written_in_16_bits, program.flow.body), None)
    unscaled = functools.lru_cache(maxsize=None)(lambda: Unscaled(program))
    exact = needs.around_gradients()
    return Shared(needs, logits | last, last, outside, authored, exact, set(), unscaled, {})


def _is_written_in_16_bits(node: Node) -> bool:
    if not (node.op in opinfo.ALLOW or node.op in opinfo.REMAPPED):
        return False
    # The remapper drops the mark of an op that castwise has lowered, but not those of its casts.
    is_ours = any(REWRITTEN in each.proto.attr for each in (node, *(tensor.node for tensor in node.inputs)))
    return not is_ours and _written_type(node) in (precision.FLOAT16, precision.BFLOAT16)


def idle(reason: str) -> Decide:
    def describe(bodies: Sequence[Body], context: Context) -> dict[Body, Iterator[Decision]]:
        runs = context.program.runs()
        return {
            body: _decisions(body, dict.fromkeys(body.graph, Choice(reason)), (), (), runs[body])
            for body in bodies
        }

    return describe


def _edits(body: Body, choices: Choices, context: Context, may_overflow: bool) -> Iterator[Any]:
    for node in statistics.moving_averages(body) if may_overflow else ():
        yield Guard(node.name, "moving statistics ignore an overflowing step")
    yield from scales.edits(choices)
    for node, inputs in choices.ordered.items():
        if choices.of[node].lowered:
            reason = "a variable is cast only after the writes that its reader waits for"
            yield Order(node.name, reason, tuple(inputs))
    for node in (node for node in body.graph if node in choices.unscaled_followers):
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


def _decisions(
    body: Body,
    choices: Mapping[Node, Choice],
    settled: Container[Node],
    open_to_rules: Container[Node],
    runs: int,
) -> Iterator[Decision]:
    for node in body.graph:
        choice = choices[node]
        lowered = choice.lowered
        dtype = choice.dtype if lowered else _written_type(node)
        is_matrix_op = dtype and (node.op in opinfo.ALLOW or node.op in opinfo.REMAPPED)
        once = (node.op in opinfo.ALLOW and sizes.flops(node)) or 0
        if node.op == "Const" and dtype == precision.FLOAT32:
            dtype = _type_of_readers(node, choices)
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
            node.op in opinfo.ALLOW if lowered else node in settled,
            policy.ALLOW if not lowered and node in open_to_rules else "",
        )


def _written_type(node: Node) -> str:
    emulated = node.proto.attr[REWRITTEN].s if REWRITTEN in node.proto.attr else b""
    slots = (*(tensor.slot for tensor in node.outputs), *node.slots)
    return emulated.decode() or next((_FLOAT_NAMES[s.dtype] for s in slots if s.dtype in _FLOAT_NAMES), "")


def _type_of_readers(constant: Node, choices: Mapping[Node, Choice]) -> str:
    uses = constant.outputs[0].uses
    types = {choices[user].dtype if user.slots[i].lowerable else precision.FLOAT32 for user, i in uses}
    return types.pop() if len(types) == 1 else precision.FLOAT32
