import types

import pytest

from castwise.ops import loader, selfcheck


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(loader, "gpus", list)


def test_working_kernels_pass():
    (cpu, cpu_ok), (gpu, gpu_ok) = selfcheck.report()
    assert cpu_ok and cpu.endswith("match stock ops")
    assert gpu_ok and "not checked" in gpu


def test_a_kernel_that_misses_bad_values_fails(monkeypatch):
    real = loader.kernels().castwise_all_finite
    broken = types.SimpleNamespace(castwise_all_finite=lambda tensors, factor: real(tensors[1:], factor))
    monkeypatch.setattr(loader, "kernels", lambda: broken)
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
