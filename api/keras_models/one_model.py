"""Marks one Keras model's ops for rewriting, wherever they run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from typing import Any, Callable, ContextManager, Iterator

import tensorflow as tf

from castwise.base import notices
from castwise.base.keras import keras_model
from castwise.base.tf import TF1, traced_functions, tracing
from castwise.entry import keras_session, precedence, requests, trace_time
from castwise.graph_rewrite.graph import walk
from castwise.graph_rewrite.options.checked import Options

_STEPS = ("train_step", "test_step", "predict_step")


@dataclasses.dataclass(eq=False)
class _ModelSetting:
    """The options of an initialized model. They outlive the model if one of its layers does."""

    what: str
    options: Options
    has_run: bool = False


_own: weakref.WeakKeyDictionary[Any, _ModelSetting] = weakref.WeakKeyDictionary()
# For each layer, the settings of the models that it is part of, with their numbers of layers.
_holders: weakref.WeakKeyDictionary[Any, dict[_ModelSetting, int]] = weakref.WeakKeyDictionary()


def lower(model: Any, options: Options) -> None:
    is_new = model not in _own
    _own.setdefault(model, _ModelSetting(f"the model {model.name!r}", options)).options = options
    if keras_session.in_use():
        _lower_in_session()
        return
    _hook_layers(model)
    for step in (step for step in _STEPS if is_new and hasattr(model, step)):
        vars(model)[step] = traced_functions.calling_within(lambda *_: _in_step(model), getattr(model, step))
    if not keras_model.trace_steps_anew(model):
        notices.warn(
            f"fit, evaluate and predict of the model {model.name!r} stay in float32, because it was "
            "compiled without experimental_run_tf_function; use castwise.enable"
        )


def _hook_layers(model: Any) -> None:
    """Makes the model, and each of its layers, ask for a rewrite of the functions that it is traced in."""
    layers = keras_model.layers_of(model)
    for layer in layers:
        if layer not in _holders:
            vars(layer)["call"] = _hooked_call(layer)
        _holders.setdefault(layer, {})[_own[model]] = len(layers)


def _hooked_call(layer: Any) -> Callable[..., Any]:
    call, converts = layer.call, keras_model.converts_calls(layer)
    if not (inspect.ismethod(call) and call.__self__ is layer):
        return traced_functions.calling_within(lambda *_: _in_call(layer), call, converts)
    # As a method, it follows a copy of the layer.
    return types.MethodType(_hooked_method(call.__func__, converts), layer)


@functools.lru_cache(maxsize=256)
def _hooked_method(function: Callable[..., Any], converts: bool) -> Callable[..., Any]:
    hooked = traced_functions.calling_within(lambda layer, *_: _in_call(layer), function, converts)
    return keras_model.as_plain_function(hooked, function)


@contextlib.contextmanager
def _in_call(layer: Any) -> Iterator[None]:
    own, holders = _own.get(layer), _holders.get(layer, {})
    # A layer follows the model that calls it, and otherwise the smallest one that holds it.
    if not holders or (own is None and any(outer.owner in holders for outer in precedence.around())):
        yield
        return
    setting = own or min(reversed(list(holders)), key=holders.__getitem__)
    with _name_scope(layer) as scope, _requested(setting, scope):
        yield
    # A model may make layers when it is first called.
    if own and not (own.has_run and tf.executing_eagerly()):
        own.has_run = True
        _hook_layers(layer)


def _in_step(model: Any) -> ContextManager[None]:
    graph = traced_functions.function_being_traced()
    # Under another setting in the same function, the layers speak for the model.
    if any(outer.graph is graph for outer in precedence.around()):
        return contextlib.nullcontext()
    return _requested(_own[model])


def _requested(setting: _ModelSetting, scope: str = "") -> ContextManager[None]:
    # An export should not depend on this machine.
    if not tf.executing_eagerly() and tracing.is_exporting():
        notices.info_once(f"{setting.what} is exported in float32; `castwise convert` lowers the file")
        return contextlib.nullcontext()
    return trace_time.requested(requests.Caller.MODEL, setting.options, setting, setting.what, scope)


@contextlib.contextmanager
def _name_scope(layer: Any) -> Iterator[str]:
    """Opens a name scope for the layer's ops, if they would have none."""
    # Keras opens one, unless `call` is called directly. 1.15 gives a tape's gradient ops no scope.
    if TF1 or tf.executing_eagerly():
        yield ""
        return
    graph = tf.compat.v1.get_default_graph()
    with contextlib.nullcontext() if graph.get_name_scope() else graph.name_scope(layer.name):
        yield graph.get_name_scope()


def _lower_in_session() -> None:
    entries: list[Options] = []
    for model, setting in _own.items():
        scopes, options = _scopes_in_graph(model), precedence.in_force(setting.options)
        if scopes:
            entry = dataclasses.replace(options, scopes=scopes, claims=options.names_mode)
            entries = requests.merged(entries, entry)
    keras_session.reconfigure(entries)


def _scopes_in_graph(model: Any) -> tuple[str, ...]:
    """The outermost name scopes of the model's ops in the default graph."""
    if not model.outputs:
        return (model.name, *(layer.name for layer in model.layers))
    graph = tf.compat.v1.get_default_graph()
    outputs = [tensor.op for tensor in model.outputs if tensor.graph is graph]
    inputs = {tensor.op for tensor in model.inputs}
    ops = walk.reachable(outputs, lambda op: {tensor.op for tensor in op.inputs} - inputs)
    return tuple(sorted({op.name.split("/")[0] for op in ops}))
