"""`NPURunConfig`, `NPUEstimator` and `NPUEstimatorSpec`, where TensorFlow has Estimator (up to 2.15)."""

from __future__ import annotations

import contextlib
import fcntl
import os
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base.tf import sessions
from castwise.entry import session
from castwise.graph_rewrite.options import checked, table
from castwise.npu import broadcasting, cluster, collectives, hardware
from castwise.npu.config import npu_config_proto
from castwise.npu.loops import LoopHook, checked_count

v1 = tf.compat.v1

_RUN_CONFIG_KEYS = ("train_distribute", "eval_distribute")


class NPURunConfig(tf.compat.v1.estimator.RunConfig):
    """A `RunConfig` that also takes `precision_mode` and the rule files, for `NPUEstimator` to apply."""

    def __init__(
        self,
        iterations_per_loop: int = 1,
        profiling_config: Any = None,
        model_dir: str | None = None,
        tf_random_seed: int | None = None,
        save_summary_steps: int = 0,
        save_checkpoints_steps: int | None = None,
        save_checkpoints_secs: int | None = None,
        session_config: ConfigProto | None = None,
        keep_checkpoint_max: int = 5,
        keep_checkpoint_every_n_hours: float = 10000,
        log_step_count_steps: int = 100,
        distribute: Any = None,
        **others: Any,
    ) -> None:
        if distribute is not None:
            raise NotImplementedError("castwise does not supply `distribute`: use `train_distribute`")
        if save_checkpoints_steps is None and save_checkpoints_secs is None:
            save_checkpoints_steps = 100
        super().__init__(
            model_dir=model_dir,
            tf_random_seed=tf_random_seed,
            save_summary_steps=save_summary_steps,
            save_checkpoints_steps=save_checkpoints_steps,
            save_checkpoints_secs=save_checkpoints_secs,
            session_config=session_config,
            keep_checkpoint_max=keep_checkpoint_max,
            keep_checkpoint_every_n_hours=keep_checkpoint_every_n_hours,
            log_step_count_steps=log_step_count_steps,
            **{key: others.pop(key) for key in _RUN_CONFIG_KEYS if key in others},
        )
        self.iterations_per_loop = checked_count(iterations_per_loop)
        precision = {key: others.pop(key, None) for key in table.KEYS}
        self.castwise_options = checked.from_adapter(precision) if any(precision.values()) else None
        ignored = {**others, "profiling_config": profiling_config}
        hardware.ignore("NPURunConfig", [key for key, value in ignored.items() if value is not None])
        for key, value in others.items():
            if not hasattr(self, key):
                setattr(self, key, value)


class NPUEstimator(tf.compat.v1.estimator.Estimator):
    def __init__(
        self,
        model_fn: Any = None,
        model_dir: str | None = None,
        config: NPURunConfig | None = None,
        params: Any = None,
        job_start_file: str = "",
        warm_start_from: Any = None,
    ) -> None:
        if not isinstance(config, NPURunConfig):
            raise ValueError(f"`config` must be an NPURunConfig, not {type(config).__name__}")
        proto = ConfigProto()
        proto.MergeFrom(config.session_config or ConfigProto())
        if config.castwise_options:
            proto = session.configured(proto, [config.castwise_options])
        config = config.replace(session_config=npu_config_proto(proto))
        super().__init__(model_fn, model_dir, config, params or None, warm_start_from)

    def _assert_members_are_not_overridden(self) -> None:
        """Estimator otherwise refuses a subclass with a `train` of its own."""

    def train(
        self,
        input_fn: Any,
        hooks: Any = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> Any:
        config, hooks, listeners = self.config, list(hooks or ()), list(saving_listeners or ())
        if config.iterations_per_loop > 1:
            hooks.append(LoopHook(config.iterations_per_loop))
        if cluster.size() > 1:
            start = _FromRoot(0)
            hooks.insert(0, start)
            if config.save_checkpoints_steps or config.save_checkpoints_secs:
                listeners.insert(0, _TakingTurns(self.model_dir, start))
        super().train(input_fn, hooks, steps, max_steps, listeners)
        # A rank may go on to read the checkpoint that another is writing.
        collectives.barrier()
        return self


class _FromRoot(broadcasting.NPUBroadcastGlobalVariablesHook):
    """Broadcasts once in a session, whoever asks first."""

    _session: Any = None

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._session is not sessions.innermost(session):
            self._session = sessions.innermost(session)
            super().after_create_session(session, coord)


class _TakingTurns(tf.compat.v1.train.CheckpointSaverListener):
    """Makes ranks save in turn. In a shared model_dir, two savers would use the same temporary files."""

    def __init__(self, folder: str, start: _FromRoot) -> None:
        self._folder, self._start = folder, start
        self._held = contextlib.ExitStack()

    def before_save(self, session: Any, global_step_value: int) -> None:
        # Estimator saves step 0 before any hook of ours runs, and a slower root would restore that.
        self._start.after_create_session(session, None)
        if os.path.isdir(self._folder):
            handle = os.open(self._folder, os.O_RDONLY)
            self._held.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)

    def after_save(self, session: Any, global_step_value: int) -> None:
        self._held.close()


class NPUEstimatorSpec(tf.compat.v1.estimator.EstimatorSpec):
    """`host_call` is a function and the tensors to call it with. The ops that it returns run in each step."""

    def __new__(cls, *args: Any, host_call: Any = None, **kwargs: Any) -> Any:
        spec = v1.estimator.EstimatorSpec(*args, **kwargs)
        hooks = {"train": "training_hooks", "eval": "evaluation_hooks"}.get(spec.mode)
        if host_call is not None and hooks:
            spec = spec._replace(**{hooks: (*getattr(spec, hooks), _HostCall(host_call))})
        return tuple.__new__(cls, spec)


class _HostCall(tf.compat.v1.train.SessionRunHook):
    def __init__(self, host_call: Any) -> None:
        if not (isinstance(host_call, (tuple, list)) and len(host_call) == 2 and callable(host_call[0])):
            raise ValueError("`host_call` must be a function and a list or dict of its arguments")
        function, tensors = host_call
        results = function(**tensors) if isinstance(tensors, dict) else function(*tensors)
        self._ops = [op for op in tf.nest.flatten(results) if op is not None]
        # Most host calls write summaries, and nothing else in an Estimator opens their writers.
        self._writers = v1.get_collection("_SUMMARY_WRITER_V2")

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        session.run(self._writers)

    def before_run(self, run_context: Any) -> Any:
        return v1.train.SessionRunArgs(self._ops)


def npu_run_config_init(run_config: Any = None) -> Any:
    """Gives the run config's sessions an `NpuOptimizer` entry."""
    config = v1.estimator.RunConfig() if run_config is None else run_config
    sessions.set_config_of(config, npu_config_proto(config.session_config))
    return config
