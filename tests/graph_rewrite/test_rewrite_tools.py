"""The matcher, the builder and a rule, on small graphs that are then run."""

import json

import numpy as np
import pytest
import tensorflow as tf

from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph
from castwise.graph_rewrite.rewrite import patch
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.pattern import Op, rule
from support import graphs, v1
from support.control_flow import control_flow

X = np.array([[1, 2], [3, 4]], "float32")
LOG_OF_EXP = Op("Log", Op("Exp", "x"))


def view(build):
    with tf.Graph().as_default() as graph:
        tf.identity(build(v1.placeholder(tf.float32, [2, 2], name="x")), name="out")
    return Graph(graph.as_graph_def().node, {}, ["x"], ["out"])


def run(nodes):
    return graphs.run_graph_def(v1.GraphDef(node=nodes), "out:0", {"x:0": X})


@pytest.mark.parametrize(
    ("pattern", "build", "count"),
    [
        (LOG_OF_EXP, lambda x: tf.math.log(tf.exp(x)), 1),
        (LOG_OF_EXP, lambda x: (lambda e: tf.math.log(e) + e)(tf.exp(x)), 0),
        (Op("Log", Op("Exp", shared=True)), lambda x: (lambda e: tf.math.log(e) + e)(tf.exp(x)), 1),
        (Op("Mul", Op("Exp"), "y"), lambda x: x * tf.exp(x), 1),
        (Op("Sub", Op("Exp"), "y"), lambda x: x - tf.exp(x), 0),
        (Op("Mul", "x", Op("Exp", "x")), lambda x: x * tf.exp(x) + x * tf.exp(-x), 1),
        (Op("MatMul", transpose_a=True), lambda x: tf.matmul(x, x, transpose_a=True) + x @ x, 1),
    ],
    ids=["plain", "second consumer", "shared", "commutes", "does not", "one tensor twice", "attribute"],
)
def test_what_matches(pattern, build, count):
    assert len(list(pattern.matches(view(build)))) == count


def test_a_pinned_node_is_in_no_match():
    graph = view(lambda x: tf.math.log(tf.exp(x)))
    assert not list(LOG_OF_EXP.matches(graph, {graph.by_name["Exp"]}))


def test_a_rule_replays_from_json_and_keeps_control_dependencies():
    @rule("undone", LOG_OF_EXP, "a logarithm undoes an exponential")
    def undone(match):
        return Op("Neg", Op("AddN", [Op("Neg", match.x)]))

    def build(x):
        x *= 100
        with tf.control_dependencies([tf.no_op("before")]):
            grown = tf.exp(x)
        with tf.control_dependencies([grown]):
            tf.no_op("after")
        return tf.math.log(grown)

    graph = view(build)
    (edit,) = (found.as_edit("stage", Body(graph, {})) for found in undone(graph))
    stored = edit._replace(change=json.loads(json.dumps(edit.change)))
    nodes = {node.name: node for node in patch.apply(graph, [patch.from_edit(stored)])}
    np.testing.assert_array_equal(run(nodes.values()), X * 100)
    assert "Exp" not in nodes
    assert ("^before" in nodes["Log"].input, nodes["after"].input) == (True, ["^Log"])
    assert np.isinf(run(graph.protos)).all()


def test_a_constant_stays_in_its_loop_frame():
    with control_flow(1):
        graph = view(lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, -y), (0, x))[1])
    build, negation = Builder(graph), graph.by_name["while/Neg"]
    build.at(negation)
    build.replace_uses(negation.outputs[0], build.op("Mul", negation.outputs[0], 2.0))
    np.testing.assert_array_equal(run(build.nodes()), -8 * X)


def test_the_builder_refuses_an_attribute_that_the_op_lacks():
    with pytest.raises(TypeError, match=r"Neg does not take.*keep_dims"):
        Builder(view(tf.exp)).op("Neg", "x", keep_dims=True)
