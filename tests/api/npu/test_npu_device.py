import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.npu import device
from castwise.npu import npu_device as npu
from support import needs_tf2

pytestmark = needs_tf2

# Only float32 can tell it from 1.
ALMOST_ONE = np.float32(1 + 2**-12)


@pytest.fixture(autouse=True)
def _closed_afterwards():
    yield
    castwise.disable()
    device._opened.clear()
    device.global_options.cache_clear()


def products():
    @tf.function
    def both(x, one):
        with npu.keep_dtype_scope():
            kept = tf.matmul(x, one)
        return tf.matmul(one, x), kept

    return [float(each[0, 0]) for each in both(tf.fill([1, 1], ALMOST_ONE), tf.ones([1, 1]))]


def test_the_default_device_lowers_functions(caplog):
    npu.global_options().precision_mode = "allow_mix_precision"
    npu.global_options().dump_config.enable_dump = False
    npu.open().as_default()
    assert products() == [1, ALMOST_ONE]
    assert "other hardware: dump_config.enable_dump" in caplog.text
    npu.global_options().precision_mode = "force_fp32"
    assert "has no effect after npu_device.open()" in caplog.text


def test_no_mode_keeps_float32_and_says_so(caplog):
    npu.open().as_default()
    assert products() == [ALMOST_ONE, ALMOST_ONE]
    assert "precision_mode is not set" in caplog.text


def test_a_mixlist_applies(tmp_path):
    path = tmp_path / "ops_info.json"
    npu.global_options().precision_mode = "allow_mix_precision"
    npu.global_options().modify_mixlist = str(path)
    with pytest.raises(FileNotFoundError, match="ops_info"):
        npu.open()
    path.write_text('{"black-list": {"to-add": ["MatMulV2"]}}')
    npu.open().as_default()
    assert products() == [ALMOST_ONE, ALMOST_ONE]


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["function", "eager"])
def test_a_skipped_step_halves_the_scale_and_counts_as_an_iteration(wrap):
    weight = tf.Variable(1.0)
    optimizer = npu.train.optimizer.NpuLossScaleOptimizer(
        tf.keras.optimizers.SGD(0.5), dynamic_growth_steps=2
    )
    assert (optimizer.dynamic, optimizer.initial_scale, optimizer.dynamic_growth_steps) == (True, 2**15, 2)

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = optimizer.get_scaled_loss(weight * x)
        grads = optimizer.get_unscaled_gradients(npu.distribute.all_reduce(tape.gradient(loss, [weight])))
        optimizer.apply_gradients(zip(grads, [weight]))

    states = []
    for x in (np.inf, 1.0, 1.0):
        step(tf.constant(x))
        states.append([each.numpy() for each in (weight, optimizer.loss_scale, optimizer.iterations)])
    assert states == [[1, 2**14, 1], [0.5, 2**14, 2], [0, 2**15, 3]]


def test_a_fixed_scale_needs_its_value():
    wrapper = npu.train.optimizer.NpuLossScaleOptimizer
    assert wrapper(tf.keras.optimizers.SGD(), dynamic=False, initial_scale=64).loss_scale.numpy() == 64
    with pytest.raises(ValueError, match="give `initial_scale`"):
        wrapper(tf.keras.optimizers.SGD(), dynamic=False)
