"""A variable's reads, arithmetic and writes as one op, against the stock ops."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.stages.fusion import extents
from support import fusing, probes, since, v1

SHAPE = (64, extents.LARGE // 64)
VALUES = np.random.RandomState(0).randn(*SHAPE).astype(np.float32)


@pytest.fixture
def x():
    return v1.placeholder(tf.float32, SHAPE, name="x")


def variable(scale=1.0, **options):
    created = v1.Variable(VALUES[::-1] * scale, use_resource=True, **options)
    return created.handle


def read(handle, *after):
    with tf.control_dependencies(after):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


def write(op, handle, value, *after):
    with tf.control_dependencies(after):
        return getattr(tf.raw_ops, f"Assign{op}VariableOp")(resource=handle, value=value)


def check(fetches, feeds):
    """The variable ops that are left, once the results have proved to be the same."""
    v1.global_variables_initializer()
    before = {op.name for op in v1.get_default_graph().get_operations() if "/" not in op.name}
    fused = fusing.assert_same(fetches, feeds)
    return sorted(node.op for node in fused.node if node.op.endswith("VariableOp") and node.name in before)


def momentum(m, w, gradient):
    first = write("", m, read(m) * 0.9 + gradient)
    return write("Sub", w, read(m, first) * 0.1, first)


def test_a_whole_update_is_one_op(x):
    m, w = variable(), variable(2)
    done = momentum(m, w, tf.cast(tf.cast(x, tf.float16), tf.float32))
    assert check([read(m, done), read(w, done)], {x: VALUES}) == ["ReadVariableOp"] * 2


def test_an_earlier_read_keeps_its_values(x):
    m, w = variable(), variable(2)
    earlier = read(w)
    with tf.control_dependencies([earlier]):
        done = momentum(m, w, x)
    assert check([earlier, read(w, done)], {x: VALUES}) == ["ReadVariableOp"] * 2


def test_a_read_that_a_write_waits_for_does_not_move_past_it(x):
    m, w = variable(), variable(2)
    old = read(m)
    overwritten = write("Add", m, x, old)
    late = tf.identity(tf.identity(read(m, overwritten)))
    done = write("Sub", w, old * late + x)
    assert check([read(w, done)], {x: VALUES}).count("AssignSubVariableOp") == 0


def test_two_handles_to_one_variable(x):
    m = variable()
    done = momentum(m, tf.identity(m), x)
    assert check([read(m, done)], {x: VALUES}) == ["ReadVariableOp"]


def test_a_sparse_update_in_between_is_seen(x):
    m, w = variable(), variable(2)
    decayed = write("Add", m, read(m) * -0.1)
    with tf.control_dependencies([decayed]):
        scattered = tf.raw_ops.ResourceScatterAdd(resource=m, indices=[3, 3, 5], updates=x[:3])
    done = write("Sub", w, read(m, scattered) * 0.5)
    assert check([read(m, done), read(w, done)], {x: VALUES}) == ["ReadVariableOp"] * 2


def test_an_assignment_may_change_the_shape():
    v = variable(shape=tf.TensorShape([None, SHAPE[1]]))
    given = v1.placeholder(tf.float32, None)
    shrunk = write("", v, given[:1])
    with tf.control_dependencies([shrunk]):
        done = write("", v, read(v) * 2 + tf.ensure_shape(given, [None, SHAPE[1]]))
    assert check([read(v, done)], {given: VALUES}).count("AssignVariableOp") == 1


@pytest.mark.parametrize("taken", [True, False])
def test_a_write_in_a_branch_that_is_not_taken_does_not_happen(x, taken):
    m, w = variable(), variable(2)
    flag = v1.placeholder(tf.bool, [])
    first = write("Add", m, x * 2)
    no, yes = tf.raw_ops.Switch(data=x, pred=flag)
    second = write("Sub", w, read(m, first) * yes)
    with tf.control_dependencies([second]):
        yes = tf.identity(yes)
    merged = tf.raw_ops.Merge(inputs=[no, yes]).output
    assert "AssignAddVariableOp" not in check(
        [read(m, merged, first), read(w, merged)], {x: VALUES, flag: taken}
    )


def test_mistakes_raise_and_leave_the_variable_alone():
    v, given = variable(), v1.placeholder(tf.float32, [None, SHAPE[1]])
    done = write("Add", v, -given)
    value = read(v)
    fused = fusing.fuse([done, value]).graph_def
    assert fusing.fused_nodes(fused)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(fused, name="")
        with pytest.raises(tf.errors.FailedPreconditionError, match="uninitialized"):
            session.run(done.name, {given.name: VALUES})
        session.run("Variable/Assign")
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"same size and shape.*AssignAddVariableOp"):
            session.run(done.name, {given.name: VALUES[:1]})
        np.testing.assert_array_equal(session.run(value.name), VALUES[::-1])


@pytest.mark.slow
@since(11, "optimizers made of plain ops")
@pytest.mark.parametrize("keras", probes.kerases())
@pytest.mark.parametrize("entry", ["enable", "initialize"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {"centered": True}),
    ],
)
def test_keras_trains_as_it_does_unfused(keras, entry, name, options):
    from tensorflow.python.eager import context

    ids = np.random.RandomState(0).randint(300, size=(96, 4))

    def train(*skipped):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(300, 256), keras.layers.Flatten(), keras.layers.Dense(64)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(getattr(keras.optimizers, name)(**options), "mse", jit_compile=False)
        if entry == "enable":
            castwise.enable(probes.MODE, skip_stages=skipped)
        else:
            castwise.initialize(model, precision_mode=probes.MODE, skip_stages=skipped)
        start = model.get_weights()
        context.enable_run_metadata()
        try:
            model.fit(ids, VALUES[:48].reshape(96, -1)[:, :64], batch_size=32, shuffle=False, verbose=0)
            ran = context.export_run_metadata().function_graphs
        finally:
            context.disable_run_metadata()
            castwise.disable()
        ops = {node.op for function in ran for graph in function.partition_graphs for node in graph.node}
        return [after - before for before, after in zip(start, model.get_weights())], ops

    with context.eager_mode():
        fused, ops = train()
        plain, plain_ops = train("fusion")
    assert "CastwiseFusedUpdate" in ops - plain_ops
    for ours, theirs in zip(fused, plain):
        assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)
