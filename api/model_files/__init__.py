"""Reads a SavedModel, a frozen graph or a .keras file as one inference graph, and writes it back."""

from __future__ import annotations

import os
from pathlib import Path

from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base import files

from . import frozen_graph, keras_file, saved_model, staging, widening
from .model import WITH_WEIGHTS, Model, ModelError, check_size

__all__ = ["Model", "ModelError", "as_served", "check_destination", "read", "write"]


def read(path: Path, outputs: list[str] | None = None, whole: bool = False) -> Model:
    """Reads a model, or raises `ModelError`. A `whole` graph holds its weights, so it can run."""
    try:
        model = _read(path, outputs, whole)
        if whole:
            check_size(model.graph_def.ByteSize() + model.weights.size_in(model.graph_def), WITH_WEIGHTS)
            model.weights.put_in(model.graph_def)
        return model
    except (ModelError, OSError) as error:
        raise ModelError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _read(path: Path, outputs: list[str] | None, whole: bool) -> Model:
    if not path.exists():
        raise ModelError("no such file or folder")
    if path.is_file() and path.name not in saved_model.FILE_NAMES and path.suffix != ".keras":
        return frozen_graph.read(path, outputs)
    if outputs:
        raise ModelError(
            f"the output {outputs[0]!r} cannot be chosen: this model's signatures name its outputs, "
            "and --outputs is for frozen graphs"
        )
    if path.suffix == ".keras" and not (path / saved_model.FILE_NAMES[0]).exists():
        return keras_file.read(path)
    return saved_model.read(path if path.is_dir() else path.parent, whole)


def as_served(model: Model, graph_def: GraphDef) -> GraphDef:
    """The ops that `write` stores for a rewrite of the model's graph."""
    return widening.delayed(graph_def, model.inputs, model.outputs or []) if model.meta_graph else graph_def


def check_destination(source: Path, destination: Path, may_exist: bool = False) -> None:
    given = (source.parent if source.name in saved_model.FILE_NAMES else source).resolve()
    wanted = destination.resolve()
    if given == wanted or given in wanted.parents:
        raise ModelError(f"{destination} is the input, or lies inside it; choose another output")
    if os.path.lexists(destination) and not may_exist:
        raise ModelError(f"{destination} exists already; remove it or choose another output")
    if not wanted.parent.is_dir():
        raise ModelError(f"there is no folder {destination.parent} to write {destination.name} in")
    try:
        files.check_writable(destination)
    except OSError as error:
        raise ModelError(f"cannot write {destination}: {error.strerror}") from None


def write(model: Model, graph_def: GraphDef, destination: Path) -> None:
    """Writes `model` with another graph, whole or not at all."""
    try:
        if model.meta_graph is not None and destination.suffix in (".keras", ".h5", ".pb", ".pbtxt"):
            raise ModelError(
                f"the result is a SavedModel, a folder, so its name must not end in {destination.suffix}"
            )
        with staging.scratch_in(destination.parent) as scratch:
            staged = scratch / destination.name
            if model.meta_graph is None:
                frozen_graph.write(graph_def, staged)
            else:
                saved_model.write(model, as_served(model, graph_def), staged)
            staging.publish(staged, destination)
    except (ModelError, OSError) as error:
        raise ModelError(f"cannot write {destination}: {getattr(error, 'strerror', None) or error}") from None
