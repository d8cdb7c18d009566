"""A GraphDef in a file, binary or text."""

from __future__ import annotations

import re
from pathlib import Path

from google.protobuf import text_format
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base import files
from castwise.base.spelling import suggestion
from castwise.graph_rewrite.graph import graph_state
from castwise.graph_rewrite.graph.view import node_name

from .model import Model, ModelError, check_loads, check_ops, check_size, parse

_OTHER_KINDS = {
    rb"\x89HDF": "an HDF5 file; load it in Keras and save it as .keras",
    rb"PK\x03\x04": "a zip archive; a Keras model's name must end in .keras",
    rb"....TFL3": "a TensorFlow Lite model; use the model that it was made from",
}
_TEXT = re.compile(r"\s*(#|(node|versions|library)\s*:?\s*[{<])")
_OP_NAME = re.compile(r"[\w>.\-/]+")


def read(path: Path, outputs: list[str] | None) -> Model:
    graph_def = _parsed(path)
    if outputs:
        names = [node.name for node in graph_def.node]
        for output in outputs:
            if node_name(output) not in names:
                raise ModelError(f"the graph has no output named {output!r}{suggestion(output, names)}")
        # Callers feed every input that the model had, also one that these outputs do not need.
        inputs = [node.name for node in graph_def.node if node.op == "Placeholder"]
        try:
            graph_def = graph_state.pruned(graph_def, [*outputs, *inputs])
        except ValueError as error:
            raise ModelError(error) from None
    check_ops(graph_def)
    check_loads(graph_def)
    return Model(graph_def, outputs=outputs or None)


def _parsed(path: Path) -> GraphDef:
    with path.open("rb") as file:
        start = file.read(256)
    for signature, kind in _OTHER_KINDS.items():
        if re.match(signature, start, re.DOTALL):
            raise ModelError(f"this is {kind}")
    # A binary graph begins with the byte of a newline, so it may look like text.
    for as_text in (True, False) if _TEXT.match(files.decoded(start)) else (False,):
        graph_def = GraphDef()
        parsed = parse(path, graph_def, as_text) and graph_def.node
        if parsed and all(node.name and _OP_NAME.fullmatch(node.op) for node in graph_def.node):
            return graph_def
    raise ModelError("it is truncated, or is not a frozen graph, a SavedModel or a .keras file")


def write(graph_def: GraphDef, path: Path) -> None:
    check_size(graph_def.ByteSize(), "the converted graph")
    check_loads(graph_def)
    if path.suffix == ".pbtxt":
        path.write_text(text_format.MessageToString(graph_def), encoding="utf-8")
    else:
        path.write_bytes(graph_def.SerializeToString(deterministic=True))
