"""One short proof for each way in. `make versions` runs these on every release, for the table in the docs."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise import cli
from support import TF1, needs_tf2, run_python, v1

MODE = "allow_mix_precision"
# float16 rounds this to one.
X = np.full((1, 1), 1 + 2**-12, np.float32)
# float16 holds this gradient only if it is scaled.
TINY = 2.0**-30
pytestmark = pytest.mark.usefixtures("clean_process")


def value(build):
    if not TF1:
        return np.asarray(build()).item()
    with tf.Graph().as_default(), v1.Session() as session:
        return session.run(build()).item()


def square(x):
    return tf.matmul(x, x)


def test_session():
    with tf.Graph().as_default(), v1.Session(config=castwise.session_config(MODE)) as session:
        x, weight = v1.placeholder(tf.float32, [1, 1]), v1.Variable([[1.0]])
        optimizer = castwise.LossScaleOptimizer(v1.train.GradientDescentOptimizer(0.5 / TINY))
        step = optimizer.minimize(tf.reduce_sum(tf.matmul(x, weight)) * TINY)
        session.run(v1.global_variables_initializer())
        session.run(step, {x: X})
        assert session.run(weight) == 0.5


def test_function():
    inner = tf.function(square)

    def kept(x):
        with castwise.keep_dtype_scope():
            return inner(x)

    def gradient():
        x = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = castwise.function(lambda x: tf.cond(x[0, 0] > 0, lambda: inner(x), lambda: x), MODE)(x)
        return tape.gradient(y, x)

    assert value(lambda: castwise.function(lambda x: inner(x), MODE)(tf.constant(X))) == 1
    assert value(lambda: castwise.function(kept, MODE)(tf.constant(X))) > 1
    assert value(gradient) == 2


def compiles_in_float16(function):
    """The XLA of some releases drops a rounding between two casts, so the numbers would not tell."""
    x = tf.constant(X)
    return np.allclose(function(x), 1, atol=0.001) and "f16[" in function.experimental_get_compiler_ir(x)(
        "hlo"
    )


@needs_tf2
def test_function_with_xla():
    assert compiles_in_float16(castwise.function(square, MODE, jit_compile=True))
    assert np.allclose(castwise.function(square, MODE, xla=True)(X), 1, atol=0.001)


def keras_step(prepare, optimizer):
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = prepare(tf.keras.Sequential([tf.keras.Input((1,)), layer]))
    model.compile(optimizer, lambda _, y: y * TINY)
    model.fit(X, X, verbose=0)
    return model.get_weights()[0].item()


def test_enable():
    castwise.enable(MODE)
    optimizer = castwise.LossScaleOptimizer(castwise.FusedSGD(0.5 / TINY))
    assert keras_step(lambda model: model, optimizer) == 0.5
    if not TF1:
        assert tf.function(square)(X) == 1 and compiles_in_float16(tf.function(square, jit_compile=True))


def test_initialize():
    optimizer = tf.keras.optimizers.SGD(0.5 / TINY)
    assert keras_step(lambda model: castwise.initialize(model, precision_mode=MODE), optimizer) == 0.5


def test_tune():
    result = castwise.tune(square, X * 1000, precision_mode=MODE, budget=0.1, quiet=True)
    assert result.ok and result.plan["MatMul"].dtype == "float32"
    assert 0 < castwise.compare(square, X, MODE, quiet=True).output_error < 0.001


def test_convert(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, [1, 1]), v1.Variable(np.tile(X, (1, 5000)))
        session.run(weight.initializer)
        v1.saved_model.simple_save(session, str(tmp_path / "in"), {"x": x}, {"y": tf.matmul(x, weight)})
    assert cli.main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--precision-mode", MODE]) == 0
    with tf.Graph().as_default(), v1.Session() as session:
        ends = v1.saved_model.loader.load(session, ["serve"], str(tmp_path / "out")).signature_def
        [given], [result] = ends["serving_default"].inputs.values(), ends["serving_default"].outputs.values()
        assert (session.run(result.name, {given.name: X}) == 1).all()


def test_run(tmp_path):
    (tmp_path / "script.py").write_text(
        "from npu_bridge.npu_init import *\n"
        "x = tf.placeholder(tf.float32, [1, 1])\n"
        "print(tf.Session(config=npu_config_proto()).run(x @ x, {x: [[1 + 2**-12]]}).item())\n"
    )
    done = run_python("-m", "castwise", "run", "--precision-mode", MODE, tmp_path / "script.py")
    assert done.stdout.split() == ["1.0"]


def test_doctor():
    assert cli.main(["doctor"]) == 0
