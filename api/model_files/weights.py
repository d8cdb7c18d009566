"""A SavedModel's large values, which stay outside its graph from reading to writing.

The planner sees each as an abridged constant, and so rounds it once, in the file. What is written holds
variables, since TensorFlow makes several copies of a constant when it loads a graph.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from castwise.graph_rewrite.graph import constants, precision
from castwise.graph_rewrite.graph.view import Names

v1 = tf.compat.v1
_LARGEST_CONSTANT = 4096


class Weights:
    def __init__(self) -> None:
        self._values: list[tuple[str, np.ndarray]] = []

    def make_constant(self, node: NodeDef, value: Any, dtype: int) -> None:
        """Turns the node into a constant, an abridged one if the value is large."""
        if np.size(value) <= _LARGEST_CONSTANT or dtype in (tf.string, tf.bool):
            make_whole_constant(node, value, dtype)
        else:
            _become(node, "Const", dtype)
            tensor = node.attr["value"].tensor
            tensor.dtype = dtype
            constants.abridge(tensor, value, key=len(self._values))
            self._values.append((node.name, value))

    def size_in(self, graph_def: GraphDef) -> int:
        return sum(self._values[origin.key][1].nbytes for _, origin in _abridged(graph_def))

    def put_in(self, graph_def: GraphDef) -> None:
        """Gives each abridged constant all of its value."""
        for node, origin in _abridged(graph_def):
            dtype = node.attr["dtype"].type
            make_whole_constant(node, self._value(origin, dtype), dtype)

    def save(self, meta_graph: MetaGraphDef, checkpoint: Path) -> None:
        """Replaces the graph's abridged constants by variables, and writes their checkpoint."""
        graph_def = meta_graph.graph_def
        scope = Names(node.name.partition("/")[0] for node in graph_def.node).fresh("castwise_weights")
        variables: dict[tuple[constants.Origin, int], Any] = {}
        with tf.Graph().as_default() as graph, v1.name_scope(scope):
            for node, origin in _abridged(graph_def):
                dtype = node.attr["dtype"].type
                if (origin, dtype) not in variables:
                    name, value = self._values[origin.key]
                    given = v1.placeholder(dtype, value.shape)
                    variables[origin, dtype] = v1.Variable(given, False, name=name, use_resource=True)
                _become(node, "ReadVariableOp", dtype)
                node.input.insert(0, variables[origin, dtype].handle.op.name)
                node.device = ""
            if not variables:
                return
            saver = v1.train.Saver(list(variables.values()))
            with v1.Session(config=v1.ConfigProto(device_count={"GPU": 0})) as session:
                for (origin, dtype), variable in variables.items():
                    session.run(variable.initializer, {variable.initial_value: self._value(origin, dtype)})
                saver.save(session, str(checkpoint), write_meta_graph=False, write_state=False)
            described = [variable.to_proto().SerializeToString() for variable in variables.values()]
        graph_def.node.extend(graph.as_graph_def().node)
        meta_graph.saver_def.CopyFrom(saver.as_saver_def())
        meta_graph.collection_def[v1.GraphKeys.GLOBAL_VARIABLES].bytes_list.value.extend(described)

    def _value(self, origin: constants.Origin, dtype: int) -> np.ndarray:
        value = self._values[origin.key][1]
        for rounding in origin.roundings:
            bits = precision.to_bits(value, rounding)
            if precision.ENUM[rounding] == dtype and rounding == origin.roundings[-1]:
                return bits.view(tf.as_dtype(dtype).as_numpy_dtype)
            value = precision.from_bits(bits, rounding)
        return value


def make_whole_constant(node: NodeDef, value: Any, dtype: int) -> None:
    _become(node, "Const", dtype)
    node.attr["value"].tensor.CopyFrom(v1.make_tensor_proto(value, dtype))


def _abridged(graph_def: GraphDef) -> Iterator[tuple[NodeDef, constants.Origin]]:
    for node in graph_def.node:
        origin = node.op == "Const" and constants.origin(node.attr["value"].tensor)
        if origin:
            yield node, origin


def _become(node: NodeDef, op: str, dtype: int) -> None:
    node.op = op
    node.ClearField("attr")
    node.attr["dtype"].type = dtype
