"""Runs a subject's graph in a session of its own, from a given state and with the same random numbers."""

from __future__ import annotations

import functools
import zlib
from typing import Any, Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from castwise.base.tf.internals import op_def
from castwise.graph_rewrite.graph import graph_state

from . import batches
from .subjects import Subject

v1 = tf.compat.v1


def make_repeatable(graph_def: GraphDef) -> bool:
    """Seeds the random ops and turns off XLA compilation, in place. Returns whether there are random ops."""
    for function in graph_def.library.function:
        _drop_compilation(function)
    nodes = list(graph_state.all_nodes(graph_def))
    is_random = any(_takes_seeds(node.op) for node in nodes)
    for index, node in enumerate(nodes):
        _drop_compilation(node)
        if is_random and "parallel_iterations" in node.attr:
            node.attr["parallel_iterations"].i = 1
        if _takes_seeds(node.op) and not (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed"].i, node.attr["seed2"].i = index + 1, zlib.crc32(node.name.encode())
    return is_random


def _drop_compilation(proto: Any) -> None:
    for key in [key for key in proto.attr if key.startswith("_Xla")]:
        del proto.attr[key]


@functools.lru_cache(maxsize=1024)
def _takes_seeds(op: str) -> bool:
    definition = op_def(op)
    return definition is not None and any(attr.name == "seed2" for attr in definition.attr)


class Sandbox:
    """A private session for a subject's graph, or a rewrite of it. Without a `config`, Grappler is off.

    On a CPU all sandboxes share the state's memory, which TensorFlow copies before it writes to it.
    """

    def __init__(self, subject: Subject, graph_def: GraphDef, config: ConfigProto | None = None) -> None:
        self._subject, self._config = subject, config or _config()
        self._session: Any = None
        complete = GraphDef()
        complete.CopyFrom(graph_def)
        self._writers, self._contents = graph_state.add_writers(complete, subject.state)
        with tf.Graph().as_default() as self._graph:
            tf.import_graph_def(complete, name="")

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Closes the session. The next run opens a new one, whose random ops start over."""
        if self._session is not None:
            self._session.close()
            self._session = None

    def reset(self) -> Any:
        """Restores the subject's variables and tables, and returns the session."""
        subject = self._subject
        if self._session is None:
            self._session = v1.Session(graph=self._graph, config=self._config)
            self._session.run(list(subject.setup), subject.feeds[0] if subject.setup else None)
        self._session.run(self._writers, self._contents)
        return self._session

    def run(self, batch: int, scale: float = 1.0) -> tuple[dict[str, Any], dict[str, Any]]:
        """Runs a batch from the subject's state, and returns the outputs and the scaled gradients."""
        subject, endpoints = self._subject, self._subject.endpoints
        self.reset()
        values = self.repeat(subject.fetches, batch, scale)
        return dict(zip(endpoints.outputs, values)), dict(
            zip(endpoints.gradients, values[len(endpoints.outputs) :])
        )

    def repeat(self, fetches: Sequence[str], batch: int, scale: float) -> list[Any]:
        """Runs a batch from the state that the last run left."""
        subject = self._subject
        try:
            return list(
                self._session.run(list(fetches), {**subject.feeds[batch], subject.endpoints.scale: scale})
            )
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            cause = getattr(error, "message", str(error)).strip()
            raise ValueError(
                f"{subject.name} fails on batch {batch + 1}, {batches.described(subject.batches[batch])}: "
                + next(filter(None, reversed(cause.split("\n\t")[0].splitlines())), cause)
            ) from None


def _config() -> ConfigProto:
    # Without Grappler the graph runs as it is written, whatever `enable` has set for the process.
    # Running ops on the calling thread gives them the same order every time.
    config = v1.ConfigProto(allow_soft_placement=True, inter_op_parallelism_threads=-1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return config
