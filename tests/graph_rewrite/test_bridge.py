"""The optimizer as TensorFlow calls it, from a hand-written config entry."""

import os
import signal
import time

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite import history
from support import graphs, probes, run_script, v1

ALMOST_ONE = np.float32(1 + 2**-12)


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def config_with(name="CastwiseOptimizer", **parameters):
    config = v1.ConfigProto()
    entry = config.graph_options.rewrite_options.custom_optimizers.add(name=name)
    for key, value in parameters.items():
        setattr(entry.parameter_map[key], {bytes: "s", bool: "b", int: "i"}[type(value)], value)
    return config


def product(config):
    x = v1.placeholder(tf.float32, [2, 2])
    y = tf.matmul(x, tf.Variable(np.eye(2, dtype="f"))) * 2
    return graphs.run(y, {x: np.full((2, 2), ALMOST_ONE)}, config).values[0, 0] / 2


@pytest.mark.parametrize("name", ["CastwiseOptimizer", "NpuOptimizer"])
def test_the_workflow_of_a_session_script(name, caplog):
    random = np.random.RandomState(0)
    data = random.randn(64, 16).astype("f")
    x = v1.placeholder(tf.float32, [None, 16])
    loss = tf.reduce_mean(
        tf.square(tf.matmul(x, tf.Variable(tf.zeros([16, 4]))) - data @ random.randn(16, 4))
    )
    init = v1.global_variables_initializer()
    manager = castwise.ExponentialUpdateLossScaleManager(
        init_loss_scale=2**32, incr_every_n_steps=1000, decr_every_n_nan_or_inf=2, decr_ratio=0.5
    )
    optimizer = castwise.LossScaleOptimizer(v1.train.GradientDescentOptimizer(0.5), manager)
    train_op = optimizer.minimize(loss)
    with v1.Session(config=config_with(name, precision_mode=b"allow_mix_precision")) as session:
        session.run(init)
        losses = [session.run([loss, train_op], {x: data})[0] for _ in range(150)]
        # Only gradients that really are float16 overflow at this scale.
        assert 20 < session.run(optimizer.skipped_steps) < 40
    assert losses[-1] < 1e-3 * losses[0]
    assert caplog.text.count("2 of 2 matrix ops") == 1


@pytest.mark.parametrize(
    "parameters, expected",
    [
        ({"precision_mode": b"allow_mix_precision_bf16"}, 1),
        ({"precision_mode_v2": b"mixed_float16"}, 1),
        ({"precision_mode_v2": b"mixed_bfloat16"}, 1),
        ({"precision_mode_v2": b"fp16"}, 1),
        ({"precision_mode_v2": b"origin"}, ALMOST_ONE),
        ({}, ALMOST_ONE),
    ],
)
def test_modes_by_either_key(parameters, expected, caplog):
    assert product(config_with(**parameters)) == expected
    assert (
        expected == 1
        or "nothing lowered: precision_mode" in caplog.text
        or "no precision_mode" in caplog.text
    )


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"precision_mode": b"allow_mixed_precision"}, "Valid modes: auto, allow_mix_precision, "),
        ({"precision_mode_v2": b"auto"}, "Valid modes: mixed_float16"),
        ({"precision_mode": True}, "must be a string"),
        ({"precision_mode": b"auto", "precision_mode_v2": b"fp16"}, "conflict"),
        ({"target": b"tpu"}, "unknown target"),
    ],
)
def test_a_mistake_raises_in_the_users_program(parameters, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        product(config_with(**parameters))


def test_other_keys_get_one_notice_and_near_misses_their_spelling(caplog):
    config = config_with(
        precision_mode=b"force_fp16", use_off_line=True, hcom_parallel=1, precison_mode=b"auto"
    )
    assert product(config) == 1
    assert caplog.text.count("other hardware: hcom_parallel, use_off_line") == 1
    assert caplog.text.count("'precison_mode'; did you mean 'precision_mode'?") == 1


def test_session_config_copies_its_base_and_replaces_an_earlier_entry():
    base = config_with("NpuOptimizer", precision_mode=b"force_fp32")
    base.allow_soft_placement = True
    config = castwise.session_config("allow_mix_precision", base=base)
    assert config.allow_soft_placement and product(config) == 1
    assert product(base) == ALMOST_ONE


@pytest.mark.parametrize("grappler_is_off", [False, True])
def test_a_graph_that_grappler_skips_is_rewritten_all_the_same(grappler_is_off):
    config = config_with(precision_mode=b"allow_mix_precision")
    config.graph_options.rewrite_options.disable_meta_optimizer = grappler_is_off
    x = v1.placeholder(tf.float32, [1, 1])
    with v1.Session(config=config) as session:
        assert session.run(tf.matmul(x, x), {x: [[ALMOST_ONE]]}) == 1
    with v1.Session(config=config_with(precision_mode=b"nonsense")) as session:  # noqa: SIM117
        with pytest.raises(tf.errors.InvalidArgumentError, match="Valid modes"):
            session.run(-x, {x: [[1]]})


def test_session_config_rejects_mistakes_at_once():
    with pytest.raises(ValueError, match="Valid modes"):
        castwise.session_config("float16")
    with pytest.raises(TypeError, match="did you mean 'policy'"):
        castwise.session_config(polcy={})
    with pytest.raises(TypeError, match="must be a string"):
        castwise.session_config(16)


@pytest.mark.slow
def test_threads_a_fork_and_a_clean_exit():
    done = run_script(
        """
        import os, threading
        import tensorflow.compat.v1 as tf
        import castwise

        results = []

        def work(rounds):
            for _ in range(rounds):
                config = castwise.session_config("force_fp16")
                with tf.Graph().as_default(), tf.Session(config=config) as session:
                    x = tf.placeholder(tf.float32, [1, 1])
                    results.append(session.run(tf.matmul(x, x), {x: [[1.0001]]}).item())

        threads = [threading.Thread(target=work, args=(5,)) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert results == [1.0] * 20
        child = os.fork()
        if not child:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        print("done")
        """
    )
    assert done.stdout == "done\n"
    assert "castwise: session graph: lowered" in done.stderr


@pytest.mark.slow
def test_without_a_compiler_nothing_runs_in_float32_silently(tmp_path):
    done = run_script(
        """
        import tensorflow as tf
        import castwise
        tf.compat.v1.enable_eager_execution()
        product = castwise.function(tf.matmul, "force_fp16")
        print(product(tf.constant([[1.0001]]), tf.ones([1, 1])).numpy().item())
        castwise.session_config("allow_mix_precision")
        """,
        env={"CXX": str(tmp_path / "none"), "CASTWISE_CACHE_DIR": str(tmp_path / "cache")},
        check=False,
    )
    assert done.stdout == "1.0\n"
    assert "RUNS IN FLOAT32" in done.stderr
    assert done.returncode and "BuildError" in done.stderr


def test_ctrl_c_during_the_pass_reaches_the_program_and_spoils_nothing(monkeypatch):
    announce = history.announce

    def interrupting(*plans):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        announce(*plans)

    monkeypatch.setattr(history, "announce", interrupting)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with tf.Graph().as_default(), v1.Session(config=castwise.session_config(probes.MODE)) as session:
        x = v1.placeholder(tf.float32, [None, 1])
        y = tf.matmul(x, tf.ones([1, 1]))
        with pytest.raises(KeyboardInterrupt):
            session.run(y, {x: probes.X})
        monkeypatch.undo()
        signal.signal(signal.SIGINT, before)
        assert probes.precision_of(session.run(y, {x: probes.X})) == "lowered"
