"""The helpers that Ascend's migration tool wraps around a script's configs and sessions."""

from __future__ import annotations

import sys
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto, GraphOptions, OptimizerOptions
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

from castwise.base.keras import backend_session
from castwise.graph_rewrite import bridge
from castwise.npu import operations

v1 = tf.compat.v1
# The converter passes this in the place of a script's own options, which might turn a pass off.
experimental_options = {
    "disable_model_pruning": False,
    **dict.fromkeys(("constant_folding", "layout_optimizer"), True),
    **{f"{name}_optimization": True for name in ("function", "shape", "arithmetic", "loop", "dependency")},
}


def npu_config_proto(config_proto: ConfigProto | None = None) -> ConfigProto:
    """Gives the config an `NpuOptimizer` entry, if it has none. The script sets the mode in that entry."""
    config = _or_new(config_proto, ConfigProto)
    bridge.register()
    rewriter = config.graph_options.rewrite_options
    if not any(bridge.answers_to(entry.name) for entry in rewriter.custom_optimizers):
        rewriter.custom_optimizers.add(name=bridge.ALIAS if bridge.answers_to(bridge.ALIAS) else bridge.NAME)
    rewriter.remapping = RewriterConfig.OFF
    rewriter.min_graph_nodes = -1
    config.allow_soft_placement = True
    npu_graph_options(config.graph_options)
    return config


def npu_session_config_init(session_config: ConfigProto | None = None) -> ConfigProto:
    return npu_config_proto(session_config)


def npu_graph_options(graph_options: GraphOptions | None = None) -> GraphOptions:
    options = _or_new(graph_options, GraphOptions)
    npu_optimizer_options(options.optimizer_options)
    return options


def npu_optimizer_options(optimizer_options: OptimizerOptions | None = None) -> OptimizerOptions:
    options = _or_new(optimizer_options, OptimizerOptions)
    options.global_jit_level = OptimizerOptions.OFF
    return options


def _or_new(given: Any, kind: type) -> Any:
    if given is not None and not isinstance(given, kind):
        raise TypeError(f"expected a {kind.__name__} or None, not {type(given).__name__}")
    return kind() if given is None else given


def set_keras_session_npu_config(config: ConfigProto | None = None) -> tf.compat.v1.Session:
    """Makes Keras run in a new session with this config, and returns the session."""
    backends = _keras_backends()
    session = v1.Session(config=npu_config_proto(config))
    for backend in backends:
        backend.set_session(session)
    return session


def npu_clear_session(config: ConfigProto | None = None) -> None:
    for backend in _keras_backends():
        backend.clear_session()
    set_keras_session_npu_config(config)


def _keras_backends() -> list[Any]:
    if tf.executing_eagerly():
        raise RuntimeError(
            "Keras uses no session while eager execution is on. Start the script with `castwise run`, or "
            "call tf.compat.v1.disable_v2_behavior() first; a TensorFlow 2 script uses castwise.enable()."
        )
    if not hasattr(v1.keras.backend, "set_session"):
        raise RuntimeError("Keras 3 has no sessions: pip install tf_keras, and set TF_USE_LEGACY_KERAS=1.")
    return [v1.keras.backend, *filter(None, [sys.modules.get(backend_session.BUNDLED)])]


def init_resource(config: ConfigProto | None = None) -> tuple[tf.compat.v1.Session, tf.Operation]:
    """A session, and the op to give to `shutdown_resource`."""
    return v1.Session(config=npu_config_proto(config)), operations.shutdown_system()


def shutdown_resource(sess: tf.compat.v1.Session, npu_shutdown: tf.Operation) -> None:
    sess.run(npu_shutdown)


def close_session(sess: tf.compat.v1.Session) -> None:
    sess.close()
