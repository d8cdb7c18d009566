"""Finds what couples the examples of a batch, in the graph of a step on one part of it.

The domain is that of `values.py`. The analysis runs forward from the data, whose batch size must be unknown
so that every use of it is an op, and to a fixed point in loops. For example, in
`reduce_sum(mask * losses) / reduce_sum(mask)`, `losses` are `Rows` and their sum is a `Total`. The divisor
depends on the data alone, so it is a statistic, which is `Shared` once it is replaced by the whole batch's.
The quotient is then a `Total` of degree 1, and its square root would be `Coupled`.

Where degrees differ, as in a sum plus a regulariser, it edits the graph to bring them to 0.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import tensorflow as tf

from castwise.base.tf import editing
from castwise.graph_rewrite.graph import functions, opinfo
from castwise.keras_models.splitting import axes, shapes
from castwise.keras_models.splitting.values import (
    RANDOM,
    Counted,
    Coupled,
    Indices,
    Read,
    Relation,
    Rows,
    Shared,
    Sizes,
    Statistic,
    Total,
    join,
    mixed_by,
    named,
    sources_of,
)

# Linear in all their floating-point inputs together.
_SUMS = opinfo.SUMS | {"Pack", "ConcatV2", "Select", "SelectV2"}
# Linear in each input, and the power of it that the result has. The others are linear in their first alone.
_POWERS = {
    **dict.fromkeys(("Mul", "MulNoNan", "MatMul", "Einsum", "BatchMatMul", "BatchMatMulV2"), (1, 1)),
    **dict.fromkeys(("RealDiv", "Div", "DivNoNan"), (1, -1)),
    **dict.fromkeys(("Reciprocal", "Inv"), (-1,)),
    **dict.fromkeys(opinfo.VIEWS, (1,)),
    **dict.fromkeys(("Cast", "Neg", "Sum", "Mean", "Cumsum", "Transpose", "Tile", "BroadcastTo"), (1,)),
    **dict.fromkeys(("Slice", "StridedSlice", "GatherV2", "Unpack", "ReverseV2", "Pad"), (1,)),
    **dict.fromkeys(("UnsortedSegmentSum", "CheckNumerics", "Snapshot", "MatrixDiagPartV3"), (1,)),
}
_KEEPS_INDICES = frozenset(("Identity", "StopGradient", "Cast", "ExpandDims"))
_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceStridedSliceAssign")


class Write(NamedTuple):
    variable: int
    # What is assigned or, if it `adds`, added. It is the second input of `op`.
    value: Relation
    op: tf.Operation
    adds: bool
    # The variable's value before, if the step has read it.
    previous: tf.Tensor | None


class Analysis:
    """Starts at the next op of the graph being traced. `share` is the part's fraction of the examples."""

    def __init__(self, rows: Sequence[tf.Tensor], share: tf.Tensor, waives_batch_norm: bool) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        # The name scopes of batch norm layers, for the caller to fill.
        self.batch_norms: set[str] = set()
        self.statistics: list[tuple[tf.Tensor, int]] = []
        self.writes: dict[tf.Operation, Write] = {}
        self.seeds: set[int] = set()
        # The variables that the optimizer would have changed by now.
        self.updated: set[int] = set()
        self.edited: list[tf.Operation] = []
        self._share = share
        self._waives_batch_norm = waives_batch_norm
        self._values: dict[Any, Relation] = {_key(share): Shared(degree=1), **{_key(x): Rows() for x in rows}}
        self._seen = set(self.graph.get_operations())
        self._latest: dict[int, tf.Tensor] = {}
        self._bodies: dict[tuple[tf.Operation, str], Any] = {}

    def of(self, tensor: tf.Tensor) -> Relation:
        if _key(tensor) in self._values:
            return self._values[_key(tensor)]
        if tensor.dtype == tf.resource:
            return self._values.setdefault(_key(tensor), Shared(frozenset([Read(variable_id(tensor))])))
        return Shared()

    def assume(self, tensor: tf.Tensor, value: Relation) -> None:
        self._values[_key(tensor)] = value

    def advance(self) -> None:
        """Takes in the ops that have been traced since the last call."""
        for op in self._unseen():
            self._visit(op)

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """Leaves out the ops that are traced meanwhile."""
        self.advance()
        yield
        self._unseen()

    def _unseen(self) -> list[tf.Operation]:
        ops = [op for op in self.graph.get_operations() if op not in self._seen]
        self._seen.update(ops)
        return ops

    def _visit(self, op: tf.Operation) -> None:
        if op.type == "Placeholder":
            return
        try:
            results = self._results(op, [self.of(tensor) for tensor in op.inputs])
        except axes.Unknown:
            reason = f"a rank or an axis of {named(op)} is unknown, so it may mix the examples of a batch"
            results = [Coupled(reason=reason)] * len(op.outputs)
        for tensor, value in zip(op.outputs, results):
            self.assume(tensor, self._checked(tensor, value))

    def _checked(self, tensor: tf.Tensor, value: Relation) -> Relation:
        op = tensor.op
        if isinstance(value, Rows) and tensor.dtype != tf.variant and tensor.shape.rank is not None:
            # Its size was fixed by an operand that has a row for each position in the batch.
            return value if tensor.shape[value.axis : value.axis + 1].as_list() == [None] else mixed_by(op)
        if isinstance(value, Total) and not value.sources and op.graph is self.graph:
            self.statistics.append((tensor, value.degree))
            return Shared(frozenset([Statistic(len(self.statistics) - 1)]))
        return value

    def _results(self, op: tf.Operation, inputs: list[Relation]) -> list[Relation]:
        if op.type in functions.CALLS:
            return self._call(op, inputs)
        if op.type == "IdentityN":
            return inputs
        if op.type in ("Shape", "ShapeN", "Size"):
            pairs = zip(op.inputs, inputs)
            return [
                v if isinstance(v, Coupled) else shapes.shape_of(x, v, op.type == "Size") for x, v in pairs
            ]
        if op.type == "Unpack" and isinstance(inputs[0], Sizes):
            return [inputs[0].but(entries=(entry,)) if entry else Shared() for entry in inputs[0].entries]
        result = self._result(op, inputs)
        if op.type in opinfo.BATCH_NORMS and isinstance(inputs[0], Rows):
            if self._waives_batch_norm:
                normed = inputs[0].but(sources=sources_of(inputs) | {RANDOM})
                return [normed, *[Shared(frozenset([RANDOM]))] * 5]
            result = _batch_norm(op) if isinstance(result, Coupled) else result
            return [result, *[_batch_norm(op)] * 5]
        return [result] * len(op.outputs)

    def _result(self, op: tf.Operation, inputs: list[Relation]) -> Relation:
        if op.type == "Const":
            return Shared(is_zero=op.outputs[0].shape.num_elements() == 1 and _is_zero(op.outputs[0]))
        if op.type in ("Rank", "VariableShape", "TensorListLength"):
            return Shared()
        if op.type in ("TensorListReserve", "EmptyTensorList"):
            return Shared(is_zero=True) if isinstance(inputs[1], Shared) else mixed_by(op)
        if op.type.startswith(_WRITES) or _is_increment(op):
            return self._write(op, inputs)
        if op.type in opinfo.VARIABLE_READS:
            inputs = [self._read(op, inputs[0]), *inputs[1:]]
        coupled = [value for value in inputs if isinstance(value, Coupled)]
        if coupled:
            return min(coupled, key=lambda value: isinstance(value, Counted))
        if op.type in ("TensorListSetItem", "TensorListPushBack"):
            return join(op, inputs[0], inputs[-1]) if isinstance(inputs[-2], (Shared, Rows)) else mixed_by(op)
        if op.type in ("TensorListGetItem", "TensorListStack", "TensorListFromTensor"):
            # The last is the shape of an element.
            inputs = [*inputs[:-1], Shared()]
        sources = self._sources(op, inputs)
        if all(isinstance(value, Shared) and not value.degree for value in inputs):
            return Shared(sources)
        if op.type in ("ZerosLike", "OnesLike"):
            like = inputs[0]
            if not isinstance(like, Rows):
                return Shared(is_zero=op.type == "ZerosLike")
            return Rows(like.layout.sources, 0, like.axis, like.layout)
        result = shapes.result(op, inputs) if any(isinstance(v, (Rows, Sizes)) for v in inputs) else None
        result = result or self._computed(op, inputs)
        if op.name.startswith(tuple(self.batch_norms)):
            is_statistic = isinstance(result, (Total, Coupled))
            if self._waives_batch_norm and (is_statistic or result.degree):
                return Shared(frozenset([RANDOM]))
            if is_statistic:
                return _batch_norm(op)
        if op.type.startswith("Stateless") and isinstance(result, Rows) and not sources:
            return Coupled(
                reason=f"{named(op)} has a constant seed, so every part would draw the same numbers"
            )
        return result.but(sources=result.sources | sources)

    def _sources(self, op: tf.Operation, inputs: list[Relation]) -> frozenset:
        is_constant = op.type.startswith("Stateless") and not sources_of(inputs)
        if is_constant or not opinfo.info(op.type).random:
            return sources_of(inputs)
        seeds = sources_of(v for x, v in zip(op.inputs, inputs) if not x.dtype.is_floating)
        self.seeds.update(source.variable for source in seeds if isinstance(source, Read))
        return sources_of(inputs) - {source for source in seeds if isinstance(source, Read)} | {RANDOM}

    def _computed(self, op: tf.Operation, inputs: list[Relation]) -> Relation:
        """The result of arithmetic on rows, totals and shared values."""
        if op.type in opinfo.CONV_INPUT_GRADIENTS:
            inputs = [Shared(), *inputs[1:]]
        rows = {index: value for index, value in enumerate(inputs) if isinstance(value, Rows)}
        totals = [value for value in inputs if isinstance(value, Total)]
        if totals and (rows or not _is_linear(op, inputs)):
            use = "combined with each example" if rows else "used non-linearly"
            return Coupled(
                reason=f"{totals[0].origin} is taken over the batch, and then {use} by {named(op)}"
            )
        has_indices = any(isinstance(value, Indices) for value in inputs)
        if any(isinstance(value, Sizes) for value in inputs) or (
            has_indices and not _keeps_indices(op, inputs)
        ):
            return mixed_by(op)
        degree = self._degree(op, inputs)
        if degree is None:
            return Counted(reason=f"the result of {named(op)} depends on the number of examples in a batch")
        if not rows:
            return totals[0].but(degree=degree) if totals else Shared(degree=degree)
        destinations = {axes.destination(op, index, value.axis) for index, value in rows.items()}
        first = max(rows.values(), key=lambda value: (value.layout.repeats or 0, value.layout.rows or 0))
        if len(destinations) > 1 or not all(value.layout.matches(first.layout) for value in rows.values()):
            return mixed_by(op)
        (axis,) = destinations
        if isinstance(axis, int):
            return first.but(axis=axis, degree=degree)
        if axis is None or (op.type == "Mean" and not op.outputs[0].dtype.is_floating):
            return mixed_by(op)
        if op.type == "Mean" and first.layout.selection:
            return self._mean_of_selection(op, first.axis)
        return Total(degree=degree + (op.type != "Mean"), origin=named(op))

    def _degree(self, op: tf.Operation, inputs: list[Relation]) -> int | None:
        powers = _POWERS.get(op.type, ())
        if powers and _keeps_fractions(op) and not any(value.degree for value in inputs[len(powers) :]):
            return sum(power * value.degree for power, value in zip(powers, inputs))
        terms = _terms(op, inputs) if op.type in _SUMS else dict(enumerate(inputs))
        degrees = {value.degree for value in terms.values()}
        if degrees <= {0} or (op.type in _SUMS and len(degrees) == 1):
            return max(degrees, default=0)
        to_scale = {index: value.degree for index, value in terms.items() if value.degree}
        is_needed = op.type in _SUMS or any(isinstance(value, Rows) for value in inputs)
        if (
            not is_needed
            or op.graph is not self.graph
            or not all(op.inputs[i].dtype.is_floating for i in to_scale)
        ):
            return None
        for index, degree in to_scale.items():
            self._edit(op, index, lambda x, degree=degree: scaled(x, self._share, -degree))  # type: ignore[misc]
        return 0

    def _mean_of_selection(self, op: tf.Operation, axis: int) -> Relation:
        """Parts select different numbers of rows, or none, so this divides their sum by the batch's count."""
        if op.graph is not self.graph:
            return mixed_by(op)

        def mean(rows: tf.Tensor) -> tf.Tensor:
            count = tf.cast(tf.shape(rows)[axis], tf.float32)
            return tf.reduce_sum(rows, axis, keepdims=True) / tf.cast(count, rows.dtype)

        for new in self._edit(op, 0, mean):
            self._visit(new)
        value = self.of(op.inputs[0])
        return mixed_by(op) if isinstance(value, Coupled) else value

    def _edit(self, op: tf.Operation, index: int, change: Callable[[Any], Any]) -> list[tf.Operation]:
        with tf.name_scope("whole_batch"):
            editing.set_input(op, index, change(op.inputs[index]))
        added = self._unseen()
        self.edited += [*added, op]
        return added

    def _read(self, op: tf.Operation, handle: Relation) -> Relation:
        variables = {source.variable for source in handle.sources}
        if variables & self.updated:
            return Coupled(
                reason=f"{named(op)} reads a weight after its update, which comes after the last part"
            )
        if op.type == "ReadVariableOp" and op.graph is self.graph:
            self._latest.update(dict.fromkeys(variables, op.outputs[0]))
        written = {write.variable for write in self.writes.values()}
        return Shared(frozenset(Read(variable, variable in written) for variable in variables))

    def _write(self, op: tf.Operation, inputs: list[Relation]) -> Relation:
        """Keras 3 adds to a variable by assigning a sum, so that sum counts as the write."""
        if self._waives_batch_norm and op.name.startswith(tuple(self.batch_norms)):
            return Shared()
        is_sum = op.type in opinfo.SUMS
        if op.type == "AssignVariableOp" and _is_increment(_origin(op.inputs[1]).op):
            return Shared()
        handle = self.of(_origin(op.inputs[0]).op.inputs[0]) if is_sum else inputs[0]
        value = inputs[1] if is_sum or op.type.startswith("Assign") else mixed_by(op)
        if isinstance(value, Sizes) and None not in value.entries:
            value = Total(value.sources, 1)
        if op.type == "ResourceScatterAdd" and type(inputs[1]) is Rows and not inputs[2].degree:
            is_linear = type(inputs[2]) in (Rows, Shared)
            value = Total(sources_of(inputs[1:]), 1) if is_linear else value
        for source in handle.sources:
            previous = self._latest.pop(source.variable, None)
            self.writes[op] = Write(source.variable, value, op, op.type != "AssignVariableOp", previous)
        return Shared(frozenset(Read(source.variable, True) for source in handle.sources))

    def _call(self, op: tf.Operation, inputs: list[Relation]) -> list[Relation]:
        if op.type in functions.PLAIN_CALLS:
            return self._body(op, op.get_attr("f").name, inputs)
        earlier = set(self.writes)
        if op.type in functions.LOOPS:
            results, previous = inputs, None
            while results != previous:
                previous, returned = results, self._body(op, op.get_attr("body").name, results)
                results = [join(op, *pair) for pair in zip(previous, returned)]
            (condition,) = self._body(op, op.get_attr("cond").name, results)
        else:
            names = ("then_branch", "else_branch")
            branches = (
                op.get_attr("branches") if op.type in ("Case", "StatelessCase") else map(op.get_attr, names)
            )
            condition, (results, *others) = inputs[0], [self._body(op, f.name, inputs[1:]) for f in branches]
            for other in others:
                results = [join(op, *pair) for pair in zip(results, other)]
        if isinstance(condition, Shared):
            return [
                value if tensor.dtype == tf.resource else value.but(sources=value.sources | condition.sources)
                for tensor, value in zip(op.outputs, results)
            ]
        coupled = Coupled(reason=f"the condition of {named(op)} depends on the batch")
        for key in set(self.writes) - earlier:
            self.writes[key] = self.writes[key]._replace(value=coupled)
        return [coupled] * len(op.outputs)

    def _body(self, op: tf.Operation, function: str, arguments: list[Relation]) -> list[Relation]:
        if (op, function) not in self._bodies:
            given = op.outputs if op.type in functions.LOOPS else op.inputs[len(op.inputs) - len(arguments) :]
            self._bodies[op, function] = editing.body_of(op, function, given)
        body = self._bodies[op, function]
        for tensor, value in zip(body.inputs, arguments):
            self.assume(tensor, value)
        for inner in body.get_operations():
            self._visit(inner)
        return [self.of(tensor) for tensor in body.outputs]


def variable_id(handle: tf.Tensor) -> int:
    return id(editing.outermost(handle))


def scaled(tensor: tf.Tensor, share: tf.Tensor, power: int) -> tf.Tensor:
    return tensor * tf.cast(share**power, tensor.dtype) if power else tensor


def _key(tensor: tf.Tensor) -> Any:
    return tensor.op, tensor.value_index


def _batch_norm(op: tf.Operation) -> Coupled:
    return Coupled(
        reason=f"{named(op)} is batch normalisation, which takes its statistics from the whole batch. To "
        "take them from each part, which trains differently, pass batch_norm_per_part=True to initialize"
    )


def _is_zero(tensor: tf.Tensor) -> bool:
    return (tensor.dtype.is_floating or tensor.dtype.is_integer) and not axes.constant(tensor).any()


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _is_increment(op: tf.Operation) -> bool:
    """Whether it is the sum in `variable.assign(variable + step)`."""
    read = _origin(op.inputs[0]).op if op.type in ("Add", "AddV2", "Sub") else None
    if read is None or read.type != "ReadVariableOp":
        return False
    writes = (other for other in read.inputs[0].consumers() if other.type == "AssignVariableOp")
    return any(_origin(write.inputs[1]).op is op for write in writes)


def _terms(op: tf.Operation, inputs: list[Relation]) -> dict[int, Relation]:
    """By index, the inputs of a sum that are neither zero, a condition nor an axis."""
    start, stop = int(op.type in ("Select", "SelectV2")), len(inputs) - (op.type == "ConcatV2")
    return {i: inputs[i] for i in range(start, stop) if not getattr(inputs[i], "is_zero", False)}


def _keeps_fractions(op: tf.Operation) -> bool:
    """A cast to an integer and a division of integers round."""
    result = op.outputs[0].dtype
    if op.type == "Cast":
        return bool(result.is_floating or (result.is_integer and op.inputs[0].dtype.is_integer))
    return bool(result.is_floating or op.type not in ("Div", "Mean"))


def _is_linear(op: tf.Operation, inputs: list[Relation]) -> bool:
    totals = [index for index, value in enumerate(inputs) if isinstance(value, Total)]
    if op.type in _SUMS:
        return set(totals) <= set(_terms(op, inputs))
    powers = _POWERS.get(op.type, ())
    return len(totals) == 1 and powers[totals[0] : totals[0] + 1] == (1,) and _keeps_fractions(op)


def _keeps_indices(op: tf.Operation, inputs: list[Any]) -> bool:
    is_moved = op.type == "ExpandDims" and getattr(inputs[0], "column", None) is not None
    return op.type in _KEEPS_INDICES and op.outputs[0].dtype.is_integer and not is_moved
