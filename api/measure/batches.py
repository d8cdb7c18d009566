"""Reads a user's data as a list of batches of NumPy arrays that have one structure."""

from __future__ import annotations

import collections.abc
import numbers
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from castwise.base import amounts, notices
from castwise.base.tf import internals

# A dataset may be endless, and the batches are held in memory.
MOST_BATCHES = 100
MOST_BYTES = 512 << 20
_DATASETS = (tf.compat.v2.data.Dataset, tf.compat.v1.data.Dataset)


def is_stream(data: Any) -> bool:
    """Whether it is a dataset, an iterator, or one of Keras's sequences."""
    return isinstance(data, (*_DATASETS, collections.abc.Iterator)) or hasattr(data, "on_epoch_end")


def read(
    data: Any,
    batch_size: int | None,
    takes: Callable[[int], bool | None] = lambda count: False,
    lists_inputs: bool = False,
    targets: Any = None,
) -> list[Any]:
    """Returns the data as a list of batches. With `targets`, each batch is a pair.

    A list holds the inputs of one batch if the callee `takes` that many, and batches if it does not. Where
    that is unknown, `lists_inputs` decides.
    """
    if batch_size is not None and not (isinstance(batch_size, numbers.Integral) and batch_size > 0):
        raise ValueError(f"batch_size must be a whole number above zero, not {batch_size!r}")
    is_several = is_stream(data)
    if isinstance(data, list):
        fits = takes(len(data))
        is_several = not (lists_inputs if fits is None else fits)
    given = _elements(data) if is_several else iter([data])
    if targets is not None:
        if is_several and not (
            isinstance(data, list) and isinstance(targets, list) and len(targets) == len(data)
        ):
            raise ValueError(
                "several batches need a list of as many targets, or batches that are (x, y) pairs"
            )
        given = zip(given, targets if is_several else [targets])
    found = _first_few(part for batch in given for part in _split(_as_arrays(batch), batch_size))
    if not found:
        raise ValueError("the data is empty: it holds no batch")
    for number, batch in enumerate(found, 1):
        if _arrays(batch) and not any(array.size for array in _arrays(batch)):
            raise ValueError(f"the data is empty: batch {number} is {described(batch)}")
        if _outline(batch) != _outline(found[0]):
            raise ValueError(
                f"batch {number} is {described(batch)}, but the first is {described(found[0])}: they may "
                "differ in their sizes, but not in their structure, types or ranks"
            )
    return found


def described(batch: Any) -> str:
    def text(leaf: Any) -> str:
        return f"{leaf.dtype.name}{list(leaf.shape)}" if isinstance(leaf, np.ndarray) else repr(leaf)[:40]

    return str(tf.nest.map_structure(text, batch)).replace("'", "")[:400]


def shapes(batch: Any, name: str = "input") -> dict[str, tuple[int, ...]]:
    """The shapes of a batch's arrays, by their keys or else their positions."""
    if isinstance(batch, np.ndarray):
        return {name: batch.shape} if batch.ndim and batch.size else {}
    if isinstance(batch, dict):
        parts = [(str(key), part) for key, part in batch.items()]
    else:
        parts = [(f"{name}_{i}", part) for i, part in enumerate(batch)] if tf.nest.is_nested(batch) else []
    return {key: shape for label, part in parts for key, shape in shapes(part, label).items()}


def _elements(data: Any) -> Iterator[Any]:
    if hasattr(data, "on_epoch_end"):
        yield from (data[index] for index in range(len(data)))
    elif isinstance(data, _DATASETS) and not tf.executing_eagerly():
        iterator = tf.compat.v1.data.make_initializable_iterator(data)
        element = iterator.get_next()
        with tf.compat.v1.Session() as session:
            session.run([iterator.initializer, tf.compat.v1.tables_initializer()])
            while True:
                try:
                    yield session.run(element)
                except tf.errors.OutOfRangeError:
                    return
    else:
        yield from data


def _as_arrays(batch: Any) -> Any:
    def array(leaf: Any) -> Any:
        if isinstance(leaf, tf.Tensor) and not internals.is_eager(leaf):
            raise TypeError(f"the data must hold values, such as NumPy arrays, not the tensor {leaf.name!r}")
        if isinstance(leaf, np.ndarray) and leaf.dtype == np.float64:
            return leaf.astype(np.float32)
        return np.asarray(leaf) if isinstance(leaf, tf.Tensor) else leaf

    # A tokenizer's result and a loaded .npz file are mappings, but no dicts.
    if isinstance(batch, collections.abc.Mapping):
        return {key: _as_arrays(part) for key, part in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(map(_as_arrays, batch))
    return tf.nest.map_structure(array, batch)


def _split(batch: Any, size: int | None) -> Iterator[Any]:
    lengths = {len(array) for array in _arrays(batch) if array.ndim}
    if size is None or not any(lengths):
        yield batch
        return
    if len(lengths) > 1:
        raise ValueError(
            f"the arrays differ in length, so they cannot be cut into batches: {described(batch)}"
        )
    for start in range(0, lengths.pop(), size):
        rows = slice(start, start + size)
        yield tf.nest.map_structure(lambda leaf, rows=rows: leaf[rows] if np.ndim(leaf) else leaf, batch)


def _first_few(batches: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    size = 0
    for batch in batches:
        size += sum(array.nbytes for array in _arrays(batch))
        if len(found) == MOST_BATCHES or (found and size > MOST_BYTES):
            limit = f"{MOST_BATCHES} batches or {amounts.to_text(MOST_BYTES)}"
            notices.warn(f"using only the first {len(found)} batches of the data, since the limit is {limit}")
            break
        found.append(batch)
    return found


def _arrays(batch: Any) -> list[np.ndarray]:
    return [leaf for leaf in tf.nest.flatten(batch) if isinstance(leaf, np.ndarray)]


def _outline(batch: Any) -> Any:
    """What all batches must share. Anything but an array is traced into the graph."""

    def outline(leaf: Any) -> str:
        is_array = isinstance(leaf, np.ndarray)
        return f"{leaf.ndim} {'text' if leaf.dtype.kind in 'OSU' else leaf.dtype}" if is_array else repr(leaf)

    return tf.nest.map_structure(outline, batch)
