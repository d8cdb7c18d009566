"""`LossScaleOptimizer` in programs that call `sess.run`."""

import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import ExponentialUpdateLossScaleManager as Exponential
from castwise.scale import FixedLossScaleManager, LossScaleOptimizer
from support import needs_tf1, v1

GOOD, BAD = [1.0, 2.0], [np.inf, 2.0]


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def halving(scale=1024, **options):
    return Exponential(scale, 2, 1, decr_ratio=0.5, **options)


def problem(resource=True, dtype=tf.float32):
    """A loss whose gradient is the fed `x`."""
    x = v1.placeholder_with_default(GOOD, [2])
    w = v1.Variable(tf.ones([2], dtype), name="w", use_resource=resource)
    return x, w, tf.reduce_sum(tf.cast(w, tf.float32) * x)


def sgd(manager=None, rate=0.5, **options):
    return LossScaleOptimizer(v1.train.GradientDescentOptimizer(rate), manager or halving(), **options)


def started():
    sess = v1.Session()
    sess.run(v1.global_variables_initializer())
    return sess


@pytest.mark.parametrize("resource", [False, True])
def test_a_skipped_step_changes_nothing_but_the_scale(resource):
    x, w, loss = problem(resource)
    step = v1.train.get_or_create_global_step()
    optimizer = LossScaleOptimizer(v1.train.AdamOptimizer(0.1), halving())
    train = optimizer.minimize(loss, step)
    kept = [w, step, *optimizer.inner_optimizer.variables()]
    status = [optimizer.loss_scale, optimizer.last_step_finite, optimizer.skipped_steps]
    with started() as sess:
        sess.run(train)
        before = sess.run(kept)
        np.testing.assert_allclose(before[0], [0.9, 0.9], rtol=1e-5)
        assert sess.run(status) == [1024, True, 0]
        assert not sess.run([train, optimizer.grads_finite], {x: BAD})[1]
        np.testing.assert_equal(sess.run(kept), before)
        assert sess.run(status) == [512, False, 1]
        sess.run(train)
        assert sess.run([step, *status]) == [2, 512, True, 1]
    assert v1.get_collection(v1.GraphKeys.TRAIN_OP) == [train]


@needs_tf1
def test_training_matches_tf_contrib():
    from tensorflow.contrib import mixed_precision

    def run(wrapper, manager):
        with tf.Graph().as_default():
            x, w, loss = problem(resource=False)
            train = wrapper(v1.train.MomentumOptimizer(0.1, 0.9), manager(2**120, 3)).minimize(loss)
            with started() as sess:
                trace = []
                for value in np.random.RandomState(0).randn(60, 2) * 100:
                    sess.run(train, {x: value})
                    trace.append(sess.run([w, "loss_scale:0", "good_steps:0", "bad_steps:0"]))
                return trace

    ours = run(LossScaleOptimizer, Exponential)
    theirs = run(mixed_precision.LossScaleOptimizer, mixed_precision.ExponentialUpdateLossScaleManager)
    assert [row[1:] for row in ours] == [row[1:] for row in theirs]
    assert any(row[3] for row in ours)
    np.testing.assert_allclose([row[0] for row in ours], [row[0] for row in theirs], rtol=1e-4, atol=1e-3)


def test_init_may_be_built_before_the_manager(tmp_path):
    _, w, loss = problem()
    init = v1.global_variables_initializer()
    train = sgd().minimize(loss)
    saver = v1.train.Saver()
    with v1.Session() as sess:
        sess.run(init)
        assert sess.run(["loss_scale:0", "good_steps:0", "bad_steps:0"]) == [1024, 0, 0]
        saver.save(sess, str(tmp_path / "model"))
        sess.run(train)
        assert list(sess.run(w)) == [0.5, 0]


def test_the_session_may_be_running_before_the_manager_exists():
    _, w, loss = problem()
    with v1.Session() as sess:
        sess.run(w.initializer)
        optimizer = sgd()
        train = optimizer.minimize(loss)
        for _ in range(2):
            sess.run(train)
        assert list(sess.run(w)) == [0, -1]
        assert sess.run(optimizer.loss_scale) == 2048


@pytest.mark.slow
def test_a_monitored_session_with_an_early_init_and_saver(tmp_path):
    x, w, loss = problem()
    step = v1.train.get_or_create_global_step()
    scaffold = v1.train.Scaffold(init_op=v1.global_variables_initializer(), saver=v1.train.Saver())
    optimizer = sgd()
    train = optimizer.minimize(loss, step)
    for expected in ([0.5, 0], [0, -1]):
        with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path), scaffold=scaffold) as sess:
            sess.run(train, {x: BAD})
            sess.run(train)
            assert list(sess.run(w)) == expected
            assert sess.run([optimizer.loss_scale, optimizer.skipped_steps]) == [512, 1]


def train_from(checkpoint, wrap, feeds, save_to, sharded=False, **options):
    with tf.Graph().as_default():
        x, _, loss = problem()
        # Neighbours in the checkpoint's index, whose keys are stored as differences from one another.
        for name in ("logits", "loss_scal", "good"):
            v1.Variable(0.0, name=name)
        optimizer = v1.train.AdamOptimizer(0.1)
        train = (LossScaleOptimizer(optimizer, halving(), **options) if wrap else optimizer).minimize(loss)
        saver = v1.train.Saver(sharded=sharded)
        with v1.Session() as sess:
            if checkpoint:
                saver.restore(sess, str(checkpoint))
            else:
                sess.run(v1.global_variables_initializer())
            for feed in feeds:
                sess.run(train, {x: feed})
            saver.save(sess, str(save_to))
            return sess.run({variable.op.name: variable for variable in v1.global_variables()})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"sharded": True}, {"accumulation_steps": 2}])
def test_training_resumes_bit_for_bit(tmp_path, options):
    feeds = [GOOD, BAD, [3, -1], [0.3, 7], GOOD, [2, 2], GOOD, [5, 1]]
    whole = train_from(None, True, feeds, tmp_path / "whole", **options)
    train_from(None, True, feeds[:3], tmp_path / "a", **options)
    np.testing.assert_equal(train_from(tmp_path / "a", True, feeds[3:], tmp_path / "b", **options), whole)
    assert whole["skipped_steps"] == 1


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_checkpoints_move_between_plain_and_wrapped_optimizers(tmp_path, wrapped_first):
    first = train_from(None, wrapped_first, [GOOD] * 3, tmp_path / "a")
    second = train_from(tmp_path / "a", not wrapped_first, [], tmp_path / "b")
    for name in ("w", "w/Adam", "w/Adam_1", "beta1_power", "beta2_power"):
        np.testing.assert_array_equal(second[name], first[name])
    assert (first if wrapped_first else second)["loss_scale"] == (2048 if wrapped_first else 1024)


def test_a_saver_of_the_scale_alone(tmp_path):
    train_from(None, True, [BAD], tmp_path / "a")
    scale = halving().get_loss_scale()
    with v1.Session() as sess:
        v1.train.Saver().restore(sess, str(tmp_path / "a"))
        assert sess.run(scale) == 512


def test_an_imported_meta_graph_restores_the_scale(tmp_path):
    train_from(None, True, [BAD], tmp_path / "a")
    saver = v1.train.import_meta_graph(str(tmp_path / "a.meta"))
    with v1.Session() as sess:
        saver.restore(sess, str(tmp_path / "a"))
        for _ in range(2):
            assert sess.run("loss_scale:0") == 512
            sess.run(v1.get_collection(v1.GraphKeys.TRAIN_OP))
        assert sess.run("loss_scale:0") == 1024


def test_an_object_checkpoint_keeps_the_scale_and_the_slots(tmp_path):
    x, w, loss = problem()
    optimizer = LossScaleOptimizer(v1.train.AdamOptimizer(0.1), halving())
    train = optimizer.minimize(loss)
    checkpoint = v1.train.Checkpoint(w=w, optimizer=optimizer)
    with started() as sess:
        sess.run(train)
        sess.run(train, {x: BAD})
        saved, path = sess.run(optimizer.variables()), checkpoint.save(str(tmp_path / "a"), sess)
    with v1.Session() as sess:
        checkpoint.restore(path).assert_consumed().run_restore_ops(sess)
        np.testing.assert_equal(sess.run(optimizer.variables()), saved)


@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="TensorFlow 2.16 removed Estimator")
def test_an_estimator_turns_scaling_on_midway(tmp_path):
    manager = halving()

    def estimator(wrap):
        def model(features, mode):
            _, _, loss = problem()
            optimizer = sgd(manager) if wrap else v1.train.GradientDescentOptimizer(0.5)
            train = optimizer.minimize(loss, v1.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

        return tf.estimator.Estimator(model, str(tmp_path))

    for wrap in (False, True, True):
        trained = estimator(wrap).train(lambda: tf.zeros([1]), steps=2)
    assert list(trained.get_variable_value("w")) == [-2, -5]
    assert trained.get_variable_value("loss_scale") == 4096


def test_none_and_sparse_gradients_in_a_zip():
    table, unused = v1.Variable(tf.ones([4, 1])), v1.Variable(1.0)
    optimizer = sgd()
    grads, variables = zip(*optimizer.compute_gradients(tf.reduce_sum(tf.gather(table, [1, 1, 3]))))
    assert isinstance(grads[0], tf.IndexedSlices) and grads[1] is None
    train = optimizer.apply_gradients(zip(grads, variables))
    with started() as sess:
        sess.run(train)
        assert list(sess.run(table).ravel()) == [1, 0, 1, 0.5] and sess.run(unused) == 1


def test_plain_gradients_are_applied_as_they_are():
    x, w, loss = problem()
    train = sgd().apply_gradients(zip(tf.gradients(loss, [w]), [w]))
    with started() as sess:
        sess.run(train, {x: BAD})
        sess.run(train)
        assert list(sess.run(w)) == [0.5, 0]


def test_two_optimizers_share_a_manager():
    manager = Exponential(1024, 1)
    (_, a, loss_a), (_, b, loss_b) = problem(), problem()
    both = [sgd(manager).minimize(loss_a, var_list=[a]), sgd(manager).minimize(loss_b, var_list=[b])]
    assert sum(variable.op.name.startswith("loss_scale") for variable in v1.global_variables()) == 1
    with started() as sess:
        for _ in range(40):
            sess.run(both)
        np.testing.assert_array_equal(sess.run([a, b]), [[-19, -39]] * 2)
        assert sess.run("loss_scale:0") >= 2.0**50


def test_a_subclass_with_its_own_signature_forwards_attributes():
    class Vendor(LossScaleOptimizer):
        def __init__(self, opt, loss_scale_manager, is_distributed=False):
            super().__init__(opt, loss_scale_manager)
            self.is_distributed = is_distributed

    optimizer = Vendor(loss_scale_manager=FixedLossScaleManager(8), opt=v1.train.MomentumOptimizer(0.5, 0.9))
    assert isinstance(optimizer, Vendor) and isinstance(optimizer, v1.train.Optimizer)
    assert (optimizer._momentum, optimizer.is_distributed, optimizer.get_name()) == (0.9, False, "Momentum")
    _, w, loss = problem()
    train = optimizer.minimize(loss)
    with started() as sess:
        sess.run(train)
        assert list(sess.run(optimizer.get_slot(w, "momentum"))) == GOOD
        assert sess.run("loss_scale:0") == 8


def test_with_the_check_off_every_update_applies():
    x, w, loss = problem()
    train = sgd(FixedLossScaleManager(8, enable_overflow_check=False)).minimize(loss)
    with started() as sess:
        sess.run(train, {x: BAD})
        assert list(sess.run(w)) == [-np.inf, 0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [(BAD, "overflow is in the forward pass"), ([0.0, 2.0], "gradient is that of w. The loss is finite")],
)
def test_a_warning_tells_once_where_the_overflow_is(capfd, bad, message):
    first = v1.Variable(1.0, name="first")
    x, w, _ = problem()
    optimizer = sgd()
    train = optimizer.minimize(tf.reduce_sum(tf.sqrt(w * x)) + first)
    with started() as sess:
        for _ in range(50):
            sess.run(train, {x: bad})
        sess.run(train)
        assert sess.run(optimizer.loss_scale) == 1 and sess.run(w)[0] == 0.75
    said = capfd.readouterr().err
    assert said.count("castwise: warning") == 1 and message in said


def test_the_gradients_themselves_may_be_fed_without_the_inputs_of_the_loss():
    w = v1.Variable([1.0, 1.0])
    optimizer = sgd()
    pairs = optimizer.compute_gradients(tf.reduce_sum(w * v1.placeholder(tf.float32, [2])), [w])
    train = optimizer.apply_gradients(pairs)
    with started() as sess:
        sess.run(train, {pairs[0][0]: GOOD})
        assert list(sess.run(w)) == [0.5, 0]


@pytest.mark.slow
def test_training_inside_a_graph_loop():
    w = v1.Variable([1.0, 1.0], use_resource=True)
    optimizer = sgd()

    def body(i):
        with tf.control_dependencies([optimizer.minimize(tf.reduce_sum(w * GOOD), var_list=[w])]):
            return i + 1

    loop = tf.while_loop(lambda i: i < 4, body, [0], parallel_iterations=1)
    with started() as sess:
        sess.run(loop)
        assert list(sess.run(w)) == [-1, -3] and sess.run(optimizer.loss_scale) == 4096


def test_accumulation_updates_with_the_mean_and_an_overflow_skips_the_whole_update():
    x, w, loss = problem(resource=False)
    step = v1.train.get_or_create_global_step()
    init = v1.global_variables_initializer()
    optimizer = sgd(accumulation_steps=2)
    train = optimizer.minimize(loss, step)
    trace = []
    with v1.Session() as sess:
        sess.run(init)
        for feed in (GOOD, [3, 2], BAD, GOOD, GOOD, GOOD):
            sess.run(train, {x: feed})
            trace.append((*sess.run(w), *sess.run([step, optimizer.loss_scale])))
    assert trace == [(1, 1, 0, 1024), *[(0, 0, 1, 1024)] * 2, *[(0, 0, 1, 512)] * 2, (-0.5, -1, 2, 512)]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_masters_add_up_updates_too_small_for_16_bits(dtype, tmp_path):
    _, w, loss = problem(dtype=dtype)
    optimizer = LossScaleOptimizer(v1.train.MomentumOptimizer(2**-14, 0.0), halving(max_loss_scale=1024))
    train = optimizer.minimize(loss)
    (master,), saver = optimizer.get_master_weights([w]), v1.train.Saver()
    with started() as sess:
        for _ in range(129):
            sess.run(train)
        path = saver.save(sess, str(tmp_path / "a"))
    with v1.Session() as sess:
        saver.restore(sess, path)
        assert list(sess.run(master)) == [1 - 129 * 2**-14, 1 - 258 * 2**-14]
        np.testing.assert_allclose(sess.run(tf.cast(w, tf.float32)), [1 - 2**-7, 1 - 2**-6], atol=2**-8)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="`optimizer`"):
        LossScaleOptimizer("adam")
    with pytest.raises(TypeError, match="`loss_scale_manager`"):
        sgd(1024)
    with pytest.raises(ValueError, match="`accumulation_steps`"):
        sgd(accumulation_steps=0)
    with pytest.raises(ValueError, match="already"):
        LossScaleOptimizer(sgd())
    with pytest.raises(ValueError, match="No gradients"):
        sgd().apply_gradients([(None, v1.Variable(1.0))])


def test_the_constants_of_a_scaled_step_can_still_be_fed():
    with tf.Graph().as_default(), v1.Session() as session:
        w, x = v1.Variable(1.0), tf.constant(2.0)
        step = LossScaleOptimizer(v1.train.GradientDescentOptimizer(1.0)).minimize(w * x)
        w.load(5.0, session)
        session.run(step, {x: 3.0})
        assert session.run(w) == 2
