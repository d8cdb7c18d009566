"""Works out the sizes of a typical run: each tensor's `shape_hint`, and how often each node runs.

The domain is shapes without open sizes, with the values of small integer tensors. It runs forward from the
inputs (see inputs.py). Static shapes lose a batch of unknown size at the first Reshape, but with a batch of
8, `[None, 128, 768]` flattened has the hint `[1024, 768]`. Hints steer only costs and memory, never results.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import Shape, internals
from castwise.graph_rewrite.analysis import conditions
from castwise.graph_rewrite.graph import functions, opinfo, shapes, sizes
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor, is_back_edge
from castwise.graph_rewrite.graph.walk import reachable, skip

from .inputs import Inputs

_INTEGERS = (types_pb2.DT_INT32, types_pb2.DT_INT64)
# A longer tensor of integers is data, and no shape or list of axes.
_LONGEST_VALUE = 16
_INPUTS = opinfo.PLACEHOLDERS | opinfo.op_set("""
    _Arg PlaceholderWithDefault IteratorGetNext IteratorGetNextSync OptionalGetValue
    QueueDequeueV2 QueueDequeueManyV2 QueueDequeueUpToV2
""")
_UNCHANGED = opinfo.CONTROL_FLOW | {"Identity", "StopGradient", "ReadVariableOp"}

# TensorLists, stacks and TensorArrays: the ops that make one, fill it from an input, or read from it.
_CONTAINERS = ("EmptyTensorList", "TensorListReserve", "TensorListFromTensor", "StackV2", "TensorArrayV3")
_ADDS_ROWS = {"TensorListFromTensor": 0, "TensorArrayScatterV3": 2}
_TAKES_ITEM = ("TensorListPopBack", "TensorListGetItem", "TensorArrayReadV3", "StackPopV2")
_TAKES_ROWS = ("TensorListStack", "TensorArrayGatherV3")

# For a comparison: which way its first operand has to move to end a loop, and whether equality goes on.
_BOUNDS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}


class ShapeHint(NamedTuple):
    """What a tensor is likely to be. In a loop, that is in the first iteration."""

    shape: Shape = None
    # The elements of a small tensor of integers.
    value: tuple[int, ...] | None = None
    # Whether it rests on a size that neither the graph nor the user has stated.
    guessed: bool = False
    # For a TensorList or a handle to a stack: the node that made it or last added to it.
    container: Node | None = None


class ListContents:
    """What the TensorLists of one program hold."""

    def __init__(self) -> None:
        self.item: dict[Node | None, ShapeHint] = {}
        self.length: dict[Node | None, int] = {}


class ShapeHints:
    """The hints of one body, whose nodes it takes in order."""

    def __init__(
        self, arguments: Sequence[ShapeHint], inputs: Inputs, contents: ListContents, path: str
    ) -> None:
        self.of: dict[Tensor, ShapeHint] = {}
        # For each LoopCond and While.
        self.trips: dict[Node, int] = {}
        self._arguments = arguments
        self._inputs = inputs
        self._contents = contents
        self._path = path

    def add(self, node: Node, results: Sequence[ShapeHint] = (), fed: bool = False) -> None:
        """`results` are those of the function that the node calls, if it was followed."""
        if node.op == "_Arg" and self._arguments:
            results = [self._arguments[node.attr("index").i]]
        elif not self._path and (fed or node.op in _INPUTS):
            results = [ShapeHint(self._inputs.given(tensor)) for tensor in node.outputs]
        elif node.op in _INPUTS and node.op != "_Arg" and any(map(self._inputs.observed, node.outputs)):
            results = [ShapeHint(self._inputs.observed(tensor)) for tensor in node.outputs]
        elif not results and node.outputs:
            results = self._results(node, [self.of.get(tensor, ShapeHint()) for tensor in node.inputs])
        for tensor in node.outputs:
            hint = self._completed(
                tensor, results[tensor.port] if tensor.port < len(results) else ShapeHint()
            )
            self.of[tensor] = hint
            tensor.shape_hint, tensor.guessed = hint.shape, hint.guessed

    def count_runs(self, graph: Graph) -> None:
        """Once all nodes are added."""
        tests = [node for node in graph if node.op == "LoopCond"]
        frames = conditions.frames(graph) if tests else {}
        trips = {frames[node]: self._trips_of_frame(node) for node in tests}
        for node, frame in frames.items():
            node.runs = sizes.product([trips.get(frame[: depth + 1], 1) for depth in range(len(frame))])

    def loop_results(
        self, loop: Node, condition: tuple[ShapeHints, Tensor], after: Sequence[ShapeHint]
    ) -> list[ShapeHint]:
        """For a While, given its condition's result and what its body makes of the first values."""
        before = [self.of[tensor] for tensor in loop.inputs]

        def step(node: Node) -> int | None:
            index = node.attr("index").i if node.op == "_Arg" else None
            return None if index is None else _step(before[index], after[index])

        self.trips[loop] = _trips(condition[1], condition[0].of, step)
        return [_at_the_end(*pair, self.trips[loop]) for pair in zip(before, after)]

    def _completed(self, tensor: Tensor, hint: ShapeHint) -> ShapeHint:
        known, shape = tensor.shape, hint.shape
        if known is not None and min(known, default=0) >= 0:
            return ShapeHint(known, hint.value, hint.guessed and hint.value is not None, hint.container)
        if known is not None:
            fits = shape is not None and len(shape) == len(known)
            shape = tuple([a if a >= 0 else b for a, b in zip(known, shape)]) if shape and fits else known
        if shape and min(shape) < 0:
            shape, guessed = self._inputs.guess(self._path + tensor.name, shape)
            # Only an input's first axis is sure to be the batch.
            return ShapeHint(shape, guessed=guessed or tensor.node.op not in _INPUTS)
        return hint._replace(shape=shape)

    def _results(self, node: Node, inputs: list[ShapeHint]) -> Sequence[ShapeHint]:
        op = node.op
        if op in opinfo.MERGES:
            return [next((hint for hint in inputs if hint.shape is not None), inputs[0])]
        if op in opinfo.EXITS:
            return [self._leaving_loop(node)]
        if op in _UNCHANGED:
            return inputs[:1] * len(node.outputs)
        if op == "IdentityN":
            return inputs
        if op in ("Shape", "ShapeN", "VariableShape"):
            return [
                ShapeHint() if x.shape is None else ShapeHint((len(x.shape),), x.shape, x.guessed)
                for x in inputs
            ]
        if op == "Const":
            is_small = _may_have_value(node.outputs[0], node.outputs[0].shape)
            return [ShapeHint(value=_flat(tf.make_ndarray(node.attr("value").tensor)))] if is_small else ()
        if op in _CONTAINERS or (inputs and inputs[0].container):
            return self._through_container(node, inputs)
        is_static = all(t.shape is not None and min(t.shape, default=0) >= 0 for t in node.outputs)
        has_value = op in opinfo.SHAPE_ONLY or all(hint.value is not None for hint in inputs)
        if is_static and not (has_value and any(_may_have_value(t, t.shape) for t in node.outputs)):
            return ()
        if node.definition is None or not inputs or any(functions.references(node.proto)):
            return ()
        operands = tuple([(t.slot.dtype, x.shape, x.value) for t, x in zip(node.inputs, inputs)])
        attributes = [(key, node.proto.attr[key]) for key in sorted(node.proto.attr) if key[0] != "_"]
        bare = NodeDef(name="op", op=op, attr=dict(attributes)).SerializeToString(deterministic=True)
        guessed = any(hint.guessed for hint in inputs)
        return [ShapeHint(*result, guessed) for result in _infer(bare, operands, has_value)]

    def _through_container(self, node: Node, inputs: list[ShapeHint]) -> Sequence[ShapeHint]:
        op, contents = node.op, self._contents
        container = node if op in _CONTAINERS else inputs[0].container
        result = ShapeHint()
        if op in opinfo.ADDS_ITEM:
            # A TensorList is a value: Grappler has all that start alike come from one op.
            if node.slots[0].dtype == types_pb2.DT_VARIANT:
                contents.length[node] = contents.length.get(container, -1)
                container = node
            contents.item[container] = inputs[opinfo.ADDS_ITEM[op]]
        elif op in _ADDS_ROWS and inputs[_ADDS_ROWS[op]].shape:
            rows = inputs[_ADDS_ROWS[op]]
            contents.length[container], *rest = rows.shape or ()
            contents.item[container] = ShapeHint(tuple(rest), guessed=rows.guessed)
        elif op in ("TensorListReserve", "TensorArrayV3") and inputs[-1].value:
            contents.length[container] = inputs[-1].value[0]
        elif op in _TAKES_ITEM:
            result = contents.item.get(container, result)
        elif op in _TAKES_ROWS and contents.item.get(container, result).shape is not None:
            item = contents.item[container]
            result = ShapeHint(
                (contents.length.get(container, -1), *(item.shape or ())), guessed=item.guessed
            )
        elif op in ("TensorListLength", "TensorArraySizeV3") and contents.length.get(container, -1) >= 0:
            result = ShapeHint((), (contents.length[container],))
        itself = ShapeHint((), container=container)
        opaque = (types_pb2.DT_VARIANT, types_pb2.DT_RESOURCE)
        return [itself if tensor.slot.dtype in opaque else result for tensor in node.outputs]

    def _leaving_loop(self, exit_node: Node) -> ShapeHint:
        first = self.of[exit_node.inputs[0]]
        switch = exit_node.inputs[0].node
        if len(switch.inputs) != 2 or switch.inputs[1].node.op != "LoopCond":
            return first
        return _at_the_end(
            first, self._next(switch.inputs[0].node), self._trips_of_frame(switch.inputs[1].node)
        )

    def _next(self, merge: Node) -> ShapeHint:
        return next((self.of.get(t, ShapeHint()) for t in merge.inputs if is_back_edge(t.node)), ShapeHint())

    def _trips_of_frame(self, condition: Node) -> int:
        if condition not in self.trips:
            self.trips[condition] = _trips(
                condition.inputs[0],
                self.of,
                lambda node: _step(self.of[node.outputs[0]], self._next(node)),
            )
        return self.trips[condition]


def _trips(condition: Tensor, hints: Mapping[Tensor, ShapeHint], step: Callable[[Node], int | None]) -> int:
    """A loop ends when a counter reaches its bound. Any other test is taken to allow the usual length."""
    joins = ("LogicalAnd", "Identity", "Squeeze")
    parts = reachable([condition.node], lambda node: [t.node for t in node.inputs if node.op in joins])
    tests = [node for node in parts if node.op not in joins and node.op != "Const"]
    counts = [_count(test, hints, step) if test.op in _BOUNDS else None for test in tests]
    return max(min([sizes.ASSUMED_LENGTH if n is None else n for n in counts or [None]]), 1)


def _count(test: Node, hints: Mapping[Tensor, ShapeHint], step: Callable[[Node], int | None]) -> int | None:
    first, second = (hints[tensor].value for tensor in test.inputs)
    if not first or not second:
        return None
    moves = [step(skip(tensor, ("Identity", "Cast")).node) or 0 for tensor in test.inputs]
    direction, extra = _BOUNDS[test.op]
    speed = direction * (moves[0] - moves[1])
    return math.ceil((direction * (second[0] - first[0]) + extra) / speed) if speed > 0 else None


def _step(before: ShapeHint, after: ShapeHint) -> int | None:
    return after.value[0] - before.value[0] if before.value and after.value and before.shape == () else None


def _at_the_end(before: ShapeHint, after: ShapeHint, trips: int) -> ShapeHint:
    if after.container:
        return after
    step = _step(before, after)
    if before.value and step is not None:
        return before._replace(value=(before.value[0] + trips * step,))
    return before if before == after else before._replace(value=None)


def _may_have_value(tensor: Tensor, shape: Shape) -> bool:
    return tensor.slot.dtype in _INTEGERS and shape is not None and sizes.product(shape) <= _LONGEST_VALUE


def _flat(array: np.ndarray) -> tuple[int, ...]:
    return tuple(np.ravel(array).tolist())


@functools.lru_cache(maxsize=8192)
def _infer(
    serialized: bytes, operands: tuple[tuple[int, Shape, tuple[int, ...] | None], ...], has_value: bool
) -> list[tuple[Shape, tuple[int, ...] | None]]:
    """Asks TensorFlow's shape function, and for small integers its kernel, about one op on its own."""
    sketch = shapes.empty_sketch()
    node = NodeDef.FromString(serialized)
    node.input.extend(f"input_{index}" for index in range(len(operands)))
    try:
        for name, (dtype, shape, value) in zip(node.input, operands):
            source = sketch.node.add(name=name, op="Placeholder" if value is None else "Const")
            source.attr["dtype"].type = dtype
            if value is not None:
                source.attr["value"].tensor.CopyFrom(tf.compat.v1.make_tensor_proto(value, dtype, shape))
                continue
            shapes.write(source.attr["shape"].shape, shape)
            if dtype == types_pb2.DT_RESOURCE:
                source.op = "VarHandleOp"
                held = node.attr["dtype"].type if "dtype" in node.attr else types_pb2.DT_FLOAT
                source.attr["dtype"].type = held
        sketch.node.append(node)
        with tf.Graph().as_default():
            [op] = tf.import_graph_def(sketch, return_elements=[node.name], name="")
            return [_outcome(tensor, has_value and not op.op_def.is_stateful) for tensor in op.outputs]
    # The assumed sizes may not fit this graph, and the op's static shapes then have to do.
    except (tf.errors.OpError, ValueError, TypeError, OverflowError, IndexError):
        return []


def _outcome(tensor: tf.Tensor, has_value: bool) -> tuple[Shape, tuple[int, ...] | None]:
    shape = internals.shape_of(tensor.shape.as_proto())
    # The length of a list of axes may show only in its value.
    is_short = shape is not None and (shape == (-1,) or 0 <= sizes.product(shape) <= _LONGEST_VALUE)
    if has_value and is_short and tensor.dtype.as_datatype_enum in _INTEGERS:
        value = internals.constant_value(tensor)
        if value is not None:
            return np.shape(value), _flat(value) if np.size(value) <= _LONGEST_VALUE else None
    return shape, None
