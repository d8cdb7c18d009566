"""How many examples fit in a memory limit, by the estimates of a few trial graphs that never run."""

from __future__ import annotations

import threading
from typing import Any, Callable, Sequence, Tuple

import numpy as np
import tensorflow as tf

from castwise.base.amounts import to_text
from castwise.base.tf import internals, traced_functions
from castwise.graph_rewrite.analysis.memory import peak_memory
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.pipeline import rewrite_graph
from castwise.keras_models.splitting.batches import Batch

# The estimate leaves out the kernels' scratch space and the larger graph of a split step.
_RESERVED_BYTES = 70e6
_RESERVED_SHARE = 0.15
# The batch itself and the sums of the gradients come off the limit, up to this share of it.
_MOST_FOR_FIXED = 0.5
_LARGE_TRIAL = 256
# Shapes whose sizes are within this ratio share an estimate.
_ALIKE = 1.3

Shapes = Tuple[Tuple[int, ...], ...]


def trace(run: Callable[[Any], Any], batch: Batch, shapes: Sequence[Sequence[int | None]]) -> tuple[Any, Any]:
    """The graph and the results of `run` on a batch of the given shapes."""
    with traced_functions.unnamed_trace() as graph:
        rows = [tf.compat.v1.placeholder(tensor.dtype, shape) for tensor, shape in zip(batch.tensors, shapes)]
        return graph, run(batch.holding(rows))


class Sizer:
    """`run` takes a batch like `batch` and returns the tensors that the step computes."""

    def __init__(
        self, run: Callable[[Any], Any], batch: Batch, options: Options, limit: int, sums: int
    ) -> None:
        self._run = run
        self._batch = batch
        self._options = options
        self._limit = limit
        self._sums = sums
        self._peaks: dict[tuple[Shapes, int], int] = {}
        self._capacities: dict[Shapes, int] = {}
        self._lock = threading.Lock()
        known = all(tensor.shape[1:].is_fully_defined() for tensor in batch.tensors)
        self.example: Shapes | None = tuple(tuple(t.shape[1:]) for t in batch.tensors) if known else None

    def part_size(self) -> Any:
        """An int if the batch's shape is static, and else a tensor."""
        batch = self._batch
        fixed = self._sums + sum(_bytes(tensor) for tensor in batch.tensors)
        if self.example is not None and batch.static_size is not None:
            return self._static_part_size(self.example, batch.static_size, fixed)
        if self.example is not None:
            capacity = self._capacity(self.example, self._limit, _LARGE_TRIAL)
        else:
            shapes = [tf.shape(tensor)[1:] for tensor in batch.tensors]
            capacity = tf.reshape(tf.numpy_function(self._capacity_at_run_time, shapes, tf.int32), [])
        left = 1 - tf.minimum(tf.cast(fixed / self._limit, tf.float32), _MOST_FOR_FIXED)
        part_size = tf.maximum(tf.cast(tf.cast(capacity, tf.float32) * left, tf.int32), 1)
        return tf.where(batch.size <= capacity, batch.size, part_size)

    def _static_part_size(self, example: Shapes, size: int, fixed: float) -> int:
        if self._growth(example, size) <= _usable(self._limit):
            return size
        capacity = self._capacity(example, self._limit - min(fixed, _MOST_FOR_FIXED * self._limit), size)
        parts = -(-size // capacity)
        return -(-size // parts)

    def _capacity(self, example: Shapes, room: float, trial: int) -> int:
        cost = self._growth(example, trial) / trial
        if cost > self._limit:
            raise ValueError(
                f"memory_limit is {to_text(self._limit)}, but one example needs about {to_text(cost)}. "
                "Raise the limit, or make the examples or the model smaller."
            )
        room = _usable(room)
        count = min(int(room / cost), 2**24)
        # Memory is not quite proportional: the pass saves less on a small graph.
        while count > 1 and self._growth(example, count) > room:
            count = min(count - 1, int(count * room / self._growth(example, count)))
        return max(count, 1)

    def _capacity_at_run_time(self, *shapes: np.ndarray) -> np.int32:
        example = tuple(tuple(shape.tolist()) for shape in shapes)
        with self._lock:
            for known, capacity in self._capacities.items():
                ratios = [float(np.prod(a) or 1) / float(np.prod(b) or 1) for a, b in zip(example, known)]
                if min(ratios) >= 1 / _ALIKE and max(ratios) <= _ALIKE:
                    # Attention grows with the square of the length.
                    return np.int32(capacity / max(1, *ratios) ** 2)
            self._capacities[example] = self._capacity(example, self._limit, _LARGE_TRIAL)
            return np.int32(self._capacities[example])

    def _growth(self, example: Shapes, count: int) -> float:
        """The bytes that `count` examples add to what no batch can do without."""
        other = max(count, 2)
        return max(self._peak(example, other) - self._peak(example, 1), 1) * count / (other - 1)

    def _peak(self, example: Shapes, count: int) -> int:
        if (example, count) not in self._peaks:
            shapes = [(count, *shape) for shape in example]
            graph, done = trace(lambda part: tf.group(self._run(part)), self._batch, shapes)
            lowered, _ = rewrite_graph(_with_variable_shapes(graph), self._options, fetches=[done.name])
            self._peaks[example, count] = peak_memory.estimate(lowered, [done.name], count)
        return self._peaks[example, count]


def _with_variable_shapes(graph: tf.Graph) -> tf.compat.v1.GraphDef:
    """A captured variable is a placeholder that declares the shape of its handle, not its own."""
    graph_def = graph.as_graph_def()
    for node in graph_def.node:
        if node.op == "Placeholder" and node.attr["dtype"].type == tf.resource.as_datatype_enum:
            handle = graph.get_operation_by_name(node.name).outputs[0]
            held = internals.held_by(handle)
            node.attr["shape"].shape.CopyFrom(held[0].shape if held else tf.TensorShape(None).as_proto())
    return graph_def


def _usable(room: float) -> float:
    return max(room * (1 - _RESERVED_SHARE) - _RESERVED_BYTES, room / 2)


def _bytes(tensor: tf.Tensor) -> Any:
    count = tensor.shape.num_elements()
    count = tf.cast(tf.size(tensor, tf.int64), tf.float32) if count is None else count
    return count * (tensor.dtype.size or 0)
