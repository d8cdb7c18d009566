"""The library of `CastwiseFused`, the CPU op that runs a chain of cheap ops in one pass over memory.

csrc/fusion/program.h defines its programs, and graph_rewrite/fusion writes them.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from castwise.ops import loader
from castwise.ops.compiler import Library, Unit

OP = "CastwiseFused"


def load() -> tuple[Path, Any]:
    """The library's path and its module of raw ops. Raises `loader.BuildError` if it cannot be had."""
    return _library.get()


def _recipe() -> Library:
    sources = loader.SOURCES / "fusion"
    # Each step is a loop of its own, so contraction joins operations only within a polynomial.
    loops = [*loader.LOOP_FLAGS, "-ffp-contract=fast"]
    flags = {"op": ["-O1"], "loops": loops, "sweep": ["-O2"], "tiling": ["-O1"], "program": ["-O1"]}
    return Library("fusion", [Unit(sources / f"{name}.cc", chosen) for name, chosen in flags.items()])


_library = loader._Once(_recipe, loader._open_ops)
