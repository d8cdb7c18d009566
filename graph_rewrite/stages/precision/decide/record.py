"""Turns the planner's choices into a Plan."""

from __future__ import annotations

import collections
from typing import Iterator, Mapping

from tensorflow.core.framework import types_pb2

from castwise.graph_rewrite.analysis.program import Body
from castwise.graph_rewrite.graph import lists, precision, sizes
from castwise.graph_rewrite.graph.marks import SETTLED
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.plan import Decision, Edit
from castwise.graph_rewrite.stages.unfuse import parts

from .choice import Choice, Choices

_FLOAT_NAMES = {**precision.NAME, types_pb2.DT_DOUBLE: "float64"}


def decisions(planned: Mapping[Body, Choices], runs: Mapping[Body, int]) -> Iterator[Decision]:
    # The main graph was analysed last, and is listed first.
    for body in reversed(list(planned)):
        function, choices = body.name, planned[body].of
        for node in body.graph:
            choice = choices[node]
            dtype = choice.dtype if choice.lowered else _written_type(node)
            is_matrix_op = dtype and (node.op in lists.ALLOW or node.op in parts.MATRIX_OP)
            once = (node.op in lists.ALLOW and sizes.flops(node)) or 0
            flops = once * node.runs * runs[body] if is_matrix_op else None
            inputs = tuple([tensor.node.name for tensor in node.inputs])
            if node.op == "Const" and dtype == precision.FLOAT32:
                dtype = _type_of_readers(node, choices)
            yield Decision(
                node.name,
                node.op,
                dtype,
                choice.reason,
                choice.detail,
                choice.lowered,
                choice.emulated,
                flops,
                function,
                inputs,
            )


def _written_type(node: Node) -> str:
    emulated = node.proto.attr[SETTLED].s if SETTLED in node.proto.attr else b""
    slots = (*(tensor.slot for tensor in node.outputs), *node.slots)
    return emulated.decode() or next((_FLOAT_NAMES[s.dtype] for s in slots if s.dtype in _FLOAT_NAMES), "")


def _type_of_readers(constant: Node, choices: Mapping[Node, Choice]) -> str:
    uses = constant.outputs[0].uses
    types = {choices[user].dtype if user.slots[i].lowerable else precision.FLOAT32 for user, i in uses}
    return types.pop() if len(types) == 1 else precision.FLOAT32


def edits(planned: Mapping[Body, Choices]) -> Iterator[Edit]:
    for body, choices in planned.items():
        groups = {
            ("guard", "moving statistics ignore an overflowing step"): {
                node.name for node in choices.guarded
            },
            ("order", "a variable is cast only after the writes that its reader waits for"): {
                node.name for node, _ in choices.ordered if choices.of[node].lowered
            },
            ("hoist", "a value that a loop never changes is cast once, before the loop"): {
                tensor.name
                for tensor in choices.hoisted
                if any(choices.of[u].lowered for u, _ in tensor.uses)
            },
        }
        for (kind, reason), names in groups.items():
            yield from (Edit(kind, name, reason, body.name) for name in sorted(names))


def why_unchanged(decided: tuple[Decision, ...]) -> str:
    matrix_ops = [decision for decision in decided if decision.flops is not None]
    if not matrix_ops:
        return "the graph has no matrix ops"
    reasons = collections.Counter(op.reason for op in matrix_ops if op.dtype == precision.FLOAT32)
    if not reasons:
        return "none of its matrix ops is in float32"
    reason, count = reasons.most_common(1)[0]
    return reason if count == len(matrix_ops) else f"{reason} ({count} of {len(matrix_ops)} matrix ops)"
