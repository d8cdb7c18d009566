"""Decides the infer-list ops, which take their type from their neighbours.

Such an op gains little from 16 bits, so it is lowered only on the way from one lowered op to another, where
its result is about to be rounded anyway. If that result has any other consumer, the op stays in float32 and
the cast moves in front of it.
"""

from __future__ import annotations

import enum
from typing import Callable, Mapping

from castwise.graph_rewrite.analysis.numerics.ranges import Ranges
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor

from .choice import Choice, Choices

# Roundings in a row that a value may go through before it counts as an accumulator.
_LONGEST_CHAIN = 8
_UNREAD = Choice("no 16-bit op reads its result")


class Demand(enum.IntEnum):
    """What a tensor's consumers ask of it, from the least to the most."""

    # They round it to 16 bits in any case.
    NOTHING = 0
    # A rounding error stays as small as it is.
    RELATIVE = 1
    # They may cancel an offset, and would leave its rounding error behind.
    NO_OFFSET = 2
    FLOAT32 = 3


class InferList:
    """Gathers backwards what each candidate's consumers need, and then decides the candidates forwards.

    All other nodes have their choices already. `norms` has, for a norm's gradient, the norm whose type it
    must take. `float32_activation` gives the saturating op that computed a tensor, if that stays in float32.
    """

    def __init__(
        self,
        graph: Graph,
        ranges: Ranges,
        choices: Choices,
        norms: Mapping[Node, Node],
        float32_activation: Callable[[Tensor], Node | None],
    ) -> None:
        self._float32_activation = float32_activation
        self._graph = graph
        self._ranges = ranges
        self._choices = choices
        self._candidates = choices.candidates
        self._norms = norms
        self._demand: dict[Node, tuple[Demand, Node | None]] = {}
        self._leads_to_lowered: set[Node] = set()
        self._has_offset: set[Node] = set()
        self._chain: dict[Node, int] = {}

    def decide(self) -> None:
        for node in reversed(self._graph.nodes):
            if node in self._candidates:
                self._gather_demands(node)
        for node in self._graph:
            if node in self._candidates:
                unrounded = self._unrounded(node)
                self._trace_rounding(node, unrounded)
                self._choices.of[node] = self._objection(node, unrounded) or self._candidates[node]

    def _gather_demands(self, node: Node) -> None:
        demand, consumer = Demand.FLOAT32 if node in self._graph.fetched else Demand.NOTHING, None
        for tensor in node.results():
            for user, index in tensor.uses:
                asked = self._asked_by(user, index)
                if asked > demand:
                    demand, consumer = asked, user
                if user in self._leads_to_lowered or user.op in opinfo.NORMS or self._is_lowered_anyway(user):
                    self._leads_to_lowered.add(node)
        self._demand[node] = demand, consumer

    def _is_lowered_anyway(self, node: Node) -> bool:
        return node not in self._candidates and self._choices.of[node].lowered

    def _asked_by(self, user: Node, index: int) -> Demand:
        if user.op in opinfo.SHAPE_ONLY or index in opinfo.STEERING_INPUTS.get(user.op, ()):
            return Demand.NOTHING
        if not user.slots[index].lowerable:
            return Demand.FLOAT32
        if self._is_lowered_anyway(user):
            return Demand.NOTHING
        if user.op == "BiasAddGrad" or (user.op in opinfo.AVERAGES and user not in self._candidates):
            return Demand.NO_OFFSET
        if user in self._choices.unscaled_infer_ops:
            return Demand.NO_OFFSET if user.op in opinfo.SUMS else Demand.RELATIVE
        if user not in self._candidates:
            return Demand.FLOAT32
        if user.op in opinfo.NORMS or user.op in opinfo.NORM_GRADIENTS:
            return Demand.NO_OFFSET
        later = self._demand[user][0]
        if user.op in opinfo.EXACT:
            return later
        return max(later, Demand.NO_OFFSET if user.op in opinfo.SUMS else Demand.RELATIVE)

    def _trace_rounding(self, node: Node, unrounded: list[Tensor]) -> None:
        """Counts the roundings in a row up to the node, and notes whether its result may have an offset."""
        data = node.data()
        added = 0 if node.op in opinfo.EXACT else len(data) - 1 if node.op == "AddN" else 1
        self._chain[node] = added + max(self._chain.get(tensor.node, 0) for tensor in data)
        # Whatever does not come straight from a matrix op may sit far from zero, and so may a
        # saturated activation.
        if node.op not in opinfo.NORMS and (
            node.op in opinfo.SATURATING
            or any(tensor.node in self._has_offset for tensor in self._carried(node))
            # A known factor, such as a dropout mask, only scales what it is given.
            or any(node.op not in opinfo.MULTIPLICATIONS or not self._ranges[t].proven for t in unrounded)
        ):
            self._has_offset.add(node)

    def _carried(self, node: Node) -> list[Tensor]:
        """The inputs whose values reach the result."""
        steering = opinfo.STEERING_INPUTS.get(node.op, ())
        return [tensor for index, tensor in enumerate(node.data()) if index not in steering]

    def _unrounded(self, node: Node) -> list[Tensor]:
        """The inputs that lowering this node would round for the first time."""
        dtype, ranges = self._candidates[node].dtype, self._ranges
        return [t for t in self._carried(node) if self._choices.dtype(t) != dtype and ranges[t].size > 0]

    def _objection(self, node: Node, unrounded: list[Tensor]) -> Choice | None:
        if node in self._norms:
            is_lowered = self._choices.of[self._norms[node]].lowered
            return None if is_lowered else Choice("the norm that it differentiates is float32")
        demand, consumer = self._demand[node]
        dtype = self._candidates[node].dtype
        slope = opinfo.SLOPE_FROM_RESULT.get(node.op)
        activation = None if slope is None else self._float32_activation(node.inputs[slope])
        if activation and not self._candidates[node].insisted:
            detail = f"{activation.name} ({activation.op}) is float32"
            return Choice("a saturated activation would round to its limit, and lose its gradient", detail)
        if not any(self._choices.dtype(tensor) == dtype for tensor in node.data()):
            # Moving the cast in front of a transpose or a ReLU halves what that op writes.
            moves_up = (
                node.op in opinfo.REARRANGE and demand == Demand.NOTHING and node in self._leads_to_lowered
            )
            return None if moves_up else Choice("its inputs are float32")
        # Like a matrix op, a norm gains by itself, and gives results of ordinary size.
        if node.op in opinfo.SHAPE_ONLY or node.op in opinfo.NORMS or self._candidates[node].insisted:
            return None
        if node.op in opinfo.EXACT and not unrounded:
            shared = any(len(tensor.uses) > 1 for tensor in self._carried(node))
            return _UNREAD if shared and node not in self._leads_to_lowered else None
        if demand == Demand.FLOAT32 or (demand == Demand.NO_OFFSET and node in self._has_offset):
            detail = f"read by {consumer.name} ({consumer.op})" if consumer else "it is fetched"
            return Choice("what reads its result needs float32", detail)
        if node not in self._leads_to_lowered:
            return _UNREAD
        if self._chain[node] > _LONGEST_CHAIN:
            return Choice("it accumulates, and would add up its rounding errors")
        for tensor in unrounded:
            if dtype == FLOAT16 and not self._ranges[tensor].proven and not _is_bias(node, tensor, demand):
                return Choice("a float32 input of unknown size might not fit float16", tensor.name)
        return None


def _is_bias(node: Node, tensor: Tensor, demand: Demand) -> bool:
    """Whether the tensor is a term that cannot overflow unless the sum is lost as well."""
    if node.op not in opinfo.SUMS:
        return False
    return demand == Demand.NOTHING or node.op.startswith("BiasAdd") or len(tensor.shape or ()) == 1
