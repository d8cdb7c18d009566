"""Runs Grappler for a GPU that is only described. TensorFlow registers its GPU kernels regardless."""

import collections

import pytest
import tensorflow as tf
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

from castwise.base.tf import internals
from support import v1

TARGET = "gpu-9.0"
needs_gpu_kernels = pytest.mark.skipif(
    not internals.has_kernel("MatMul", "GPU"), reason="needs a CUDA build of TensorFlow"
)


def optimized(graph_def, fetches, config):
    """Nodes that name no device are put on the GPU."""
    gpu, cpu = (device_properties_pb2.NamedDevice(name=f"/device:{kind}:0") for kind in ("GPU", "CPU"))
    gpu.properties.type, cpu.properties.type = "GPU", "CPU"
    gpu.properties.memory_size = 1 << 40
    gpu.properties.environment.update(architecture="9.0", cuda="12050", cudnn="90300")
    meta = v1.MetaGraphDef(graph_def=graph_def)
    for node in meta.graph_def.node:
        node.device = node.device or gpu.name
    meta.collection_def["train_op"].node_list.value.extend(fetches)
    return tf_optimizer.OptimizeGraph(config, meta, cluster=cluster.Cluster(devices=[gpu, cpu]))


def graph_def_of(function):
    """A concrete function's graph with its variables' shapes, which the remapper's patterns depend on."""
    graph_def = function.graph.as_graph_def()
    variables = {id(variable.handle): variable for variable in function.graph.variables}
    nodes = {node.name: node for node in graph_def.node}
    for handle, placeholder in function.graph.captures:
        if id(handle) in variables:
            node, variable = nodes[placeholder.op.name], variables[id(handle)]
            node.op = "VarHandleOp"
            node.attr["shared_name"].s = node.name.encode()
            node.attr["dtype"].type = variable.dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(variable.shape.as_proto())
    return graph_def


def census(graph_def):
    """Counts the ops by name, and the 16-bit ones also by (name, data format)."""
    counts = collections.Counter(node.op for node in graph_def.node)
    for node in graph_def.node:
        if "T" in node.attr and node.attr["T"].type and tf.as_dtype(node.attr["T"].type).size == 2:
            counts[node.op, node.attr["data_format"].s.decode()] += 1
    return counts
