"""Sums, gathers and broadcasts over the ranks.

All rest on TensorFlow's CollectiveReduce, on the CPU: it is the one collective op that every release has
for every type and for changing shapes. With one rank, each gives its input back.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import sys
import threading
import weakref
import zlib
from typing import Any, Counter, Sequence

import tensorflow as tf

from castwise.base.tf import tf_compat, traced_functions, tracing
from castwise.npu import cluster

WORLD = "hccl_world_group"
REDUCTIONS = {"sum": tf.reduce_sum, "prod": tf.reduce_prod, "max": tf.reduce_max, "min": tf.reduce_min}
_SUMMED_AS_THEY_ARE = (tf.float32, tf.float64, tf.int32, tf.int64)
_LINGERING = 5.0

groups: dict[str, tuple[int, ...]] = {}
# How often each kind of sum has been built: in each graph, and for open shapes in all.
_built: weakref.WeakKeyDictionary[tf.Graph, Counter[str]] = weakref.WeakKeyDictionary()
_built_anywhere: Counter[str] = collections.Counter()


def members(group: str) -> tuple[int, ...]:
    if group != WORLD and group not in groups:
        raise ValueError(f"there is no group {group!r}: make it with create_group")
    return tuple(range(cluster.size())) if group == WORLD else groups[group]


def place(group: str) -> int:
    """This rank's number in the group."""
    if cluster.rank() not in members(group):
        raise ValueError(f"rank {cluster.rank()} is not in the group {group!r}")
    return members(group).index(cluster.rank())


def summed(tensors: Sequence[Any], group: str = WORLD) -> list[tf.Tensor]:
    """Sums over the ranks. Tensors of one type travel as one, since each message has a fixed cost."""
    results = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if len(members(group)) == 1:
        return results
    by_type = collections.defaultdict(list)
    for index, tensor in enumerate(results):
        by_type[_carrier(tensor.dtype.base_dtype)].append(index)
    for dtype, indices in by_type.items():
        parts = [tf.reshape(tf.cast(results[index], dtype), [-1]) for index in indices]
        lengths = [
            tf.size(part) if part.shape.num_elements() is None else part.shape.num_elements()
            for part in parts
        ]
        for index, total in zip(indices, tf.split(_sum(tf.concat(parts, 0), group), lengths)):
            like = results[index]
            shape = like.shape if like.shape.is_fully_defined() else tf.shape(like)
            results[index] = tf.cast(tf.reshape(total, shape), like.dtype.base_dtype)
            results[index].set_shape(like.shape)
    return results


def gathered(tensors: Sequence[Any], group: str = WORLD) -> list[tf.Tensor]:
    """Every rank's rows, in the order of the ranks. The tensors have as many rows as each other."""
    own, count = place(group), len(members(group))
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if count == 1:
        return tensors
    (rows,) = summed([tf.one_hot(own, count, tf.shape(tensors[0])[0], 0)], group)
    before, total = tf.reduce_sum(rows[:own]), tf.reduce_sum(rows)
    # Eager execution keeps a kernel for each shape, so those must be few.
    room = 1 << int(total).bit_length() if tf.executing_eagerly() else total
    spread = []
    for tensor in tensors:
        first_axis = [[before, room - before - rows[own]]]
        spread.append(
            tf.pad(tensor, tf.concat([first_axis, tf.zeros([tf.rank(tensor) - 1, 2], tf.int32)], 0))
        )
    results = [tensor[:total] for tensor in summed(spread, group)]
    for result, tensor in zip(results, tensors):
        result.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return results


def reduced(values: Sequence[Any], reduction: str, group: str = WORLD) -> list[Any]:
    """Reduces over the ranks, also by "mean". None stays None, and sparse gradients are gathered."""
    if reduction != "mean" and reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of mean, {', '.join(REDUCTIONS)}, not {reduction!r}")
    count, results = len(members(group)), list(values)
    if count == 1:
        return results
    if reduction not in ("sum", "mean"):
        return [
            value if value is None else REDUCTIONS[reduction](gathered([[value]], group)[0], 0)
            for value in values
        ]

    def finished(total: tf.Tensor) -> tf.Tensor:
        return total / count if reduction == "mean" else total

    dense = [
        i for i, value in enumerate(values) if value is not None and not isinstance(value, tf.IndexedSlices)
    ]
    for index, total in zip(dense, summed([values[index] for index in dense], group)):
        results[index] = finished(total)
    for index, value in enumerate(values):
        if isinstance(value, tf.IndexedSlices):
            rows, indices = gathered([value.values, value.indices], group)
            results[index] = tf.IndexedSlices(finished(rows), indices, value.dense_shape)
    return results


def from_root(values: Sequence[Any], root: int, group: str = WORLD) -> list[tf.Tensor]:
    """Broadcasts the root's values, and assigns them to any variables among `values`."""
    count = len(members(group))
    if not 0 <= root < count:
        only = "the only process is rank 0" if count == 1 else f"the ranks are 0 to {count - 1}"
        raise ValueError(f"the root is rank {root}, but {only}")
    own = [tf.convert_to_tensor(value) for value in values]
    sent = summed(own if place(group) == root else [tf.zeros_like(value) for value in own], group)
    results = []
    for value, tensor in zip(values, sent):
        with tf_compat.after(value.assign(tensor) if count > 1 and hasattr(value, "assign") else None):
            results.append(tf.identity(tensor))
    return results


def can_send(variable: Any) -> bool:
    dtype = tf.as_dtype(variable.dtype).base_dtype
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool)


def everywhere(flag: tf.Tensor) -> tf.Tensor:
    return flag if cluster.size() == 1 else tf.equal(summed([tf.cast(~flag, tf.int32)])[0], 0)


def barrier(label: str = "barrier") -> None:
    """Returns once every rank has called it."""
    if cluster.size() > 1 and cluster.has_joined_eagerly():
        _sum(tf.zeros([1]), WORLD, label).numpy()
    elif cluster.size() > 1:
        with tf.Graph().as_default(), tf.compat.v1.Session(config=tf.compat.v1.ConfigProto()) as session:
            session.run(_sum(tf.zeros([1]), WORLD, label))


def _carrier(dtype: tf.DType) -> tf.DType:
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise TypeError(f"ranks can exchange only real numbers and booleans, not {dtype.name}")
    return dtype if dtype in _SUMMED_AS_THEY_ARE else tf.float32 if dtype.is_floating else tf.int64


def _sum(flat: tf.Tensor, group: str, label: str = "") -> tf.Tensor:
    place(group)
    cluster.require()
    if tracing.in_xla():
        raise RuntimeError("ranks cannot exchange values inside a compiled function: set jit_compile=False")
    _linger_at_exit()
    ranks = members(group)
    with tf.device(cluster.cpu()):
        return tf.raw_ops.CollectiveReduce(
            input=flat,
            group_size=len(ranks),
            group_key=_key(ranks),
            instance_key=_instance(f"{label} {ranks} {flat.dtype.name} {flat.shape.as_list()}", flat),
            merge_op="Add",
            final_op="Id",
            subdiv_offsets=[0],
        )


def _instance(kind: str, flat: tf.Tensor) -> int:
    """A collective's instance key, the same on every rank however often each has traced or built graphs."""
    if tf.executing_eagerly():
        return _key(kind)
    function = traced_functions.function_being_traced()
    # TensorFlow holds a key to the first shape that a new kernel runs with.
    if not flat.shape.is_fully_defined():
        counts = _built_anywhere
    else:
        graphs = [
            graph
            for graph in tracing.enclosing_graphs()
            if graph.building_function or tracing.is_for_session()
        ]
        counts = _built.setdefault(graphs[-1], collections.Counter())
    counts[kind] += 1
    return _key((kind, function and function.name, counts[kind]))


def _key(identity: Any) -> int:
    return zlib.crc32(repr(identity).encode()) % (2**31 - 1) + 1


@functools.lru_cache(maxsize=None)
def _linger_at_exit() -> None:
    """Waits briefly for the other ranks at exit."""
    # Another rank may still be reading this one's last message. One that has died must not hold it up.

    def wait() -> None:
        leaving.wait()
        with contextlib.suppress(tf.errors.OpError):
            barrier("exit")

    def linger() -> None:
        if getattr(sys, "last_value", None) is None:
            leaving.set()
            waiting.join(_LINGERING)

    # A thread cannot be started once Python is exiting.
    leaving = threading.Event()
    waiting = threading.Thread(target=wait, daemon=True)
    waiting.start()
    atexit.register(linger)
