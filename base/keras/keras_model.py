"""The private parts of a compiled Keras 2 or Keras 3 model that castwise reads, or stands in for."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any, Callable, Iterable, Iterator

import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.base.tf import TF1, VERSION

_STEP_FUNCTION = re.compile(
    r"((one|multi)_step_on_data(_distributed)?|(train|test|predict)_function)(_cw\w+)?"
)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Swaps an attribute behind the back of Keras, which would start to track the stand-in."""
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


def overrides(model: Any, method: str) -> bool:
    module = getattr(type(model), method).__module__
    return module.split(".")[0] not in keras_compat.PACKAGES


def layers_of(model: Any) -> list[Any]:
    """At every depth, and the model itself."""
    if TF1:
        return [model, *(each for each in model.submodules if isinstance(each, tf.keras.layers.Layer))]
    return list(model._flatten_layers())


def converts_calls(layer: Any) -> bool:
    """Whether this layer's Keras has AutoGraph convert its `call`, as Keras 2 does."""
    return hasattr(layer, "_functional_construction_call") or TF1


def is_step_function(graph: tf.Graph) -> bool:
    """Whether it is one of the functions that `fit`, `evaluate` and `predict` make for themselves."""
    return bool(_STEP_FUNCTION.fullmatch(graph.name))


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


def inference_loss(model: Any, data: Any) -> tf.Tensor:
    """The loss of a batch, with no dropout and no update of moving statistics."""
    x, y, sample_weight = (*data, None, None)[:3] if isinstance(data, (tuple, list)) else (data, None, None)
    if not is_keras_3(model):
        return compiled_loss(model, x, y, model(x, training=False), sample_weight)
    y_pred = model(x, training=False) if model._call_has_training_arg else model(x)
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=False)


def losses_are_built(model: Any) -> bool:
    if is_keras_3(model):
        return bool(model._compile_loss and model._compile_loss.built)
    return bool(model.compiled_loss._built)


def losses_wrapped(model: Any, wrap: Callable[[int, Any], Any]) -> contextlib.AbstractContextManager:
    """Has the model call `wrap(index, loss)` in place of each loss that it was compiled with."""
    if not losses_are_built(model):
        return contextlib.nullcontext()
    if is_keras_3(model):
        compiled = model._compile_loss
        entries = [each._replace(loss=wrap(i, each.loss)) for i, each in enumerate(compiled._flat_losses)]
        return replaced(compiled, "_flat_losses", entries)
    compiled = model.compiled_loss
    return replaced(compiled, "_losses", [loss and wrap(i, loss) for i, loss in enumerate(compiled._losses)])


@contextlib.contextmanager
def metrics_watched(model: Any, examples: Any | None) -> Iterator[list[Any]]:
    """Lists the metrics that a part of this many `examples` updates. With None, updates are dropped."""
    updated: list[Any] = []
    compiled = model._compile_loss if is_keras_3(model) else None
    # Keras 3 weighs these by the static batch size, which is unknown for the odd part of a batch.
    per_output = compiled.metrics if compiled else []

    def update(metric: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if examples is None:
            return None
        updated.append(metric)
        if any(metric is each for each in per_output):
            kwargs["sample_weight"] = examples
        return original(*args, **kwargs)

    def build_and_keep_local(build: Callable[..., None], *args: Any) -> None:
        build(*args)
        keep_local()

    def keep_local() -> None:
        for metric in model.metrics:
            stack.enter_context(replaced(metric, "result", functools.partial(_local_result, metric)))

    with contextlib.ExitStack() as stack:
        for metric in model.metrics:
            stand_in = functools.partial(update, metric, metric.update_state)
            stack.enter_context(replaced(metric, "update_state", stand_in))
        keep_local()
        # The first step makes metrics that are not among those above.
        for maker in () if is_keras_3(model) else filter(None, (model.compiled_loss, model.compiled_metrics)):
            stack.enter_context(
                replaced(maker, "build", functools.partial(build_and_keep_local, maker.build))
            )
        yield updated


def _local_result(metric: Any) -> Any:
    """Keras 2 wraps each metric's `result` in a wait for the other replicas, which a loop cannot hold."""
    return type(metric).result(metric)


def logs_of(metrics: Iterable[Any]) -> dict[str, Any]:
    logs: dict[str, Any] = {}
    for metric in metrics:
        result = metric.result()
        logs.update(result if isinstance(result, dict) else {metric.name: result})
    return logs


def mask_of(tensor: Any) -> tf.Tensor | None:
    """The mask that a loss's mean leaves out. Before 2.10, masked terms count as zeros."""
    return getattr(tensor, "_keras_mask", None) if VERSION >= (2, 10) else None
