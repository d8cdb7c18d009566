"""The private functions through which Keras and TensorFlow write variables to a file, and read them back."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from typing import Any, Callable, ContextManager

from castwise.base.keras import keras_compat
from castwise.base.tf import private_api

# By module, the functions that save and those that load. A release has only some of the modules.
_H5 = (
    ["save_weights_to_hdf5_group"],
    ["load_weights_from_hdf5_group", "load_weights_from_hdf5_group_by_name"],
)
_KERAS = {
    "saving.saving_lib": (["_save_state"], ["_load_state"]),
    **dict.fromkeys(
        ("legacy.saving.legacy_h5_format", "saving.legacy.hdf5_format", "saving.hdf5_format"), _H5
    ),
    # An export traces the model before TensorFlow saves it.
    "export.saved_model_export_archive": (["BaseSavedModelExportArchive.write_out"], []),
    **dict.fromkeys(("export.saved_model", "export.export_lib"), (["ExportArchive.write_out"], [])),
    "models.model": (["Model.export"], []),
}
_CHECKPOINTS = (["TrackableSaver.save"], ["TrackableSaver.restore"])
_TENSORFLOW = {
    **dict.fromkeys(("checkpoint.checkpoint", "training.tracking.util"), _CHECKPOINTS),
    "checkpoint.async_checkpoint_helper": (
        ["AsyncCheckpointHelper._write", "AsyncCheckpointHelper.save"],
        [],
    ),
    "saved_model.save": (["save_and_return_nodes"], []),
}

# Takes whether the call loads, and its positional and keyword arguments together.
Around = Callable[[bool, list], ContextManager[Any]]

_hooked: set[tuple[Any, str]] = set()
_thread = threading.local()


@private_api("follow the saving and loading of weights")
def around_every_file(model: Any, around: Around) -> None:
    """From now on, TensorFlow and the model's Keras save and load in the context that `around` gives."""
    package = keras_compat.private_package(keras_compat.library_of(model))
    for prefix, table in ((package, _KERAS), ("tensorflow.python", _TENSORFLOW)):
        for module, (saves, loads) in table.items():
            for path in (*saves, *loads):
                _hook(f"{prefix}.{module}", path, functools.partial(around, path in loads))
    # This thread writes copies that were made earlier, while training goes on.
    module = "tensorflow.python.checkpoint.async_checkpoint_helper"
    _hook(module, "AsyncCheckpointHelper._async_save", contextlib.nullcontext)


def _hook(module: str, path: str, context: Callable[[list], ContextManager[Any]]) -> None:
    kind, _, name = path.rpartition(".")
    try:
        owner: Any = importlib.import_module(module)
    except ImportError:
        return
    owner = getattr(owner, kind, None) if kind else owner
    if not hasattr(owner, name) or (owner, name) in _hooked:
        return
    _hooked.add((owner, name))
    function = getattr(owner, name)

    @functools.wraps(function)
    def outermost_in_context(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_inside", False):
            return function(*args, **kwargs)
        _thread.is_inside = True
        try:
            with context([*args, *kwargs.values()]):
                return function(*args, **kwargs)
        finally:
            _thread.is_inside = False

    setattr(owner, name, outermost_in_context)
