"""Makes a subject of a saved model and an .npz file of its inputs, for `tune` and `convert --data`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.entry import session, session_runs
from castwise.graph_rewrite import survey
from castwise.graph_rewrite.graph import graph_state
from castwise.graph_rewrite.graph.view import Graph, Names, node_name
from castwise.graph_rewrite.options.checked import Options
from castwise.model_files import Model
from castwise.verification.verifier import Verifier

from . import batches, saved_data, subjects
from .npz import NpzFile
from .sandbox import Sandbox
from .subjects import Endpoints, Subject


def subject_of(
    model: Model, name: str, data: NpzFile, signature: str | None, batch_size: int | None, spread: int = 0
) -> Subject:
    """It gets the first batches of the data, or so many `spread` over all of it."""
    inputs, outputs = _endpoints_of(model, signature)
    nodes = {node.name: node for node in model.graph_def.node}
    specs = {label: _spec(nodes[node_name(tensor)]) for label, tensor in inputs.items()}
    given = saved_data.read(data, specs, batch_size, spread)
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
    """The run-time check of the subject, on each of its batches. None if nothing is lowered."""
    config = session.configured(ConfigProto(allow_soft_placement=True), [options])
    with Sandbox(subject, subject.graph_def, config) as sandbox:
        return (
            session_runs.check_only(sandbox.reset(), subject.feeds, subject.fetches)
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
