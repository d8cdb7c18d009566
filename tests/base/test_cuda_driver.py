"""The calls into NVIDIA's driver, against a small library that stands in for it."""

import subprocess
import types

import pytest
import tensorflow as tf

import castwise
from castwise.base import cuda_driver
from castwise.base.tf import gpus
from support import needs_tf1, v1

SOURCE = """
extern "C" {
unsigned long cudnnGetVersion() { return 91900; }
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = 40 + ordinal; return ordinal > 1 ? 101 : 0; }
int cuDeviceTotalMem_v2(unsigned long* bytes, int device) { *bytes = (unsigned long)device << 30; return 0; }
int cuDeviceGetAttribute(int* value, int key, int device) {
  *value = key == 75 ? (device == 40 ? 8 : 7) : key == 76 ? 5 : -1;
  return 0;
}
}
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    library = tmp_path / "driver.so"
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=SOURCE, text=True, check=True
    )
    monkeypatch.setattr(cuda_driver, "_LIBRARY", str(library))
    monkeypatch.setattr(cuda_driver, "_CUDNN", str(library))


def test_it_reads_the_version_and_each_gpu(driver):
    assert cuda_driver.version() == (12, 8)
    assert [cuda_driver.capability(ordinal) for ordinal in range(3)] == [(8, 5), (7, 5), None]
    assert cuda_driver.cudnn_version() == 91900
    assert cuda_driver.memory(1) == 41 << 30


def test_without_a_driver_nothing_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_driver, "_LIBRARY", str(tmp_path / "missing.so"))
    assert (cuda_driver.version(), cuda_driver.capability(0)) == (None, None)


@needs_tf1
def test_auto_lowers_a_function_on_1_15(driver, monkeypatch):
    monkeypatch.setattr(gpus, "visible", lambda: [types.SimpleNamespace(name="/physical_device:GPU:1")])
    with tf.Graph().as_default() as graph:
        inputs = [v1.placeholder(tf.float32, [2048, 2048]) for _ in range(3)]
        castwise.function(lambda x, first, last: tf.nn.relu(x @ first) @ last, verify=False)(*inputs)
    nodes = [node for function in graph.as_graph_def().library.function for node in function.node_def]
    assert [tf.as_dtype(node.attr["T"].type) for node in nodes if node.op == "MatMul"] == [
        tf.float16,
        tf.float32,
    ]
    assert "7.5" in castwise.plans()[-1].device
