import functools

import pytest
import tensorflow as tf

from castwise.ops import all_finite, composites, loader, selfcheck
from support import needs_tf2, v1


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(loader, "gpus", list)


@pytest.fixture
def disagreement(monkeypatch):
    """The decomposition of the finite check leaves out a tensor, so its kernel seems to be wrong."""
    real = composites.DECOMPOSITIONS["CastwiseAllFinite"]
    monkeypatch.setitem(
        composites.DECOMPOSITIONS, "CastwiseAllFinite", lambda attr, _, *rest: real(attr, *rest)
    )
    monkeypatch.setattr(composites, "_traced", functools.lru_cache()(composites._traced.__wrapped__))


@pytest.mark.slow
def test_working_kernels_pass():
    (cpu, cpu_ok), (gpu, gpu_ok) = selfcheck.report()
    assert cpu_ok and cpu.endswith("match stock ops")
    assert gpu_ok and "not checked" in gpu


@pytest.mark.slow
def test_a_kernel_that_differs_from_its_decomposition_fails(disagreement):
    line, ok = selfcheck.report()[0]
    assert not ok and "all_finite differ" in line


def test_missing_kernels_fail_with_the_reason(monkeypatch):
    def refuse():
        raise loader.BuildError("no compiler")

    monkeypatch.setattr(loader, "kernels", refuse)
    monkeypatch.setattr(loader, "gpus", lambda: ["a GPU"])
    lines = selfcheck.report()
    assert [(line.split(":")[0], ok) for line, ok in lines] == [
        ("CPU kernels", False),
        ("GPU 0 kernels", False),
    ]
    assert all(line.endswith("no compiler") for line, _ in lines)


@pytest.fixture
def cpu_as_gpu(monkeypatch, tmp_path):
    """The CPU and its kernels stand in for a GPU's. Returns a function that traces a check for that GPU."""
    monkeypatch.setattr(loader, "gpus", lambda: ["a GPU"])
    monkeypatch.setattr(loader, "gpu_kernels", loader.kernels)
    monkeypatch.setattr(loader, "gpu_library_path", lambda: tmp_path / "cuda13-key.so")
    monkeypatch.setattr(selfcheck, "_FIRST_GPU", "/device:CPU:0")
    monkeypatch.setattr(selfcheck, "_faults", {})

    def is_fused():
        graph = tf.function(lambda x: all_finite([x])).get_concrete_function(tf.TensorSpec([2])).graph
        return any(op.type.startswith("Castwise") for op in graph.get_operations())

    return is_fused


@pytest.mark.slow
@needs_tf2
def test_gpu_kernels_are_checked_once_for_all_processes(cpu_as_gpu, monkeypatch):
    assert cpu_as_gpu()
    monkeypatch.setattr(selfcheck, "_faults", {})
    monkeypatch.setattr(selfcheck, "_check_device", lambda *_: pytest.fail("checked again"))
    assert cpu_as_gpu()


@pytest.mark.slow
@needs_tf2
def test_gpu_kernels_that_are_wrong_give_way_to_stock_ops(cpu_as_gpu, disagreement, caplog, tmp_path):
    assert not cpu_as_gpu() and not cpu_as_gpu()
    assert caplog.text.count("all_finite differ") == 1 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_session_script_has_them_checked_in_another_process(cpu_as_gpu, monkeypatch, caplog):
    """That process has no stand-in and no GPU, so the check fails."""
    monkeypatch.setenv("CUDACXX", "/bin/false")
    with tf.Graph().as_default() as graph:
        all_finite([v1.placeholder(tf.float32)])
    assert not any(op.type.startswith("Castwise") for op in graph.get_operations())
    assert "the GPU kernels: not available" in caplog.text
