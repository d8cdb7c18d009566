"""Builds and runs host_checks.cc and matmul_checks.cc."""

import subprocess
from pathlib import Path

import pytest

from castwise.ops import loader
from castwise.ops.native import compiler
from support import ROOT, on_one_release

pytestmark = on_one_release


def build(directory, *flags):
    program = directory / "host_checks"
    sources = [
        Path(__file__).with_name("host_checks.cc"),
        loader.SOURCES / "cpu_loops.cc",
        ROOT / "benchmarks" / "cuda" / "host_grid.cc",
    ]
    options = [*flags, "-fno-strict-aliasing", f"-I{loader.SOURCES}", "-o", str(program)]
    compiler.run([*compiler.find_cxx(), *map(str, sources), *options])
    return program


def outcome(program, check):
    done = subprocess.run([str(program), check], capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    # The alignment check stands in for the fault that a GPU raises on a misaligned vector load.
    return build(
        tmp_path_factory.mktemp("sanitized"), "-O1", "-ffp-contract=off", "-fsanitize=address,alignment"
    )


@pytest.fixture(scope="module")
def fast_math(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fast_math"), "-O3", "-ffast-math")


@pytest.mark.slow
@pytest.mark.parametrize("check", ["RunnersAgree", "BadValuesAreFound", "ChunksTileTheItems"])
def test_under_sanitizers(sanitized, check):
    assert outcome(sanitized, check) == "passed\n"


@pytest.mark.slow
@pytest.mark.parametrize("check", ["BadValuesAreFound", "SizesPast32Bits"])
def test_with_fast_math(fast_math, check):
    assert outcome(fast_math, check) == "passed\n"


@pytest.mark.slow
def test_products_and_their_programs_under_the_address_sanitizer(tmp_path):
    parts = ["gemm/engine", "gemm/forms", "gemm/matrix", "gemm/product"]
    parts += [f"fusion/{name}" for name in ("binding", "loops", "program", "sweep", "tiling")]
    # One translation unit reads the standard headers only once.
    includes = [word for part in parts for word in ("-include", f"{loader.SOURCES}/{part}.cc")]
    options = ["-O1", "-w", "-fsanitize=address", f"-I{loader.SOURCES}", "-o", str(tmp_path / "checks")]
    compiler.run(
        [*compiler.find_cxx(), *includes, str(Path(__file__).with_name("matmul_checks.cc")), *options]
    )
    assert outcome(tmp_path / "checks", "") == "passed\n"
