"""castwise's native libraries, each compiled on first need and loaded once."""

from __future__ import annotations

import ctypes
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Generic, Sequence, TypeVar

import tensorflow as tf

from castwise.base import notices
from castwise.base.tf.gpus import capabilities
from castwise.base.tf.gpus import visible as gpus
from castwise.ops import composites
from castwise.ops.native import cache, compiler, nvcc
from castwise.ops.native.compiler import Library, TranslationUnit
from castwise.ops.native.errors import BuildError

__all__ = ["BuildError", "bridge", "build_all", "fusion", "gpu_kernels", "kernels"]

T = TypeVar("T")

SOURCES = Path(__file__).resolve().parent / "csrc"
# These let the loops vectorise, and give the same bits on every instruction set. There is no -march, since
# machines may share a cache.
LOOP_FLAGS = ("-O3", "-fno-fast-math", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off")


def bridge() -> ctypes.CDLL:
    """The Grappler optimizer's library. Raises `BuildError` if it cannot be had."""
    return _bridge.get()[1]


def kernels() -> Any:
    """The module of raw fused ops, with their CPU kernels. Raises `BuildError` if it cannot be had."""
    return _kernels.get()[1]


def fusion() -> Any:
    """The module of the ops for fused chains, matmuls and attention. Raises `BuildError` without it."""
    return _fusion.get()[1]


def matmul_loops() -> str:
    """Whose loops CastwiseMatMul has on this CPU. Empty if TensorFlow's kernels are faster than those."""
    return str(_matmul_loops()().decode())


@functools.lru_cache(maxsize=None)
def _matmul_loops() -> Callable[[], bytes]:
    return ctypes.CFUNCTYPE(ctypes.c_char_p)(("castwise_matmul_loops", ctypes.CDLL(str(_fusion.get()[0]))))


def gpu_kernels() -> Any:
    """The module of `kernels()`, with the GPU kernels registered too. Raises `BuildError` without them."""
    module = kernels()
    _gpu_kernels.get()
    return module


def gpu_library_path() -> Path:
    return _gpu_kernels.get()[0]


def or_warn(load: Callable[[], T], instead: str) -> T | None:
    """What `load` gives. If it cannot be built, says what happens `instead`, once for each cause."""
    try:
        return load()
    except BuildError as error:
        notices.warn_once(f"{instead}: {error}", key=str(error))
        return None


def build_all() -> list[Path]:
    """Builds whatever this machine needs and has not cached, and returns the path of every library."""
    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(lambda library: library.get()[0], (_bridge, _kernels, _fusion)))
    if gpus():
        try:
            paths.append(gpu_library_path())
        except BuildError as error:
            notices.warn(f"the GPU will run TensorFlow's stock ops in place of the fused ones: {error}")
    return paths


def gpu_library(cuda: nvcc.Nvcc, capabilities: Sequence[int]) -> Library:
    """The GPU kernels have their own library, so that trouble with CUDA leaves the CPU kernels working."""
    includes, link_flags = cuda.host_flags()
    units = [
        TranslationUnit(SOURCES / "gpu_ops.cc", ["-O1", *includes]),
        TranslationUnit(SOURCES / "gpu_launch.cu", cuda.compile_flags(capabilities), command=[cuda.path]),
    ]
    return Library(f"cuda{cuda.major}", units, link_flags)


def load(library: Library, open_library: Callable[[Path], T]) -> tuple[Path, T]:
    """Opens `library` from the cache, building it if need be."""

    def build(output: Path) -> dict[str, str]:
        cxx = compiler.find_cxx()
        notices.info(f"compiling the {library.name} library for TensorFlow {tf.version.VERSION} (done once)")
        return compiler.build(library, cxx, output)

    return cache.load(library.name, compiler.describe(library), build, open_library)


class _Once(Generic[T]):
    """Loads a library once, since registering its contents again would abort the process.

    A failure is remembered too, so that each training step does not wait for the same failing build.
    """

    def __init__(self, recipe: Callable[[], Library], open_library: Callable[[Path], T]) -> None:
        self._recipe = recipe
        self._open = open_library
        self._lock = threading.Lock()
        self._outcome: tuple[Path, T] | str | None = None

    def get(self) -> tuple[Path, T]:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = load(self._recipe(), self._open)
                except BuildError as error:
                    self._outcome = str(error)
        if isinstance(self._outcome, str):
            raise BuildError(self._outcome)
        return self._outcome


def _open_ops(path: Path) -> Any:
    composites.expand_in_exports()
    try:
        return tf.load_op_library(str(path))
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


def _bridge_recipe() -> Library:
    return Library("bridge", [TranslationUnit(SOURCES / "bridge.cc", ["-O1"])])


def _kernels_recipe() -> Library:
    units = [
        TranslationUnit(SOURCES / "cpu_ops.cc", ["-O1"]),
        TranslationUnit(SOURCES / "cpu_loops.cc", LOOP_FLAGS),
    ]
    return Library("kernels", units)


def _fusion_recipe() -> Library:
    sources = SOURCES / "fusion"
    # Each step is a loop of its own, so contraction joins operations only within a polynomial.
    loops = [*LOOP_FLAGS, "-ffp-contract=fast"]
    flags = {"op": ["-O1"], "program": ["-O1"], "loops": loops}
    flags.update({name: ["-O2"] for name in ("binding", "sweep", "tiling")})
    units = [TranslationUnit(sources / f"{name}.cc", chosen) for name, chosen in flags.items()]
    units += [
        TranslationUnit(SOURCES / "attention/attention_ops.cc", ["-O1"]),
        TranslationUnit(SOURCES / "attention/head.cc", loops),
        TranslationUnit(SOURCES / "gemm/engine.cc", LOOP_FLAGS),
        TranslationUnit(SOURCES / "gemm/onednn.cc", ["-O1", *_onednn_flags()]),
        *(TranslationUnit(SOURCES / f"gemm/{name}.cc", ["-O3"]) for name in ("forms", "matrix", "product")),
    ]
    return Library("fusion", units)


def _onednn_flags() -> list[str]:
    """Empty unless TensorFlow ships oneDNN's headers, and exports its functions."""
    headers = sorted(Path(tf.sysconfig.get_include()).glob("external/onednn*/include"))
    runtimes = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.so*"))
    needed = "dnnl_matmul_primitive_desc_create", "dnnl_threadpool_interop_set_max_concurrency"
    is_exported = (
        headers and runtimes and all(hasattr(ctypes.CDLL(str(runtimes[0])), name) for name in needed)
    )
    return ["-DCASTWISE_ONEDNN", f"-I{headers[0]}"] if is_exported else []


def _gpu_recipe() -> Library:
    known = [10 * major + minor for major, minor in capabilities()]
    return gpu_library(nvcc.find(nvcc.tensorflow_cuda_version(), known), known)


_bridge = _Once(_bridge_recipe, lambda path: ctypes.CDLL(str(path)))
_kernels = _Once(_kernels_recipe, _open_ops)
_fusion = _Once(_fusion_recipe, _open_ops)
_gpu_kernels = _Once(_gpu_recipe, _open_ops)
