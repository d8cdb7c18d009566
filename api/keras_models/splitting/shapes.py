"""Follows the batch size through arithmetic on shapes, and examples through the ops that take a shape.

Each rule gives the op's result, or None if it has nothing to say of these inputs.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, Hashable, Iterable, Optional, Sequence

import tensorflow as tf

from castwise.graph_rewrite.graph import functions, opinfo
from castwise.keras_models.splitting.axes import axes_in, constant, known_entries, rank
from castwise.keras_models.splitting.values import (
    Indices,
    Layout,
    Relation,
    Rows,
    Selection,
    Shared,
    Sizes,
    Total,
    named,
)

Rule = Callable[[tf.Operation, Sequence[Any]], Optional[Relation]]
# Stands for a length that is known only at run time. Being a prime, it cancels only against itself.
_DYNAMIC = 1_000_003

_RULES: dict[str, Rule] = {}


def result(op: tf.Operation, inputs: Sequence[Relation]) -> Relation | None:
    if all(isinstance(value, (Sizes, Shared)) for value in inputs):
        return _filled(op, inputs) or _arithmetic(op, inputs)
    return _RULES[op.type](op, inputs) if op.type in _RULES else None


def shape_of(tensor: tf.Tensor, value: Relation, as_size: bool) -> Relation:
    if not isinstance(value, Rows):
        return Shared()
    sources = value.layout.sources
    if as_size:
        return Sizes(sources, entries=(value.layout._replace(rows=None, repeats=None),))
    return Sizes(
        sources, entries=tuple(value.layout if i == value.axis else None for i in range(rank(tensor)))
    )


def _entries(tensor: tf.Tensor, value: Relation) -> list[Layout | None]:
    return list(value.entries) if isinstance(value, Sizes) else [None] * len(known_entries(tensor))


def _batch_entry(value: Relation) -> tuple[int, Layout] | None:
    found = [(axis, entry) for axis, entry in enumerate(getattr(value, "entries", ())) if entry]
    return found[0] if len(found) == 1 else None


def _product(sizes: Iterable[int | None]) -> int:
    return functools.reduce(operator.mul, (_DYNAMIC if size is None else size for size in sizes), 1)


def _arithmetic(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    if op.type == "Cast" and op.outputs[0].dtype.is_floating:
        if None in inputs[0].entries:
            return None
        is_counted = any(entry.selection for entry in inputs[0].entries)
        return Total(degree=1, origin=named(op)) if is_counted else Shared(degree=1)
    if op.type in ("Equal", "NotEqual"):
        return Shared() if getattr(inputs[0], "entries", 0) == getattr(inputs[1], "entries", 1) else None
    entries = _computed(op, [_entries(tensor, value) for tensor, value in zip(op.inputs, inputs)])
    if entries is None:
        return None
    return Sizes(entries=tuple(entries)) if any(entries) else Shared()


def _computed(op: tf.Operation, operands: list[list[Any]]) -> list[Any] | None:
    first = operands[0]
    if op.type in ("Pack", "ConcatV2"):
        return [entry for operand in operands[: op.get_attr("N")] for entry in operand]
    if op.type in ("Mul", "Prod"):
        factors = [entry for operand in operands for entry in operand if entry]
        is_linear = len(factors) == 1 and op.outputs[0].shape.num_elements() == 1
        return [factors[0]._replace(rows=None, repeats=None)] if is_linear else None
    if op.type in ("BroadcastArgs", "Maximum"):
        return _broadcast_shapes(op, operands)
    if any(entry for operand in operands[1:] for entry in operand):
        return None
    if op.type in opinfo.VIEWS or (op.type == "Cast" and op.outputs[0].dtype.is_integer):
        return first
    if op.type == "GatherV2":
        return [first[index] for index in constant(op.inputs[1]).ravel()]
    if op.type == "Slice":
        start, count = (constant(tensor).item() for tensor in op.inputs[1:])
        return first[start:] if count < 0 else first[start : start + count]
    if op.type == "StridedSlice" and op.inputs[1].shape == [1] and not op.get_attr("ellipsis_mask"):
        start, stop, step = (constant(tensor).item() for tensor in op.inputs[1:])
        if op.get_attr("shrink_axis_mask"):
            return [first[start]]
        start, stop = None if op.get_attr("begin_mask") else start, None if op.get_attr("end_mask") else stop
        return first if op.get_attr("new_axis_mask") else first[start:stop:step]
    return None


def _broadcast_shapes(op: tf.Operation, operands: list[list[Any]]) -> list[Any] | None:
    length = max(map(len, operands))
    sizes = [[1] * (length - len(operand)) + known_entries(x) for x, operand in zip(op.inputs, operands)]
    first, second = ([None] * (length - len(operand)) + operand for operand in operands)
    for one, other, *known in zip(first, second, *sizes):
        is_same = one.matches(other) if one and other else not (one or other) or 1 in known
        if not is_same:
            return None
    return [one or other for one, other in zip(first, second)]


def _filled(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    """A tensor that has a row for each example, and is made from none."""
    if op.type == "Range":
        found = _batch_entry(inputs[1])
        is_plain = found and [known_entries(op.inputs[index]) for index in (0, 2)] == [[0], [1]]
        return Indices(layout=found[1]) if found and is_plain else None
    is_drawn = opinfo.info(op.type).random and "Shuffle" not in op.type
    position = 0 if is_drawn else {"Fill": 0, "BroadcastTo": 1, "Tile": 1}.get(op.type)
    found = None if position is None else _batch_entry(inputs[position])
    if not found or sum(isinstance(value, Sizes) for value in inputs) > 1:
        return None
    if op.type == "Tile" and op.inputs[0].shape[found[0]] != 1:
        return None
    return Rows(degree=sum(v.degree for v in inputs), axis=found[0], layout=found[1]._replace(repeats=None))


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        def on_rows(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
            return rule(op, inputs) if isinstance(inputs[op.type == "Split"], Rows) else None

        _RULES.update(dict.fromkeys(names.split(), on_rows))
        return rule

    return register


@_rule("Reshape")
def _reshape(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    rows, wanted = inputs[0], known_entries(op.inputs[1])
    found, layout = _batch_entry(inputs[1]), rows.layout
    if (not found and (isinstance(inputs[1], Sizes) or -1 not in wanted)) or isinstance(inputs[1], Rows):
        return None
    axis = found[0] if found else wanted.index(-1)
    before = op.inputs[0].shape.as_list() if op.inputs[0].shape.rank else [None] * (rows.axis + 2)
    after = op.outputs[0].shape.as_list() if op.outputs[0].shape.rank else wanted
    repeats, left = divmod(_product([*before[: rows.axis], layout.repeats or 1]), _product(after[:axis]) or 1)
    held = _product([layout.rows, *before[: rows.axis], *before[rows.axis + 1 :]])
    row = _product(after[:axis] + after[axis + 1 :]) or 1
    count = found[1].rows if found else None
    if held % _DYNAMIC and row % _DYNAMIC:
        count, left = held // row, left or held % row
    if left or (count and count % repeats) or (layout.selection and repeats > 1):
        return None
    if getattr(rows, "column", None) is not None and before[-1] != after[-1]:
        return None
    return rows.but(axis=axis, layout=Layout(count, repeats, layout.selection))


@_rule("BroadcastTo")
def _broadcast_to(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    found, axis = _batch_entry(inputs[1]), inputs[0].axis + rank(op.outputs[0]) - rank(op.inputs[0])
    return inputs[0].but(axis=axis) if found and found[0] == axis else None


def _repeated(rows: Rows, times: int | None, divisor: int = 1) -> Relation | None:
    count, repeats, selection = rows.layout
    repeats = _product([repeats or divisor, times])
    if repeats % divisor:
        return None
    count = count and times and count * times // divisor
    return rows.but(layout=Layout(count, repeats // divisor, selection))


@_rule("Tile")
def _tile(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    times = known_entries(op.inputs[1])[inputs[0].axis]
    if not isinstance(inputs[1], Shared):
        return None
    return inputs[0] if times == 1 else _repeated(inputs[0], times)


@_rule("SpaceToBatchND BatchToSpaceND")
def _dilated(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    blocks = int(constant(op.inputs[1]).prod())
    if inputs[0].axis:
        return None
    return _repeated(inputs[0], blocks) if op.type == "SpaceToBatchND" else _repeated(inputs[0], 1, blocks)


@_rule("Split")
def _split(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    is_along_examples = axes_in(op.inputs[0], op.inputs[1]) == [inputs[1].axis]
    return _repeated(inputs[1], 1, len(op.outputs)) if is_along_examples else None


@_rule("Pack ConcatV2")
def _stacked(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    """Whole batches one after the other, or the columns of indices for a GatherNd."""
    tensors, parts = op.inputs[: op.get_attr("N")], inputs[: op.get_attr("N")]
    first, last = parts[0], rank(op.outputs[0]) - 1
    along = (op.get_attr("axis") if op.type == "Pack" else constant(op.inputs[-1]).item()) % (last + 1)
    if not all(
        isinstance(v, Rows) and v.axis == first.axis and v.layout.matches(first.layout) for v in parts
    ):
        return None
    indices = [index for index, value in enumerate(parts) if isinstance(value, Indices)]
    if not indices:
        is_along_examples = op.type == "ConcatV2" and along == first.axis
        return (
            _repeated(first, len(parts)) if is_along_examples and not any(v.degree for v in parts) else None
        )
    widths = [1 if op.type == "Pack" else tensor.shape[-1] for tensor in tensors[: indices[0] + 1]]
    if len(indices) > 1 or along != last or along == first.axis or None in widths:
        return None
    own = parts[indices[0]]
    return (
        own.but(column=sum(widths[:-1]) + (own.column or 0))
        if own.column is not None or widths[-1] == 1
        else None
    )


@_rule("Slice")
def _slice(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    rows, begin, size = inputs
    if not isinstance(begin, Shared) or isinstance(size, Rows) or isinstance(rows, Indices):
        return None
    takes_all = _ends_with_batch(rows, size, rows.axis) or known_entries(op.inputs[2])[rows.axis] == -1
    is_elsewhere = isinstance(size, Sizes) and not _ends_with_batch(rows, size, rows.axis)
    return rows if takes_all and not is_elsewhere and known_entries(op.inputs[1])[rows.axis] == 0 else None


def _ends_with_batch(rows: Rows, end: Relation, position: int) -> bool:
    return _batch_entry(end) == (position, rows.layout)


@_rule("StridedSlice")
def _strided_slice(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    rows, begin, end, strides = inputs
    if not isinstance(begin, Shared) or not isinstance(strides, Shared) or isinstance(end, Rows):
        return None
    if getattr(rows, "column", None) is not None:
        return None
    starts, steps = known_entries(op.inputs[1]), known_entries(op.inputs[3])

    def has(mask: str, position: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> position & 1)

    axis = result_axis = 0
    for position in range(len(starts)):
        if has("ellipsis", position):
            taken = sum(not has("new_axis", other) for other in range(len(starts))) - 1
            skipped = rank(op.inputs[0]) - taken
            if rows.axis < axis + skipped:
                break
            axis, result_axis = axis + skipped, result_axis + skipped
        elif has("new_axis", position):
            result_axis += 1
        elif axis < rows.axis:
            axis, result_axis = axis + 1, result_axis + (not has("shrink_axis", position))
        else:
            from_start = has("begin", position) or starts[position] == 0
            to_end = _ends_with_batch(rows, end, position) or (
                has("end", position) and isinstance(end, Shared)
            )
            is_whole = from_start and to_end and steps[position] == 1 and not has("shrink_axis", position)
            return rows.but(axis=result_axis) if is_whole else None
    return rows.but(axis=result_axis + rows.axis - axis) if isinstance(end, Shared) else None


@_rule("Where")
def _where(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    mask = op.inputs[0]
    # The same elements are selected in the same order, whatever the mask's shape.
    while mask.op.type == "Reshape":
        mask = mask.op.inputs[0]
    layout = Layout(selection=Selection(_expression(mask), inputs[0].sources))
    return None if isinstance(inputs[0], Indices) else Indices(layout=layout, column=inputs[0].axis)


def _expression(tensor: tf.Tensor, depth: int = 6) -> Hashable:
    """Equal for two masks that are computed in the same way from the same tensors."""
    op = tensor.op
    if op.type == "Const":
        return repr(op.get_attr("value"))
    if not depth or not op.inputs or opinfo.info(op.type).random or op.type in functions.PLAIN_CALLS:
        return tensor.name
    return (op.type, tensor.value_index, *(_expression(operand, depth - 1) for operand in op.inputs))


@_rule("GatherV2 GatherNd")
def _own_rows(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    """Each row of the indices picks from its own example, as in `tf.boolean_mask`."""
    rows, indices = inputs[:2]
    if not isinstance(indices, Indices) or isinstance(rows, Indices):
        return None
    if not indices.layout.selection and not rows.layout.matches(indices.layout._replace(repeats=None)):
        return None
    if op.type == "GatherNd":
        axis, is_own = indices.axis, (indices.column or 0) == rows.axis
    else:
        is_own = axes_in(op.inputs[2], op.inputs[0]) == [rows.axis] and not op.get_attr("batch_dims")
        axis, is_own = (
            rows.axis + indices.axis,
            is_own and (indices.column is None or op.inputs[1].shape[-1] == 1),
        )
    return rows.but(axis=axis, layout=indices.layout) if is_own else None


@_rule("ScatterNd")
def _back_in_place(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    """Selected rows return to their examples, as under Keras 2's `ignore_class`."""
    indices, rows, shape = inputs
    batch = _batch_entry(shape)
    if not (batch and isinstance(indices, Indices) and type(rows) is Rows and indices.layout.selection):
        return None
    is_own = rows.axis == indices.axis and rows.layout.matches(indices.layout) and batch[0] == indices.column
    return rows.but(axis=batch[0], layout=batch[1]) if is_own else None


@_rule("Squeeze")
def _one_column(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    indices = inputs[0]
    is_column = getattr(indices, "column", None) == 0 and op.inputs[0].shape.as_list() == [None, 1]
    return indices.but(column=None) if is_column else None


@_rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _fused_norm(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    """Keras 2's layer norm lays the examples out as this op's channels, which it keeps apart."""
    rows = inputs[0]
    if rows.degree or any(isinstance(value, (Total, Sizes)) for value in inputs):
        return None
    if rows.axis == op.get_attr("data_format").decode().index("C"):
        return rows
    return None if op.get_attr("is_training") or any(isinstance(v, Rows) for v in inputs[1:]) else rows


@_rule("TensorListFromTensor")
def _unstacked(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    return inputs[0].but(axis=inputs[0].axis - 1) if inputs[0].axis else None


@_rule("TensorListStack TensorListGather")
def _restacked(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    is_plain = op.type == "TensorListStack" or isinstance(inputs[1], Shared)
    return inputs[0].but(axis=inputs[0].axis + 1) if is_plain else None


@_rule("TensorListGetItem")
def _item(op: tf.Operation, inputs: Sequence[Any]) -> Relation | None:
    return inputs[0] if isinstance(inputs[1], Shared) else None
