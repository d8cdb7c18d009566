"""What the stage fuses, and what it must leave alone."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.stages.fusion import extents, grouping
from castwise.ops import loader
from support import fusing, graphs, needs_tf2, v1

SHAPE = (64, extents.LARGE // 64)
VALUES = np.random.RandomState(0).randn(*SHAPE).astype(np.float32)


@pytest.fixture
def x():
    return v1.placeholder(tf.float32, SHAPE, name="x")


@pytest.fixture
def lowered_control_flow():
    """Switch and Merge, as Grappler shows them to the pass."""
    was_v2 = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    yield
    if was_v2:
        v1.enable_control_flow_v2()


def chain(x, name):
    return tf.abs(tf.negative(x, name=f"{name}1"), name=f"{name}2")


def barrier(x, name=None):
    """An op that no program can hold."""
    return tf.sin(x, name=name)


def inputs_of(graph_def, name):
    """Of the fused op that does the named node's work."""
    [node] = [n for n in fusing.fused_nodes(graph_def) if name.encode() in n.attr["origins"].list.s]
    return {text for text in node.input if "/y" not in text}


def test_normalisation_reads_and_writes_16_bits_in_one_pass():
    narrow = v1.placeholder(tf.float16, SHAPE, name="narrow")
    wide = tf.cast(narrow, tf.float32)
    centred = wide - tf.reduce_mean(wide, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    result = tf.cast(centred * tf.math.rsqrt(variance + 1e-3), tf.float16)
    fused = fusing.assert_same([result], {narrow: VALUES}, rtol=1e-3, atol=1e-6)
    ops = fusing.fused_nodes(fused)
    assert [op.input[0] for op in ops] == ["narrow"]
    assert [list(op.attr["Tout"].list.type) for op in ops] == [[tf.float16.as_datatype_enum]]
    assert not {"Cast", "Mean", "Sub"} & {node.op for node in fused.node}


def test_each_fused_op_is_filed_with_a_reason(x):
    fused = fusing.fuse([chain(x, "a")])
    [edit] = fused.edits
    assert (edit.kind, edit.name) == ("fuse", fusing.fused_nodes(fused.graph_def)[0].name)
    assert "one pass" in edit.reason


def test_small_graph_needs_no_library(monkeypatch):
    monkeypatch.setattr(loader, "fusion", lambda: pytest.fail("the library was asked for"))
    small, blank = v1.placeholder(tf.float32, [64, 64]), v1.placeholder(tf.float32, None)
    assert not fusing.fuse([chain(small, "a"), chain(blank, "b")]).edits


def test_only_where_our_cpu_kernels_may_run(x):
    on_cpu = chain(x, "a")
    with tf.device("/device:GPU:0"):
        on_gpu = chain(on_cpu, "b")
    with tf.device("/device:CPU:1"):
        elsewhere = chain(on_cpu, "c")
    fetches = [on_gpu, elsewhere]
    assert fusing.absorbed(fusing.fuse(fetches).graph_def) == [{"a1", "a2"}, {"c1", "c2"}]
    assert not fusing.fuse(fetches, may_use_own_ops=False).edits
    assert not fusing.fuse(fetches, target="gpu-8.0").edits


def test_failed_build_leaves_the_graph_and_warns(x, monkeypatch, caplog):
    def refuse():
        raise loader.BuildError("no compiler")

    monkeypatch.setattr(loader, "fusion", refuse)
    assert not fusing.fuse([chain(x, "a")]).edits
    assert "unfused" in caplog.text and "no compiler" in caplog.text


def test_kept_fed_and_fetched_nodes(x):
    fed = tf.square(chain(x, "a"), name="fed")
    fetched = chain(fed, "b")
    with castwise.keep_dtype_scope():
        kept = tf.square(chain(fetched, "kept"), name="kept3")
    fused = fusing.assert_same([fetched, chain(kept, "c")], {x: VALUES, fed: VALUES + 1})
    assert fusing.absorbed(fused) == [{"a1", "a2"}, {"b1", "b2"}, {"c1", "c2"}]


def test_partial_run_can_still_fetch_before_the_last_feed(x):
    later = v1.placeholder(tf.float32, SHAPE, name="later")
    first = tf.abs(x * x + x)
    second = -(first * later)
    fused = fusing.fuse([first, second], [x, later]).graph_def
    assert len(fusing.fused_nodes(fused)) == 2
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(fused, name="")
        handle = session.partial_run_setup([first.name, second.name], [x.name, later.name])
        early = session.partial_run(handle, first.name, {x.name: VALUES})
        np.testing.assert_array_equal(
            session.partial_run(handle, second.name, {later.name: early}), -early * early
        )


def test_equal_that_tolerates_a_mismatch_is_left(x):
    other = v1.placeholder(tf.float32, None)
    same = tf.raw_ops.Equal(x=chain(x, "a"), y=other, incompatible_shape_error=False)
    assert fusing.absorbed(fusing.assert_same([same], {x: VALUES, other: np.ones(3)})) == [{"a1", "a2"}]


def test_path_through_another_op_makes_no_cycle(x):
    first = chain(x, "a") * x
    result = first * barrier(first) + x
    assert len(fusing.fused_nodes(fusing.assert_same([result], {x: VALUES}))) == 2


def test_long_chain_is_cut_into_programs_of_bounded_size(x):
    y = z = x
    for _ in range(150):
        y, z = tf.minimum(y + z, 1), tf.maximum(y - z, -1)
    sizes = list(map(len, fusing.absorbed(fusing.assert_same([y, z], {x: VALUES}))))
    assert len(sizes) > 1 and max(sizes) <= grouping._MAX_ROOTS * 3


def test_late_reader_does_not_keep_more_memory_alive(x):
    other = v1.placeholder(tf.float32, SHAPE, name="other")
    pair = tf.multiply(chain(x, "a"), other, name="pair")
    narrowed = tf.cast(chain(x, "b"), tf.float16, name="narrowed")
    late = barrier(barrier(x), name="late")
    result = tf.multiply(late * pair, tf.cast(narrowed, tf.float32), name="result")
    fused = fusing.assert_same([result], {x: VALUES, other: VALUES})
    assert inputs_of(fused, "result") == {"late", "pair", "narrowed"}


def test_repeat_behind_a_control_input_stays_behind_it(x):
    early = chain(x, "early")
    gate = barrier(early, name="gate")
    with tf.control_dependencies([gate]):
        again = tf.negative(x, name="again")
    fused = fusing.assert_same([tf.abs(again)], {x: VALUES})
    assert inputs_of(fused, "again") == {"x", "^gate"}
    assert inputs_of(fused, "early1") == {"x"}


@pytest.mark.parametrize("awaited", ["a1", "a2"])
def test_waiting_for_an_absorbed_node_still_runs_what_it_waited_for(x, awaited):
    counter = v1.Variable(0, use_resource=True)
    v1.global_variables_initializer()
    with tf.control_dependencies([counter.assign_add(1)]):
        first = tf.multiply(x, x, name="a1")
    result = tf.abs(tf.multiply(first, barrier(x), name="a2"))
    with tf.control_dependencies([v1.get_default_graph().get_operation_by_name(awaited)]):
        seen = counter.read_value()
    fused = fusing.fuse([result, seen]).graph_def
    assert fusing.absorbed(fused) == [{"a1", "a2", "Abs"}]
    assert fusing.run(fused, [seen], {x: VALUES}) == [1]


def test_reference_variable_is_not_read_again_after_its_update(x):
    bias = v1.Variable(np.ones(SHAPE[1], np.float32), use_resource=False)
    v1.global_variables_initializer()
    before = tf.abs(x) + bias
    update = bias.assign(tf.reduce_sum(tf.abs(before), 0))
    with tf.control_dependencies([update]):
        result = -before
    fused, [ours], _ = fusing.run_both([result], {x: VALUES})
    assert fusing.fused_nodes(fused)
    np.testing.assert_array_equal(ours, -(np.abs(VALUES) + 1))


@pytest.mark.parametrize("taken", [True, False])
def test_dead_branch_takes_no_live_result_with_it(x, taken):
    predicate = v1.placeholder(tf.bool, [])
    no, yes = tf.raw_ops.Switch(data=x, pred=predicate)
    # As deep as the branches, and read by them without a Switch.
    outside = chain(barrier(x), "a") * x
    square = tf.square(yes)
    with tf.control_dependencies([square]):
        only_if_taken = tf.identity(x)
    merged = tf.raw_ops.Merge(inputs=[chain(no, "b") * outside, -square * outside]).output
    index = tf.raw_ops.Merge(inputs=[only_if_taken, tf.identity(no)]).value_index
    fused = fusing.assert_same([outside, -(merged * outside), index], {x: VALUES, predicate: taken})
    assert len(fusing.fused_nodes(fused)) == 4


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.usefixtures("lowered_control_flow")
def test_loop_with_a_branch_and_its_gradient(x, steps):
    count = v1.placeholder(tf.int32, [])

    def body(i, y):
        y = tf.tanh(y * x + chain(x, "constant"), name="inside")
        return i + 1, tf.cond(i > 0, lambda: -y * x, lambda: y * y + x) * y

    y = tf.while_loop(lambda i, _: i < count, body, [0, x])[1]
    result = tf.multiply(y * x, chain(x, "after"), name="result")
    fused = fusing.assert_same([result, *tf.gradients(result, x)], {x: VALUES, count: steps}, 1e-3, 1e-3)
    assert {"while/inside", "result"} <= set().union(*fusing.absorbed(fused))


def test_bias_and_activation_are_left_for_the_matrix_kernel(x):
    hidden = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, x, transpose_a=True), tf.ones(SHAPE[1])))
    assert fusing.absorbed(fusing.fuse([chain(hidden, "a")]).graph_def) == [{"a1", "a2"}]


def model(x, weights):
    hidden = tf.matmul(x, weights)
    mean, variance = v1.nn.moments(hidden, [1], keep_dims=True)
    normal = (hidden - mean) * tf.math.rsqrt(variance + 1e-3)
    return tf.reduce_mean(tf.square(normal * (1 + tf.math.erf(normal)) - x))


@pytest.mark.parametrize("batch", [SHAPE[0], None])
def test_training_graph_through_grappler(batch):
    x = v1.placeholder(tf.float32, [batch, SHAPE[1]])
    weights = v1.Variable(np.random.RandomState(1).randn(SHAPE[1], SHAPE[1]).astype(np.float32) / 32)
    loss = model(x, weights)
    fetches = [loss, *tf.gradients(loss, weights)]
    fused = graphs.run_mixed(fetches, {x: VALUES}, "bfloat16")
    assert "fuse" in {edit.kind for edit in castwise.plans()[-1].edits}
    plain = graphs.run_mixed(fetches, {x: VALUES}, "bfloat16", skip_stages=["fusion"])
    assert [any(node.op == "CastwiseFused" for node in ran.nodes) for ran in (fused, plain)] == [True, False]
    for ours, theirs in zip(fused.values, plain.values):
        assert np.linalg.norm(ours - theirs) < 5e-3 * np.linalg.norm(theirs)


@needs_tf2
def test_function_body(x):
    @tf.function
    def called(x):
        return chain(tf.matmul(x, tf.eye(SHAPE[1]) * 2) * 0.5, "a")

    config = castwise.session_config("allow_mix_precision_bf16")
    config.graph_options.rewrite_options.function_optimization = config.graph_options.rewrite_options.OFF
    called._attributes = {"_noinline": True}
    [got] = graphs.run([called(x)], {x: VALUES}, config).values
    assert any(edit.kind == "fuse" and edit.function for plan in castwise.plans() for edit in plan.edits)
    np.testing.assert_allclose(got, np.abs(VALUES), rtol=0.02, atol=1e-6)
