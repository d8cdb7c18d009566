"""What the second release added still works. It wrote files/: never change them to make a test pass."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import RECENT

FILES = Path(__file__).with_name("files")
EXPECTED = json.loads((FILES / "expected.json").read_text())
FACTS = EXPECTED["facts"]
X = np.sin(np.arange(8 * 128 * 72, dtype="float32")).reshape(8, 128, 72)
surface = runpy.run_path(str(FILES.parents[1] / "surface.py"))

needs_recent = pytest.mark.skipif(not RECENT, reason="a recent TensorFlow wrote the files")


def block(x):
    """The model that was tuned and converted."""
    first, last = (np.cos(np.arange(72 * 72.0) ** 2 + i).reshape(72, 72).astype("f") / 8 for i in range(2))
    hidden = x @ first
    mixed = tf.nn.softmax(tf.matmul(hidden, x, transpose_b=True) / 8) @ x
    return tf.nn.gelu(mixed + hidden) @ last


def assert_lowered_and_close(result):
    assert 1e-5 < tf.norm(result - block(tf.constant(X))) / tf.norm(result) < 0.03


@pytest.mark.parametrize("name", EXPECTED["names"])
def test_a_function_takes_its_arguments(name):
    surface["check_name"](f"castwise:{name}", {"parameters": EXPECTED["names"][name]})


@pytest.mark.parametrize("name", EXPECTED["commands"])
def test_a_command_takes_its_arguments(name):
    surface["check_command"](name, EXPECTED["commands"][name])


@needs_recent
def test_a_stored_plan_is_replayed():
    graph = tf.compat.v1.GraphDef.FromString((FILES / "graph.pb").read_bytes())
    replayed = castwise.apply_plan(graph, castwise.Plan.load(FILES / "replayable.json"))
    nodes = [[node.name, node.op, node.attr["T"].type, *node.input] for node in replayed.node]
    assert sorted(nodes) == FACTS["replayed"]


def test_a_plan_with_fused_ops_loads_whole():
    plan = castwise.Plan.load(FILES / "fused.json")
    assert [[op.name, op.dtype, op.reason] for op in plan.decisions] == FACTS["decisions"]
    assert [[edit.name, edit.kind, edit.reason] for edit in plan.edits] == FACTS["edits"]


@needs_recent
def test_a_converted_model_is_served():
    served = tf.saved_model.load(str(FILES / "converted"))
    (result,) = served.signatures["serving_default"](x=tf.constant(X)).values()
    assert_lowered_and_close(result)


@needs_recent
def test_tuned_settings_apply():
    assert_lowered_and_close(castwise.function(block, policy=str(FILES / "tuned.json"))(X))
