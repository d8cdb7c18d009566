"""The two runs of a check: one in float32 that measures each op alone, and one with the plan's roundings."""

from __future__ import annotations

import collections
import math
from typing import Any, Container, Mapping

import numpy as np

from castwise.base.tf import eager_ops
from castwise.graph_rewrite.analysis.numerics.roles import Roles
from castwise.graph_rewrite.graph import matmul, opinfo, sizes
from castwise.graph_rewrite.graph.precision import FLOAT16
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.survey import Lowering

from . import samples
from .distances import norm_error, ratio, spread_error
from .effects import Effects, Values, is_random
from .interpreter import Interpreter
from .slicing import Slice

DIFFERENCES = ("Sub", "SquaredDifference")
# A matrix op is tried on as many examples as give it this many rows.
_ENOUGH_ROWS = 96
# One changed choice would change all that follows, however near the tie was.
_CHOICES = opinfo.op_set("ArgMax ArgMin TopK TopKV2 ApproxTopK StatelessMultinomial Where")


class _Counting(Interpreter):
    """In a loop, only the iterations 1, 2, 4 and so on are measured."""

    def __init__(self, part: Slice, effects: Effects) -> None:
        super().__init__(part, effects)
        self.counts: collections.Counter[Node | Tensor] = collections.Counter()

    def _is_measured(self, site: Node | Tensor) -> bool:
        self.counts[site] = count = self.counts[site] + 1
        return not count & (count - 1)


class Reference(_Counting):
    """The run in float32. It samples the `watched` tensors, and tries each lowered op on its true inputs."""

    def __init__(
        self,
        part: Slice,
        effects: Effects,
        lowered: Mapping[Node, Lowering],
        watched: Container[Tensor],
        roles: Roles,
    ) -> None:
        super().__init__(part, effects)
        self._lowered, self._watched, self._roles = lowered, watched, roles
        # For each matrix op that ran, its largest error. In the order of running.
        self.errors: dict[Node, float] = {}
        # For each float16 op, the largest magnitude that it read or wrote.
        self.peaks: dict[Node, float] = {}
        # For each watched subtraction, how many times its operands were larger than its result.
        self.cancellations: dict[Tensor, float] = {}
        self.samples: dict[tuple[Tensor, int], np.ndarray] = {}
        self.decisions: list[int | None] = []
        self.choices: dict[Node, list[Values]] = collections.defaultdict(list)
        # Whether the examples differed at all. One constant input proves nothing.
        self.has_spread = False

    def decide(self, choice: int | None) -> int | None:
        self.decisions.append(choice)
        return choice

    def compute(self, node: Node, inputs: Values) -> Values | None:
        results = super().compute(node, inputs)
        if not results:
            return results
        lowering = self._lowered.get(node)
        if lowering and lowering.dtype == FLOAT16 and node.op not in opinfo.SHAPE_ONLY:
            values = [
                *_floats(node.inputs, node.data(), inputs),
                *_floats(node.outputs, node.results(), results),
            ]
            tested = values if lowering.rounds_result else values[: len(node.data())]
            self.peaks[node] = max(self.peaks.get(node, 0), *map(samples.peak, tested))
        if lowering and node.op in opinfo.ALLOW and self._is_measured(node):
            self.errors[node] = max(self.errors.get(node, 0), self._error(node, lowering, inputs, results[0]))
        elif node.op in DIFFERENCES and node.outputs[0] in self._watched and self._is_measured(node):
            result, found = node.outputs[0], _cancellation(node, inputs, results[0])
            self.cancellations[result] = max(self.cancellations.get(result, 0), found)
        elif _is_choice(node):
            self.choices[node].append(results)
        return results

    def produced(self, tensor: Tensor, value: Any) -> None:
        if tensor in self._watched and self._is_measured(tensor):
            self.samples[tensor, self.counts[tensor]] = samples.elements(value)

    def _error(self, node: Node, lowering: Lowering, inputs: Values, result: Any) -> float:
        inputs, result = _few_examples(node, inputs, result)
        lowered = self._effects.run(node, _rounded_inputs(node, inputs, lowering.dtype))
        if not lowered:
            return 0.0
        actual = samples.rounded(lowered[0], lowering.dtype) if lowering.rounds_result else lowered[0]
        expected, got = (samples.matrix(tensor, self._feature_axis(node)) for tensor in (result, actual))
        error = spread_error(expected, got)
        self.has_spread |= error is not None or (len(expected) == 1 and bool(expected.any()))
        return norm_error(expected, got) if error is None else error

    def _feature_axis(self, node: Node) -> int:
        layout = node.attr("data_format")
        if layout:
            return 1 if layout.s.startswith((b"NC", b"CHANNELS_FIRST")) else -1
        return -2 if node.op in opinfo.MATMULS and self._roles.weights_of(node) is node.inputs[0] else -1


class Rounded(_Counting):
    """The run with the operands and results of the `lowered` ops rounded, around their float32 kernels.

    It takes the reference's branches and choices, so that the two runs stay comparable.
    """

    def __init__(
        self, part: Slice, effects: Effects, lowered: Mapping[Node, Lowering], reference: Reference
    ) -> None:
        super().__init__(part, effects)
        self._lowered, self._reference = lowered, reference
        self._decisions = iter(reference.decisions)
        self._choices = {node: iter(made) for node, made in reference.choices.items()}
        self._watched = {tensor for tensor, _ in reference.samples}
        # For each watched tensor, its largest error by norm.
        self.errors: dict[Tensor, float] = {}

    def decide(self, choice: int | None) -> int | None:
        return next(self._decisions, None)

    def compute(self, node: Node, inputs: Values) -> Values | None:
        lowering = self._lowered.get(node)
        if lowering is None or node.op in opinfo.EXACT or node.op in opinfo.SHAPE_ONLY:
            results = super().compute(node, inputs)
        else:
            results = super().compute(node, _rounded_inputs(node, inputs, lowering.dtype))
            if results and lowering.rounds_result:
                for tensor in node.results():
                    results[tensor.port] = samples.rounded(results[tensor.port], lowering.dtype)
        made = next(self._choices[node], None) if results and node in self._choices else None
        if results and made:
            keeps_own = [tensor.slot.lowerable and not is_random(node) for tensor in node.outputs]
            return [own if keep else theirs for own, theirs, keep in zip(results, made, keeps_own)]
        return results

    def produced(self, tensor: Tensor, value: Any) -> None:
        if tensor in self._watched and self._is_measured(tensor):
            expected, actual = (
                self._reference.samples.get((tensor, self.counts[tensor])),
                samples.elements(value),
            )
            if expected is not None and expected.shape == actual.shape:
                self.errors[tensor] = max(self.errors.get(tensor, 0), norm_error(expected, actual))


def _is_choice(node: Node) -> bool:
    return node.op in _CHOICES or (is_random(node) and not Effects.repeats(node))


def _floats(tensors: list[Tensor], wanted: list[Tensor], values: Values) -> Values:
    return [value for tensor, value in zip(tensors, values) if tensor in wanted]


def _rounded_inputs(node: Node, inputs: Values, dtype: str) -> Values:
    return [
        samples.rounded(value, dtype) if slot.lowerable else value for value, slot in zip(inputs, node.slots)
    ]


def _few_examples(node: Node, inputs: Values, result: Any) -> tuple[Values, Any]:
    """The op's inputs and result at a few positions of the result's first axis, if it can be cut there."""
    shape, shapes = eager_ops.shape_of(result), list(map(eager_ops.shape_of, inputs))
    count = max(2, math.ceil(_ENOUGH_ROWS / max(sizes.product(shape[1:-1]), 1)))
    if len(shape) < 2 or shape[0] <= count:
        return inputs, result
    written = matmul.equation(node)
    equation = written and written.expanded(list(map(len, shapes)))
    if equation:
        axes = [term.find(equation.result[0]) for term in equation.operands]
    elif node.op in opinfo.CONVOLUTIONS - opinfo.CONV_INPUT_GRADIENTS - opinfo.CONV_FILTER_GRADIENTS:
        axes = [0, -1]
    else:
        return inputs, result
    positions = np.linspace(0, shape[0] - 1, count).astype(np.int64)
    cut = [
        samples.taken(value, positions, axis) if axis >= 0 and sizes_of[axis] == shape[0] else value
        for value, axis, sizes_of in zip(inputs, axes, shapes)
    ]
    return cut, samples.taken(result, positions, 0)


def _cancellation(node: Node, inputs: Values, result: Any) -> float:
    def size(values: np.ndarray, is_squared: bool = False) -> float:
        values = values[np.isfinite(values)].astype(np.float64)
        return math.sqrt((values if is_squared else np.square(values)).mean()) if values.size else 0.0

    left = size(samples.elements(result), node.op == "SquaredDifference")
    return ratio(size(samples.elements(inputs[0])), left) if left else 0.0
