"""The `family` fixture: a generation of Keras optimizers.

Each environment has a default generation, and on TensorFlow 2 a second, whose adapter another environment
tests in full. The second runs the tests marked `every_family`, or all with CASTWISE_EVERY_FAMILY=1.
"""

import importlib.util
import os

import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import ExponentialUpdateLossScaleManager, LossScaleOptimizer
from support import RELEASE, TF1


class Family:
    def __init__(self, name):
        self.name = name
        own = TF1 or name == "keras3" or not hasattr(tf.keras, "ops")
        self.keras = tf.keras if own else importlib.import_module("tf_keras")
        self.optimizers = (
            self.keras.optimizers.legacy if name == "legacy" and RELEASE >= (2, 11) else self.keras.optimizers
        )
        self.modern = name in ("keras2", "keras3")

    def wrap(self, optimizer=None, scale=1024, **options):
        manager = ExponentialUpdateLossScaleManager(scale, 4, 1, decr_ratio=0.5)
        return LossScaleOptimizer(optimizer or self.optimizers.SGD(0.5), manager, **options)

    def model(self, optimizer=None, dtype="float32", **options):
        """Two layers with the same weights every time."""
        layers = self.keras.layers
        inputs = self.keras.Input((3,), dtype=dtype)
        hidden = layers.Dense(4, "tanh", name="hidden", dtype=dtype)(inputs)
        model = self.keras.Model(inputs, layers.Dense(1, name="out", dtype=dtype)(hidden))
        random = np.random.RandomState(0)
        model.set_weights([random.randn(*weight.shape) / 2 for weight in model.get_weights()])
        if optimizer is not None:
            model.compile(optimizer, "mse", **options)
        return model

    def train(self, model, steps):
        """One step for each seed in `steps`. None is a batch with a NaN."""
        for seed in steps:
            x, y = self.batch(seed)
            model.train_on_batch(x, y)
        return model.get_weights()

    def batch(self, seed, size=8):
        x = np.random.RandomState(seed or 0).randn(size, 3).astype("float32")
        return x, x[:, :1] * (np.nan if seed is None else 0.5)

    def value(self, tensor):
        return tensor.numpy() if tf.executing_eagerly() else self.keras.backend.get_value(tensor)

    def state(self, optimizer):
        variables = optimizer.variables
        return [self.value(v) for v in (variables() if callable(variables) else variables)]


def _names():
    if TF1:
        return ["tf1"]
    if RELEASE < (2, 11):
        return ["legacy"]
    if not hasattr(tf.keras, "ops"):
        return ["keras2", "legacy"]
    return ["keras3", "keras2"] if importlib.util.find_spec("tf_keras") else ["keras3"]


def pytest_configure(config):
    config.addinivalue_line("markers", "every_family: also runs with the environment's second Keras family")


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        every = os.environ.get("CASTWISE_EVERY_FAMILY") or metafunc.definition.get_closest_marker(
            "every_family"
        )
        metafunc.parametrize("family", _names() if every else _names()[:1], indirect=True)


@pytest.fixture
def family(request):
    yield Family(request.param)
    if TF1:
        tf.keras.backend.clear_session()


@pytest.fixture
def modern(family):
    if not family.modern:
        pytest.skip("needs the optimizers of Keras 2.11 or later")
    return family


@pytest.fixture
def eager(family):
    if not tf.executing_eagerly():
        pytest.skip("needs eager mode, in which test_processes.py runs this on TensorFlow 1.15")
    return family
