"""The two private functions through which every gradient is taken: a tape's, and that of `tf.gradients`."""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any, Callable, List

import tensorflow as tf
from tensorflow.python.eager import imperative_grad
from tensorflow.python.ops import gradients_util

from castwise.base.tf import private_api

# Takes the targets, the gradients that they start with, and what computes the result, which it must return.
Around = Callable[[List[Any], List[Any], Callable[[], List[Any]]], List[Any]]


class _Thread(threading.local):
    differentiates = False


_thread = _Thread()


@private_api("follow the loss scale through gradients")
def on_gradients(around: Around) -> None:
    """From now on, `around` sees each backward pass that is not part of another."""
    for module, name, targets, seeds in (
        (imperative_grad, "imperative_grad", "target", "output_gradients"),
        (gradients_util, "_GradientsHelper", "ys", "grad_ys"),
    ):
        setattr(module, name, _watched(getattr(module, name), targets, seeds, around))


def _watched(function: Callable[..., Any], targets: str, seeds: str, around: Around) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        # With a source graph, it derives the backward function of a whole function.
        if _thread.differentiates or given.get("src_graph") is not None:
            return function(*args, **kwargs)
        _thread.differentiates = True
        try:
            flat = (tf.nest.flatten(given.get(key)) for key in (targets, seeds))
            return around(next(flat), next(flat), lambda: function(*args, **kwargs))
        finally:
            _thread.differentiates = False

    return watched
