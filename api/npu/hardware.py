"""Settings that concern only an NPU: accepted, named once, and ignored."""

from __future__ import annotations

import contextlib
import enum
from typing import Any, Callable, Collection, ContextManager, Iterator

from castwise.base import notices
from castwise.base.spelling import suggestion
from castwise.graph_rewrite.options.checked import KEYS, misspelt


def ignore(owner: str, keys: Collection[str]) -> None:
    for key in filter(misspelt, keys):
        raise TypeError(f"{owner} has no setting {key!r}{suggestion(key, KEYS)}")
    if keys:
        notices.warn_once(f"ignoring {owner} settings that concern other hardware: {', '.join(sorted(keys))}")


def setting(name: str) -> Callable[..., None]:
    """A function that only sets up an NPU."""
    return lambda *args, **kwargs: ignore("the adapter's", [name])


def scope(name: str) -> Callable[..., ContextManager[None]]:
    """A scope that only steers an NPU's compiler."""

    @contextlib.contextmanager
    def ignored(*args: Any, **kwargs: Any) -> Iterator[None]:
        ignore("the adapter's", [name])
        yield

    return ignored


class NpuExecutePlacement(enum.Enum):
    ALL, CUBE, VECTOR, TAISHAN, DVPP, HOST = "all", "cube", "vector", "taishan", "dvpp", "host"


class HardwareConfig:
    """Stands for `ProfilingConfig`, `DumpConfig` and their kin, which `NPURunConfig` names as ignored."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(kwargs)
