"""`npu_device`, the adapter for TensorFlow 2: opening the device turns on `castwise.enable`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from typing import Any, ContextManager, Iterator

import tensorflow as tf

from castwise.base import notices
from castwise.entry import process
from castwise.graph_rewrite.options import checked, table
from castwise.npu import cluster, hardware


class _OptionTree:
    """A tree of settings, such as `dump_config.enable_dump`, whose branches appear when they are read."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _OptionTree())

    def __bool__(self) -> bool:
        return any(True for _ in _assigned(self))


def _assigned(settings: _OptionTree, prefix: str = "") -> Iterator[str]:
    for name, value in vars(settings).items():
        if isinstance(value, _OptionTree):
            yield from _assigned(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name


class _GlobalOptions(_OptionTree):
    def __init__(self) -> None:
        vars(self).update(dict.fromkeys(table.KEYS))

    def __setattr__(self, name: str, value: Any) -> None:
        if _opened and name in table.KEYS and value != getattr(self, name):
            notices.warn(f"global_options().{name} has no effect after npu_device.open(); set it before")
        vars(self)[name] = value


class NpuDeviceHandle:
    def __init__(self, chosen: checked.Options) -> None:
        self._options = chosen
        self.workers_num, self.worker_id = cluster.size(), cluster.rank()

    def as_default(self) -> NpuDeviceHandle:
        if self._options.precision_mode is None:
            notices.info_once(
                "npu_device: global_options().precision_mode is not set, so it keeps every type"
            )
        if self._options.precision_mode or self._options.policy:
            mode = self._options.precision_mode or "must_keep_origin_dtype"
            process.turn_on(dataclasses.replace(self._options, precision_mode=mode))
        return self

    def name(self) -> str:
        """The device that TensorFlow would choose, for `tf.device`."""
        devices = tf.config.experimental.list_logical_devices
        return str((devices("GPU") or devices("CPU"))[0].name)

    def scope(self) -> ContextManager[Any]:
        if self._options.precision_mode:
            notices.warn_once("npu_device: scope() only places ops; the precision mode needs as_default()")
        return tf.device(self.name())

    def is_cluster_worker(self) -> bool:
        return self.workers_num > 1


_opened: list[NpuDeviceHandle] = []


@functools.lru_cache(maxsize=None)
def global_options() -> Any:
    """The settings that `open` reads."""
    return _GlobalOptions()


def open(device_id: int | None = None) -> NpuDeviceHandle:
    if not _opened:
        _warn_of_keras_3()
        settings = global_options()
        hardware.ignore("global_options()", set(_assigned(settings)) - set(table.KEYS))
        _opened.append(
            NpuDeviceHandle(checked.from_adapter({key: getattr(settings, key) for key in table.KEYS}))
        )
    return _opened[0]


def global_npu_ctx() -> NpuDeviceHandle | None:
    return _opened[0] if _opened else None


def _warn_of_keras_3() -> None:
    """Warns if `tf.keras` is Keras 3, as it is by default from 2.16 on, which has no Estimator."""
    if not hasattr(tf.compat.v1, "estimator") and "TF_USE_LEGACY_KERAS" not in os.environ:
        notices.warn_once(
            f"npu_device scripts are written for Keras 2, but this tf.keras is Keras 3: pip install "
            f"'tf_keras=={'.'.join(tf.__version__.split('.')[:2])}.*', and start the script with "
            "`castwise run` or TF_USE_LEGACY_KERAS=1. Set that to 0 to keep Keras 3."
        )


def set_npu_loop_size(loop_size: int) -> None:
    """Tells an NPU how long the script's own loop is, so here it changes nothing."""
    hardware.ignore("npu_device", ["set_npu_loop_size"])


@contextlib.contextmanager
def npu_run_context(options: Any = None) -> Iterator[None]:
    hardware.ignore("npu_device", ["npu_run_context"])
    yield
