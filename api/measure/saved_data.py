"""Matches the arrays of an .npz file to a saved model's inputs, and reads the batches that will be used."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from castwise.base import amounts, notices
from castwise.base.spelling import suggestion

from . import batches
from .npz import DataError, Header, NpzFile

_USUAL_BATCH = 32


def read(
    data: NpzFile, specs: dict[str, tf.TensorSpec], batch_size: int | None, spread: int
) -> list[dict[str, np.ndarray]]:
    """The first batches, or so many `spread` over the file. Each has an array for each input, in its type."""
    if batch_size is not None and batch_size < 1:
        raise DataError(f"--batch-size must be at least 1, not {batch_size}")
    names = _names(data, specs)
    headers = {label: data.header(name) for label, name in names.items()}
    for label, header in headers.items():
        misfit = _misfit(header, specs[label])
        if misfit:
            raise DataError(f"the array {names[label]!r} does not fit the input {label!r}: {misfit}")
    lengths = {names[label]: header.shape[0] for label, header in headers.items() if header.shape}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        sizes = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise DataError(f"the arrays need the same number of rows, and at least one: {sizes}")
    length = next(iter(lengths.values()), 1)
    leading = {label: spec.shape.as_list()[0] for label, spec in specs.items() if spec.shape.rank}
    fixed = {label: rows for label, rows in leading.items() if rows}
    size = min(batch_size or next(iter(fixed.values()), _USUAL_BATCH), length)
    for label in (label for label in fixed if fixed[label] != size):
        raise DataError(
            f"the input {label!r} takes {fixed[label]} rows, but a batch of {names[label]!r} has {size}"
        )
    # A graph with a fixed batch size cannot take the rows that are left over.
    there = length // size if fixed else -(-length // size)
    batch_bytes = size * sum(_row_bytes(headers[label], spec) for label, spec in specs.items())
    if batch_bytes > batches.MOST_BYTES:
        amount, limit = map(amounts.to_text, (batch_bytes, batches.MOST_BYTES))
        raise DataError(f"a batch takes {amount}, and the limit is {limit}: pass a smaller --batch-size")
    count = min(there, spread or batches.MOST_BATCHES, int(batches.MOST_BYTES // max(batch_bytes, 1)))
    if count < there and not spread:
        notices.info(f"using the first {count} of the data's {there} batches")
    chosen = np.linspace(0, there - 1, count).round().astype(np.int64) if spread else np.arange(count)
    rows = (size * chosen[:, None] + np.arange(size)).ravel()
    rows = rows[rows < length]
    arrays = {label: _converted(data.rows(name, rows), name, specs[label]) for label, name in names.items()}
    return [
        {label: array[start : start + size] if array.ndim else array for label, array in arrays.items()}
        for start in range(0, len(rows), size)
    ]


def _names(data: NpzFile, specs: dict[str, tf.TensorSpec]) -> dict[str, str]:
    """Each input's array. A lone input also takes the only array that fits it, whatever its name."""
    for label, spec in specs.items():
        if label in data.names:
            continue
        if len(specs) == 1:
            fitting = [name for name in data.names if len(data.names) == 1 or _fits(data, name, spec)]
            if len(fitting) == 1:
                return {label: fitting[0]}
        there = ", ".join(data.names[:10]) + ", ..." * (len(data.names) > 10)
        raise DataError(
            f"{data.path} has no array for the input {label!r}, but only {there or 'other files'}"
            + suggestion(label, data.names)
        )
    return {label: label for label in specs}


def _fits(data: NpzFile, name: str, spec: tf.TensorSpec) -> bool:
    try:
        return not _misfit(data.header(name), spec)
    except DataError:
        return False


def _misfit(header: Header, spec: tf.TensorSpec) -> str:
    kinds = "SU" if spec.dtype == tf.string else "biu" if spec.dtype.is_integer else "biuf"
    if header.dtype.hasobject:
        cure = "str" if spec.dtype == tf.string else repr(spec.dtype.name)
        return f"it holds Python objects, which could run code as they load; save array.astype({cure})"
    if header.dtype.kind not in kinds + "c" * spec.dtype.is_complex:
        return f"that takes {spec.dtype.name}, not {header.dtype}"
    if not spec.shape.is_compatible_with([None, *header.shape[1:]] if header.shape else []):
        return f"that has the shape {spec.shape.as_list()}, not {list(header.shape)}"
    return ""


def _row_bytes(header: Header, spec: tf.TensorSpec) -> float:
    return float(np.prod(header.shape[1:], dtype=float)) * max(header.dtype.itemsize, spec.dtype.size)


def _converted(array: np.ndarray, name: str, spec: tf.TensorSpec) -> np.ndarray:
    if spec.dtype == tf.string:
        return array
    converted = array.astype(spec.dtype.as_numpy_dtype, order="C", copy=False)
    if spec.dtype.is_integer and (converted != array).any():
        raise DataError(f"the array {name!r} has numbers that {spec.dtype.name} cannot hold")
    return converted
