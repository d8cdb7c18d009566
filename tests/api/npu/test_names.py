"""The adapter's rarer names, which real projects import."""

import numpy as np
import pytest
import tensorflow as tf

from castwise import npu
from castwise.base.tf import gpus, patches
from castwise.npu import modules
from support import run_python, v1

IMPORTS = """
from npu_device import gen_npu_ops
from npu_device.npu_device import gen_npu_ops, global_npu_ctx
from npu_bridge.estimator.npu import npu_plugin
from npu_bridge.estimator.npu.npu_plugin import set_device_sat_mode
from npu_bridge.tbe.npu_cube_ops import deformable_conv2d
from npu_bridge.tbe import npu_vector_ops
from npu_bridge.npu_cpu import npu_cpu_ops, lru_cache
from npu_bridge.npu_cpu.npu_cpu_ops import embeddingrankid
from npu_bridge.estimator.npu.npu_config import NpuExecutePlacement
from npu_bridge import tf_adapter
from npu_device.compat.v1.estimator import npu_ops
from npu_bridge.estimator import npu_aicore_ops
from npu_bridge.estimator.npu.npu_loss_scale_optimizer import FixedLossScaleManager
from npu_bridge.estimator.npu.npu_dynamic_rnn import DynamicAUGRU
import npu_device.npu_device, npu_bridge.tbe.npu_vector_ops, npu_device.compat.v1.estimator.npu_ops
print(NpuExecutePlacement.CUBE.value, global_npu_ctx(), npu_plugin.is_inf_nan_enabled())
"""


@pytest.mark.slow
def test_a_script_imports_them(tmp_path):
    (tmp_path / "script.py").write_text(IMPORTS)
    assert "cube None True" in run_python("-m", "castwise", "run", tmp_path / "script.py").stdout


def test_those_without_a_meaning_here_raise_or_are_named(caplog):
    with pytest.raises(NotImplementedError, match="deformable_conv2d: it is a kernel of the NPU's"):
        modules.module("npu_bridge.tbe.npu_cube_ops").deformable_conv2d()
    with pytest.raises(NotImplementedError, match="npu_get_float_status"):
        npu.npu_device.gen_npu_ops.npu_get_float_status()
    with npu.npu_scope.npu_recompute_scope():
        npu.npu_plugin.set_device_sat_mode(0)
    assert "npu_recompute_scope" in caplog.text and "set_device_sat_mode" in caplog.text


def test_dropout_in_two_steps_has_one_mask_for_a_value_and_its_gradient():
    raw = npu.npu_device.gen_npu_ops
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 201])
        masks = [raw.drop_out_gen_mask(tf.shape(x), 0.75, 1, seed2) for seed2 in (2, 2, 3)]
        y = raw.drop_out_do_mask(x, masks[0], 0.75)
        kept, gradient, masks = session.run([y, tf.gradients(y, x)[0], masks], {x: np.ones((99, 201))})
    assert np.unique(kept) == pytest.approx([0, 4 / 3]) and kept.mean() == pytest.approx(1, abs=0.02)
    assert np.array_equal(kept, gradient) and masks[0].shape == (2496,) and masks[0].dtype == np.uint8
    assert np.array_equal(masks[0], masks[1]) and not np.array_equal(masks[0], masks[2])


def test_a_collective_op_refuses_a_keyword_that_it_does_not_know():
    with pytest.raises(TypeError, match=r"no argument 'op'.*reduction"):
        npu.npu_device.distribute.all_reduce([], op="sum")
    with pytest.raises(TypeError, match="did you mean 'group'"):
        npu.hccl_ops.broadcast([], 0, gruop="a")


def test_with_several_ranks_each_is_a_replica_and_hooks_are_appended_in_place(monkeypatch):
    monkeypatch.setenv("RANK_SIZE", "2")
    monkeypatch.setenv("RANK_ID", "0")
    hooks = []
    assert npu.npu_strategy.NPUStrategy().num_replicas_in_sync == 2
    assert npu.npu_hooks_append(hooks) is hooks and len(hooks) == 1


def test_a_rank_finds_its_one_gpu_at_its_own_index(monkeypatch):
    [(owner, name)] = patches.find(patches.PHYSICAL_DEVICES)
    own = tf.config.experimental.list_physical_devices("CPU")[0]._replace(device_type="GPU")
    monkeypatch.setattr(owner, name, lambda *_: [own])
    monkeypatch.setattr(patches, "_installed", set())
    gpus.answer_to(2)
    found = tf.config.experimental.list_physical_devices("GPU")
    assert found[2] is found[0] is own and list(found) == [own]
    with pytest.raises(IndexError):
        found[1]
