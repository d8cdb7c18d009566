"""The two private functions through which every gradient is taken: a tape's, and that of `tf.gradients`."""

from __future__ import annotations

import inspect
from typing import Any, Callable, List, Sequence

import tensorflow as tf

from castwise.base.tf import patches, tf_compat

# Takes the targets, the gradients that they start with, the handles of the variables among the sources, and
# what computes the result, which it must return.
Around = Callable[[List[Any], List[Any], List[Any], Callable[[], List[Any]]], List[Any]]


def on_gradients(around: Around) -> None:
    """From now on, each backward pass runs through `around`."""
    patches.install(patches.TAPE_BACKWARD_PASS, _watched, ("target", "output_gradients", "sources"), around)
    patches.install(patches.GRAPH_BACKWARD_PASS, _watched, ("ys", "grad_ys", "xs"), around)


def _watched(function: Callable[..., Any], parameters: Sequence[str], around: Around) -> Callable[..., Any]:
    signature = inspect.signature(function)

    def watched(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        # With a source graph, it derives the backward function of a whole function.
        if given.get("src_graph") is not None:
            return function(*args, **kwargs)
        targets, seeds, sources = (tf.nest.flatten(given.get(key)) for key in parameters)
        seeds += [None] * (len(targets) - len(seeds))
        handles = list(filter(tf_compat.is_handle, map(tf_compat.handle_of, sources)))
        return around(targets, seeds, handles, lambda: function(*args, **kwargs))

    return watched
