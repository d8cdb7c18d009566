"""Programs whose results plain auto-clustering changes keep them under castwise's."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import graphs, needs_cpu_clusters, since, v1

pytestmark = needs_cpu_clusters
X = np.array([3, -8, 5, -1, 7, -2, -4, -6], "f")
IDS = np.array([1, -1, 70], "i")


def positive(x):
    return tf.boolean_mask(x * 2 + 1, x * 2 + 1 > 0)


def gradient(function):
    return lambda x, ids: tf.convert_to_tensor(tf.gradients(function(x), x)[0])


PROGRAMS = {
    "the last after a mask": lambda x, ids: positive(x)[-1] * 2,
    "rolled after a mask": lambda x, ids: tf.roll(positive(x), 1, 0) * 2,
    "reversed after a mask": lambda x, ids: positive(x)[::-1] * 2,
    "the gradient of top_k after a mask": gradient(lambda x: tf.math.top_k(positive(x), 2)[0] ** 2),
    "the last unique value": lambda x, ids: tf.unique(tf.abs(x * x - 9) // 20)[0][-1] + 1,
    "the last of a partition": lambda x, ids: (
        tf.dynamic_partition(x * 2, tf.cast(x > 0, tf.int32), 2)[1][-1] + 1
    ),
    "a length that is counted": lambda x, ids: (x * 2)[: tf.reduce_sum(tf.cast(x > 0, tf.int32))][::-1] + 1,
    "ids out of range": lambda x, ids: tf.gather(x * x + 1, ids) * 2 * x[0],
    "constant ids out of range": lambda x, ids: tf.gather(x * x + 1, [1, 70]) * 2 * x[0],
    "gather_nd out of range": lambda x, ids: tf.gather_nd(x * x + 1, ids[:, None]) * 2 * x[0],
    "an index out of range": lambda x, ids: (x * x + 1)[ids[2] + 1] * 2 * x[0],
    "a slice out of range": lambda x, ids: tf.slice(x * x + 1, ids[2:] + 1, [2]) * 2 * x[0],
    "a division by zero": lambda x, ids: (ids * ids + 1) // (ids + 1) * 2,
    "the argmax of a NaN": lambda x, ids: tf.argmax(tf.sqrt(x * 2 + 1) + 1) * 2,
    "a rounding by casts": lambda x, ids: tf.cast(tf.cast(x * 1.001 + 1, tf.bfloat16), tf.float32) * 2 - x,
    "a masked root of zero": gradient(lambda x: tf.sqrt(tf.square(x - 3)) * tf.cast(x > 3, tf.float32)),
    "the slope of a SELU at zero": gradient(lambda x: tf.nn.selu(x * 2 - 6) * 2),
}


def outcome(program, config):
    """The result or the kind of error, and the ops that ran."""
    with tf.Graph().as_default():
        x, ids = v1.placeholder(tf.float32, X.shape), v1.placeholder(tf.int32, IDS.shape)
        try:
            return graphs.run(program(x, ids), {x: X, ids: IDS}, config)
        except tf.errors.InvalidArgumentError:
            return graphs.Ran(np.float32(-12345), [])


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_keeps_its_result(name):
    got, wanted = (outcome(PROGRAMS[name], each) for each in (castwise.session_config(xla=True), None))
    np.testing.assert_allclose(got.values, wanted.values, rtol=1e-6)


def test_what_follows_a_reduction_of_a_masked_tensor_is_clustered_again():
    ran = outcome(
        lambda x, ids: tf.tanh(tf.exp(x * tf.reduce_mean(positive(x)) / 50) + 1),
        castwise.session_config(xla=True),
    )
    ops = {node.op for node in ran.nodes}
    assert {"Where", "Mean", "_XlaRun"} <= ops and not {"Exp", "Tanh"} & ops


def test_the_guard_of_an_infinite_slope_is_added_once_and_replayed():
    with tf.Graph().as_default() as graph:
        result = PROGRAMS["a masked root of zero"](v1.placeholder(tf.float32, X.shape), None)
    mixed, plan = castwise.rewrite(graph.as_graph_def(), [result], xla=True)
    assert [edit.kind for edit in plan.edits] == ["mask"]
    assert castwise.apply_plan(graph.as_graph_def(), plan) == mixed
    assert castwise.rewrite(mixed, [result], xla=True).graph_def == mixed


@since(9, "op determinism")
@pytest.mark.parametrize("is_late", [False, True])
def test_auto_does_not_cluster_under_op_determinism(is_late, monkeypatch):
    from tensorflow.python.framework import config as tf_config

    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_cpu_global_jit")
    early = castwise.session_config(target="gpu-8.0")
    early.graph_options.optimizer_options.cpu_global_jit = True

    def program(x, ids):
        return tf.tanh(tf.exp(x / 9) + 1)

    assert "_XlaRun" in {node.op for node in outcome(program, early).nodes}
    tf_config.enable_op_determinism()
    try:
        config = early if is_late else castwise.session_config(target="gpu-8.0")
        assert bool(config.graph_options.optimizer_options.global_jit_level) == is_late
        assert "_XlaRun" not in {node.op for node in outcome(program, config).nodes}
    finally:
        tf_config.disable_op_determinism()
