"""The hooks, callbacks and wrappers that start every rank from one rank's variables."""

from __future__ import annotations

import contextlib
import types
from typing import Any, Iterable, Iterator

import tensorflow as tf

from castwise.base.keras import keras_model
from castwise.base.tf import tf_compat, traced_functions
from castwise.npu import cluster, collectives

v1 = tf.compat.v1


class NpuEmptyHook(tf.compat.v1.train.SessionRunHook):
    """What Ascend's migration tool puts in place of a hook that it removes."""


class NPUBroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, root_rank: int | None = None, index: int | None = None) -> None:
        self._root = root_rank or 0
        collectives.from_root([], self._root)

    def begin(self) -> None:
        self._ops = _sent(v1.global_variables(), self._root)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._ops)


def NPUBroadcastGlobalVariablesCallback(root_rank: int = 0) -> Any:
    collectives.from_root([], root_rank)

    class Broadcast(tf.keras.callbacks.Callback):
        """Broadcasts the variables before training, and again after the first step, which may create more."""

        _sent_count, _is_done = 0, False

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            if not self._is_done:
                self._send()

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.on_train_batch_begin(batch)
            self._is_done = True

        def _send(self) -> None:
            state = getattr(self.model.optimizer, "variables", ())
            variables = [*_weights(self.model), *(state() if callable(state) else state)]
            if len(variables) > self._sent_count:
                _send_now(variables, root_rank)
                self._sent_count = len(variables)

    return Broadcast() if cluster.size() > 1 else tf.keras.callbacks.Callback()


def npu_hooks_append(hooks_list: Any = ()) -> list[Any]:
    return _with(hooks_list, NPUBroadcastGlobalVariablesHook)


def npu_callbacks_append(callbacks_list: Any = ()) -> list[Any]:
    return _with(callbacks_list, NPUBroadcastGlobalVariablesCallback)


def broadcast_keras_model(model: Any, root_rank: int = 0) -> Any:
    """Broadcasts a model's weights, now or after the call that creates them. Anything else is returned."""
    if cluster.size() == 1 or not (hasattr(model, "fit") and hasattr(model, "call")):
        return model
    if _weights(model):
        _send_now(model.weights, root_rank)
        return model
    pending = [model]

    @contextlib.contextmanager
    def sending(*_: Any) -> Iterator[None]:
        yield
        if pending:
            _send_now(
                [weight for layer in keras_model.layers_of(pending.pop())[1:] for weight in layer.weights],
                root_rank,
            )

    vars(model)["call"] = traced_functions.calling_within(
        sending, model.call, keras_model.converts_calls(model)
    )
    return model


def npu_broadcast_scope_wrapper(strategy: Any) -> Any:
    """The converter puts it before every `.scope()`. The variables made in there become rank 0's."""
    if cluster.size() == 1 or not isinstance(strategy, tf.compat.v2.distribute.Strategy):
        return strategy

    @contextlib.contextmanager
    def scope() -> Iterator[Any]:
        made = []

        def note(create: Any, **arguments: Any) -> Any:
            made.append(create(**arguments))
            return made[-1]

        with strategy.scope() as entered, tf.variable_creator_scope(note):
            yield entered
        _send_now([variable for variable in made if variable.trainable], 0)

    return types.SimpleNamespace(scope=scope)


def _with(given: Any, make: Any) -> list[Any]:
    items = given if isinstance(given, list) else list(given or ())
    if cluster.size() > 1:
        items.append(make(0))
    return items


def _weights(model: Any) -> list[Any]:
    """The model's weights so far. Keras 2 raises if a model that has not been called is asked for them."""
    return list(model.weights) if model.built else []


def _sent(variables: Iterable[Any], root: int) -> Any:
    distinct = {id(variable): variable for variable in variables if collectives.can_send(variable)}
    return tf_compat.group(collectives.from_root(list(distinct.values()), root) if cluster.size() > 1 else [])


def _send_now(variables: Iterable[Any], root: int) -> None:
    with tf.init_scope():
        done = _sent(variables, root)
        if not tf.executing_eagerly():
            v1.keras.backend.get_session().run(done)
