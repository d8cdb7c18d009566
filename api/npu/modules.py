"""The adapter's module paths, and what each of them holds here."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import os
import types
from typing import Any, Iterator, NoReturn

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, rewriter_config_pb2

from castwise.base.spelling import suggestion
from castwise.base.tf import TF1, sessions
from castwise.entry.keep_dtype import keep_dtype_scope
from castwise.npu import (
    broadcasting,
    cluster,
    config,
    device,
    hardware,
    loops,
    operations,
    optimizers,
    other_names,
    ranks,
)
from castwise.npu.hardware import HardwareConfig
from castwise.npu.lacking import lacking
from castwise.scale import managers

NPU_INIT = "npu_bridge.npu_init"
_NPU = "npu_bridge.estimator.npu"
_ESTIMATOR_NAMES = ("NPURunConfig", "NPUEstimator", "NPUEstimatorSpec", "npu_run_config_init")


def _take(source: Any, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


def _lack(names: str, advice: str) -> dict[str, Any]:
    return {name: lacking(name, advice) for name in names.split()}


def _estimator() -> Any:
    if hasattr(tf.compat.v1, "estimator"):
        from castwise.npu import estimator

        return estimator
    advice = f"TensorFlow {tf.__version__} has no Estimator; use 1.15 or 2.15"
    return types.SimpleNamespace(**_lack(" ".join(_ESTIMATOR_NAMES), advice))


def _keras_backend() -> types.ModuleType:
    """Keras's backend module, loaded on first use so that the script can still choose which Keras."""
    lazy = types.ModuleType("backend")
    vars(lazy)["__getattr__"] = lambda name: getattr(
        None if name[:2] == "__" else tf.compat.v1.keras.backend, name
    )
    return lazy


def _npu_bridge() -> dict[str, dict[str, Any]]:
    estimator = _estimator()
    configs = "ProfilingConfig DumpConfig DynamicInputConfig MemoryConfig ExperimentalConfig"
    # `import *` from npu_init gives these modules' contents...
    exported = {
        f"{_NPU}.npu_config": {
            **_take(estimator, "NPURunConfig"),
            **dict.fromkeys(configs.split(), HardwareConfig),
        },
        f"{_NPU}.npu_estimator": _take(estimator, "NPUEstimator NPUEstimatorSpec"),
        f"{_NPU}.npu_optimizer": {
            **_take(optimizers, "NPUOptimizer NPUDistributedOptimizer KerasDistributeOptimizer"),
            **_take(optimizers, "npu_distributed_optimizer_wrapper"),
            **_take(ranks, "npu_allreduce"),
        },
        f"{_NPU}.npu_loss_scale_optimizer": _take(optimizers, "NPULossScaleOptimizer"),
        f"{_NPU}.npu_loss_scale_manager": _take(
            managers, "FixedLossScaleManager ExponentialUpdateLossScaleManager"
        ),
        f"{_NPU}.npu_hook": {
            **_take(broadcasting, "NPUBroadcastGlobalVariablesHook"),
            "NPUCheckpointSaverHook": tf.compat.v1.train.CheckpointSaverHook,
            **_lack("NPUOutputTensorHook", "use tf.train.LoggingTensorHook"),
            **_lack("TellMeStepOrLossHook", "it steers an NPU's arithmetic; remove it"),
            **_lack(
                "SetIterationsVarHook", "use NPURunConfig's iterations_per_loop, or util.IterationPerLoop"
            ),
        },
        f"{_NPU}.npu_callbacks": _take(broadcasting, "NPUBroadcastGlobalVariablesCallback"),
        "hccl.manage.api": {
            **_take(ranks, "get_rank_size get_rank_id create_group destroy_group"),
            **_take(ranks, "get_world_rank_from_group_rank get_group_rank_from_world_rank"),
            **_take(ranks, "get_local_rank_size get_local_rank_id"),
        },
        "hccl.split.api": _take(ranks, "set_split_strategy_by_idx set_split_strategy_by_size"),
    }
    # ...and these modules themselves.
    whole = {
        "npu_bridge.estimator.npu_ops": {
            **_take(operations, "dropout initialize_system shutdown_system"),
            **_lack("LARS LARSV2", "use tf.contrib.opt.LARSOptimizer"),
        },
        "npu_bridge.estimator.npu_unary_ops": _take(operations, "gelu"),
        "npu_bridge.hccl.hccl_ops": {
            **_take(ranks, "allreduce allgather broadcast reduce reduce_scatter"),
            **_lack("send receive", "use broadcast, in a group of the two ranks"),
        },
        f"{_NPU}.util": {
            **_take(loops, "set_iteration_per_loop IterationPerLoop"),
            **_take(operations, "variable_initializer_in_host"),
            **_lack("set_graph_exec_config", "TensorFlow takes dynamic shapes as they come; remove the call"),
            **_lack("keep_tensors_dtypes", "name the nodes in a policy, or build them in keep_dtype_scope"),
        },
        f"{_NPU}.npu_scope": {
            "keep_dtype_scope": keep_dtype_scope,
            **_take(operations, "without_npu_compile_scope"),
        },
        f"{_NPU}.npu_rnn": _lack("npu_dynamic_rnn", "use tf.nn.dynamic_rnn"),
        f"{_NPU}.npu_strategy": _take(ranks, "NPUStrategy"),
        f"{_NPU}.keras_to_npu": _lack("model_to_npu_estimator", "use tf.keras.estimator.model_to_estimator"),
    }
    npu_init = {
        **{name: value for names in exported.values() for name, value in names.items()},
        **{path.rpartition(".")[2]: _Link(path) for path in whole},
        **_take(config, "npu_config_proto npu_session_config_init npu_graph_options npu_optimizer_options"),
        **_take(config, "set_keras_session_npu_config npu_clear_session"),
        **_take(config, "init_resource shutdown_resource close_session"),
        **_take(estimator, "npu_run_config_init"),
        **_take(optimizers, "npu_tf_optimizer npu_keras_optimizer"),
        **_take(config, "experimental_options"),
        **_take(broadcasting, "npu_hooks_append npu_callbacks_append NpuEmptyHook"),
        "get_npu_rank_size": ranks.get_rank_size,
        "get_npu_rank_id": ranks.get_rank_id,
        "get_npu_local_rank_size": ranks.get_local_rank_size,
        "get_npu_local_rank_id": ranks.get_local_rank_id,
        # The adapter's own imports, on which scripts have come to rely.
        "tf": tf if TF1 else tf.compat.v1,
        "os": os,
        "backend": _keras_backend(),
        "config_pb2": config_pb2,
        "rewriter_config_pb2": rewriter_config_pb2,
        "RewriterConfig": rewriter_config_pb2.RewriterConfig,
        **sessions.MODULES,
    }
    # The adapter's module holds an object of the same name.
    whole["npu_bridge.estimator.npu_unary_ops"]["npu_unary_ops"] = npu_init["npu_unary_ops"]
    exported[f"{_NPU}.npu_optimizer"]["allreduce"] = ranks.npu_allreduce
    return {
        **exported,
        **whole,
        NPU_INIT: npu_init,
        # Importing it swaps tf.nn.dropout for the NPU's.
        f"{_NPU}.npu_convert_dropout": {},
        f"{_NPU}.npu_dynamic_rnn": _lack("DynamicRNN DynamicGRUV2", "use tf.nn.dynamic_rnn or a Keras layer"),
    }


def _npu_device() -> dict[str, dict[str, Any]]:
    scaling = _take(optimizers, "NpuLossScaleOptimizer NpuExperimentalLossScaleOptimizer")
    hccl = {
        "all_reduce": ranks.npu_allreduce,
        "broadcast": ranks.broadcast_variables,
        **_take(ranks, "shard_and_rebatch_dataset"),
        **_take(broadcasting, "NPUBroadcastGlobalVariablesCallback npu_callbacks_append"),
        **_take(optimizers, "npu_distributed_keras_optimizer_wrapper"),
    }
    return {
        "npu_device": {
            **_take(device, "open global_options set_npu_loop_size npu_run_context"),
            "keep_dtype_scope": keep_dtype_scope,
        },
        "npu_device.train.optimizer": scaling,
        "npu_device.train.optimizer.npu_loss_scale_optimizer": scaling,
        "npu_device.distribute": hccl,
        "npu_device.distribute.hccl": hccl,
        "npu_device.distribute.npu_callbacks": _take(
            broadcasting,
            "NPUBroadcastGlobalVariablesCallback broadcast_keras_model npu_broadcast_scope_wrapper",
        ),
        "npu_device.ops": _take(operations, "gelu"),
        "npu_device.compat": {"enable_v1": tf.compat.v1.disable_v2_behavior},
    }


def _raw_ops() -> Any:
    """The adapter's module of generated ops. Any other than these raises when it is called."""
    raw = types.ModuleType("gen_npu_ops")
    vars(raw).update(_take(operations, "drop_out_gen_mask drop_out_do_mask gelu fast_gelu"))

    def other(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lacking(name, "it is a kernel of the NPU's; write it in TensorFlow's ops")

    vars(raw)["__getattr__"] = other
    return raw


def _rarely_used(known: dict[str, dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rest of the adapter's names. None of them takes the place of one that is `known`."""
    raw, hccl = _raw_ops(), known["npu_bridge.hccl.hccl_ops"]
    yield from ((path, {name: raw}) for name, paths in other_names.RAW_OPS.items() for path in paths)
    for make, table in ((hardware.setting, other_names.SETTINGS), (hardware.scope, other_names.SCOPES)):
        yield from ((path, {name: make(name) for name in names.split()}) for path, names in table.items())
    yield from (
        (path, dict.fromkeys(names.split(), HardwareConfig)) for path, names in other_names.CONFIGS.items()
    )
    sat_mode = {"is_inf_nan_enabled": lambda: True}
    opening = _take(
        device, "open global_options global_npu_ctx set_npu_loop_size npu_run_context NpuDeviceHandle"
    )
    size = {"get_ranksize": cluster.size}
    names: dict[str, dict[str, Any]] = {
        NPU_INIT: {"npu_plugin": _Link(f"{_NPU}.npu_plugin"), "npu_embedding": _Link("npu_bridge.embedding")},
        "npu_bridge": {
            "npu_estimator": _Link(f"{_NPU}.npu_estimator"),
            "hccl_ops": _Link("npu_bridge.hccl.hccl_ops"),
        },
        "npu_bridge.helper.helper": {"get_gen_ops": lambda: raw},
        "npu_bridge.estimator.npu_ops": {
            "NPUInit": operations.initialize_system,
            "NPUShutdown": operations.shutdown_system,
        },
        "npu_bridge.estimator.npu_aicore_ops": {
            **_take(operations, "prelu centralization"),
            **dict.fromkeys(("dropout_v3", "dropout_v4"), operations.dropout),
        },
        f"{_NPU}.npu_config": _take(hardware, "NpuExecutePlacement"),
        f"{_NPU}.npu_loss_scale_optimizer": _take(managers, "FixedLossScaleManager"),
        f"{_NPU}.npu_optimizer": _take(ranks, "reduce"),
        f"{_NPU}.npu_hook": {"NPUShutDownHook": broadcasting.NpuEmptyHook},
        f"{_NPU}.npu_saver": {"NPUSaver": tf.compat.v1.train.Saver},
        f"{_NPU}.npu_plugin": sat_mode,
        f"{_NPU}.util": size,
        "npu_bridge.experimental.hccl": {
            **dict.fromkeys(("get_actual_rank_size", "get_user_rank_size"), ranks.get_rank_size),
            "get_user_rank_id": ranks.get_rank_id,
        },
        "npu_device": {**sat_mode, "npu_compat_function": tf.function},
        "npu_device.npu_device": {
            **opening,
            **sat_mode,
            **size,
            **known["npu_device.compat"],
            "npu_compat_function": tf.function,
        },
        "npu_device.distribute.hccl_ops": hccl,
        "npu_device.distribute.npu_callbacks": size,
        "npu_device.ops.train_ops": _take(operations, "gelu"),
        "npu_device.train.convert_dropout": {"npu_dropout_v2": tf.compat.v2.nn.dropout},
        "npu_device.utils.scope": {"keep_dtype_scope": keep_dtype_scope},
    }
    yield from names.items()
    for advice, table in other_names.LACKING.items():
        yield from ((path, _lack(names, advice)) for path, names in table.items())


class _Link(str):
    """Stands for the module at this path."""


@functools.lru_cache(maxsize=None)
def _modules() -> dict[str, types.ModuleType]:
    cluster.prepare()
    contents = {**_npu_bridge(), **_npu_device()}
    contents = {path: dict(names) for path, names in contents.items()}
    for path, names in list(_rarely_used(contents)):
        contents[path] = {**names, **contents.get(path, {})}
    # On TensorFlow 2, the adapter ships the one for 1.x under another name.
    for path in [path for path in contents if path.startswith("npu_bridge.")]:
        contents[path.replace("npu_bridge", "npu_device.compat.v1", 1)] = contents[path]
    paths = {path.rsplit(".", up)[0] for path in contents for up in range(path.count(".") + 1)}
    modules = {path: _empty_module(path) for path in paths}
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(modules[parent], name, module)
        for name, value in contents.get(path, {}).items():
            setattr(module, name, modules[value] if isinstance(value, _Link) else value)
        vars(module)["__all__"] = list(contents.get(path, ()))
    return modules


def _empty_module(path: str) -> types.ModuleType:
    def missing(name: str) -> NoReturn:
        raise AttributeError(not_supplied(path, name))

    module = types.ModuleType(path, f"castwise's stand-in for Ascend's {path}.")
    # As a package it has `from module import unknown` come to `find_spec`, which can explain.
    vars(module).update(__getattr__=missing, __path__=[])
    return module


def not_supplied(path: str, name: str) -> str:
    known = [key for key in vars(module(path)) if not key.startswith("_")]
    return (
        f"castwise does not supply {path}.{name}. Use stock TensorFlow in its place, or one of the names in "
        f"castwise's docs/ascend.md{suggestion(name, known)}"
    )


def module(path: str) -> types.ModuleType:
    return _modules()[path]


def find_spec(path: str) -> importlib.machinery.ModuleSpec:
    if path not in _modules():
        raise ImportError(not_supplied(*path.rsplit(".", 1)), name=path)
    return importlib.machinery.ModuleSpec(path, _FinishedLoader(), is_package=True)


class _FinishedLoader(importlib.abc.Loader):
    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return module(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        """The module is complete already."""
