"""Device detection, on machines that are described to it."""

import pytest
import tensorflow as tf

from castwise.base.tf import internals
from castwise.graph_rewrite.devices import device
from support import TF1


@pytest.fixture
def machine_with(monkeypatch, tmp_path):
    """Writes files below a folder that stands for the root."""
    for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(device, "Path", lambda path: tmp_path / path.lstrip("/"))

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    return write


@pytest.mark.parametrize(
    ("flags", "onednn", "fast", "described"),
    [
        ("avx2 avx512f", True, (), "without avx512_bf16"),
        ("avx512f avx512_bf16", True, ("bfloat16",), "with avx512_bf16"),
        ("avx512_bf16 amx_bf16", True, ("bfloat16",), "with amx_bf16"),
        ("avx512_bf16", False, (), "1.15" if TF1 else "TF_ENABLE_ONEDNN_OPTS=1"),
        (None, True, (), "could not be read"),
    ],
)
def test_the_cpu(machine_with, monkeypatch, flags, onednn, fast, described):
    if flags:
        machine_with("proc/cpuinfo", f"processor\t: 0\nflags\t\t: fpu {flags}\n")
    monkeypatch.setattr(internals, "onednn_enabled", lambda: onednn)
    cpu = device.local_cpu.__wrapped__()
    assert cpu.fast == fast and described in cpu.description


@pytest.mark.parametrize(
    ("variable", "limit", "fast", "table"),
    [
        ("ONEDNN_MAX_CPU_ISA", "AVX2", (), "cpu-bf16"),
        ("DNNL_MAX_CPU_ISA", "avx512_core_vnni", (), "cpu-bf16"),
        ("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16", ("bfloat16",), "cpu-bf16"),
        ("ONEDNN_MAX_CPU_ISA", "ALL", ("bfloat16",), "cpu-amx"),
    ],
)
def test_the_cpu_is_what_onednn_may_use_of_it(machine_with, monkeypatch, variable, limit, fast, table):
    machine_with("proc/cpuinfo", "flags\t\t: avx512_bf16 amx_bf16\n")
    monkeypatch.setattr(internals, "onednn_enabled", lambda: True)
    monkeypatch.setenv(variable, limit)
    cpu = device.local_cpu.__wrapped__()
    assert (cpu.fast, cpu.table) == (fast, table)


@pytest.mark.parametrize(
    ("line", "tree", "file"),
    [("0::", "", "memory.max"), ("4:cpu,memory:", "memory/", "memory.limit_in_bytes")],
)
def test_the_limit_of_the_processs_own_cgroup_counts_and_those_around_it(machine_with, line, tree, file):
    machine_with("proc/self/cgroup", f"9:pids:/other\n{line}/jobs/job:1/step\n")
    for group, limit in (("other", 1), ("jobs/job:1/step", 5000)):
        machine_with(f"sys/fs/cgroup/{tree}{group}/{file}", f"{limit}\n")
    assert device.host_memory.__wrapped__() == 5000
    machine_with(f"sys/fs/cgroup/{tree}jobs/{file}", "4000\n")
    assert device.host_memory.__wrapped__() == 4000


def test_a_containers_memory_limit_counts(machine_with):
    machine_with("sys/fs/cgroup/memory.max", "max\n")
    assert device.host_memory.__wrapped__() > 1 << 20
    machine_with("sys/fs/cgroup/memory.max", "1048576\n")
    assert device.host_memory.__wrapped__() == 1 << 20


@pytest.mark.parametrize(
    ("capabilities", "described", "has_float16", "table"),
    [(["6.1"], "6.1", False, "gpu-7"), (["9.0", "7.5"], "7.5", True, "gpu-7"), (["8"], "8.0", True, "gpu-8")],
)
def test_the_oldest_gpu_decides(capabilities, described, has_float16, table):
    gpu = device.local_gpu(capabilities)
    assert gpu.description.endswith(described)
    assert ("float16" in gpu.fast, gpu.table) == (has_float16, table)


def test_a_nodes_placement_picks_among_the_devices():
    machine = device.Machine(gpu_capabilities=["7.0"])
    placements = ("", "/job:worker/device:GPU:1", "/device:XLA_CPU:0", "/device:TPU:0")
    assert [machine.device(placement).kind for placement in placements] == ["GPU", "GPU", "CPU", "TPU"]
    assert not machine.device("/device:TPU:0").fast
    assert "7.0" in machine.description() and "TPU" in machine.description()


def test_without_a_gpu_unplaced_nodes_run_on_the_cpu(monkeypatch):
    monkeypatch.setattr(tf.config.experimental, "get_visible_devices", lambda kind: [])
    assert device.Machine().device() == device.local_cpu()


def test_a_target_overrides_every_placement():
    assert device.Machine("CPU-AMX", ["9.0"]).device("/device:GPU:0").table == "cpu-amx"
    with pytest.raises(ValueError, match=r"unknown target 'gpu-8'.*gpu-8\.0"):
        device.Machine("gpu-8")
