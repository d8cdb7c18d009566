"""Makes a subject of a saved model and an .npz file of its inputs, for `tune` and `convert --data`."""

from __future__ import annotations

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base import amounts
from castwise.base.spelling import suggestion
from castwise.entry import session, session_runs
from castwise.graph_rewrite import survey
from castwise.graph_rewrite.graph import graph_state
from castwise.graph_rewrite.graph.view import Graph, Names, node_name
from castwise.graph_rewrite.options.checked import Options
from castwise.model_files import Model
from castwise.verification.verifier import Verifier

from . import batches, subjects
from .sandbox import Sandbox
from .subjects import Endpoints, Subject

LARGEST_DATA = 2 << 30
_USUAL_BATCH = 32
_MOST_CHECKED = 64
_NOT_ARRAYS = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError, MemoryError)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= LARGEST_DATA:
            with np.load(path, allow_pickle=False) as arrays:
                return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    except _NOT_ARRAYS as error:
        raise ValueError(
            f"{path} cannot be read ({error}): write it with numpy.savez, from plain arrays"
        ) from None
    raise ValueError(
        f"{path} holds {amounts.to_text(size)}, and the limit is {amounts.to_text(LARGEST_DATA)}"
    )


def subject_of(
    model: Model, name: str, arrays: dict[str, np.ndarray], signature: str | None, batch_size: int | None
) -> Subject:
    inputs, outputs = _endpoints_of(model, signature)
    nodes = {node.name: node for node in model.graph_def.node}
    specs = {label: _spec(nodes[node_name(tensor)]) for label, tensor in inputs.items()}
    fixed = [spec.shape[0] for spec in specs.values() if spec.shape.rank and spec.shape.as_list()[0]]
    size = batch_size if batch_size is not None else int(fixed[0]) if fixed else _USUAL_BATCH
    given = batches.read(_matched(arrays, specs), size)
    # A graph with a fixed batch size cannot take the rows that are left over.
    given = [batch for batch in given if not fixed or batches.shapes(batch) == batches.shapes(given[0])]
    for label, spec in specs.items():
        if not spec.shape.is_compatible_with(given[0][label].shape):
            raise ValueError(
                f"the input {label!r} has the shape {spec.shape.as_list()}, but a batch of its data has "
                f"{list(given[0][label].shape)}"
            )
    described = model.meta_graph
    assets = {
        asset.tensor_info.name: str(model.assets[Path("assets")] / asset.filename)
        for asset in (described.asset_file_def if described else ())
    }
    feeds = [{**assets, **{inputs[label]: array for label, array in batch.items()}} for batch in given]
    setup = model.outputs[-1:] if described and model.outputs else []
    graph_def = graph_state.pruned(model.graph_def, [*outputs.values(), *feeds[0], *setup])
    scale = graph_def.node.add(name=Names(nodes).fresh("castwise_scale"), op="Placeholder")
    scale.attr["dtype"].type = tf.float32.as_datatype_enum
    scale.attr["shape"].shape.unknown_rank = True
    endpoints = Endpoints(outputs, {}, f"{scale.name}:0", "it is a saved model")
    return subjects.in_float32(
        Subject(name, graph_def, endpoints, feeds, given, {}, setup, batches.shapes(given[0]))
    )


def checked(subject: Subject, options: Options) -> Verifier | None:
    """The run-time check of the subject, on batches from all over its data. None if nothing is lowered."""
    config = session.configured(ConfigProto(allow_soft_placement=True), [options])
    feeds = subject.feeds[:: math.ceil(len(subject.feeds) / _MOST_CHECKED)]
    with Sandbox(subject, subject.graph_def, config) as sandbox:
        return (
            session_runs.check_only(sandbox.reset(), feeds, subject.fetches)
            if survey.is_checked(options)
            else None
        )


def _endpoints_of(model: Model, signature: str | None) -> tuple[dict[str, str], dict[str, str]]:
    """The input and output tensors, by the names that the user knows."""
    if model.meta_graph is None:
        if signature:
            raise ValueError("a frozen graph has no signatures: name its outputs with --outputs")
        functions = {
            function.signature.name: function.signature for function in model.graph_def.library.function
        }
        graph = Graph(model.graph_def.node, functions, fetches=None)
        last = sorted(node.name for node in graph.fetched if node.outputs and node.inputs)
        outputs = {name: name if ":" in name else f"{name}:0" for name in model.outputs or last}
        used = graph_state.pruned(model.graph_def, outputs.values()).node
        return {node.name: f"{node.name}:0" for node in used if node.op == "Placeholder"}, outputs
    known = model.meta_graph.signature_def
    key = signature or (next(iter(known)) if len(known) == 1 else "serving_default")
    if key not in known:
        raise ValueError(
            f"there is no signature {key!r}: pass --signature with one of {', '.join(sorted(known))}"
        )
    inputs, outputs = (
        {k: v.name for k, v in sorted(infos.items())} for infos in (known[key].inputs, known[key].outputs)
    )
    if not all((*inputs.values(), *outputs.values())):
        raise ValueError(f"the signature {key!r} has a sparse or ragged tensor: call castwise.tune in Python")
    return inputs, outputs


def _spec(node: Any) -> tf.TensorSpec:
    shape = tf.TensorShape(node.attr["shape"].shape) if "shape" in node.attr else None
    return tf.TensorSpec(shape, node.attr["dtype"].type)


def _matched(arrays: dict[str, np.ndarray], specs: dict[str, tf.TensorSpec]) -> dict[str, np.ndarray]:
    """Each input's array, in its type. A lone array is for a lone input, whatever its name."""
    if len(arrays) == len(specs) == 1:
        arrays = dict(zip(specs, arrays.values()))
    matched = {}
    for label, spec in specs.items():
        if label not in arrays:
            raise ValueError(
                f"the data has no array for the input {label!r}, but only {', '.join(arrays) or 'no arrays'}"
                + suggestion(label, arrays)
            )
        array, is_text = arrays[label], spec.dtype == tf.string
        fits = array.dtype.kind in ("SU" if is_text else "biu" if spec.dtype.is_integer else "biuf")
        if not fits:
            raise ValueError(f"the input {label!r} takes {spec.dtype.name}, but its data is {array.dtype}")
        matched[label] = array if is_text else array.astype(spec.dtype.as_numpy_dtype)
    return matched
