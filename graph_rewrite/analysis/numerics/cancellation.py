"""Finds the matrix ops whose result a subtraction cancels, and those that count whole numbers.

The domain is a `Polynomial` for each tensor: the variables and the matrix ops that it is built on. It runs
forward through the whole program. A variance is `mean(x * x) - mean(x) * mean(x)`, and a distance
`x * x - 2 * x @ y + y * y`. What they share is a matrix op on one side only, and another side that is built
on that op's own operands. A norm after a layer has the same matrix op on both sides, so its rounding cancels.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import types_pb2

from castwise.graph_rewrite.analysis.flow import is_real, is_write
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import constants, functions, opinfo, sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor

# A longer polynomial, such as a stream of residuals, counts as a new variable.
_MOST_VARIABLES = 12
# A function is read again for each call, up to this many times.
_MOST_READINGS = 8
# Terms whose sizes differ by more, such as scores and a mask, are not nearly equal.
_LARGEST_RATIO = 2**12

_DIAGONALS = frozenset(("DiagPart", "MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3"))
_MOVES = (opinfo.EXACT - {"Relu", "Relu6", "ReluGrad", "Relu6Grad"}) | opinfo.CONTROL_FLOW | _DIAGONALS
_MOVES |= {"Cast", "Conj", "ReadVariableOp", "ResourceGather", "CheckNumerics", "ExtractImagePatches"}
_TOTALS = frozenset(("Sum", "Cumsum", "SegmentSum", "UnsortedSegmentSum"))
_SQUARES = frozenset(("Square", "SquaredDifference", "Pow", "L2Loss", "EuclideanNorm"))
_DIVISIONS = frozenset(("RealDiv", "Div", "DivNoNan"))
_KEEP_WHOLE = _MOVES | opinfo.SUMS | opinfo.MULTIPLICATIONS | _TOTALS | opinfo.ALLOW | {"Relu", "Square"}
_POLYNOMIAL = _KEEP_WHOLE - {"Relu"} | _SQUARES | _DIVISIONS | opinfo.AVERAGES | {"Sqrt"}
_SUBTRACTIONS = ("Sub", "SquaredDifference")


@dataclasses.dataclass(eq=False)
class MatmulTerm:
    """One evaluation of a matrix op, and the variables that its operands are built on."""

    node: Node
    variables: frozenset[object]
    is_layer: bool


class Polynomial(NamedTuple):
    variables: frozenset[object] = frozenset()
    squared: frozenset[object] = frozenset()
    products: frozenset[MatmulTerm] = frozenset()
    negated: bool = False
    # If it holds only whole numbers, the largest that they can be.
    whole: float | None = None

    def reach(self) -> frozenset[object]:
        return self.variables.union(*(product.variables for product in self.products))


def _variable(whole: float | None = None) -> Polynomial:
    return Polynomial(frozenset([object()]), whole=whole)


class Cancellation:
    def __init__(self, program: Program, written: Mapping[Tensor, Sequence[Tensor]]) -> None:
        """`written` has the values to follow into each variable."""
        # For each matrix op, the subtraction that cancels it.
        self.cancelled: dict[Node, Node] = {}
        # For each matrix op on whole numbers, the largest that it must hold exactly, and where that is.
        self.counting: dict[Node, tuple[float, Tensor]] = {}
        self._ranges, self._roles, self._flow = program.ranges, program.roles, program.flow
        self._backward = program.backward.ops
        self._written = written
        self._held: dict[Tensor, Polynomial] = {}
        self._readings: collections.Counter[Body] = collections.Counter()
        # A step may read the statistics that the step before it has written.
        for _ in range(2):
            self._readings.clear()
            for root in program.roots:
                self._read(root, ())
            if not any(terms.products for terms in self._held.values()):
                break

    def _read(self, body: Body, arguments: Sequence[Polynomial]) -> list[Polynomial]:
        self._readings[body] += 1
        if self._readings[body] > _MOST_READINGS:
            return []
        # A loop's variable counts as the value that it starts with.
        known, fed = dict(zip(body.arguments(), arguments)), body.analysed.fed
        for node in body.analysed:
            if is_write(node):
                self._write(node, known)
            if node in body.callees:
                self._call(node, body.callees[node], known)
            elif node.op == "IdentityN":
                known.update((node.outputs[i], term) for i, term in self._operands(node, known).items())
            elif node.outputs and is_real(node.outputs[0]) and node.outputs[0] not in known:
                result = None if node in fed else self._evaluate(body, node, self._operands(node, known))
                if result:
                    known.update(dict.fromkeys(filter(is_real, node.outputs), result))
            for tensor in node.outputs:
                if tensor not in known and is_real(tensor):
                    known[tensor] = _variable()
        return [known.get(tensor) or Polynomial() for tensor in body.results()]

    def _call(self, call: Node, callees: Mapping[str, Body], known: dict[Tensor, Polynomial]) -> None:
        passed = [known.get(tensor) or Polynomial() for tensor in functions.arguments_of(call)]
        for name, callee in callees.items():
            results = self._read(callee, passed)
            for tensor, result in zip(call.outputs, results if functions.returns_from(call, name) else ()):
                known[tensor] = _joined([known[tensor], result]) if tensor in known else result

    def _write(self, node: Node, known: Mapping[Tensor, Polynomial]) -> None:
        variable = self._flow.origin(node.inputs[0])
        for terms in (known[t] for t in node.inputs[1:] if t in known and t in self._written[variable]):
            # A norm's moving statistics are taken from a layer, and subtracted from it again.
            products = frozenset(product for product in terms.products if not product.is_layer)
            terms = terms._replace(products=products, negated=terms.negated != (node.op in opinfo.DECREMENTS))
            self._held[variable] = _joined([known.get(node.inputs[0]) or _variable(), terms])

    def _operands(self, node: Node, known: Mapping[Tensor, Polynomial]) -> dict[int, Polynomial]:
        """By the input's index. A variable stands for what has been written to it."""
        found = {}
        for index, tensor in enumerate(node.inputs):
            is_variable = tensor.slot.is_ref or tensor.slot.dtype == types_pb2.DT_RESOURCE
            term = (is_variable and self._held.get(self._flow.origin(tensor))) or known.get(tensor)
            if term:
                found[index] = term
        return found

    def _evaluate(self, body: Body, node: Node, operands: Mapping[int, Polynomial]) -> Polynomial | None:
        op, terms = node.op, list(operands.values())
        if op == "Const":
            whole = _largest_whole(node)
            return Polynomial(whole=whole) if self._roles.is_constant(node.outputs[0]) else _variable(whole)
        if op == "Cast" and not is_real(node.inputs[0]):
            return _variable(_largest_cast(node.inputs[0]))
        if op == "OneHot":
            return _variable(_joined(terms).whole)
        if op in opinfo.IGNORE_VALUES:
            return Polynomial(whole=1)
        if is_write(node):
            return operands.get(0)
        if op in ("Floor", "Ceil", "Round", "Rint", "Range"):
            return _variable(math.inf if op != "Range" or _joined(terms).whole is not None else None)
        if not terms or op not in _POLYNOMIAL or node in self._backward:
            return _variable(terms[0].whole) if op == "Relu" else None
        if op in opinfo.SUMS or op in _SUBTRACTIONS:
            self._check_sum(body, node, operands)
        result = _joined(terms[:1] if op in _DIVISIONS or op == "Pow" else terms)
        result = result._replace(whole=_whole_result(node, terms))
        if op in _SQUARES:
            return result._replace(squared=result.variables, negated=False)
        if op in _DIAGONALS:
            # Its elements are rounded apart from those that they are subtracted from.
            return result._replace(products=frozenset(map(dataclasses.replace, result.products)))
        if op in opinfo.ALLOW:
            self._check_counting(node, operands, result)
            return self._product(node, operands, result)
        if op in opinfo.MULTIPLICATIONS and all(term.variables for term in terms):
            return _multiplied(terms, result)._replace(negated=False)
        # Grappler turns `a - b + 1` into `a + (1 - b)`.
        if op == "Sub" and (terms[1].products - terms[0].products or not terms[0].variables):
            return result._replace(negated=not terms[1].negated)
        is_scaling = op in opinfo.MULTIPLICATIONS or op in _DIVISIONS
        if op == "Neg" or (is_scaling and any(self._ranges[body][t].hi < 0 for t in node.inputs)):
            return result._replace(negated=not result.negated)
        return result

    def _product(self, node: Node, operands: Mapping[int, Polynomial], joined: Polynomial) -> Polynomial:
        weights = self._roles.weights_of(node)
        if weights:
            own = operands[node.inputs.index(weights)].variables
            # A matrix that is applied twice in a row projects.
            if not any(own <= term.reach() for i, term in operands.items() if node.inputs[i] is not weights):
                return _variable()._replace(
                    products=frozenset([MatmulTerm(node, joined.variables, True)]), negated=joined.negated
                )
        variables = joined.reach() if weights else joined.variables
        products = joined.products | {MatmulTerm(node, variables, False)}
        return _multiplied(list(operands.values()), joined)._replace(variables=variables, products=products)

    def _check_sum(self, body: Body, node: Node, operands: Mapping[int, Polynomial]) -> None:
        if node.op not in _SUBTRACTIONS and len({term.negated for term in operands.values()}) < 2:
            return
        sizes = [self._ranges[body][tensor].size for tensor in node.inputs]
        if max(sizes) > _LARGEST_RATIO * min(sizes) and max(sizes) > _LARGEST_RATIO:
            return
        sides = list(operands.values())
        # In a sum of many, a term meets those of the other sign.
        if node.op not in _SUBTRACTIONS:
            sides = [_joined([term for term in sides if term.negated is sign]) for sign in (False, True)]
        if any(_cancels(one, other) for one, other in (sides, sides[::-1])):
            for product in sides[0].products ^ sides[1].products:
                self.cancelled.setdefault(product.node, node)

    def _check_counting(self, node: Node, operands: Mapping[int, Polynomial], result: Polynomial) -> None:
        tensors = [node.inputs[index] for index in operands]
        # What meets weights or a hidden layer's values is a feature, whose rounding is as harmless as theirs.
        if result.whole is None and any(
            self._is_learned(t, term) for t, term in zip(tensors, operands.values())
        ):
            return
        found = zip((*operands.values(), result), (*tensors, node.outputs[0]))
        wholes = [(term.whole, tensor) for term, tensor in found if term.whole is not None]
        if wholes:
            self.counting[node] = max(wholes, key=lambda pair: pair[0])

    def _is_learned(self, tensor: Tensor, terms: Polynomial) -> bool:
        return terms.whole is None and (self._roles.is_stored(tensor) or tensor in self._roles.hidden)


def _joined(terms: Sequence[Polynomial]) -> Polynomial:
    if len(terms) == 1:
        return terms[0]
    wholes = [term.whole for term in terms if term.whole is not None]
    whole = max(wholes) if wholes and len(wholes) == len(terms) else None
    variables = frozenset().union(*(term.variables for term in terms))
    products = frozenset().union(*(term.products for term in terms))
    if max(len(variables), len(products)) > _MOST_VARIABLES:
        return _variable(whole)
    squared = frozenset().union(*(term.squared for term in terms))
    return Polynomial(variables, squared, products, any(term.negated for term in terms), whole)


def _multiplied(factors: Sequence[Polynomial], joined: Polynomial) -> Polynomial:
    return joined._replace(squared=joined.squared | (factors[0].variables & factors[-1].variables))


def _cancels(one: Polynomial, other: Polynomial) -> bool:
    reach = other.reach()
    return any(
        product.variables & other.squared or product.variables <= reach
        if product.is_layer
        else product.variables & other.variables
        for product in one.products - other.products
    )


def _whole_result(node: Node, operands: Sequence[Polynomial]) -> float | None:
    bounds = [term.whole for term in operands if term.whole is not None]
    if node.op not in _KEEP_WHOLE or len(bounds) < len(operands):
        return None
    if node.op in opinfo.SUMS:
        return sum(bounds)
    if node.op in _MOVES or node.op == "Relu":
        return max(bounds)
    if node.op in _TOTALS or node.op == "Square":
        return math.inf
    count = (sizes.summed(node) or math.inf) if node.op in opinfo.ALLOW else 1
    return 0 if 0 in bounds else count * float(np.prod(bounds))


def _largest_whole(constant: Node) -> float | None:
    numbers = constants.stored_numbers(constant.attr("value").tensor)
    if numbers is None or any(np.any(part != np.rint(part)) for part in (numbers[:64], numbers)):
        return None
    return float(np.abs(numbers).max(initial=0))


def _largest_cast(integers: Tensor) -> float | None:
    if integers.node.op == "Const" and integers.slot.dtype in (types_pb2.DT_INT32, types_pb2.DT_INT64):
        return _largest_whole(integers.node)
    source = integers.node.inputs[0] if integers.node.op == "Cast" else integers
    if types_pb2.DT_BOOL in (integers.slot.dtype, source.slot.dtype):
        return 1
    return 255 if tf.as_dtype(integers.slot.dtype).size == 1 else math.inf
