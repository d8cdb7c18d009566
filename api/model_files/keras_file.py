"""A .keras file, which holds no graph until Keras exports one."""

from __future__ import annotations

import contextlib
import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from castwise.base.keras import backends, keras_compat

from . import saved_model, staging
from .model import Model, ModelError, failing_as

_DO_IT_YOURSELF = "load it in Python, call `model.export(folder)`, and use that folder"


def read(path: Path) -> Model:
    keras = _keras_for(_writer_version(path))
    with failing_as("Keras cannot load it", _DO_IT_YOURSELF):
        # Keras's safe mode stays on, so a file cannot bring Python code with it.
        loaded = keras.models.load_model(str(path), compile=False)
    temporary, scratch = Path(tempfile.gettempdir()), contextlib.ExitStack()
    staging.clear(temporary)
    folder = scratch.enter_context(staging.scratch_in(temporary))
    with failing_as("Keras cannot export it", _DO_IT_YOURSELF), contextlib.redirect_stdout(io.StringIO()):
        loaded.export(str(folder))
    model = saved_model.read(folder)
    model.scratch = scratch
    return model


def _writer_version(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            return str(json.loads(archive.read("metadata.json"))["keras_version"])
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError):
        raise ModelError("it is truncated, or is not a .keras archive") from None


def _keras_for(version: str) -> Any:
    """The Keras generation that wrote the archive. Neither reads all of the other's."""
    keras = keras_compat.of_generation(version)
    if keras is None:
        raise ModelError(
            f"Keras {version} wrote it, and no Keras of that generation is installed (tf_keras is Keras 2)"
        )
    try:
        backends.require_tensorflow("reading a .keras file", keras)
    except ValueError as error:
        raise ModelError(str(error)) from None
    return keras
