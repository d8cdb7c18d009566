"""HCCL's ranks, its collectives and the helpers built on them: exact for one process, and refusing more."""

from __future__ import annotations

import os
from typing import Any, Sequence

import tensorflow as tf

WORLD = "hccl_world_group"
_REDUCTIONS = ("sum", "prod", "max", "min")


def require_one_process(what: str) -> None:
    size = os.environ.get("RANK_SIZE", "").strip() or "1"
    if not size.isdecimal():
        raise ValueError(f"RANK_SIZE must be a number of processes, not {size!r}")
    if int(size) > 1:
        raise NotImplementedError(
            f"RANK_SIZE is {size}, but castwise's {what} works in one process only, so the {size} would each "
            "train a different model. Set RANK_SIZE=1, or port the script to tf.distribute."
        )


def _require_rank_zero(what: str, rank: int) -> None:
    require_one_process(what)
    if rank != 0:
        raise ValueError(f"{what} names rank {rank}, but the only process is rank 0")


def _require_size_one(what: str, size: int) -> None:
    require_one_process(what)
    if size != 1:
        raise ValueError(f"{what} asks for {size} ranks, but there is one process")


def get_rank_size(group: str = WORLD) -> int:
    require_one_process("get_rank_size")
    return 1


def get_rank_id(group: str = WORLD) -> int:
    require_one_process("get_rank_id")
    return 0


def get_world_rank_from_group_rank(group: str, group_rank_id: int) -> int:
    _require_rank_zero("get_world_rank_from_group_rank", group_rank_id)
    return 0


def get_group_rank_from_world_rank(world_rank_id: int, group: str) -> int:
    _require_rank_zero("get_group_rank_from_world_rank", world_rank_id)
    return 0


def create_group(group: str, rank_num: int, rank_ids: Sequence[int]) -> None:
    _require_size_one("create_group", rank_num)
    for rank in rank_ids:
        _require_rank_zero("create_group", rank)


def destroy_group(group: str) -> None:
    require_one_process("destroy_group")


def set_split_strategy_by_idx(idxList: Sequence[int], group: str = WORLD) -> None:
    """Says how to batch gradients for the network, which one process does not use."""
    require_one_process("set_split_strategy_by_idx")


def set_split_strategy_by_size(dataSizeList: Sequence[float], group: str = WORLD) -> None:
    require_one_process("set_split_strategy_by_size")


def allreduce(
    tensor: Any, reduction: str, fusion: int = 1, fusion_id: int = -1, group: str = WORLD
) -> tf.Tensor:
    require_one_process("allreduce")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
    return tf.identity(tensor)


def reduce(
    tensor: Any, reduction: str, root_rank: int, fusion: int = 0, fusion_id: int = -1, group: str = WORLD
) -> tf.Tensor:
    _require_rank_zero("reduce", root_rank)
    return allreduce(tensor, reduction)


def reduce_scatter(tensor: Any, reduction: str, rank_size: int, *args: Any, **kwargs: Any) -> tf.Tensor:
    """The remaining arguments, which differ between the adapter's versions, concern the network."""
    _require_size_one("reduce_scatter", rank_size)
    return allreduce(tensor, reduction)


def allgather(tensor: Any, rank_size: int, *args: Any, **kwargs: Any) -> tf.Tensor:
    _require_size_one("allgather", rank_size)
    return tf.identity(tensor)


def broadcast(tensor: Sequence[Any], root_rank: int, *args: Any, **kwargs: Any) -> list[tf.Tensor]:
    """Takes a list of tensors, and returns one."""
    _require_rank_zero("broadcast", root_rank)
    if not isinstance(tensor, (list, tuple)):
        raise TypeError(f"broadcast takes a list of tensors, not {type(tensor).__name__}")
    return [tf.identity(each) for each in tensor]


def npu_allreduce(values: Any, reduction: str = "mean", *args: Any, **kwargs: Any) -> Any:
    require_one_process("all_reduce")
    return values


def broadcast_variables(values: Any, root_rank: int = 0, *args: Any, **kwargs: Any) -> None:
    _require_rank_zero("broadcast", root_rank)


def shard_and_rebatch_dataset(dataset: Any, global_bs: int) -> tuple[Any, int]:
    require_one_process("shard_and_rebatch_dataset")
    return dataset, global_bs


class NpuEmptyHook(tf.compat.v1.train.SessionRunHook):
    """What Ascend's migration tool puts in place of a hook that it removes."""


class NPUBroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, root_rank: int | None = None, index: int | None = None) -> None:
        _require_rank_zero("NPUBroadcastGlobalVariablesHook", root_rank or 0)


def NPUBroadcastGlobalVariablesCallback(root_rank: int = 0) -> Any:
    _require_rank_zero("NPUBroadcastGlobalVariablesCallback", root_rank)
    return tf.keras.callbacks.Callback()


def npu_hooks_append(hooks_list: Any = ()) -> list[Any]:
    """The hooks. One process needs none that broadcasts its variables."""
    require_one_process("npu_hooks_append")
    return _as_list(hooks_list)


def npu_callbacks_append(callbacks_list: Any = ()) -> list[Any]:
    require_one_process("npu_callbacks_append")
    return _as_list(callbacks_list)


def _as_list(items: Any) -> list[Any]:
    return items if isinstance(items, list) else list(items or ())
