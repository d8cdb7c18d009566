"""Chooses the ops to check: those of the forward pass that compute. Gradients overflow by design."""

from __future__ import annotations

import json
from typing import Iterator

from castwise.graph_rewrite.graph import naming, opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Tensor
from castwise.graph_rewrite.graph.walk import reachable
from castwise.graph_rewrite.plan.changes import Remark
from castwise.graph_rewrite.stages import Context

from .edits import Check

_REASON = "check_finite tests its result"
_COMPILED = (
    "check_finite has no effect in a function with jit_compile=True, since XLA drops the tests: "
    "run it with jit_compile=False"
)


def decide(body: Body, context: Context) -> Iterator[Check | Remark]:
    if not context.options.check_finite:
        return
    lowered = {each.name: each for each in context.decisions(body) if each.lowered}
    if body.compiled:
        yield from (Remark(name, _COMPILED, is_warning=True) for name in lowered)
        return
    selectors = naming.Selectors(body.analysed.by_name)

    def moved_from(tensor: Tensor) -> list[Tensor]:
        """An op that only moves values is lowered for its reader's sake, so the reader is to blame."""
        return tensor.node.data() if tensor.node.name in lowered and tensor.node.op in opinfo.EXACT else []

    for node in body.analysed:
        is_moving = node.op in opinfo.EXACT or node.op in opinfo.SHAPE_ONLY
        if (
            node.name not in lowered
            or is_moving
            or not node.results()
            or node in context.program.backward.ops
        ):
            continue
        decision, rule = lowered[node.name], json.dumps({"nodes": {selectors.of(node.name): FLOAT32}})
        message = (
            f"castwise: {naming.as_written(node.name)} ({node.op}) gives inf or NaN in {decision.dtype}, "
            f"though its inputs are finite. Keep it in float32 with policy={rule}, or let castwise.tune "
            "find all such ops "
        )
        sources = tuple(each.name for each in reachable(node.data(), moved_from) if not moved_from(each))
        rounded_to = decision.dtype if decision.emulated and not decision.results else ""
        yield Check(node.name, _REASON, sources, rounded_to, message)
