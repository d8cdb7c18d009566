"""Runs a graph once, in a session of its own, from a given state and with the same random numbers."""

from __future__ import annotations

import functools
import zlib
from typing import Any, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base.tf.internals import op_def
from castwise.graph_rewrite.graph import graph_state

v1 = tf.compat.v1


def make_repeatable(graph_def: GraphDef) -> None:
    """Seeds the random ops, runs loops in order, and takes compiled functions out of XLA's hands."""
    for function in graph_def.library.function:
        _drop_compilation(function)
    for index, node in enumerate(graph_state.all_nodes(graph_def)):
        _drop_compilation(node)
        if "parallel_iterations" in node.attr:
            node.attr["parallel_iterations"].i = 1
        if _takes_seeds(node.op) and not (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed"].i, node.attr["seed2"].i = index + 1, zlib.crc32(node.name.encode())


def _drop_compilation(proto: Any) -> None:
    for key in [key for key in proto.attr if key.startswith("_Xla")]:
        del proto.attr[key]


@functools.lru_cache(maxsize=1024)
def _takes_seeds(op: str) -> bool:
    definition = op_def(op)
    return definition is not None and any(attr.name == "seed2" for attr in definition.attr)


def run(
    graph_def: GraphDef, state: graph_state.State, feeds: Mapping[str, Any], fetches: Sequence[str]
) -> list[Any]:
    complete = GraphDef()
    complete.CopyFrom(graph_def)
    contents: dict[str, Any] = {}

    def placeholder(holder: str, index: int, dtype: int) -> str:
        node = complete.node.add(name=f"{holder}/castwise_state_{index}", op="Placeholder")
        node.attr["dtype"].type = dtype
        contents[f"{node.name}:0"] = state[holder][index]
        return str(node.name)

    writers = [
        graph_state.writer(node, f"{node.name}/castwise_fill", functools.partial(placeholder, node.name))
        for node in graph_def.node
        if node.name in state
    ]
    complete.node.extend(writers)
    with tf.Graph().as_default(), v1.Session(config=_config()) as session:
        tf.import_graph_def(complete, name="")
        session.run([node.name for node in writers], contents)
        return list(session.run(list(fetches), dict(feeds)))


def _config() -> tf.compat.v1.ConfigProto:
    # Without Grappler the graph runs as it is written, whatever `enable` has set for the process.
    # Running ops on the calling thread gives them the same order every time.
    config = v1.ConfigProto(allow_soft_placement=True, inter_op_parallelism_threads=-1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return config
