"""Runs graphs in sessions, and reads from the graph that ran which ops computed in 16 bits."""

import collections

import numpy as np
import tensorflow as tf

import castwise
from castwise.base.tf import internals
from support import v1

MODE = {"float16": "allow_mix_precision", "bfloat16": "allow_mix_precision_bf16"}
_MATRIX_OPS = ("MatMul", "Conv2D", "Conv3D", "Einsum", "DepthwiseConv", "Attention")
_PASS_THROUGH = (
    "Identity",
    "Enter",
    "Reshape",
    "Transpose",
    "Neg",
    "Relu",
    "ReluGrad",
    "Squeeze",
    "ExpandDims",
    "Snapshot",
    "Maximum",
)

Ran = collections.namedtuple("Ran", "values nodes")


def run(fetches, feeds=None, config=None, steps=1):
    """Initialises the variables in a new session, and returns the last values and the nodes that ran."""
    metadata = v1.RunMetadata()
    with v1.Session(config=config or v1.ConfigProto()) as session:
        session.run(v1.global_variables_initializer())
        for _ in range(steps):
            values = session.run(fetches, feeds, v1.RunOptions(output_partition_graphs=True), metadata)
    return Ran(values, [node for graph in metadata.partition_graphs for node in graph.node])


def ran_in(action):
    """The nodes of the largest function that `action` runs."""
    from tensorflow.python.eager import context

    with context.collect_graphs(optimized=True) as collected:
        action()
    return max((each.node for each in collected), key=len)


def run_mixed(fetches, feeds=None, dtype="float16", steps=1, **options):
    return run(fetches, feeds, castwise.session_config(MODE[dtype], **options), steps)


def loss_scale():
    """1, as a loss scale of castwise's. The pass adds no scale to a gradient that this multiplies."""
    return internals.as_loss_scale(lambda: tf.maximum(tf.random.uniform([]), 1))


def run_graph_def(graph_def, fetches, feeds=None):
    """Runs a GraphDef as it is, with Grappler off."""
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")
        if any(node.name == "init" for node in graph_def.node):
            session.run("init")
        return session.run(fetches, feeds)


def type_of(node, key="T"):
    return tf.as_dtype(node.attr[key].type).name


def matrix_types(nodes):
    """For each matrix op: its 16-bit type, if it has it or all its inputs are rounded to it, else float32."""
    by_name = {node.name: node for node in nodes}
    matrix_ops = [node for node in nodes if any(op in node.op for op in _MATRIX_OPS)]
    types = []
    for node in matrix_ops:
        if node.op == "CastwiseMatMul":
            types.append("bfloat16")
            continue
        inputs = [by_name[name.split(":")[0]] for name in node.input if name[0] != "^"]
        inputs = inputs[:3] if "Attention" in node.op else inputs
        rounded = {_rounded_to(source, by_name) for source in inputs} - {None}
        if "fused" in rounded:
            # A fused chain rounds out of sight, so the op's own mark has to tell.
            rounded = rounded - {"fused"} | {node.attr["_castwise"].s.decode()}
        dtype = type_of(node, "T" if "T" in node.attr else "Ta")
        types.append(rounded.pop() if dtype == "float32" and len(rounded) == 1 else dtype)
    return types


def _rounded_to(node, by_name):
    """None for what could be either: a shape, or a constant that 16 bits hold exactly."""
    while node.op in _PASS_THROUGH:
        node = by_name[node.input[0].split(":")[0]]
    if node.op == "Const":
        value = tf.make_ndarray(node.attr["value"].tensor)
        if value.dtype != np.float32:
            return None
        with np.errstate(over="ignore"):
            exact = np.all(value.astype(np.float16) == value) or not np.any(value.view(np.uint32) & 0xFFFF)
        return None if exact else "float32"
    if node.op.startswith("CastwiseFused"):
        return "fused"
    if "Shape" in node.op:
        return None
    key = {"Cast": "SrcT", "CastwiseRound": "to"}.get(node.op)
    return type_of(node, key) if key else "float32"
