"""Faults that only data shows are cured before a result is used, and healthy ops stay lowered."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import checking, graphs, needs_tf2, v1
from support.checking import (
    BF16,
    OFFSET,
    PLAIN,
    WEIGHTS,
    WIDTH,
    entries,
    error,
    expected,
    network,
    runner,
    types,
)

AUTO = {"precision_mode": "auto", "target": "cpu-bf16"}


@entries(
    "session", "callable", "hand-written", "enable", "function", "function nested", "enable compiled nested"
)
def test_an_offset_is_cured_on_the_first_call_and_the_rest_stays_lowered(entry):
    with runner(entry, network, BF16) as run:
        results = [run(OFFSET) for _ in range(30)]
    assert 1e-4 < error(results[0], expected(OFFSET)) < 0.02
    assert all((result == results[0]).all() for result in results)


@entries("session", "enable", "function")
def test_the_line_gives_a_rule_that_does_the_same_from_the_start(entry, caplog):
    with runner(entry, network, BF16) as run:
        cured = run(OFFSET)
    assert types() == {"first": "float32", "second": "bfloat16", "last": "bfloat16"}
    plan = castwise.plans()[-1]
    assert "Checked on call 1" in str(plan) and 0 < plan.error < 0.02
    [rule] = re.findall("from the start: policy=(.*)", caplog.text)
    with runner(entry, network, BF16, policy=json.loads(rule), verify=False) as run:
        assert (run(OFFSET) == cured).all()


@entries("session", "enable", "function")
@pytest.mark.parametrize("options", [{"verify": False}, {"policy": {"nodes": {"first": "allow"}}}])
def test_the_option_and_a_rule_of_the_users_win(entry, options):
    with runner(entry, network, BF16, **options) as run:
        assert error(run(OFFSET), expected(OFFSET)) > 0.3


@entries("session", "enable", "function")
def test_a_call_that_passes_gives_the_lowered_result(entry, caplog):
    with runner(entry, network, BF16) as run:
        checked = [run(PLAIN) for _ in range(4)]
    with runner(entry, network, BF16, verify=False) as run:
        assert all((result == run(PLAIN)).all() for result in checked)
    assert "unchecked" in str(castwise.plans()[-1]) and "from the start" not in caplog.text


@entries("session", "enable", "function", "function compiled")
def test_data_that_drifts_is_caught_by_a_later_check(entry):
    with runner(entry, network, BF16) as run:
        errors = [error(run(data), expected(data)) for data in [PLAIN] * 6 + [OFFSET] * 24]
    assert errors[6] > 0.1 and max(errors[:6] + errors[24:]) < 0.02


@needs_tf2
@pytest.mark.parametrize(
    ("drift", "is_normalised", "kept"),
    [("hidden", False, []), ("hidden", True, ["first", "second"]), ("data", False, ["first", "second"])],
)
def test_in_training_hidden_values_that_become_alike_count_where_they_do_harm(drift, is_normalised, kept):
    first, second, bias = tf.Variable(WEIGHTS[0]), tf.Variable(WEIGHTS[1]), tf.Variable(0.0)

    def step(x):
        y = tf.matmul(tf.nn.leaky_relu(tf.matmul(x, first, name="first") + bias), second, name="second")
        loss = tf.reduce_mean(tf.square(y - tf.reduce_mean(y, 0) if is_normalised else y))
        second.assign_sub(1e-9 * tf.gradients(loss, second)[0])
        return loss

    with runner("function", step, BF16) as run:
        run(PLAIN)
        bias.assign(1000.0 * (drift == "hidden"))
        for _ in range(5):
            run(OFFSET if drift == "data" else PLAIN)
    assert [name for name, dtype in types().items() if dtype == "float32"] == kept


@entries("session", "enable")
@pytest.mark.parametrize("first", [PLAIN[:4], PLAIN * 0], ids=["much smaller", "constant"])
def test_a_warm_up_call_does_not_stand_for_the_real_ones(entry, first):
    with runner(entry, network, BF16) as run:
        run(first)
        assert error(run(OFFSET), expected(OFFSET)) < 0.02


def slopes(x):
    def field(x):
        return tf.matmul(tf.tanh(tf.matmul(tf.tanh(tf.matmul(x, WEIGHTS[0])), WEIGHTS[1])), WEIGHTS[2])

    return field(x + 1e-3) - field(x - 1e-3)


def recurrence(x):
    basis = np.linalg.qr(WEIGHTS[0])[0]
    decay = (basis * np.exp(-1 / np.geomspace(100, 5000, WIDTH)) @ basis.T).astype("float32")
    pushes = tf.TensorArray(tf.float32, 300).unstack(
        tf.tile(tf.matmul(x, WEIGHTS[1], name="first")[None], [300, 1, 1])
    )

    def step(i, state):
        return i + 1, tf.matmul(state, decay, name="decay") + tf.reshape(pushes.read(i), [-1, WIDTH])

    return tf.while_loop(lambda i, _: i < 300, step, (0, x))[1]


def in_a_branch(x):
    return tf.cond(tf.reduce_mean(x) > 10, lambda: network(x), lambda: x)


@entries("session", "enable")
@pytest.mark.parametrize(("build", "data"), [(slopes, PLAIN), (recurrence, PLAIN), (in_a_branch, OFFSET)])
def test_harm_that_is_done_later_or_in_control_flow_is_cured(entry, build, data):
    with runner(entry, build, "must_keep_origin_dtype") as run:
        wanted = run(data)
    with runner(entry, build, BF16, verify=False) as run:
        assert error(run(data), wanted) > 0.06
    with runner(entry, build, BF16) as run:
        assert error(run(data), wanted) < 0.03
    assert build is not recurrence or types() == {"first": "bfloat16", "decay": "float32"}


@needs_tf2
@pytest.mark.parametrize(("build", "data"), [(recurrence, PLAIN), (in_a_branch, OFFSET)])
def test_so_it_is_in_loops_and_branches_of_the_old_kind(build, data):
    v1.disable_control_flow_v2()
    try:
        test_harm_that_is_done_later_or_in_control_flow_is_cured("session", build, data)
    finally:
        v1.enable_control_flow_v2()


@needs_tf2
def test_an_accept_test_keeps_its_rate():
    def acceptance(x):
        def energy(x):
            return 300 * tf.reduce_sum(tf.square(tf.matmul(tf.tanh(tf.matmul(x, WEIGHTS[0])), WEIGHTS[1])), 1)

        return energy(x + 1e-4) - energy(x) < 0.1

    wanted = acceptance(PLAIN).numpy()
    assert np.mean(castwise.function(acceptance, BF16, verify=False)(PLAIN).numpy() == wanted) < 0.95
    assert (castwise.function(acceptance, BF16)(PLAIN).numpy() == wanted).all()


@needs_tf2
def test_a_changed_choice_is_no_fault_of_the_ops_after_it():
    def decode(x):
        for _ in range(12):
            logits = tf.matmul(tf.nn.relu(tf.matmul(x, WEIGHTS[0])), WEIGHTS[1])
            x = tf.gather(PLAIN, tf.argmax(logits, 1)) + PLAIN
        return x

    castwise.function(decode, BF16, autograph=False)(PLAIN)
    assert castwise.plans()[-1].flops_lowered == 1


@needs_tf2
@pytest.mark.parametrize("through", ["function", "enable"])
def test_a_backward_function_follows_what_its_forward_function_has_shown(through):
    weights = [tf.Variable(matrix) for matrix in WEIGHTS]

    def gradient(function):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(function(tf.constant(OFFSET)) * PLAIN)
        return tape.gradient(loss, weights[0])

    wanted = gradient(lambda x: network(x, weights))
    if through == "enable":
        castwise.enable(BF16)
    wrap = tf.function if through == "enable" else lambda f: castwise.function(f, BF16)
    assert 1e-4 < error(gradient(wrap(lambda x: network(x, weights))), wanted) < 0.15


def wide(x):
    for name in ("first", "second", "last"):
        x = tf.nn.relu(tf.matmul(x, tf.constant(np.tile(WEIGHTS[0], [32, 32]) / 32), name=name))
    return x


@needs_tf2
def test_where_nothing_can_be_measured_auto_leaves_raw_inputs_in_float32(tmp_path):
    with tf.Graph().as_default() as graph:
        y = wide(v1.placeholder(tf.float32, [512, 512]))
    mixed, plan = castwise.rewrite(graph.as_graph_def(), [y], **AUTO)
    assert graphs.matrix_types(mixed.node)[:2] == ["float32", "bfloat16"] and "unchecked" in str(plan)
    assert castwise.rewrite(graph.as_graph_def(), [y], verify=False, **AUTO).plan["first"].lowered

    module = tf.Module()
    module.serve = castwise.function(wide, input_signature=[tf.TensorSpec([512, 512])], **AUTO)
    assert checking.error(module.serve(np.tile(PLAIN, [8, 32])), wide(np.tile(PLAIN, [8, 32]))) < 0.02
    assert types()["first"] == "bfloat16"
    tf.saved_model.save(module, str(tmp_path))
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    library = (
        SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def.library
    )
    saved = {n.name: graphs.type_of(n) for f in library.function for n in f.node_def if n.op == "MatMul"}
    assert saved.pop("first") == "float32" and sorted(saved.values()) == ["bfloat16", "float32"]


@needs_tf2
def test_so_it_does_behind_an_op_that_may_not_run_twice():
    calls = []

    def loaded():
        data = tf.numpy_function(lambda: calls.append(1) or np.tile(OFFSET, [8, 32]), [], tf.float32)
        return wide(tf.ensure_shape(data, [512, 512]))

    castwise.function(loaded, autograph=False, **AUTO)()
    assert calls == [1] and list(types().values())[:2] == ["float32", "bfloat16"]
    assert "unchecked" in str(castwise.plans()[-1])
