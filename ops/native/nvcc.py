"""Finds an nvcc that suits the driver and the GPUs, and the flags that go with it."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Iterator, Sequence

import tensorflow as tf

from castwise.base import cuda_driver
from castwise.ops.native import compiler
from castwise.ops.native.errors import BuildError

_TOOLKITS = ("/usr/local/cuda*", "/opt/cuda*")


@dataclasses.dataclass(frozen=True)
class Nvcc:
    path: str
    major: int
    minor: int

    @classmethod
    def at(cls, path: str) -> Nvcc:
        release = re.search(r"release (\d+)\.(\d+)", compiler.run([path, "--version"]))
        if not release:
            raise BuildError(f"{path} does not report a CUDA release.")
        return cls(path, int(release[1]), int(release[2]))

    def compile_flags(self, capabilities: Sequence[int]) -> list[str]:
        """Flags for GPUs of these compute capabilities (90 for 9.0); with none, nvcc's default."""
        # nvcc takes the host compiler as a bare path, without a launcher such as ccache.
        host = [word for word in compiler.find_cxx() if shutil.which(word)][-1]
        flags = ["-O3", "-ccbin", host, "-Xcompiler", "-fPIC"]
        if self.major < 11:
            flags.append("-std=c++14")
        known = {int(number) for number in re.findall(r"'sm_(\d+)'", compiler.run([self.path, "--help"]))}
        for capability in sorted(set(capabilities)):
            older = [number for number in known if number <= capability]
            if not older:
                raise BuildError(f"{self.path} cannot compile for compute capability {capability / 10}.")
            # For a GPU newer than nvcc, the driver compiles the PTX of the nearest older one.
            code = "sm" if capability in known else "compute"
            flags.append(f"-gencode=arch=compute_{max(older)},code={code}_{max(older)}")
        return flags

    def host_flags(self) -> tuple[list[str], list[str]]:
        """What the C++ compiler needs to find this toolkit's headers, and to link its runtime."""
        # Toolkits, conda packages and wheels each have their own layout, so ask nvcc.
        plan = compiler.run([self.path, "--dryrun", "-c", "any.cu"])
        settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", plan, re.MULTILINE))
        includes = shlex.split(f"{settings.get('INCLUDES', '')} {settings.get('SYSTEM_INCLUDES', '')}")
        # The wheels' nvcc names lib64, but they ship lib.
        search = [*shlex.split(settings.get("LIBRARIES", "")), f"-L{settings.get('_HERE_', '')}/../lib"]
        # A private copy of the runtime cannot clash with the one that TensorFlow loads.
        return includes, [*search, "-lcudart_static", "-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-lpthread"]


def find(wanted: tuple[int, int], capabilities: Sequence[int] = ()) -> Nvcc:
    """Of the nvccs whose code runs on these GPUs, the one nearest to CUDA release `wanted`.

    The library has a CUDA runtime of its own, so the driver limits the release, and TensorFlow does not.
    """
    # Without a driver, assume the oldest that runs TensorFlow.
    driver = cuda_driver.version() or (wanted[0], 99)
    fitting, rejected = [], []
    for path in _candidates():
        try:
            nvcc = Nvcc.at(path)
            needs_ptx = any("code=compute" in flag for flag in nvcc.compile_flags(capabilities))
        except BuildError as error:
            rejected.append(str(error).splitlines()[0].rstrip("."))
            continue
        # A driver runs machine code of any release of its major version, but compiles no newer PTX.
        if nvcc.major > driver[0] or (needs_ptx and (nvcc.major, nvcc.minor) > driver):
            rejected.append(f"{path} is {nvcc.major}.{nvcc.minor}, which is too new for the driver")
        else:
            fitting.append(nvcc)
    if not fitting:
        raise BuildError(
            f"there is no nvcc whose code a driver for CUDA {driver[0]} can run "
            f"({'; '.join(rejected) or 'none was found'}). "
            "With a driver for CUDA 13, install castwise[cuda]. "
            "Otherwise install the CUDA toolkit, or set CUDACXX to its nvcc."
        )
    return min(fitting, key=lambda nvcc: (abs(nvcc.major - wanted[0]), abs(nvcc.minor - wanted[1])))


def tensorflow_cuda_version() -> tuple[int, int]:
    build_info = tf.sysconfig.get_build_info() if hasattr(tf.sysconfig, "get_build_info") else {}
    version = build_info.get("cuda_version", "")
    header = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/cuda_config.h")
    if not version and header.is_file():
        version = "".join(re.findall(r'TF_CUDA_VERSION "([\d.]+)"', header.read_text()))
    if not version and tf.version.VERSION.startswith("1."):
        version = "10.0"  # What the 1.15 wheels were built for. They do not say.
    numbers = re.match(r"(\d+)(?:\.(\d+))?", str(version))
    if not numbers:
        raise BuildError(f"TensorFlow {tf.version.VERSION} does not say which CUDA it was built for.")
    return int(numbers[1]), int(numbers[2] or 0)


def _candidates() -> Iterator[str]:
    if os.environ.get("CUDACXX"):
        yield os.environ["CUDACXX"]
        return
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), sys.prefix]
    for pattern in (*_TOOLKITS, *(os.path.join(glob.escape(entry), "nvidia", "cu*") for entry in sys.path)):
        roots += sorted(glob.glob(pattern))
    paths = [shutil.which("nvcc"), *(os.path.join(root, "bin", "nvcc") for root in roots if root)]
    yield from dict.fromkeys(os.path.realpath(path) for path in paths if path and os.path.isfile(path))
