"""The private parts of a compiled Keras 2 or Keras 3 model that castwise reads, or stands in for."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.base.tf import TF1, VERSION


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Overrides an attribute temporarily, bypassing Keras's attribute tracking."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def is_keras_3(model: Any) -> bool:
    return keras_compat.is_keras_3(keras_compat.library_of(model))


def layers_of(model: Any) -> list[Any]:
    """The model and its layers, at every depth."""
    if TF1:
        return [model, *(module for module in model.submodules if isinstance(module, tf.keras.layers.Layer))]
    return list(model._flatten_layers())


def converts_calls(layer: Any) -> bool:
    """Whether this layer's Keras has AutoGraph convert its `call`, as Keras 2 does."""
    return hasattr(layer, "_functional_construction_call") or TF1


def as_plain_function(decorated: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Removes TensorFlow's decorator metadata on the releases where it breaks a method."""
    # Early Keras 2 takes a method with a TensorFlow decorator for a function, and counts `self` twice.
    if not TF1 and VERSION < (2, 10):
        del decorated._tf_decorator
        decorated.__signature__ = inspect.signature(function)
    return decorated


def trace_steps_anew(model: Any) -> bool:
    """Makes `fit`, `evaluate` and `predict` trace their steps again. False if they trace nothing."""
    for cached in ("train_function", "test_function", "predict_function", "train_tf_function"):
        if getattr(model, cached, None) is not None:
            setattr(model, cached, None)
    getattr(model, "_distributed_function_cache", {}).clear()
    # Eager 1.15 has an older path, which replays the ops built with the model.
    if TF1 and not model.optimizer:
        model._experimental_run_tf_function = True
    return not TF1 or model._experimental_run_tf_function


def compiled_loss(model: Any, x: Any, y: Any, predictions: Any, weights: Any = None) -> tf.Tensor:
    if hasattr(model, "compute_loss"):
        return model.compute_loss(x, y, predictions, weights)
    if hasattr(model, "compiled_loss"):
        return model.compiled_loss(y, predictions, weights, regularization_losses=model.losses)
    y = [y[name] for name in model.output_names] if isinstance(y, dict) else tf.nest.flatten(y)
    parts = zip(model._loss_weights_list, model.loss_functions, y, tf.nest.flatten(predictions))
    return tf.add_n(
        [*(weight * loss(a, b, weights) for weight, loss, a, b in parts), *model.get_losses_for(None)]
    )


@contextlib.contextmanager
def metrics_for_parts(model: Any, batch_size: int | None) -> Iterator[None]:
    """Lets a step update and read the model's metrics in a loop over the parts of a batch."""

    def build_and_keep_local(build: Callable[..., None], *args: Any) -> None:
        build(*args)
        keep_local()

    def keep_local() -> None:
        for metric in model.metrics:
            stack.enter_context(replaced(metric, "result", functools.partial(_local_result, metric)))

    def update(original: Callable[..., Any], value: Any, sample_weight: Any = None) -> Any:
        return original(value, sample_weight=batch_size)

    with contextlib.ExitStack() as stack:
        if is_keras_3(model):
            # Each output's loss is weighed by the static batch size, which a part does not have.
            for metric in model._compile_loss.metrics if model._compile_loss else ():
                stand_in = functools.partial(update, metric.update_state)
                stack.enter_context(replaced(metric, "update_state", stand_in))
        else:
            keep_local()
            # The first step makes metrics that are not among those above.
            for maker in filter(None, (model.compiled_loss, model.compiled_metrics)):
                stand_in = functools.partial(build_and_keep_local, maker.build)
                stack.enter_context(replaced(maker, "build", stand_in))
        yield


def _local_result(metric: Any) -> Any:
    """A metric's result on this replica alone."""
    # Keras 2 wraps each metric's `result` in a wait for the other replicas, which a loop cannot hold.
    return type(metric).result(metric)


def logs_over_replicas(model: Any) -> dict[str, Any]:
    """The results that `metrics_for_parts` has kept from being added up over the replicas."""
    logs: dict[str, Any] = {}
    is_shared = not is_keras_3(model) and tf.distribute.get_strategy().num_replicas_in_sync > 1
    for metric in model.metrics if is_shared else ():
        result = metric.result()
        logs.update(result if isinstance(result, dict) else {metric.name: result})
    return logs
