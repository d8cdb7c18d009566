"""A model as the commands see it, and the checks that every kind of file goes through."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from castwise.base import files
from castwise.base.tf.internals import op_def
from castwise.graph_rewrite.graph import graph_state

from .weights import Weights

LARGEST_PROTOBUF = 2**31 - 1
WITH_WEIGHTS = "with its weights, the graph"
# In a text proto, all from a line's first quote to its last, unless a comment starts before that.
_QUOTED = re.compile(r"""^[^#"'\n]*(["'].*["'])""", re.MULTILINE)


class ModelError(Exception):
    """A model cannot be read or written. The message is one line."""


@dataclass
class Model:
    graph_def: GraphDef
    # The tensors that are fed.
    inputs: list[str] = field(default_factory=list)
    # The tensors and ops that are run; None for all that nothing reads.
    outputs: list[str] | None = None
    # The rest is a SavedModel's: its description without the graph, the outputs of each signature,
    # and its files of assets by their paths in the folder.
    meta_graph: MetaGraphDef | None = None
    signatures: dict[str, list[str]] = field(default_factory=dict)
    assets: dict[Path, Path] = field(default_factory=dict)
    # The values of the graph's abridged constants.
    weights: Weights = field(default_factory=Weights)
    # Keeps a temporary folder that holds the assets.
    scratch: Any = None


def parse(path: Path, proto: Any, as_text: bool) -> bool:
    """Fills `proto` from the file, if the file is one."""
    check_size(path.stat().st_size, "the file")
    text = files.decoded(path.read_bytes()) if as_text else ""
    try:
        if as_text:
            text_format.Parse(text, proto)
        else:
            proto.ParseFromString(path.read_bytes())
    except (message.DecodeError, text_format.ParseError, ValueError, RecursionError):
        return False
    if files.UNDECODED in text and any(files.UNDECODED in quoted for quoted in _QUOTED.findall(text)):
        raise ModelError("one of its strings is not UTF-8; save the file as UTF-8")
    return True


def check_size(size: int, what: str) -> None:
    if size > LARGEST_PROTOBUF:
        raise ModelError(
            f"{what} takes {size / 2**30:.1f} GB, and a graph cannot exceed protobuf's limit of 2 GB"
        )


def check_ops(graph_def: GraphDef) -> None:
    known = {function.signature.name for function in graph_def.library.function}
    for node in graph_state.all_nodes(graph_def):
        if node.op not in known and op_def(node.op) is None:
            raise ModelError(
                f"node {node.name!r} has the op {node.op!r}, which TensorFlow {tf.__version__} does not know"
            )


def check_loads(graph_def: GraphDef) -> None:
    with tf.Graph().as_default(), failing_as("TensorFlow rejects the graph"):
        tf.import_graph_def(graph_def, name="")


@contextlib.contextmanager
def failing_as(summary: str, advice: str = "") -> Iterator[None]:
    """Turns whatever TensorFlow or Keras raises about a file, which may be of any type, into one line."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
        text = str(getattr(cause, "message", cause)).strip() or type(error).__name__
        first_sentence = re.split(r"\n|\. ", text)[0][:300]
        raise ModelError(f"{summary}: {first_sentence}{advice and '; '}{advice}") from None
