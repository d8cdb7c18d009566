"""Training in the manner of scripts written for the adapter: `sess.run`, monitored sessions and Keras."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise import npu
from support import graphs, needs_tf1, v1

X = np.random.RandomState(0).randn(16, 4).astype("float32")
Y = X @ np.array([[1], [-2], [0.5], [0]], "float32")


@pytest.fixture(autouse=True)
def _graph():
    with tf.Graph().as_default():
        yield


def mixed_config():
    config = v1.ConfigProto()
    entry = config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer")
    entry.parameter_map["use_off_line"].b = True
    entry.parameter_map["precision_mode"].s = b"allow_mix_precision"
    return npu.npu_config_proto(config_proto=config)


def manager(scale=1024):
    return npu.ExponentialUpdateLossScaleManager(scale, 1000, decr_every_n_nan_or_inf=1, decr_ratio=0.5)


def regression():
    x = v1.placeholder(tf.float32, [None, 4])
    weights = v1.Variable(tf.zeros([4, 1]))
    return x, weights, tf.reduce_mean(tf.square(tf.matmul(x, weights) - Y))


def started(config=None):
    sess = v1.Session(config=config)
    sess.run(v1.global_variables_initializer())
    return sess


def sgd():
    return v1.train.GradientDescentOptimizer(0.2)


WRAPPINGS = {
    "alone": lambda: npu.NPULossScaleOptimizer(sgd(), manager()),
    "inside": lambda: npu.NPUDistributedOptimizer(npu.NPULossScaleOptimizer(sgd(), manager())),
    "outside": lambda: npu.NPULossScaleOptimizer(
        opt=npu.npu_tf_optimizer(sgd()), loss_scale_manager=manager(), is_distributed=True
    ),
    "NPUOptimizer": lambda: npu.NPUOptimizer(sgd(), manager(), is_distributed=True, is_loss_scale=True),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_session_trains_in_float16_and_skips_an_overflow(wrapping):
    x, weights, loss = regression()
    step = v1.train.get_or_create_global_step()
    train_op = WRAPPINGS[wrapping]().minimize(loss, global_step=step)
    assert set(graphs.matrix_types(graphs.run(train_op, {x: X}, mixed_config()).nodes)) == {"float16"}
    with started(castwise.session_config("allow_mix_precision", verify=False)) as sess:
        fetches = [train_op, "overflow_status_reduce_all:0"]
        assert not sess.run(fetches, {x: X * 1e4})[1]
        assert sess.run([step, "loss_scale:0", "bad_steps:0"]) == [0, 512, 0]
        assert all(sess.run(fetches, {x: X})[1] for _ in range(60))
        assert sess.run(step) == 60
        np.testing.assert_allclose(sess.run(weights).ravel(), [1, -2, 0.5, 0], atol=0.02)


def test_npu_optimizer_scales_only_when_asked():
    _, _, loss = regression()
    npu.NPUOptimizer(sgd(), manager()).minimize(loss)
    assert len(v1.global_variables()) == 1
    with pytest.raises(ValueError, match="needs a `loss_scale_manager`"):
        npu.NPUOptimizer(sgd(), is_loss_scale=True)


def test_plain_gradients_are_checked_but_not_unscaled():
    x, weights, loss = regression()
    optimizer = npu.NPULossScaleOptimizer(sgd(), npu.FixedLossScaleManager(1024))
    train_op = optimizer.apply_gradients(zip(tf.gradients(loss, [weights]), [weights]))
    assert optimizer._learning_rate == 0.2
    with started() as sess:
        sess.run(train_op, {x: X * np.nan})
        sess.run(train_op, {x: X})
        np.testing.assert_allclose(sess.run(weights), 0.2 * 2 * X.T @ Y / len(X), rtol=1e-5)
        assert sess.run("loss_scale:0") == 1024


def test_a_gan_shares_one_manager_between_two_optimizers():
    real, noise = (v1.placeholder(tf.float32, [None, 4]) for _ in range(2))
    generator, critic = v1.Variable(tf.eye(4)), v1.Variable(tf.ones([4, 1]) / 4)
    on_real, on_fake = tf.matmul(real, critic), tf.matmul(tf.matmul(noise, generator), critic)
    critic_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
    generator_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
    shared = manager()
    critic_op, generator_op = (
        npu.NPULossScaleOptimizer(v1.train.AdamOptimizer(0.01), shared).minimize(loss, var_list=[variable])
        for loss, variable in ((critic_loss, critic), (generator_loss, generator))
    )
    with started(mixed_config()) as sess:
        before = sess.run([critic, generator])
        feeds = {real: X * np.nan, noise: X}
        assert not sess.run([critic_op, "overflow_status_reduce_all:0"], feeds)[1]
        assert sess.run([generator_op, "overflow_status_reduce_all_1:0"], feeds)[1]
        after = sess.run([critic, generator])
        assert sess.run(["loss_scale:0", "good_steps:0"]) == [512, 1]
    assert (after[0] == before[0]).all()
    np.testing.assert_allclose(abs(after[1] - before[1]), 0.01, rtol=0.01)


def summing_step():
    """Each step adds the next of 1, 2, 3... to a total."""
    number = v1.data.make_one_shot_iterator(tf.data.Dataset.range(1, 1000)).get_next()
    total = v1.Variable(0, dtype=tf.int64)
    return (
        number,
        total,
        tf.group(total.assign_add(number), v1.train.get_or_create_global_step().assign_add(1)),
    )


@pytest.mark.parametrize(
    "run",
    [
        lambda sess, op: sess.run(op),
        lambda sess, op: sess.run(fetches={"train": [op.name]}),
        lambda sess, op: op.run(),
        lambda sess, op: sess.run(tf.group(op, tf.no_op())),
        lambda sess, op: sess.make_callable(op)(),
    ],
)
def test_one_run_is_iterations_per_loop_steps(run):
    number, total, train_op = summing_step()
    with started(npu.npu_config_proto()) as sess:
        looped = npu.util.set_iteration_per_loop(sess, train_op, 10)
        run(sess, looped)
        assert sess.run(total) == sum(range(11))
        assert sess.run([train_op, number])[1] == 11
        assert sess.run([looped, number])[1] == 21


def test_iterations_per_loop_checks_its_arguments():
    number, _, train_op = summing_step()
    with started() as sess:
        assert npu.util.set_iteration_per_loop(sess, train_op, 1) is train_op
        with pytest.raises(ValueError, match="must be an Operation"):
            npu.util.set_iteration_per_loop(sess, number, 2)
        with pytest.raises(ValueError, match="at least 1"):
            npu.util.set_iteration_per_loop(sess, train_op, 0)
        with pytest.raises(TypeError, match="must be an integer"):
            npu.util.set_iteration_per_loop(sess, train_op, 2.5)


@pytest.mark.slow
def test_a_monitored_session_loops_saves_and_resumes(tmp_path):
    def train(last_step):
        with tf.Graph().as_default():
            x, _, loss = regression()
            step = v1.train.get_or_create_global_step()
            minimize = npu.NPULossScaleOptimizer(sgd(), manager(2**20)).minimize(loss, step)
            loop = npu.util.IterationPerLoop()
            train_op = loop.create_iteration_per_loop_var(tf.group(minimize))
            hooks = npu.npu_hooks_append(hooks_list=[v1.train.StopAtStepHook(last_step=last_step)])
            runs = []
            with v1.train.MonitoredTrainingSession(
                checkpoint_dir=str(tmp_path), config=mixed_config(), hooks=hooks, save_summaries_steps=0
            ) as sess:
                loop.load_iteration_per_loop_var(sess, 10)
                while not sess.should_stop():
                    runs.append(sess.run([train_op, loss], {x: X})[1])
        saved = tf.train.load_checkpoint(str(tmp_path)).get_tensor
        return runs, saved("global_step"), saved("loss_scale")

    runs, steps, scale = train(last_step=20)
    skipped = 20 - np.log2(scale)
    assert skipped > 0
    assert steps == 10 * len(runs) - skipped
    more_runs, more_steps, same_scale = train(last_step=steps + 15)
    assert (len(more_runs), more_steps, same_scale) == (2, steps + 20, scale)
    assert more_runs[-1] < 1e-3


@needs_tf1
@pytest.mark.parametrize("inner", [sgd, lambda: npu.npu_keras_optimizer(tf.keras.optimizers.SGD(0.2))])
def test_keras_trains_in_the_npu_session(inner):
    sess = npu.set_keras_session_npu_config(config=mixed_config())
    try:
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, None, False, "zeros", input_shape=[4])])
        model.compile(npu.NPULossScaleOptimizer(inner(), manager(2**20)), "mse")
        callbacks = npu.npu_callbacks_append([npu.NPUBroadcastGlobalVariablesCallback(0)])
        model.fit(X, Y, epochs=70, verbose=0, callbacks=callbacks)
        np.testing.assert_allclose(model.get_weights()[0].ravel(), [1, -2, 0.5, 0], atol=0.02)
        # Only float16 overflows at this scale.
        assert sess.run("loss_scale:0") < 2**20
    finally:
        npu.close_session(sess)
        tf.keras.backend.set_session(None)


def test_the_config_helper_keeps_the_scripts_entry():
    config = mixed_config()
    assert npu.npu_config_proto(config) is config
    (entry,) = config.graph_options.rewrite_options.custom_optimizers
    assert entry.parameter_map["precision_mode"].s == b"allow_mix_precision"
    with pytest.raises(TypeError, match="expected a ConfigProto"):
        npu.npu_config_proto({"precision_mode": "allow_mix_precision"})


@pytest.mark.parametrize("scope", ["keep_dtype_scope", "without_npu_compile_scope"])
def test_scopes_keep_float32(scope):
    x = v1.placeholder(tf.float32, [16, 4])
    with getattr(npu.npu_scope, scope)():
        kept = tf.matmul(x, x, transpose_a=True)
    ran = graphs.run([kept, tf.matmul(x, x, transpose_b=True)], {x: X}, mixed_config())
    assert sorted(graphs.matrix_types(ran.nodes)) == ["float16", "float32"]


def test_dropout_takes_the_share_to_keep():
    keep = v1.placeholder(tf.float32)
    results = [npu.npu_ops.dropout(tf.ones([10000]), share, seed=1) for share in (0.8, keep)]
    for values in graphs.run(results, {keep: 0.8}).values:
        assert abs((values > 0).mean() - 0.8) < 0.02
        np.testing.assert_allclose(values[values > 0], 1.25)
    assert graphs.run(npu.npu_ops.dropout(tf.ones([9]), 1)).values.min() == 1
    with pytest.raises(ValueError, match="keep_prob"):
        npu.npu_ops.dropout(tf.ones([9]), 0)


def test_gelu_is_the_tanh_form_and_has_finite_gradients_in_float16():
    x = np.linspace(-12, 12, 49, dtype="float32")
    expected = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(graphs.run(npu.npu_unary_ops.gelu(x)).values, expected, atol=1e-5)
    large = tf.constant([-1000, 1000], tf.float16)
    assert graphs.run(tf.gradients(npu.npu_unary_ops.gelu(large), large)[0]).values.tolist() == [0, 1]


def test_the_start_of_a_distributed_script_is_exact_for_one_process(monkeypatch):
    monkeypatch.setenv("RANK_SIZE", "1")
    sess, shutdown = npu.init_resource()
    sess.run(npu.npu_ops.initialize_system())
    assert (npu.get_rank_size(), npu.get_rank_id(), npu.get_local_rank_id()) == (1, 0, 0)
    variable = v1.Variable([1.0, 2.0])
    sess.run(variable.initializer)
    (sent,) = npu.hccl_ops.broadcast([variable], 0)
    results = [
        variable.assign(sent),
        npu.hccl_ops.allreduce(variable, "sum"),
        npu.hccl_ops.allgather(variable, 1),
    ]
    assert np.array(sess.run(results)).tolist() == [[1, 2]] * 3
    with pytest.raises(ValueError, match="the only process is rank 0"):
        npu.hccl_ops.broadcast([variable], 1)
    npu.shutdown_resource(sess, shutdown)
    npu.close_session(sess)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK_SIZE": "two"}, "RANK_SIZE must be a whole number"),
        ({"RANK_SIZE": "2"}, "RANK_ID must be from 0 to 1, not None"),
        ({"RANK_SIZE": "2", "RANK_ID": "1"}, "no TF_CONFIG to name the other ranks.*--ranks N"),
        ({"RANK_SIZE": "2", "RANK_ID": "1", "TF_CONFIG": "{"}, "cannot read the workers from TF_CONFIG"),
        (
            {"RANK_SIZE": "2", "RANK_ID": "1", "TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'},
            "lists 1 workers",
        ),
    ],
)
def test_a_cluster_that_is_ill_described_is_refused(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        npu.hccl_ops.allreduce(1.0, "sum")


def test_the_ranks_of_a_cluster_know_their_places(monkeypatch):
    workers = '{"cluster": {"chief": ["a:1"], "worker": ["b:1", "b:2", "b:3"]}}'
    for name, value in {"RANK_SIZE": "4", "RANK_ID": "2", "TF_CONFIG": workers}.items():
        monkeypatch.setenv(name, value)
    npu.create_group("pair", 2, [0, 2])
    assert (npu.get_rank_id(), npu.get_npu_local_rank_id(), npu.get_npu_local_rank_size()) == (2, 1, 3)
    assert (npu.get_rank_id("pair"), npu.get_world_rank_from_group_rank("pair", 1)) == (1, 2)
    npu.destroy_group("pair")


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            lambda: tf.contrib.mixed_precision.ExponentialUpdateLossScaleManager(2**15, 9, 1, decr_ratio=0.5),
            marks=needs_tf1,
        ),
        lambda: "dynamic",
        lambda: tf.compat.v1.train.experimental.DynamicLossScale(),
    ],
)
def test_it_takes_the_loss_scales_that_the_converter_hands_on(make):
    x, weight = v1.placeholder(tf.float32, []), v1.Variable(1.0)
    optimizer = npu.NPULossScaleOptimizer(v1.train.GradientDescentOptimizer(0.5), make())
    train = optimizer.minimize(weight * x)
    with v1.Session() as sess:
        sess.run(v1.global_variables_initializer())
        for value in (np.inf, 1):
            sess.run(train, {x: value})
        assert sess.run([weight, optimizer.loss_scale]) == [0.5, 2**14]


def test_a_misspelt_keyword_of_a_collective_is_refused():
    assert npu.npu_allreduce(2.0, fusion=2, fusion_id=1, group="hccl_world_group") == 2
    with pytest.raises(TypeError, match="no argument 'reducton'; did you mean 'reduction'"):
        npu.npu_allreduce(2.0, reducton="sum")


def test_what_else_the_converter_for_1_x_writes():
    assert npu.experimental_options["constant_folding"] and npu.backend.floatx() == "float32"
    assert npu.FixedLossScaleManager(loss_scale=8).get_enable_overflow_check()
    assert npu.npu_distributed_optimizer_wrapper(v1.OptimizerOptions) is v1.OptimizerOptions
    with npu.npu_strategy.NPUStrategy().scope():
        assert tf.distribute.get_strategy().num_replicas_in_sync == 1


def test_a_name_that_is_lacking_says_what_to_use():
    with pytest.raises(
        NotImplementedError, match=r"does not supply npu_dynamic_rnn: use tf\.nn\.dynamic_rnn"
    ):
        npu.npu_rnn.npu_dynamic_rnn(None)
    with pytest.raises(NotImplementedError, match="LoggingTensorHook"):
        type("Hook", (npu.NPUOutputTensorHook,), {})
    with pytest.raises(AttributeError, match=r"does not supply .*npu_ops\.drop_out.*did you mean 'dropout'"):
        npu.npu_ops.drop_out(None)
