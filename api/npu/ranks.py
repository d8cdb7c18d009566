"""HCCL's ranks, groups and collectives, under the names and arguments that scripts use.

Arguments such as `fusion` say how to batch messages on Ascend's network, and change no result.
"""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from castwise.base.spelling import suggestion
from castwise.base.tf import gpus, internals, tf_compat
from castwise.npu import cluster, collectives
from castwise.npu.collectives import WORLD, members, place

_TRAILING_KEYWORDS = ("group", "fusion", "fusion_id")


def get_rank_size(group: str = WORLD) -> int:
    return len(members(group))


def get_rank_id(group: str = WORLD) -> int:
    return place(group)


def get_local_rank_size(group: str = WORLD) -> int:
    return len(_neighbours(group))


def get_local_rank_id(group: str = WORLD) -> int:
    return _neighbours(group).index(cluster.rank())


def _neighbours(group: str) -> list[int]:
    return [rank for rank in cluster.neighbours() if rank in members(group)]


def get_world_rank_from_group_rank(group: str, group_rank_id: int) -> int:
    return members(group)[_among(group_rank_id, range(get_rank_size(group)))]


def get_group_rank_from_world_rank(world_rank_id: int, group: str) -> int:
    return members(group).index(_among(world_rank_id, members(group)))


def create_group(group: str, rank_num: int, rank_ids: Sequence[int]) -> None:
    ranks = tuple(_among(rank, members(WORLD)) for rank in rank_ids)
    if not rank_num == len(ranks) == len(set(ranks)):
        raise ValueError(f"create_group asks for {rank_num} ranks, but lists {list(ranks)}")
    collectives.groups[group] = ranks


def destroy_group(group: str) -> None:
    collectives.groups.pop(group, None)


def _among(rank: int, ranks: Sequence[int]) -> int:
    if rank not in ranks:
        raise ValueError(f"there is no rank {rank} among {list(ranks)}")
    return int(rank)


def set_split_strategy_by_idx(idxList: Sequence[int], group: str = WORLD) -> None:
    """Says how to batch gradients for the network. Here they all travel together."""


def set_split_strategy_by_size(dataSizeList: Sequence[float], group: str = WORLD) -> None:
    """Like `set_split_strategy_by_idx`."""


def allreduce(
    tensor: Any, reduction: str, fusion: int = 1, fusion_id: int = -1, group: str = WORLD
) -> tf.Tensor:
    if reduction not in collectives.REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(collectives.REDUCTIONS)}, not {reduction!r}")

    # Batch normalisation over all ranks differentiates its sums.
    @tf.custom_gradient
    def total(value: tf.Tensor) -> Any:
        return collectives.summed([value], group)[0], lambda grad: collectives.summed([grad], group)[0]

    tensor = tf.identity(tensor)
    if reduction == "sum" and get_rank_size(group) > 1:
        return total(tensor)
    return collectives.reduced([tensor], reduction, group)[0]


def reduce(
    tensor: Any, reduction: str, root_rank: int, fusion: int = 0, fusion_id: int = -1, group: str = WORLD
) -> tf.Tensor:
    """Every rank gets the result, not only the root."""
    _among(root_rank, range(get_rank_size(group)))
    return allreduce(tensor, reduction, group=group)


def reduce_scatter(tensor: Any, reduction: str, rank_size: int, *args: Any, **kwargs: Any) -> tf.Tensor:
    group = group_of(rank_size, args, kwargs)
    whole = allreduce(tensor, reduction, group=group)
    return tf.split(whole, rank_size)[place(group)] if rank_size > 1 else whole


def allgather(tensor: Any, rank_size: int, *args: Any, **kwargs: Any) -> tf.Tensor:
    tensor, group = tf.identity(tensor), group_of(rank_size, args, kwargs)
    if rank_size == 1:
        return tensor
    rows = tensor[None] if tensor.shape.ndims == 0 else tensor
    (result,) = collectives.gathered([rows], group)
    if rows.shape[:1].is_fully_defined():
        result.set_shape([rank_size * int(rows.shape[0]), *rows.shape[1:]])
    return result


def group_of(rank_size: int | None, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Finds the group among the arguments, where its position differs between the adapter's versions."""
    for keyword in (key for key in kwargs if key not in _TRAILING_KEYWORDS):
        known = ("reduction", "root_rank", *_TRAILING_KEYWORDS)
        hint = "; the kind of sum is `reduction`" if keyword == "op" else suggestion(keyword, known)
        raise TypeError(f"a collective op has no argument {keyword!r}{hint}")
    group = str(kwargs.get("group") or next((arg for arg in args if isinstance(arg, str)), WORLD))
    if rank_size not in (None, get_rank_size(group)):
        raise ValueError(f"rank_size is {rank_size}, but the group {group!r} has {get_rank_size(group)}")
    return group


def broadcast(tensor: Sequence[Any], root_rank: int, *args: Any, **kwargs: Any) -> list[tf.Tensor]:
    """Takes a list of tensors, and returns one. As on Ascend, running a result also sets its variable."""
    if not isinstance(tensor, (list, tuple)):
        raise TypeError(f"broadcast takes a list of tensors, not {type(tensor).__name__}")
    return collectives.from_root(tensor, root_rank, group_of(None, args, kwargs))


def npu_allreduce(values: Any, reduction: str = "mean", *args: Any, **kwargs: Any) -> Any:
    group = group_of(None, args, kwargs)
    if get_rank_size(group) == 1:
        return values
    if isinstance(values, (list, tuple)):
        return collectives.reduced(values, reduction, group)
    return collectives.reduced([values], reduction, group)[0]


def broadcast_variables(values: Any, root_rank: int = 0, *args: Any, **kwargs: Any) -> tf.Operation | None:
    group = group_of(None, args, kwargs)
    listed = values if isinstance(values, (list, tuple)) else [values]
    return tf_compat.group(collectives.from_root(listed, root_rank, group))


def shard_and_rebatch_dataset(dataset: Any, global_bs: int) -> tuple[Any, int]:
    if global_bs % cluster.size():
        raise ValueError(f"a batch of {global_bs} cannot be divided among {cluster.size()} ranks")
    return _shard(dataset), global_bs // cluster.size()


def _shard(dataset: Any) -> Any:
    return dataset.shard(cluster.size(), cluster.rank()) if cluster.size() > 1 else dataset


class NPUStrategy(tf.compat.v1.distribute.OneDeviceStrategy):
    """One replica in each rank, on its share of a dataset. The optimizer's wrapper does the averaging."""

    def __init__(self, device: str = "/cpu:0") -> None:
        # Ascend's default stands for its NPU.
        super().__init__("/gpu:0" if device == "/cpu:0" and gpus.visible() else device)
        internals.count_replicas(self, cluster.size)

    def experimental_distribute_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return super().experimental_distribute_dataset(_shard(dataset), *args, **kwargs)
