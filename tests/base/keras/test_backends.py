"""Each entry point, with Keras on another backend than TensorFlow."""

import pytest
import tensorflow as tf

from support import run_python, run_script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="needs Keras 3")]
WHY = "cannot work with Keras on its {} backend"
MODEL = """
import keras, numpy as np
x = np.ones((2, 2), "float32")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
model.compile("sgd", "mse")
"""
ENTRY_POINTS = """
import pytest, tensorflow as tf

def under_enable():
    castwise.enable("allow_mix_precision_bf16")
    model.evaluate(x, x)

backend = keras.backend.backend()
calls = {
    "initialize": lambda: castwise.initialize(model),
    "LossScaleOptimizer": lambda: castwise.LossScaleOptimizer(keras.optimizers.SGD()),
    "FusedAdam": castwise.FusedAdam,
    "FusedSGD": lambda: castwise.FusedSGD(keras=keras),
    "compare": lambda: castwise.compare(model, x),
    "tune": lambda: castwise.tune(model, x),
    "enable": under_enable,
}
for name, call in calls.items():
    with pytest.raises(ValueError, match=f"{name} cannot work with Keras on its {backend} backend"):
        call()

near_one = tf.constant([[1 + 2**-12]])
assert tf.function(tf.matmul)(near_one, near_one).numpy().item() == 1
assert castwise.LossScaleOptimizer(tf.compat.v1.train.GradientDescentOptimizer(0.1)).accumulation_steps == 1
castwise.disable()
assert model.predict(x).shape == (2, 2)
"""


@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_keras_is_refused_and_tensorflow_still_works(backend):
    done = run_script(f"import castwise{MODEL}{ENTRY_POINTS}", env={"KERAS_BACKEND": backend})
    assert f"enable {WHY.format(backend)}" in done.stderr
    assert "could not join" not in done.stderr


def test_the_commands(tmp_path):
    def castwise(*arguments):
        return run_python(
            "-m", "castwise", *arguments, env={"KERAS_BACKEND": "jax"}, cwd=tmp_path, check=False
        )

    (tmp_path / "train.py").write_text(f"{MODEL}model.save('model.keras')\nmodel.fit(x, x)\n")
    done = castwise("run", "--precision-mode", "allow_mix_precision_bf16", "train.py")
    assert done.returncode == 1
    assert WHY.format("jax") in done.stderr.partition("ValueError")[2]
    done = castwise("convert", "model.keras", "converted")
    assert done.returncode == 1
    assert f"castwise: error: model.keras: reading a .keras file {WHY.format('jax')}" in done.stderr
    assert not (tmp_path / "converted").exists()
