"""Has one Keras model's ops rewritten wherever they run."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import tensorflow as tf

from castwise.base import notices
from castwise.base.keras import keras_model
from castwise.base.tf import TF1, traced_functions, tracing
from castwise.entry import keras_session, trace_time
from castwise.graph_rewrite.options.checked import Options

_STEPS = ("train_step", "test_step", "predict_step")
_options: weakref.WeakKeyDictionary[Any, Options] = weakref.WeakKeyDictionary()


def lower(model: Any, options: Options) -> None:
    hooked = model in _options
    _options[model] = options
    if keras_session.in_use():
        _lower_in_session()
        return
    if not hooked:
        _hook(model)
    if not keras_model.trace_steps_anew(model):
        notices.warn(
            f"fit, evaluate and predict of the model {model.name!r} stay in float32, because it was "
            "compiled without experimental_run_tf_function; use castwise.enable"
        )


def _hook(model: Any) -> None:
    """Makes the model ask for a rewrite of each function that it is traced in."""

    def request(whole_function: bool) -> None:
        # An export should not depend on this machine; `castwise convert` lowers one for another.
        if tracing.is_exporting():
            return
        # 1.15 gives a tape's gradient ops no scope to know them by.
        scope = "" if whole_function or TF1 or tf.executing_eagerly() else _name_scope()
        # Keras's own steps are never exported.
        private = whole_function and not tracing.needs_stock_ops()
        options = dataclasses.replace(
            _options[model], scopes=(scope,) if scope else (), stays_in_process=private
        )
        trace_time.request(options, f"the model {model.name!r}")

    model.call = traced_functions.calling_first(lambda: request(False), model.call)
    for step in _STEPS:
        if hasattr(model, step):
            setattr(model, step, traced_functions.calling_first(lambda: request(True), getattr(model, step)))


def _name_scope() -> str:
    return str(tf.compat.v1.get_default_graph().get_name_scope())


def _lower_in_session() -> None:
    entries: list[Options] = []
    for model, options in _options.items():
        scopes = _scopes_in_graph(model)
        if scopes:
            entries = trace_time.merged(entries, dataclasses.replace(options, scopes=scopes))
    keras_session.reconfigure(entries, create=True)


def _scopes_in_graph(model: Any) -> tuple[str, ...]:
    """The outermost name scopes of the model's ops in the default graph."""
    if not model.outputs:
        return (model.name, *(layer.name for layer in model.layers))
    graph = tf.compat.v1.get_default_graph()
    pending = [tensor.op for tensor in model.outputs if tensor.graph is graph]
    seen = {tensor.op for tensor in model.inputs}
    for op in pending:
        for tensor in op.inputs:
            if tensor.op not in seen:
                seen.add(tensor.op)
                pending.append(tensor.op)
    return tuple(sorted({op.name.split("/")[0] for op in pending}))
