"""This process's place among the ranks, and the TensorFlow server through which it reaches the others."""

from __future__ import annotations

import json
import os
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base.tf import TF1, eager_context, gpus, sessions, tf_compat
from castwise.graph_rewrite import bridge

_JOB = "worker"
# TF_CONFIG moves here, or Estimator and tf.distribute would run a cluster of their own on the same ports.
_PEERS = "CASTWISE_PEERS"
# The process that holds the rank's port. Its children, such as data loaders, stay out of the cluster.
_HOLDER = "CASTWISE_RANK_PROCESS"
# What this process has joined the cluster with: a server for sessions, or else the eager runtime.
_server: Any = None
_has_joined_eagerly = False
_HOW = (
    'start the ranks with `castwise run --ranks N`, or set it to {"cluster": {"worker": ["host:port", ...]}}'
)


class _Server(tf.distribute.Server):
    def __del__(self) -> None:
        """It lasts as long as the process. TensorFlow's own clean-up prints an error at exit."""


def size() -> int:
    return _number("RANK_SIZE", 1, least=1)


def rank() -> int:
    if size() == 1:
        return 0
    own = _number("RANK_ID", -1, least=0)
    if not 0 <= own < size():
        given = os.environ.get("RANK_ID")
        raise ValueError(f"RANK_SIZE is {size()}, so RANK_ID must be from 0 to {size() - 1}, not {given!r}")
    return own


def neighbours() -> list[int]:
    """The ranks on this machine."""
    hosts = [address.rpartition(":")[0] for address in _addresses()] if size() > 1 else [""]
    return [peer for peer, host in enumerate(hosts) if host == hosts[rank()]]


def cpu() -> str:
    return f"{_task(rank())}/device:CPU:0"


def prepare() -> None:
    """Makes the first session, or else the eager runtime, join the cluster as it starts."""
    if os.environ.get("RANK_SIZE", "1").strip() in ("", "1"):
        return
    if "TF_CONFIG" in os.environ:
        os.environ[_PEERS] = os.environ.pop("TF_CONFIG")
    if _PEERS in os.environ and os.environ.get(_HOLDER, str(os.getpid())) == str(os.getpid()):
        sessions.adjust_openings(_opening)
        eager_context.before_start(_join_eagerly)


def require() -> None:
    """Makes sure that the cluster can be reached. Called before a collective op is built."""
    _addresses()
    if tf_compat.session_graph() is not None:
        return
    if TF1:
        raise RuntimeError("several ranks need sessions on TensorFlow 1.15: turn eager execution off")
    with tf.init_scope():
        # This starts the runtime.
        tf.constant(0)
    if not _has_joined_eagerly:
        raise RuntimeError(
            "TensorFlow had started before the ranks could be joined: import npu_device before the script "
            "makes a tensor or lists logical devices"
        )


def has_joined_eagerly() -> bool:
    return _has_joined_eagerly


def _opening(target: Any, config: Any) -> tuple[Any, Any]:
    global _server
    if target or _has_joined_eagerly:
        return target, config
    own = _configured(config)
    # Sessions on one server would otherwise share their variables.
    own.isolate_session_state = True
    if _server is None:
        _announce()
        _server = _Server(_spec(), _JOB, rank(), "grpc", own)
    return _server.target, own


def _join_eagerly() -> None:
    global _has_joined_eagerly
    if eager_context.is_default_mode() and not TF1 and _server is None:
        _announce()
        eager_context.join(_spec(), _JOB, rank(), _task(0), _task(rank()))
        _has_joined_eagerly = True


def _announce() -> None:
    os.environ[_HOLDER] = str(os.getpid())
    bridge.OWN_TASKS.add(f"{_task(rank())}/")
    # gRPC obeys http_proxy.
    hosts = sorted({address.rpartition(":")[0] for address in _addresses()})
    for name in ("no_proxy", "no_grpc_proxy"):
        os.environ[name] = ",".join(filter(None, (os.environ.get(name), *hosts)))


def _configured(config: ConfigProto | None) -> ConfigProto:
    own = ConfigProto()
    own.MergeFrom(config or eager_context.config())
    own.experimental.collective_group_leader = _task(0)
    own.device_filters[:] = [_task(rank())]
    # A script picks its GPU by its local rank, but the launcher shows each rank only its own.
    if own.gpu_options.visible_device_list and len(gpus.visible()) <= 1:
        own.gpu_options.ClearField("visible_device_list")
    return own


def _task(index: int) -> str:
    return f"/job:{_JOB}/replica:0/task:{index}"


def _spec() -> Any:
    return tf.train.ClusterSpec({_JOB: _addresses()})


def _addresses() -> list[str]:
    text = os.environ.get("TF_CONFIG") or os.environ.get(_PEERS)
    if not text:
        raise ValueError(f"RANK_SIZE is {size()}, but there is no TF_CONFIG to name the other ranks: {_HOW}")
    try:
        jobs = json.loads(text)["cluster"]
        addresses = [*jobs.get("chief", ()), *jobs["worker"]]
        if not all(address.rpartition(":")[2].isdecimal() for address in addresses):
            raise ValueError("an address lacks its port")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read the workers from TF_CONFIG ({error!r}): {_HOW}") from None
    if len(addresses) != size():
        raise ValueError(f"RANK_SIZE is {size()}, but TF_CONFIG lists {len(addresses)} workers")
    return addresses


def _number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {text!r}")
    return int(text) if text else default
