"""What an op's name says that still holds in another graph of the same model."""

from __future__ import annotations

import collections
import re
from typing import Iterable, Iterator

# What inlining a call, a branch or a loop's body puts before a name.
_INLINING = re.compile(r"^(?:.*/)?(?:(?:Stateful)?PartitionedCall(?:_\d+)*|_\d+)/")
# Grappler renames a matmul that takes over a transpose.
_FOLDED = "ArithmeticOptimizer/FoldTransposeIntoMatMul_"
_GRADIENT_SCOPE = re.compile(r"(?:.*/)?(?:gradient_tape|gradients(?:_\d+)?)/")
_GRADIENT_SUFFIX = re.compile(r"_grad(_\d+)?$")


def as_written(name: str) -> str:
    """The op's name in the function that it was traced in."""
    return _INLINING.sub("", name).replace(_FOLDED, "")


def spellings(name: str) -> tuple[str, ...]:
    """As written, and as a function's definition renames an op after which it has named a result."""
    written = as_written(name)
    return (written,) if "/" in written else (written, f"{written}_0")


def gradient_scope(name: str) -> str:
    """The name up to its innermost gradient scope; empty if it has none.

    Anyone may open such a scope, so with a whole program at hand, ask `Backward` what is a gradient.
    """
    match = _GRADIENT_SCOPE.match(name) if "gradient" in name else None
    return match.group() if match else ""


def differentiated(name: str) -> str | None:
    """The op whose gradient this one is part of. TensorFlow names a scope after it."""
    prefix = gradient_scope(name)
    scope = name[len(prefix) :].rpartition("/")[0] if prefix else ""
    return _GRADIENT_SUFFIX.sub("", scope) or None


def suffixes(path: str) -> Iterator[str]:
    """The path, and what is left of it without each of its scopes."""
    return (path[cut.end() :] for cut in re.finditer("^|/", path))


class Selectors:
    """Names for rules. A rule matches below any scope, so `MatMul` would also be for `dense/MatMul`."""

    def __init__(self, names: Iterable[str]) -> None:
        forward = {as_written(name) for name in names if not gradient_scope(name)}
        self._bearers = collections.Counter(suffix for name in forward for suffix in suffixes(name))

    def is_sole(self, suffix: str) -> bool:
        return self._bearers[suffix] <= 1

    def of(self, name: str) -> str:
        written = as_written(name)
        return written if self.is_sole(written) else f"/{written}"
