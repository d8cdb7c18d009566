"""The wrappers must pick stock ops wherever a custom op cannot go, and only there."""

import numpy as np
import pytest
import tensorflow as tf

from castwise.base.tf import tracing
from castwise.ops import all_finite, loader, selfcheck, stock_ops, unscale_and_check, updates
from support import needs_tf2, v1


class Trainer(tf.Module):
    def __init__(self):
        self.weight, self.m, self.v = (tf.Variable(value) for value in (1.0, 0.0, 0.0))

    def train(self, grad):
        (grad,), finite = unscale_and_check([grad], 2.0)
        finite &= all_finite([grad]) & updates.scaled_finite([grad], 1.0)
        state = [self.weight], [self.m], [self.v]
        updates.adam(*state, [grad], lr=0.5, beta_1=0.5, beta_2=0.5, epsilon=0, step=1, finite=finite)
        updates.sgd([self.weight], None, [grad], lr=0.125, finite=finite)
        return self.weight.read_value()


def assert_trains(step):
    assert step(tf.constant(np.inf)) == 1
    assert step(tf.constant(4.0)).numpy() == pytest.approx(0.25)


def is_fused(graph):
    return any(op.type.startswith("Castwise") for op in graph.get_operations())


def refuse(reason):
    def load():
        raise loader.BuildError(reason)

    return load


@pytest.mark.slow
@needs_tf2
def test_a_plain_function_is_fused():
    step = tf.function(Trainer().train)
    assert_trains(step)
    assert is_fused(step.get_concrete_function(tf.constant(1.0)).graph)


def in_cond(train):
    return lambda grad: tf.cond(grad != 0, lambda: train(grad), lambda: grad)


def in_loop(train):
    return lambda grad: tf.while_loop(lambda i, x: i < 1, lambda i, x: (i + 1, train(x)), (0, grad))[1]


@needs_tf2
@pytest.mark.parametrize("nest", [lambda train: train, tf.function, in_cond, in_loop])
def test_under_xla(nest):
    assert_trains(tf.function(nest(Trainer().train), jit_compile=True, autograph=False))


@needs_tf2
def test_xla_sees_the_overflow_of_a_float16_result():
    check = tf.function(lambda x: unscale_and_check([x], 0.5)[1], jit_compile=True)
    assert [check(tf.constant(x, tf.half)).numpy() for x in (30000, 60000)] == [True, False]


@needs_tf2
def test_in_the_gradient_of_an_xla_function():
    @tf.custom_gradient
    def unscaling(x):
        return x * 1, lambda grad: unscale_and_check([grad], 4.0)[0][0]

    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.function(unscaling, jit_compile=True)(x)
    assert tape.gradient(y, x) == 0.25


@needs_tf2
@pytest.mark.parametrize("signature", [None, [tf.TensorSpec([])]])
def test_a_function_that_ran_fused_is_exported_with_stock_ops(tmp_path, signature):
    trainer = Trainer()
    trainer.step = tf.function(in_cond(tf.function(trainer.train)), input_signature=signature)
    trainer.step(tf.constant(np.nan))
    tf.saved_model.save(trainer, str(tmp_path))
    assert b"Castwise" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    assert_trains(loaded.step)


@needs_tf2
@pytest.mark.parametrize("nest", [lambda train: train, tf.function, in_cond])
def test_a_fused_concrete_function_is_exported_with_stock_ops(tmp_path, nest):
    trainer = Trainer()
    concrete = tf.function(nest(trainer.train)).get_concrete_function(tf.TensorSpec([], name="grad"))
    assert b"Castwise" in tracing.graph_def_of(concrete.graph).SerializeToString()
    assert b"Castwise" not in concrete.graph.as_graph_def().SerializeToString()
    tf.saved_model.save(trainer, str(tmp_path), signatures=concrete)
    assert b"Castwise" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    assert_trains(lambda grad: loaded.signatures["serving_default"](grad)["output_0"])


def test_under_graph_mode_xla(session):
    x = v1.placeholder(tf.float32, [])
    (finite,) = v1.xla.experimental.compile(lambda x: all_finite([x]), [x])
    assert not is_fused(session.graph)
    assert [session.run(finite, {x: value}) for value in (1, np.nan)] == [True, False]


def test_without_a_compiler_there_is_one_notice(session, monkeypatch, caplog):
    monkeypatch.setattr(loader, "kernels", refuse("install a compiler"))
    flags = [all_finite([tf.constant(value)]) for value in (1.0, np.nan)]
    assert session.run(flags) == [True, False]
    assert caplog.text.count("install a compiler") == 1


@pytest.mark.parametrize("has_kernels", [False, True])
@pytest.mark.parametrize("device", ["", "/gpu:0", "/cpu:0", "/device:TPU:0", "/job:ps/cpu:0"])
def test_a_device_without_kernels_gets_stock_ops(monkeypatch, caplog, device, has_kernels):
    monkeypatch.setattr(loader, "gpus", lambda: ["a GPU"])
    monkeypatch.setattr(selfcheck, "prove_gpu_kernels", lambda: None)
    monkeypatch.setattr(loader, "gpu_kernels", loader.kernels if has_kernels else refuse("no nvcc"))
    with tf.Graph().as_default() as graph, tf.device(device):
        for _ in range(2):
            all_finite([v1.placeholder(tf.float32)])
    on_gpu = device in ("", "/gpu:0")
    assert is_fused(graph) == (device == "/cpu:0" or (on_gpu and has_kernels))
    assert caplog.text.count("no nvcc") == (on_gpu and not has_kernels)


def test_the_stock_scope_ends_even_on_an_error(session):
    with pytest.raises(TypeError), stock_ops():
        all_finite([1])
    all_finite([1.0])
    assert is_fused(session.graph)
