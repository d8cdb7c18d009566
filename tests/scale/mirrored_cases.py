"""Tests on two logical CPUs. test_processes.py runs them in a process that has those."""

import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import ExponentialUpdateLossScaleManager as Exponential
from castwise.scale import FusedAdam, FusedSGD, LossScaleOptimizer
from support import needs_tf2, v1

GOOD, BAD = [[1.0, 2.0], [3.0, -1.0]], [[1.0, 2.0], [3.0, np.inf]]


def mirrored():
    return tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], tf.distribute.ReductionToOneDevice())


def run(strategy, function):
    return (getattr(strategy, "run", None) or strategy.experimental_run_v2)(function)


def share(x):
    return tf.gather(x, tf.distribute.get_replica_context().replica_id_in_sync_group)


def copies(strategy, variable):
    return [copy.numpy().tolist() for copy in strategy.experimental_local_results(variable)]


def stepper(strategy, optimizer, w, nested=False):
    def step(x):
        def replica():
            with tf.GradientTape() as tape:
                parts = tf.gather(tf.cast(w, tf.float32), [0, 1]) if w.dtype == tf.float16 else w
                loss = optimizer.scale_loss(tf.reduce_sum(parts * share(x)))
            optimizer.apply_gradients(zip(tape.gradient(loss, [w]), [w]))

        run(strategy, (lambda: tf.function(replica)()) if nested else replica)

    return step


@pytest.mark.parametrize("case", ["eager", "function", "fused", "accumulating with masters", "v1"])
def test_when_only_replica_1_overflows_all_skip_and_keep_one_scale(family, case, caplog):
    strategy, steps = mirrored(), 2 if case.startswith("accumulating") else 1
    with strategy.scope():
        w = tf.Variable(tf.ones([2], tf.float16 if steps == 2 else tf.float32), name="w")
        inner = {
            "fused": lambda: FusedSGD(0.5, momentum=0.5, keras=family.keras),
            "v1": lambda: v1.train.MomentumOptimizer(0.5, 0.5),
        }.get(case, lambda: family.optimizers.SGD(0.5, momentum=0.5))()
        optimizer = family.wrap(inner, scale=4, accumulation_steps=steps)
    step = stepper(strategy, optimizer, w)
    step = step if case == "eager" else tf.function(step)
    for x in [GOOD, *[BAD] * 3, GOOD]:
        for _ in range(steps):
            step(tf.constant(x))
    assert copies(strategy, w) == [[-4, -0.25]] * 2
    (scale,) = [
        v for v in optimizer.loss_scale_manager.bind(False).variables.values() if v.dtype == tf.float32
    ]
    assert copies(strategy, scale) == [1, 1] and int(optimizer.skipped_steps) == 3
    assert "gradient is that of w." in caplog.text


@needs_tf2
def test_a_strategy_that_reduces_inside_its_replicas(family):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    # It is what MirroredStrategy becomes on GPUs with NCCL.
    strategy.extended._use_merge_call = lambda: False
    strategy.extended._collective_ops_in_use = True
    with strategy.scope():
        w = tf.Variable([1.0, 1.0])
        inner = FusedSGD if family.modern else lambda *args, keras: family.optimizers.SGD(*args)
        optimizer = family.wrap(inner(0.5, 0.5, keras=family.keras))
        if family.modern:
            optimizer.build([w])
    # Keras 3's own variables pause the replicas, so it cannot update from a function inside one.
    step = tf.function(stepper(strategy, optimizer, w, nested=family.name != "keras3"))
    for x in (GOOD, BAD, GOOD):
        step(tf.constant(x))
    assert copies(strategy, w) == [[-4, -0.25]] * 2 and optimizer.loss_scale == 512


@needs_tf2
@pytest.mark.every_family
def test_fit_matches_one_device(family):
    x, y = family.batch(1, size=32)
    y[15] = np.nan

    def fitted():
        inner = (
            FusedAdam(0.1, weight_decay=0.1, keras=family.keras)
            if family.modern
            else family.optimizers.Adam()
        )
        model = family.model(family.wrap(inner))
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        assert (int(model.optimizer.skipped_steps), int(model.optimizer.iterations.numpy())) == (1, 3)
        return model.get_weights()

    with mirrored().scope():
        actual = fitted()
    for ours, theirs in zip(actual, fitted()):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_scale_made_outside_the_strategy_is_an_error(family):
    strategy, manager = mirrored(), Exponential(8, 10)
    manager.get_loss_scale()
    with strategy.scope():
        w, optimizer = tf.Variable([1.0, 1.0]), LossScaleOptimizer(family.optimizers.SGD(), manager)
    with pytest.raises(ValueError, match=r"strategy\.scope"):
        stepper(strategy, optimizer, w)(tf.constant(GOOD))


def test_a_session():
    with tf.Graph().as_default():
        strategy, x = mirrored(), v1.placeholder(tf.float32, [2, 2])
        with strategy.scope():
            w, step = tf.Variable([1.0, 1.0]), v1.train.get_or_create_global_step()
            optimizer = LossScaleOptimizer(v1.train.MomentumOptimizer(0.5, 0.5))
            train = strategy.group(
                run(strategy, lambda: optimizer.minimize(tf.reduce_sum(w * share(x)), step))
            )
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as sess:
            sess.run(v1.global_variables_initializer())
            for feed in (GOOD, BAD, GOOD):
                sess.run(train, {x: feed})
            np.testing.assert_array_equal(sess.run(strategy.experimental_local_results(w)), [[-4, -0.25]] * 2)
            assert sess.run([optimizer.loss_scale, step]) == [2**14, 2]
