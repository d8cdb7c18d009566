"""Choosing an nvcc, and compiling the CUDA kernels and their glue with a real one. Needs no GPU."""

import ctypes
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from castwise.ops import loader
from castwise.ops.native import nvcc
from support import RELEASE, ROOT, TF1, missing, on_one_release, run_script


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Makes stand-ins for CUDA toolkits, and hides the machine's own."""
    monkeypatch.setattr(nvcc, "_TOOLKITS", [str(tmp_path / "cuda-*")])
    monkeypatch.setattr(nvcc.compiler, "find_cxx", lambda: ["/bin/sh"])
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)

    def make(release):
        path = tmp_path / f"cuda-{release}" / "bin" / "nvcc"
        path.parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\necho \"release {release}, 'sm_70','sm_80','sm_90','sm_90a'\"\n")
        path.chmod(0o755)
        return str(path)

    return make


@pytest.fixture
def driver(monkeypatch):
    return lambda version: monkeypatch.setattr(nvcc.cuda_driver, "version", lambda: version)


def test_picks_the_nearest_release(toolkit, driver, monkeypatch):
    driver((13, 0))
    paths = {release: toolkit(release) for release in ("11.8", "12.0", "12.6", "13.0", "broken")}
    assert nvcc.find((12, 5)).path == paths["12.6"]
    monkeypatch.setenv("CUDACXX", paths["12.0"])
    assert nvcc.find((12, 5)).path == paths["12.0"]


@pytest.mark.parametrize(("release", "capability"), [("13.0", 90), ("13.2", 90), ("11.8", 120)])
def test_any_release_will_do_if_the_driver_can_run_its_code(toolkit, driver, release, capability):
    driver((13, 0))
    assert toolkit(release) == nvcc.find((12, 5), [capability]).path


@pytest.mark.parametrize(
    ("version", "release", "capability", "message"),
    [
        ((12, 8), None, 90, r"none was found.*castwise\[cuda\]"),
        ((12, 8), "13.0", 90, r"driver for CUDA 12.*nvcc is 13\.0, which is too new.*CUDACXX"),
        (None, "13.0", 90, "too new"),
        ((13, 0), "13.2", 120, "too new"),
        ((13, 0), "13.0", 61, r"cannot compile for compute capability 6\.1"),
    ],
)
def test_with_no_fitting_release_names_those_it_found(toolkit, driver, version, release, capability, message):
    driver(version)
    if release:
        toolkit(release)
    with pytest.raises(loader.BuildError, match=message):
        nvcc.find((12, 5), [capability])


def test_compiles_for_the_gpus_present_with_ptx_for_newer_ones(toolkit):
    cuda = nvcc.Nvcc.at(toolkit("12.5"))
    assert [flag for flag in cuda.compile_flags([120, 80, 80]) if "gencode" in flag] == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=compute_90",
    ]
    with pytest.raises(loader.BuildError, match=r"compute capability 6\.1"):
        cuda.compile_flags([61])


@pytest.mark.skipif(not TF1 and not tf.test.is_built_with_cuda(), reason="needs a CUDA build of TensorFlow")
def test_knows_the_cuda_version_of_this_tensorflow():
    major, _ = nvcc.tensorflow_cuda_version()
    assert major == 10 if TF1 else major == 11 if RELEASE < (2, 15) else major >= 12


@pytest.fixture
def real_nvcc():
    paths = [path for entry in sys.path for path in Path(entry).glob("nvidia/cu*/bin/nvcc")]
    if not paths:
        missing("`pip install -e '.[cuda]'`")
    return str(paths[0])


@pytest.fixture
def binding():
    spec = importlib.util.spec_from_file_location("binding", ROOT / "benchmarks" / "cuda" / "binding.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_the_gpu_library_compiles_links_and_registers_its_kernels(real_nvcc):
    # In a process of its own, since this nvcc need not suit the machine's GPU.
    script = """
        import sys
        import tensorflow as tf
        from tensorflow.python.framework.kernels import get_registered_kernels_for_op
        from castwise.ops import loader
        from castwise.ops.native import nvcc

        loader.kernels()
        library = loader.gpu_library(nvcc.Nvcc.at(sys.argv[1]), [90])
        loader.load(library, lambda path: tf.load_op_library(str(path)))
        for op in ("AllFinite", "Unscale", "Adam", "Sgd", "Momentum"):
            for kernel in get_registered_kernels_for_op("Castwise" + op).kernel:
                if kernel.device_type == "GPU":
                    print(op, *kernel.host_memory_arg)
    """
    assert run_script(script, real_nvcc).stdout.splitlines() == [
        "AllFinite",
        "Unscale",
        "Adam variables ms vs",
        "Sgd variables",
        "Momentum variables momentums",
    ]


@pytest.mark.slow
def test_the_harness_builds_and_reports_a_launch_that_fails(real_nvcc, binding, tmp_path):
    if loader.gpus():
        pytest.skip("the launch would succeed")
    kernels = binding.Kernels.for_gpu(real_nvcc, 80, tmp_path)
    with pytest.raises(RuntimeError, match=r"the SGD kernel did not start: .*CUDA"):
        kernels.prepare(binding.Kind.SGD, [binding.item([0, 0], 1, "float32")], 0, 0, 0)()


@pytest.mark.slow
@on_one_release
def test_the_harness_describes_jobs_as_the_kernels_read_them(binding, tmp_path):
    arrays = [np.full(9000, 6, name) for name in ("float16", "float64", "float32")]
    items = [binding.item([array.ctypes.data] * 2, array.size, array.dtype.name) for array in arrays]
    scale, finite = ctypes.c_float(4), ctypes.c_bool(False)
    kernels = binding.Kernels.for_host(tmp_path)
    kernels.prepare(binding.Kind.UNSCALE, items, ctypes.addressof(scale), ctypes.addressof(finite), 0)()
    assert finite.value and set(np.concatenate(arrays)) == {1.5}
