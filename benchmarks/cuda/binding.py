"""Builds the CUDA kernels without TensorFlow, and calls them through ctypes. Mirrors ops/csrc/job.h."""

from __future__ import annotations

import ctypes
import enum
import shutil
import subprocess
from pathlib import Path
from typing import Callable, Sequence

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parents[1] / "ops" / "csrc"
TYPES = ("float32", "float64", "float16", "bfloat16")


class Kind(enum.IntEnum):
    CHECK = 0
    UNSCALE = 1
    ADAM = 2
    SGD = 3
    MOMENTUM = 4
    NESTEROV = 5
    COPY = 6


class Item(ctypes.Structure):
    _fields_ = (("arrays", ctypes.c_void_p * 4), ("size", ctypes.c_int64), ("type", ctypes.c_int32))


class Job(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int32),
        ("items", ctypes.POINTER(Item)),
        ("count", ctypes.c_int64),
        ("scalars", ctypes.c_void_p),
        ("finite", ctypes.c_void_p),
    )


def item(addresses: Sequence[int], size: int, type_name: str) -> Item:
    return Item((ctypes.c_void_p * 4)(*addresses), size, TYPES.index(type_name))


class Kernels:
    def __init__(self, command: Sequence[str], directory: Path) -> None:
        if not shutil.which(command[0]):
            raise RuntimeError(f"there is no compiler named {command[0]}")
        library = directory / "kernels.so"
        done = subprocess.run([*command, "-shared", "-o", str(library)], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
        self._run = ctypes.CDLL(str(library)).castwise_run_on_gpu
        self._run.argtypes = (ctypes.POINTER(Job), ctypes.c_void_p)
        self._run.restype = ctypes.c_char_p

    @classmethod
    def for_gpu(cls, nvcc: str, capability: int, directory: Path) -> Kernels:
        # NVIDIA's wheels keep the runtime where their nvcc does not look.
        wheel_libraries = Path(shutil.which(nvcc) or nvcc).resolve().parents[1] / "lib"
        flags = ["-O3", f"-arch=sm_{capability}", "-Xcompiler", "-fPIC", f"-L{wheel_libraries}"]
        return cls([nvcc, *flags, str(SOURCES / "gpu_launch.cu")], directory)

    @classmethod
    def for_host(cls, directory: Path) -> Kernels:
        flags = ["-O1", "-fPIC", "-fno-strict-aliasing", f"-I{SOURCES}"]
        return cls(["c++", *flags, str(HERE / "host_grid.cc")], directory)

    def prepare(
        self, kind: Kind, items: Sequence[Item], scalars: int, finite: int, stream: int
    ) -> Callable[[], None]:
        """A function that queues the job. The caller keeps the memory behind the addresses alive."""
        job = Job(kind, (Item * len(items))(*items), len(items), scalars, finite)

        def queue() -> None:
            error = self._run(job, stream)
            if error:
                raise RuntimeError(f"the {kind.name} kernel did not start: {error.decode()}")

        return queue
