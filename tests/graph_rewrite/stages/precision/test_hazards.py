import hazard_graphs
import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.graph import functions, sizes
from support import TF1, graphs, v1

HAZARDS = hazard_graphs.ALL


def bodies_in_use(graph_def):
    library = {function.signature.name: function for function in graph_def.library.function}
    signatures = {name: function.signature for name, function in library.items()}
    called = functions.reachable(graph_def.node, library)
    return [graph_def.node, *(functions.to_nodes(function, signatures) for function in called)]


@pytest.mark.parametrize("name", HAZARDS)
def test_in_a_session(name):
    hazard = HAZARDS[name]
    with tf.Graph().as_default():
        parts = hazard_graphs.Parts()
        fetches = hazard.build(parts)
        reference = graphs.run(fetches, parts.feeds).values
        assert all(np.isfinite(value).all() for value in tf.nest.flatten(reference))
        for dtype in graphs.MODE:
            mixed = graphs.run_mixed(fetches, parts.feeds, dtype)
            assert hazard_graphs.error(mixed.values, reference) < 0.03, dtype
            types = graphs.matrix_types(mixed.nodes)
            if dtype in hazard.too_narrow:
                assert "float32" in types and types.count(dtype) >= hazard.layers
            else:
                assert set(types) == {dtype}


@pytest.mark.slow
@pytest.mark.skipif(TF1, reason="1.15 has no usable 16-bit CPU kernels")
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("name", HAZARDS)
def test_with_a_gpus_plan_and_no_other_optimizer(name, xla, monkeypatch):
    """The graph as written, on real 16-bit kernels."""
    monkeypatch.setattr(sizes, "LARGE", 1)
    with tf.Graph().as_default() as graph:
        parts = hazard_graphs.Parts()
        fetches = [tensor.name for tensor in tf.nest.flatten(HAZARDS[name].build(parts))]
        v1.global_variables_initializer()
    feeds = {tensor.name: value for tensor, value in parts.feeds.items()}
    reference = graphs.run_graph_def(graph.as_graph_def(), fetches, feeds)
    for dtype, mode in graphs.MODE.items():
        result = castwise.rewrite(graph.as_graph_def(), fetches, mode, target="gpu-8.0", xla=xla)
        assert hazard_graphs.error(graphs.run_graph_def(result.graph_def, fetches, feeds), reference) < 0.03
        types = [type for nodes in bodies_in_use(result.graph_def) for type in graphs.matrix_types(nodes)]
        assert "float32" in types if dtype in HAZARDS[name].too_narrow else set(types) == {dtype}
        assert types.count(dtype) >= HAZARDS[name].layers


@pytest.mark.parametrize("name", hazard_graphs.PROGRAMS)
def test_a_program_does_go_wrong_with_its_matrix_ops_lowered(name):
    with tf.Graph().as_default():
        parts = hazard_graphs.Parts()
        fetches = HAZARDS[name].build(parts)
        reference = graphs.run(fetches, parts.feeds).values
        policy = {"ops": {"MatMul": "allow", "DepthwiseConv2dNative": "allow"}}
        try:
            mixed = graphs.run_mixed(fetches, parts.feeds, HAZARDS[name].too_narrow[-1], policy=policy).values
        except tf.errors.InvalidArgumentError as error:
            assert "Cholesky" in error.message or "not invertible" in error.message
        else:
            assert not hazard_graphs.error(mixed, reference) < 0.03
