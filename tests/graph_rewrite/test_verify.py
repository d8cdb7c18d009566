"""A stage that writes a broken graph loses its work, and the user hears of it."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework import types_pb2

import castwise
from castwise.graph_rewrite import pipeline
from castwise.graph_rewrite.graph.view import copy
from castwise.graph_rewrite.verify import Invalid
from support import graphs, v1

MODE = "allow_mix_precision"


@pytest.fixture
def original():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [2, 2], name="x")
        spare = tf.negative(x, name="spare")
        with v1.colocate_with(spare):
            tf.exp(tf.matmul(x, x, name="product"), name="out")
    return graph.as_graph_def()


def retype(node):
    node.attr["T"].type = tf.float64.as_datatype_enum


def read(node, source):
    node.input[0] = source


def return_half(nodes):
    nodes["out"] = v1.NodeDef(name="out", op="Cast", input=["x"])
    nodes["out"].attr["SrcT"].type, nodes["out"].attr["DstT"].type = types_pb2.DT_FLOAT, types_pb2.DT_HALF


FAULTS = {
    "which is not in the graph": lambda nodes: read(nodes["out"], "nowhere"),
    "two nodes named 'x'": lambda nodes: nodes.update(twin=nodes["x"]),
    "cycle": lambda nodes: nodes["product"].input.append("^out"),
    "'spare' takes DT_DOUBLE as input 0, but gets DT_FLOAT": lambda nodes: retype(nodes["spare"]),
    "'product' lacks an input": lambda nodes: nodes["product"].input.pop(),
    "no output named 'out'": lambda nodes: nodes.pop("out"),
    "'out' must keep its types": return_half,
    "colocated with a node that is gone": lambda nodes: nodes.pop("spare"),
    "only stock ops": lambda nodes: setattr(nodes["spare"], "op", "CastwiseUnheardOf"),
}


def break_precision_stage(monkeypatch, fault):
    stage = pipeline.precision.STAGE

    def apply(graph, entries):
        nodes = {node.name: copy(node) for node in stage.apply(graph, entries)}
        fault(nodes)
        return list(nodes.values())

    stages = tuple(each._replace(apply=apply) if each is stage else each for each in pipeline.STAGES)
    monkeypatch.setattr(pipeline, "STAGES", stages)


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_found(original, monkeypatch, message):
    break_precision_stage(monkeypatch, FAULTS[message])
    with pytest.raises(Invalid, match=message):
        castwise.rewrite(original, ["out"], MODE)


def test_outside_tests_the_work_is_dropped_with_a_warning(original, monkeypatch, caplog):
    monkeypatch.delenv("CASTWISE_STRICT")
    break_precision_stage(monkeypatch, FAULTS["cycle"])
    graph_def, plan = castwise.rewrite(original, ["out"], MODE)
    assert graph_def == original == castwise.apply_plan(original, plan)
    assert not plan.lowered
    assert "Warning: the precision stage wrote an invalid graph" in str(plan)
    assert any(r.levelname == "WARNING" and "invalid graph" in r.getMessage() for r in caplog.records)


def test_a_stage_that_only_adds_speed_may_fail_without_the_others_work(original, monkeypatch):
    def fail(bodies, context):
        raise KeyError(3)

    monkeypatch.delenv("CASTWISE_STRICT")
    stages = [each._replace(decide=fail) if each.name == "attention" else each for each in pipeline.STAGES]
    monkeypatch.setattr(pipeline, "STAGES", stages)
    graph_def, plan = castwise.rewrite(original, ["out"], MODE)
    without = castwise.rewrite(original, ["out"], MODE, skip_stages=["attention"]).graph_def
    assert graph_def == without != original
    assert "the attention stage failed, so its work was dropped: KeyError(3)" in str(plan)


def test_a_fault_that_the_graph_came_with_is_not_blamed_on_a_stage(original):
    broken = original.node.add(name="broken", op="Neg", input=["x"])
    retype(broken)
    mixed = castwise.rewrite(original, ["out"], MODE).graph_def
    mixed.node.remove(broken)
    assert graphs.run_graph_def(mixed, "out:0", {"x:0": np.eye(2) * (1 + 2**-12)})[0, 0] == pytest.approx(
        np.e
    )
