"""With `check_finite`, makes a run fail at the first lowered op that gives inf or NaN for finite inputs.

It tests the ops of the forward pass that compute; gradients overflow by design. The tests are stock ops, so
they hold in sessions and saved models too.
"""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Iterator

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.graph_rewrite.graph import naming, opinfo, precision, walk
from castwise.graph_rewrite.graph.body import Body, computing
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Tensor
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.stages import Context, Reach, Remark, Stage, each_body

_REASON = "check_finite tests its result"
_COMPILED = (
    "check_finite has no effect in a function with jit_compile=True, since XLA drops the tests: "
    "run it with jit_compile=False"
)


@dataclasses.dataclass
class Check(Patch):
    """The consumers of the op's result wait for a test, which fails with `message`."""

    # The tensors that its operands are made from, before any cast.
    sources: tuple[str, ...]
    # The type that its result is yet to be rounded to, if it is emulated.
    rounded_to: str
    message: str

    def write(self, build: Builder) -> None:
        node = computing(build.graph, self.name)
        build.at(node, f"{node.name}/castwise_check/")
        dtype = precision.ENUM.get(self.rounded_to)
        result = build.op("Cast", node.name, DstT=dtype) if dtype else node.name
        fails = build.op("LogicalNot", _is_finite(build, result))
        for source in self.sources:
            fails = build.op("LogicalAnd", fails, _is_finite(build, source))
        # Assert would print the rule's quotes with backslashes.
        test = build.op("CheckNumerics", build.op("Select", fails, math.nan, 0.0), message=self.message)
        for consumer in dict.fromkeys(user.name for user, _ in node.outputs[0].uses):
            build.edit(consumer).input.append(f"^{test}")


def _is_finite(build: Builder, tensor: str) -> str:
    # Not every release has the kernel for 16 bits.
    wide = tensor if build.dtype(tensor) == DT_FLOAT else build.op("Cast", tensor, DstT=DT_FLOAT)
    return build.op("All", build.op("Reshape", build.op("IsFinite", wide), (-1,)), 0)


def decide(body: Body, context: Context) -> Iterator[Check | Remark]:
    if not context.options.check_finite:
        return
    lowered = {decision.name: decision for decision in context.decisions(body) if decision.lowered}
    if body.compiled:
        yield from (Remark(name, _COMPILED, is_warning=True) for name in lowered)
        return
    selectors = naming.Selectors(body.analysed.by_name)

    def moved_from(tensor: Tensor) -> list[Tensor]:
        """An op that only moves values is lowered for its consumer's sake, so that is to blame."""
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
        sources = tuple(t.name for t in walk.reachable(node.data(), moved_from) if not moved_from(t))
        rounded_to = decision.dtype if decision.emulated and not decision.results else ""
        yield Check(node.name, _REASON, sources, rounded_to, message)


STAGE = Stage("checks", Reach.LOWERED, each_body(decide))
