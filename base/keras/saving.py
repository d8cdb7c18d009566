"""The private functions through which Keras and TensorFlow write variables to a file, and read them back."""

from __future__ import annotations

import contextlib
import importlib
import threading
from typing import Any, Callable, ContextManager

from castwise.base.keras import keras_compat
from castwise.base.tf import patches

# Takes whether the call loads, and its positional and keyword arguments together.
Around = Callable[[bool, list], ContextManager[Any]]

_thread = threading.local()


def around_every_file(model: Any, around: Around) -> None:
    """From now on, TensorFlow and the model's Keras save and load in the context that `around` gives."""
    keras = importlib.import_module(keras_compat.private_package(keras_compat.library_of(model)))
    patches.install(patches.SAVING, _in_context, around, False, keras=keras)
    patches.install(patches.LOADING, _in_context, around, True, keras=keras)
    # This thread writes copies that were made earlier, while training goes on.
    patches.install(patches.BACKGROUND_SAVING, _in_context, None, False)
    patches.install(patches.AUTOCAST_COPY, _copying_wrapped_variable, keras=keras)


def _copying_wrapped_variable(copy: Callable[..., None]) -> Callable[..., None]:
    """Keras 2.15 makes no copy of a 16-bit weight, so that thread would read the weight itself."""

    def copy_to_cpu(variable: Any, object_map: Any) -> None:
        try:
            copy(variable, object_map)
        except NotImplementedError:
            variable._variable._copy_trackable_to_cpu(object_map)
            object_map[variable] = object_map[variable._variable]

    return copy_to_cpu


def _in_context(function: Callable[..., Any], around: Around | None, loads: bool) -> Callable[..., Any]:
    def outermost_in_context(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_inside", False):
            return function(*args, **kwargs)
        _thread.is_inside = True
        try:
            with around(loads, [*args, *kwargs.values()]) if around else contextlib.nullcontext():
                return function(*args, **kwargs)
        finally:
            _thread.is_inside = False

    return outermost_in_context
