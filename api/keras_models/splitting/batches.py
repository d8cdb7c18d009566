"""A step's data as rows that can be sliced, and a loop over the slices."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf


class Batch:
    """Any nest of tensors. Those whose leading dimension is the first one's hold a row per example."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._leaves = tf.nest.flatten(data)
        for leaf in self._leaves:
            if isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor)):
                raise TypeError(f"memory_limit splits only dense tensors, not a {type(leaf).__name__}")
        tensors = {i: tf.convert_to_tensor(leaf) for i, leaf in enumerate(self._leaves) if leaf is not None}
        if any(tensor.shape.rank is None for tensor in tensors.values()):
            raise ValueError("memory_limit needs the rank of every input: give the data set's shapes")
        first = next(tensor for tensor in tensors.values() if tensor.shape.rank)
        self._rows = {
            index: tensor
            for index, tensor in tensors.items()
            if tensor.shape.rank and tensor.shape[:1].is_compatible_with(first.shape[:1])
        }
        self.static_size: int | None = first.shape[0]
        self.size = tf.shape(first)[0] if self.static_size is None else self.static_size

    @property
    def tensors(self) -> list[tf.Tensor]:
        return list(self._rows.values())

    def holding(self, tensors: Sequence[tf.Tensor]) -> Any:
        """The same nest with other rows."""
        given = dict(zip(self._rows, tensors))
        return tf.nest.pack_sequence_as(self._data, [given.get(i, x) for i, x in enumerate(self._leaves)])

    def part(self, start: Any, count: Any, name: str | None = None) -> list[tf.Tensor]:
        parts = []
        for tensor in self.tensors:
            others = tensor.shape.rank - 1
            part = tf.slice(tensor, [start] + [0] * others, [count] + [-1] * others, name)
            parts.append(
                tf.ensure_shape(part, [count if isinstance(count, int) else None, *tensor.shape[1:]])
            )
        return parts

    def sum_over_parts(self, part_size: Any, run: Callable[..., Any], after: Any = ()) -> Any:
        """Adds up `run(rows, share, is_last)`, a nest of tensors, with no two parts in memory at once.

        The odd part goes first, outside the loop, because XLA needs one shape for all iterations.
        """

        def run_part(rows: list[tf.Tensor], start: Any, count: Any) -> Any:
            share = tf.cast(count, tf.float32) / tf.cast(self.size, tf.float32)
            return run(rows, share, tf.equal(start + count, self.size))

        odd = (self.size - 1) % part_size + 1
        with tf.control_dependencies(tf.nest.flatten(after)):
            first = self.part(0, odd)
        totals = run_part(first, 0, odd)
        with tf.control_dependencies(tf.nest.flatten(totals)):
            start = tf.identity(odd)

        def add_part(start: tf.Tensor, sums: list[tf.Tensor]) -> Any:
            results = tf.nest.flatten(run_part(self.part(start, part_size), start, part_size))
            return start + part_size, [total + result for total, result in zip(sums, results)]

        _, sums = tf.while_loop(
            lambda start, _: start < self.size,
            add_part,
            (start, tf.nest.flatten(totals)),
            parallel_iterations=1,
        )
        return tf.nest.pack_sequence_as(totals, sums)
