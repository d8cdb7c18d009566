"""Runs the fusion stage alone on the default graph, and the graph with and without it."""

import collections

import numpy as np
import tensorflow as tf

from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.options.table import STAGES
from castwise.graph_rewrite.pipeline import rewrite_graph
from support import v1

Fused = collections.namedtuple("Fused", "graph_def edits")


def names(items):
    return [item.name for item in items]


def fuse(fetches, feeds=(), may_use_own_ops=True, target=None):
    original = v1.get_default_graph().as_graph_def()
    kept = names(fetches) + [node.name for node in original.node if node.name == "init"]
    options = Options(target=target, skip_stages=tuple(name for name in STAGES if name != "fusion"))
    own_ops = bridge.own_ops(()) if may_use_own_ops else None
    graph_def, plan = rewrite_graph(original, options, names(feeds), kept, own_ops=own_ops)
    return Fused(graph_def, plan.edits)


def run(graph_def, fetches, feeds, threads=3):
    """Runs a GraphDef as it is. A 16-bit result comes back as float32."""
    config = v1.ConfigProto(intra_op_parallelism_threads=threads, device_count={"CPU": 2})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")
        if any(node.name == "init" for node in graph_def.node):
            session.run("init")
        values = session.run(names(fetches), {tensor.name: value for tensor, value in feeds.items()})
    return [value.astype(np.float32) if value.itemsize == 2 else value for value in values]


def run_both(fetches, feeds):
    """The fused graph, its values, and those of the original."""
    fused = fuse(fetches, [tensor for tensor in feeds if tensor.op.type != "Placeholder"]).graph_def
    return fused, run(fused, fetches, feeds), run(v1.get_default_graph().as_graph_def(), fetches, feeds)


def assert_same(fetches, feeds, rtol=0.0, atol=0.0):
    """Returns the fused graph. Infinities and NaN must be in the same places."""
    fused, ours, theirs = run_both(fetches, feeds)
    for fetch, got, wanted in zip(fetches, ours, theirs):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), fetch
        np.testing.assert_allclose(got, wanted, rtol, atol, err_msg=str(fetch))
    return fused


def fused_nodes(graph_def):
    return [node for node in graph_def.node if node.op.startswith("CastwiseFused")]


def absorbed(graph_def):
    """For each fused op, the names of the nodes whose work it does."""
    return [{name.decode() for name in node.attr["origins"].list.s} for node in fused_nodes(graph_def)]
