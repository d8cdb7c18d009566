"""What a device can do in 16 bits. The planner asks only this, so any device can be described to it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Iterator, Sequence

import tensorflow as tf

from castwise.base.tf import TF1, VERSION, gpus, internals
from castwise.graph_rewrite.graph import opinfo, precision
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16
from castwise.graph_rewrite.graph.view import Node

from . import cost_table, onednn


@dataclass(frozen=True)
class Device:
    kind: str
    description: str
    # The 16-bit types that its matrix units compute in, the best first.
    fast: tuple[str, ...] = ()
    # The name of its file in tables/.
    table: str = "cpu-bf16"

    @property
    def costs(self) -> cost_table.CostTable:
        return cost_table.load(self.table)

    @property
    def rounds_float32(self) -> bool:
        """Whether its float32 matrix ops round their inputs to TF32, which has float16's 11 bits."""
        return self.table == "gpu-8" and gpus.allow_tf32()

    @property
    def has_fused_attention(self) -> bool:
        return self.table == "gpu-8"

    @property
    def has_amx(self) -> bool:
        return self.table == "cpu-amx"

    def has_kernel(self, node: Node, dtype: str) -> bool:
        slots = (*node.slots, *(tensor.slot for tensor in node.outputs))
        types = {s.attribute: precision.ENUM[dtype] if s.lowerable else s.dtype for s in slots if s.attribute}
        # The remapper's CPU kernels are registered for 16 bits even where they only raise an error.
        if self.kind == "CPU" and node.op.startswith("_"):
            return False
        if self.kind == "CPU" and node.op in _ONLY_IN_ONEDNN and dtype == BFLOAT16 and not self.fast:
            return False
        return internals.has_kernel(node.op, _registry(self.kind), tuple(types.items()))

    def emulates(self, node: Node, dtype: str, compiled: bool) -> bool:
        """Whether to round around the float32 kernel, because the 16-bit one is missing or ruinous."""
        if self.kind == "CPU" and TF1:
            return True
        if node.op not in opinfo.ALLOW:
            return False
        # TensorFlow's kernels for these cast bfloat16 to float32 and back.
        if opinfo.info(node.op).kind is opinfo.Kind.RECURRENT and dtype == BFLOAT16:
            return True
        if self.kind != "CPU":
            return not self.has_kernel(node, dtype) or (dtype == BFLOAT16 and dtype not in self.fast)
        if compiled:
            return False
        # Without oneDNN's kernels a CPU is up to hundreds of times slower, and sums in 16 bits.
        return dtype not in self.fast or onednn.lacks_good_kernel(node) or not self.has_kernel(node, dtype)


def _registry(kind: str) -> str:
    # A build without GPU kernels can still plan for a GPU; the CPU's kernels are the best guess.
    return kind if internals.has_kernel("MatMul", kind) else "CPU"


# Older releases register a bfloat16 kernel for these that does nothing, for oneDNN to replace.
_ONLY_IN_ONEDNN = (
    ("FusedBatchNormV3", "FusedBatchNormGradV3", "AvgPool", "AvgPoolGrad") if VERSION < (2, 14) else ()
)
_USUAL_GPU_BYTES = 32 << 30
_CPUS = {
    "cpu": Device("CPU", "a CPU without avx512_bf16 or amx_bf16"),
    "cpu-bf16": Device("CPU", "a CPU with avx512_bf16", (BFLOAT16,)),
    "cpu-amx": Device("CPU", "a CPU with amx_bf16", (BFLOAT16,), "cpu-amx"),
}


def gpu(major: int, minor: int) -> Device:
    fast: tuple[str, ...] = (FLOAT16,) if major >= 7 else ()
    bfloat16 = (("T", precision.ENUM[BFLOAT16]),)
    if major >= 8 and internals.has_kernel("Conv2D", _registry("GPU"), bfloat16):
        fast = (BFLOAT16, FLOAT16)
    description = f"a GPU of compute capability {major}.{minor}"
    return Device("GPU", description, fast, "gpu-8" if major >= 8 else "gpu-7")


def describe(target: str) -> Device:
    """The device that the `target` option names."""
    capability = re.fullmatch(r"gpu[-:](\d+)\.(\d)", target.lower())
    if capability:
        return gpu(*map(int, capability.groups()))
    if target.lower() not in _CPUS:
        raise ValueError(
            f"unknown target {target!r}: use {', '.join(_CPUS)}, or gpu- and a compute capability (gpu-8.0)"
        )
    return _CPUS[target.lower()]


@functools.lru_cache(maxsize=None)
def local_cpu() -> Device:
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return Device("CPU", "a CPU whose instructions could not be read")
    cpu = _CPUS["cpu-amx" if "amx_bf16" in flags else "cpu-bf16" if "avx512_bf16" in flags else "cpu"]
    limit = onednn.isa_limit()
    if cpu.fast and limit in onednn.WITHOUT_BFLOAT16:
        return Device("CPU", f"{cpu.description}, of which ONEDNN_MAX_CPU_ISA={limit} leaves oneDNN no use")
    if cpu.fast and limit in onednn.WITHOUT_AMX:
        cpu = _CPUS["cpu-bf16"]
    if cpu.fast and not internals.onednn_enabled():
        why = "under TensorFlow 1.15" if TF1 else "with oneDNN off (set TF_ENABLE_ONEDNN_OPTS=1)"
        return Device("CPU", f"a CPU {why}")
    return cpu


@functools.lru_cache(maxsize=None)
def host_memory() -> int:
    """The bytes that this machine has, or that the process's cgroup and those around it may use."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _cgroup_limits() -> Iterator[Path]:
    """A container may see its own group at the root, whatever path it is told."""
    groups = {}
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), path.lstrip("/")))
    # Version 2 has one tree, with no name. Version 1 has one for each controller.
    for tree, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        group = PurePath(groups.get(tree, ""))
        yield from (Path("/sys/fs/cgroup") / tree / level / file for level in (group, *group.parents))


def local_gpu(capabilities: Sequence[str] = ()) -> Device | None:
    """The oldest of the visible GPUs, so that all replicas compute in one type."""
    # Grappler writes "8.0", and in older versions only the major number.
    known = [re.match(r"(\d+)(?:\.(\d))?", text) for text in capabilities]
    found = [(int(match.group(1)), int(match.group(2) or 0)) for match in known if match]
    if not found and not gpus.visible():
        return None
    found = found or gpus.capabilities()
    return gpu(*min(found)) if found else Device("GPU", "a GPU of unknown compute capability")


class Machine:
    """Says which device a node runs on: the described one, if there is one, or one of ours."""

    def __init__(self, target: str | None = None, gpu_capabilities: Sequence[str] = ()) -> None:
        self._described = describe(target) if target else None
        self._gpu_capabilities = gpu_capabilities
        self._devices: dict[str, Device] = {}

    def device(self, placement: str = "") -> Device:
        if placement not in self._devices:
            self._devices[placement] = self._described or self._local(placement)
        return self._devices[placement]

    def memory(self) -> int:
        """The bytes of the device that ops run on by default."""
        if self.device().kind != "GPU":
            return host_memory()
        return (None if self._described else gpus.least_memory()) or _USUAL_GPU_BYTES

    def description(self) -> str:
        """Names the devices that have been asked about."""
        devices = self._devices.values() or [self.device()]
        return " and ".join(sorted({device.description for device in devices}))

    def _local(self, placement: str) -> Device:
        kind = (tf.DeviceSpec.from_string(placement).device_type or "").upper().replace("XLA_", "")
        if kind == "CPU":
            return local_cpu()
        if kind not in ("", "GPU"):
            return Device(kind, f"a {kind}")
        return local_gpu(self._gpu_capabilities) or local_cpu()
