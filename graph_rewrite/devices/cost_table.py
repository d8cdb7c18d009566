"""How long ops take on one device, from its file in tables/, which benchmarks/op_costs.py writes."""

from __future__ import annotations

import functools
import json
from pathlib import Path

from castwise.graph_rewrite.graph import opinfo, sizes
from castwise.graph_rewrite.graph.view import Node


def kind_of(node: Node) -> str:
    """The row of a table that holds for a matrix op or a cast."""
    if node.op not in opinfo.CONVOLUTIONS:
        return "Cast" if node.op == "Cast" else "MatMul"
    family = "Depthwise" if node.op in opinfo.DEPTHWISE else "Conv"
    if node.op in opinfo.CONV_INPUT_GRADIENTS:
        return f"{family}BackpropInput"
    return f"{family}BackpropFilter" if node.op in opinfo.CONV_FILTER_GRADIENTS else family


def terms(flops: int, elements: int) -> tuple[float, float, float]:
    """What a row's three coefficients are multiplied by, to give microseconds."""
    return 1.0, flops / 1e9, elements / 1e6


class CostTable:
    def __init__(self, costs: dict[str, dict[str, list[float]]]) -> None:
        self._costs = costs

    def saved(self, matrix_op: Node) -> float:
        """The microseconds that one run saves in 16 bits; negative if it loses."""
        kind, flops, elements = kind_of(matrix_op), sizes.flops(matrix_op) or 0, sizes.traffic(matrix_op)
        return self._time(kind, "float32", flops, elements) - self._time(kind, "16-bit", flops, elements)

    def cast(self, elements: int) -> float:
        """The microseconds of a cast, as the mean of both directions."""
        return sum(self._time("Cast", source, 0, 2 * elements) for source in ("float32", "16-bit")) / 2

    def _time(self, kind: str, dtype: str, flops: int, elements: int) -> float:
        return sum(c * term for c, term in zip(self._costs[kind][dtype], terms(flops, elements)))


@functools.lru_cache(maxsize=None)
def load(name: str) -> CostTable:
    return CostTable(json.loads((Path(__file__).with_name("tables") / f"{name}.json").read_bytes())["costs"])
