import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import ExponentialUpdateLossScaleManager as Exponential
from castwise.scale import FixedLossScaleManager
from support import needs_tf1, v1


def scales(make_manager, flags):
    with tf.Graph().as_default(), v1.Session() as sess:
        manager = make_manager()
        finite = v1.placeholder(tf.bool, [])
        update, scale = manager.update_loss_scale(finite), manager.get_loss_scale()
        sess.run(v1.global_variables_initializer())
        seen = []
        for flag in flags:
            sess.run(update, {finite: flag})
            seen.append(sess.run(scale))
        return seen


def test_finite_steps_keep_the_count_of_overflows_and_a_change_restarts_both_counts():
    flags = [1, 0, 1, 0, 1, 1, 1, 0, 1, 1, 1, 0]
    assert scales(lambda: Exponential(64, 3, decr_ratio=0.5), flags) == (
        [64, 64, 64, 32, 32, 32, 64, 64, 64, 64, 128, 128]
    )


@needs_tf1
@pytest.mark.parametrize("arguments", [(2**10, 3), (2**126, 1, 5, 3.0, 0.3), (3, 4, 1, 1.5, 0.5)])
def test_the_rule_is_that_of_tf_contrib(arguments):
    from tensorflow.contrib.mixed_precision import ExponentialUpdateLossScaleManager as Oracle

    flags = np.random.RandomState(0).rand(400) < 0.7
    assert scales(lambda: Exponential(*arguments), flags) == scales(lambda: Oracle(*arguments), flags)


def test_the_scale_stays_within_its_bounds():
    def manager():
        return Exponential(2, 1, 1, 4, 0.25, min_loss_scale=0.25, max_loss_scale=10)

    assert scales(manager, [0, 0, 0, 1, 1, 1, 1]) == [0.5, 0.25, 0.25, 1, 4, 10, 10]


def test_the_scale_never_overflows_float32():
    assert scales(lambda: Exponential(2**126, 1), [1, 1, 1]) == [2.0**127] * 3


def test_a_fixed_scale_ignores_overflows():
    assert scales(lambda: FixedLossScaleManager(128), [0, 0, 1]) == [128] * 3


@pytest.mark.parametrize(
    "name, value",
    [
        *[("init_loss_scale", value) for value in (0, -1, np.nan, np.inf, 1e39, 0.5)],
        *[("incr_every_n_steps", value) for value in (0, 2.5)],
        ("decr_every_n_nan_or_inf", 0),
        ("incr_ratio", 0.5),
        *[("decr_ratio", value) for value in (0, 2)],
        ("min_loss_scale", 0),
        ("max_loss_scale", 0.5),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        Exponential(**{"init_loss_scale": 8, "incr_every_n_steps": 10, name: value})


@pytest.mark.parametrize("value, error", [(0.5, ValueError), (np.nan, ValueError), ("dynamic", TypeError)])
def test_a_bad_fixed_scale_is_named(value, error):
    with pytest.raises(error, match="loss_scale"):
        FixedLossScaleManager(value)
