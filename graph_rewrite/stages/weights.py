"""How a converted graph stores its weights: once each, and in 16 bits if the user asks.

Consumers get the type that they had from a Cast.
"""

from __future__ import annotations

import dataclasses
from typing import Iterator

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.graph_rewrite.graph import constants, opinfo, precision, walk
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import KEEP_DTYPE, REWRITTEN, origins
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Node
from castwise.graph_rewrite.policy.matching import Matcher
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

_FEWEST_ELEMENTS = 256
# Of the weights' spread. Plain rounding to bfloat16 comes to about a fifth of this.
_LARGEST_ERROR = 0.01


@dataclasses.dataclass
class Share(Patch):
    """A rounded copy of a constant becomes a cast of that constant."""

    source: str
    dtype: str

    def write(self, build: Builder) -> None:
        node = build.graph.by_name[self.name]
        build.at(node, final=False)
        name = build.fresh("rounded") if node.attr("dtype").type == DT_FLOAT else self.name
        build.op("Cast", self.source, name=name, DstT=precision.ENUM[self.dtype])
        if name != self.name:
            build.op("Cast", name, name=self.name, DstT=DT_FLOAT)


@dataclasses.dataclass
class Weight(Patch):
    # The type that it is stored in. If that is float32, only the reason is of interest.
    dtype: str

    def write(self, build: Builder) -> None:
        if self.dtype != FLOAT32:
            node = build.graph.by_name[self.name]
            build.at(node, f"{self.name}/", final=False)
            stored = build.copy(node, build.fresh(self.dtype))
            stored.attr["dtype"].type = precision.ENUM[self.dtype]
            constants.convert(stored.attr["value"].tensor, self.dtype, keep_storage=False)
            build.op("Cast", stored.name, name=self.name, SrcT=precision.ENUM[self.dtype], DstT=DT_FLOAT)


def decide(body: Body, context: Context) -> Iterator[Share | Weight]:
    dtype, graph = context.options.stored_weights, body.graph
    for node in graph if dtype else ():
        shared = _shared(node, graph)
        if shared:
            yield shared
        elif dtype and dtype != FLOAT32 and _is_weight(node) and node not in graph.fed:
            is_pinned = _is_pinned(node, context.rules)
            objection = "you keep it or its reader in float32" if is_pinned else _misfit(node, dtype)
            if objection:
                yield Weight(node.name, f"a weight stays float32: {objection}", FLOAT32)
            else:
                yield Weight(node.name, f"a float32 weight is stored in {dtype}", dtype)


def _shared(node: Node, graph: Graph) -> Share | None:
    """The precision stage copies a constant that is read in two types, such as a tied embedding.

    An abridged one will be a variable, whose cast Grappler could not compute ahead.
    """
    is_copy = (
        node.op == "Const"
        and REWRITTEN in node.proto.attr
        and not constants.origin(node.attr("value").tensor)
    )
    source = next(map(graph.by_name.get, origins(node.proto)), None) if is_copy else None
    if not source or source is node or source.op != "Const" or source.attr("dtype").type != DT_FLOAT:
        return None
    dtype = precision.NAME[node.attr("dtype").type]
    if dtype == FLOAT32:
        # An emulated op's mark names its type.
        users = (user.proto.attr for user in walk.reachable([node], walk.consumers))
        dtype = next(attr[REWRITTEN].s for attr in users if REWRITTEN in attr and attr[REWRITTEN].s).decode()
    return Share(node.name, "a constant that is read in two types is stored once", source.name, dtype)


def _is_weight(node: Node) -> bool:
    """Vectors are left out: biases and statistics take little room, and their errors do not average out."""
    if node.op != "Const" or node.attr("dtype").type != DT_FLOAT:
        return False
    tensor = node.attr("value").tensor
    stored = len(tensor.tensor_content) // 4 or len(tensor.float_val)
    return stored >= _FEWEST_ELEMENTS and sum(dim.size > 1 for dim in tensor.tensor_shape.dim) > 1


def _is_pinned(weight: Node, matcher: Matcher) -> bool:
    def step(node: Node) -> list[Node]:
        passes_it_on = node is weight or node.op in opinfo.REARRANGE or node.op == "Enter"
        return walk.consumers(node) if passes_it_on else []

    for node in walk.reachable([weight], step):
        rule = matcher.for_node(node.name) or matcher.for_op(node.op)
        if KEEP_DTYPE in node.proto.attr or (rule and rule.compute == FLOAT32):
            return True
    return False


def _misfit(weight: Node, dtype: str) -> str | None:
    numbers = constants.stored_numbers(weight.attr("value").tensor)
    assert numbers is not None
    numbers = numbers[np.isfinite(numbers)]
    rounded = precision.from_bits(precision.to_bits(numbers, dtype), dtype)
    if not np.isfinite(rounded).all():
        return f"it is too large for {dtype}"
    error = np.sqrt(np.mean(np.square(rounded - numbers, dtype=np.float64))) if numbers.size else 0
    if error and error > _LARGEST_ERROR * numbers.std(dtype=np.float64):
        return f"{dtype} would lose the differences between its values"
    return None


STAGE = Stage("weights", Reach.MAIN, each_body(decide))
