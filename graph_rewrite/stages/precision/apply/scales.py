"""Scales the gradient that a float16 matrix op reads, and unscales its result, both in float32.

By Cauchy and Schwarz, no element of a product exceeds the product of its operands' norms. The scale is the
largest power of two that keeps this bound within float16, so nothing overflows and no step is skipped.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import Any, Iterable, NamedTuple, Sequence

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.graph_rewrite.graph.view import Graph, Node, Tensor
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.stages.precision.patches import Scale

# Half of float16's range, which leaves room for rounding.
_LARGEST = 2.0**15
# A float32 number in this range has an inverse that is not flushed to zero.
_TINY, _HUGE = 2.0**-120, 2.0**120
# Squares span only half of float32's range, so a gradient is measured at two magnifications, in one pass.
_FACTORS, _SMALLEST_ROOT = (2.0**40, 2.0**-64), 2.0**-63
_LARGEST_SMALL = 2.0**23


class _Scaled(NamedTuple):
    gradient: str
    inverse: str


def with_scales(graph: Graph, edits: Iterable[Scale]) -> tuple[Graph, dict[str, str]]:
    """The float32 graph with these scales, and the new names of the products that had to give up theirs."""
    writer = _Writer(graph, {graph.by_name[edit.name]: edit for edit in edits})
    return graph.with_nodes(writer.build.nodes()), writer.renamed


class _Writer:
    def __init__(self, graph: Graph, edits: dict[Node, Scale]) -> None:
        self.build = build = Builder(graph)
        self._op = functools.partial(build.op, T=DT_FLOAT)
        self.renamed: dict[str, str] = {}
        self._has_loops = any(node.op == "Enter" for node in graph)
        self._ranks = {t: rank for node, edit in edits.items() for t, rank in zip(node.inputs, edit.ranks)}
        self._norms: dict[Tensor, str] = {}
        # The name of each product's true result.
        self._unscaled = {
            node.outputs[0]: node.name
            if node in graph.fetched
            else build.names.fresh(f"{node.name}/castwise_unscaled")
            for node in edits
        }
        for result, name in self._unscaled.items():
            build.replace_uses(result, name)
        # A layer's two gradient products share one scaled copy, and so one cast.
        consumers = collections.defaultdict(list)
        for node, edit in edits.items():
            for index in edit.operands:
                consumers[node.inputs[index], len(edit.operands), edit.per_example].append(node)
        scaled = {key: self._scaled(*key, products) for key, products in consumers.items()}
        for node, edit in edits.items():
            form = len(edit.operands), edit.per_example
            self._rewire(node, {index: scaled[(node.inputs[index], *form)] for index in edit.operands})

    def _scaled(
        self, gradient: Tensor, gradients_per_product: int, per_example: bool, products: Sequence[Node]
    ) -> _Scaled:
        others = dict.fromkeys(t for node in products for t in node.data() if t is not gradient)
        norms = [self._forward_norm(t, products[0]) for t in others if gradients_per_product == 1]
        self._begin(products[0], next(iter(others)) if norms else gradient)
        values, rank = self._unscaled.get(gradient, gradient.name), self._ranks[gradient]
        sizes = self._op("Abs", values)
        small, large = (self._norm_bound(sizes, factor, rank, per_example) for factor in _FACTORS)
        norm = self._op("SelectV2", self._op("Less", small, _LARGEST_SMALL), small, large)
        # Two gradients share the range equally.
        partner: Any = 1.0 if gradients_per_product == 1 else math.sqrt(_LARGEST)
        for other in norms:
            partner = self._op("Maximum", other, partner)
        ratio = self._op("Mul", self._op("Mul", norm, 1 / _LARGEST), partner)
        # An inf or NaN among the operands stays where it is, as in float32, and the rest go unscaled.
        ratio = self._op("SelectV2", self._op("Less", ratio, _HUGE), self._op("Maximum", ratio, _TINY), 1.0)
        exponent = self._op("Ceil", self._op("Mul", self._op("Log", ratio), 1 / math.log(2)))
        inverse = self._op("Pow", 2.0, exponent)
        return _Scaled(self._op("Mul", values, self._op("Reciprocal", inverse)), inverse)

    def _rewire(self, product: Node, operands: dict[int, _Scaled]) -> None:
        self._begin(product, product.outputs[0])
        name, unscaled = product.name, self._unscaled[product.outputs[0]]
        for index, scaled in operands.items():
            self.build.rewire(name, index, scaled.gradient)
        if unscaled == name:
            name = self.renamed[product.name] = self.build.names.fresh(f"{name}/castwise")
            self.build.copy(product, name).input[:] = self.build.edit(product.name).input
        *first, last = (scaled.inverse for scaled in operands.values())
        result = functools.reduce(lambda value, inverse: self._op("Mul", value, inverse), first, name)
        self._op("Mul", result, last, name=unscaled)

    def _forward_norm(self, tensor: Tensor, product: Node) -> str:
        if tensor not in self._norms:
            self._begin(product, tensor)
            self._norms[tensor] = self._norm(self._unscaled.get(tensor, tensor.name), self._ranks[tensor])
        return self._norms[tensor]

    def _norm_bound(self, sizes: str, factor: float, rank: int, per_example: bool) -> str:
        """The norm, if the squares of `sizes * factor` fit float32, and otherwise more or NaN."""
        moved = self._op("Maximum", self._op("Mul", sizes, factor), _SMALLEST_ROOT)
        return self._op("Mul", self._norm(moved, rank, per_example), 1 / factor)

    def _norm(self, values: str, rank: int, per_example: bool = False) -> str:
        return self._op("Sqrt", self._sum(self._op("Square", values), rank, per_example))

    def _sum(self, values: str, rank: int, per_example: bool) -> str:
        if rank < 0:
            values, rank = self._op("Reshape", values, (-1,)), 1
        return self._op("Sum", values, tuple(range(int(per_example), rank)), keep_dims=per_example)

    def _begin(self, product: Node, beside: Tensor) -> None:
        self.build.at(product, f"{product.name}/castwise_scale/", beside.node.name if self._has_loops else "")
