"""XLA's auto-clustering. The config decides for a described GPU, and the clusters run on the CPU."""

import os

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import graphs, needs_cpu_clusters, needs_tf2, run_python, run_script, v1

GPU = {"target": "gpu-8.0"}
ON, OFF = v1.OptimizerOptions.ON_1, v1.OptimizerOptions.OFF
BF16 = "allow_mix_precision_bf16"
DATA = np.random.RandomState(0).randn(64, 32).astype("f")


@pytest.fixture(autouse=True)
def _clean_up(monkeypatch):
    monkeypatch.delenv("TF_XLA_FLAGS", raising=False)
    yield
    castwise.disable()


def level(config):
    return config.graph_options.optimizer_options.global_jit_level


def config_at(given):
    config = v1.ConfigProto()
    config.graph_options.optimizer_options.global_jit_level = given
    return config


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (GPU, ON),
        ({**GPU, "xla": False}, 0),
        ({**GPU, "precision_mode": BF16}, 0),
        ({**GPU, "precision_mode": BF16, "xla": "on"}, ON),
        ({**GPU, "base": config_at(OFF)}, OFF),
        ({**GPU, "base": config_at(2)}, 2),
        ({"target": "gpu-6.1"}, 0),
        ({"target": "cpu-bf16"}, 0),
    ],
)
def test_when_it_is_on(options, expected):
    assert level(castwise.session_config(**options)) == expected


def test_a_users_flag_wins_and_a_conflict_is_named(monkeypatch, caplog):
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_min_cluster_size=2 --tf_xla_auto_jit=-1")
    assert level(castwise.session_config(**GPU)) == 0 and not caplog.text
    castwise.session_config(**GPU, xla=True)
    assert "xla=True has no effect" in caplog.text


def test_a_new_entry_takes_back_what_the_old_one_set():
    assert level(castwise.session_config(BF16, castwise.session_config(**GPU), **GPU)) == 0
    with pytest.raises(ValueError, match="xla must be True or False"):
        castwise.session_config(xla="yes please")


@needs_tf2
def test_disable_restores_it():
    castwise.enable(**GPU)
    assert tf.config.optimizer.get_jit()
    castwise.disable()
    assert not tf.config.optimizer.get_jit()


def test_no_setting_changes_the_environment():
    """cuDNN's persistent batch norm, for one, can overflow."""
    before = dict(os.environ)
    for mode in ("auto", "allow_mix_precision"):
        castwise.session_config(mode, **GPU, xla=False)
    assert os.environ == before


def clusters(nodes):
    return sum(node.op == "_XlaRun" for node in nodes)


def network(x, depth):
    for index in range(depth):
        weights = np.random.RandomState(index).randn(32, 32).astype("f") / 6
        x = tf.tanh(x @ v1.Variable(weights, use_resource=True))
    return tf.reduce_mean(tf.square(x))


@pytest.mark.slow
@needs_cpu_clusters
@pytest.mark.parametrize("make", [v1.train.AdamOptimizer, lambda: v1.train.MomentumOptimizer(0.1, 0.9)])
def test_a_session_trains_in_few_clusters_and_skips_a_bad_step(make, caplog):
    def train(depth, config):
        with tf.Graph().as_default():
            x = v1.placeholder(tf.float32, [None, 32])
            optimizer, metadata = castwise.LossScaleOptimizer(make()), v1.RunMetadata()
            loss = network(x, depth)
            step, traced = optimizer.minimize(loss), v1.RunOptions(output_partition_graphs=True)
            with v1.Session(config=config) as session:
                session.run(v1.global_variables_initializer())
                batches = (DATA, DATA * np.nan, DATA, DATA)
                losses = [session.run([loss, step], {x: each}, traced, metadata)[0] for each in batches]
                assert session.run(optimizer.skipped_steps) == 1
        return losses, clusters(metadata.partition_graphs[0].node)

    config = castwise.session_config("allow_mix_precision", xla=True)
    (losses, few), (_, many), (wanted, none) = train(3, config), train(24, config), train(3, v1.ConfigProto())
    np.testing.assert_allclose(losses, wanted, rtol=0.01)
    assert none == 0 and 0 < few <= many <= 9
    assert "XLA compiles it, so its first step will be slow" in caplog.text


@needs_cpu_clusters
def test_the_plan_follows_the_config_that_the_session_got():
    config = castwise.session_config(BF16, xla=True)
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, DATA.shape)
        loss = network(x, 3)
        assert clusters(graphs.run(loss, {x: DATA}, config).nodes) and castwise.plans()[-1].xla
        config.graph_options.ClearField("optimizer_options")
        assert not clusters(graphs.run(loss, {x: DATA}, config).nodes) and not castwise.plans()[-1].xla


@pytest.mark.slow
@needs_cpu_clusters
def test_seeded_random_ops_keep_their_numbers():
    with tf.Graph().as_default():
        x, seed = v1.placeholder(tf.float32, DATA.shape), v1.placeholder(tf.int32, [2])
        generator = tf.random.Generator.from_seed(3)
        draws = [
            tf.random.uniform(DATA.shape, seed=1),
            generator.normal(DATA.shape),
            tf.random.stateless_uniform(DATA.shape, seed + 1),
            tf.random.stateless_truncated_normal(DATA.shape, seed + 2),
            tf.cast(tf.random.stateless_categorical(x, 32, seed + 3), tf.float32),
        ]
        results = [tf.tanh(tf.abs(each * 0.125 + x) + 1) for each in draws]

        def run(config):
            return graphs.run(results, {x: DATA, seed: [4, 5]}, config, steps=2)

        plain, ours = run(None), run(castwise.session_config(BF16, xla=True))
        unguarded = run(castwise.session_config(BF16, xla=True, skip_stages=["clusters"]))
    assert clusters(ours.nodes)
    np.testing.assert_allclose(ours.values, plain.values, atol=1e-5)
    assert not np.allclose(unguarded.values, plain.values, atol=1e-3)


@pytest.mark.slow
@needs_cpu_clusters
def test_changing_shapes_end_the_compiling():
    script = """
        import numpy as np, tensorflow as tf, castwise
        castwise.enable("allow_mix_precision_bf16", xla=True)
        step = tf.function(lambda x: tf.tanh(tf.exp(x @ tf.ones([8, 8])) + 1), [tf.TensorSpec([None, 8])])
        for size in np.repeat(np.arange(1, 150), 3):
            assert np.allclose(step(tf.zeros([size, 8])), np.tanh(2))
    """
    modules = "device_compilation_profiler=1,xla_compilation_cache=1"
    log = run_script(script, env={"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": modules}).stderr
    assert 1 < log.lower().count("] compiled cluster_") <= 12


@pytest.mark.slow
def test_the_flag_that_clusters_on_a_cpu_runs_a_gpus_plan():
    script = """
        import numpy as np, tensorflow.compat.v1 as tf, castwise
        with tf.Graph().as_default(), tf.Session(config=castwise.session_config(target="gpu-7.0")) as session:
            x, metadata = tf.placeholder(tf.float32, [4, 4]), tf.RunMetadata()
            weights = tf.Variable(tf.eye(4))
            session.run(weights.initializer)
            traced = tf.RunOptions(output_partition_graphs=True)
            y = session.run(tf.exp(tf.nn.relu(x @ weights) @ weights + 1), {x: np.eye(4)}, traced, metadata)
        assert np.allclose(y, np.exp(np.eye(4) + 1)) and castwise.plans()[-1].flops_lowered == 0.5
        assert "_XlaRun" in {node.op for node in metadata.partition_graphs[0].node}
    """
    assert "XLA compiles it" in run_script(script, env={"TF_XLA_FLAGS": "--tf_xla_cpu_global_jit"}).stderr


@pytest.mark.slow
@needs_cpu_clusters
@pytest.mark.parametrize("way", ["enable", "initialize"])
def test_keras_fits_in_clusters_with_the_same_dropout(way):
    def fit(depth, lowered):
        tf.keras.utils.set_random_seed(0)
        layers = tf.keras.layers
        hidden = [layers.Dense(32, "tanh") for _ in range(depth)]
        model = tf.keras.Sequential([tf.keras.Input((32,)), *hidden, layers.Dropout(0.5), layers.Dense(32)])
        if lowered and way == "enable":
            castwise.enable("allow_mix_precision", xla=True)
        elif lowered:
            castwise.initialize(model, precision_mode="allow_mix_precision", xla=True)
        model.compile(castwise.LossScaleOptimizer(castwise.FusedAdam()), "mse", jit_compile=False)
        losses = []
        nodes = graphs.ran_in(
            lambda: losses.extend(model.fit(DATA, DATA, 64, 3, 0, shuffle=False).history["loss"])
        )
        castwise.disable()
        return losses, clusters(nodes)

    (losses, few), (_, many), (wanted, none) = fit(2, True), fit(10, True), fit(2, False)
    np.testing.assert_allclose(losses, wanted, rtol=1e-3)
    assert none == 0 and 0 < few == many <= 8


@pytest.mark.slow
@needs_tf2
@pytest.mark.parametrize(
    ("flags", "expected"), [([], ON), (["--xla", "off"], 0), (["--precision-mode", BF16], 0)]
)
def test_castwise_run_reaches_a_sessions_own_config(tmp_path, flags, expected):
    script = tmp_path / "script.py"
    script.write_text(
        "import tensorflow.compat.v1 as tf\n"
        "print(tf.Session(config=tf.ConfigProto())._config.graph_options.optimizer_options.global_jit_level)"
    )
    assert (
        run_python("-m", "castwise", "run", "--target", "gpu-8.0", *flags, script).stdout == f"{expected}\n"
    )
