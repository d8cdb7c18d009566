"""With no C++ compiler, or with Grappler off, what can work does, and the rest says so."""

import pytest
import tensorflow as tf

import castwise
from support import needs_tf2, run_python, run_script

STEPS = """
import numpy as np, tensorflow as tf, castwise
x = tf.constant([[1 + 2**-12]])
square = tf.function(lambda x: x @ x)
before = square(x)
castwise.enable("allow_mix_precision")
assert square(x) == 1 < before and tf.function(lambda x: square(x))(x) == 1
assert next(iter(tf.data.Dataset.from_tensors(x).map(lambda x: x @ x))) == before
with tf.GradientTape() as tape:
    tape.watch(x)
    y = square(x)
assert tape.gradient(y, x) == 2
model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1, None, False, "ones")])
model.compile(castwise.LossScaleOptimizer(tf.keras.optimizers.SGD(2.0**29)), lambda _, y: y * 2.0**-30)
model.fit(x, x, verbose=0)
assert model.get_weights()[0] == 0.5
castwise.disable()
assert square(x) == before

with tf.Graph().as_default():
    tf.compat.v1.Session(config=castwise.session_config("auto", target="cpu"))
"""


@pytest.fixture
def bare(tmp_path):
    return {"CXX": str(tmp_path / "none"), "CASTWISE_CACHE_DIR": str(tmp_path / "cache")}


@pytest.mark.slow
@needs_tf2
def test_enable_rewrites_as_it_traces_with_one_notice(bare):
    assert run_script(STEPS, env=bare).stderr.count("needs a C++ compiler") == 1


@pytest.mark.slow
@needs_tf2
def test_run_does_too(bare, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import tensorflow as tf\nassert tf.function(tf.matmul)([[1 + 2**-12]], tf.eye(1)) == 1"
    )
    done = run_python("-m", "castwise", "run", "--precision-mode", "allow_mix_precision", script, env=bare)
    assert done.stderr.count("needs a C++ compiler") == 1


@needs_tf2
def test_enable_needs_no_grappler(request, clean_process):
    request.addfinalizer(
        lambda: tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    )
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    castwise.enable("allow_mix_precision")
    assert tf.function(tf.matmul)(tf.constant([[1 + 2**-12]]), tf.eye(1)) == 1
