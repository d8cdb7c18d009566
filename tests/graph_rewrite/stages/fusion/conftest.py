import pytest
import tensorflow as tf

from castwise.graph_rewrite.stages.fusion import extents


@pytest.fixture(autouse=True)
def _cpu_graph():
    with tf.Graph().as_default(), tf.device("/device:CPU:0"):
        yield


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(extents, "LARGE", 2)
