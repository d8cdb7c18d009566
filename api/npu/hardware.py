"""Settings that concern only an NPU: accepted, named once, and ignored."""

from __future__ import annotations

from typing import Any, Collection

from castwise.base import notices
from castwise.base.spelling import suggestion
from castwise.graph_rewrite.options.checked import KEYS, misspelt


def ignore(owner: str, keys: Collection[str]) -> None:
    for key in filter(misspelt, keys):
        raise TypeError(f"{owner} has no setting {key!r}{suggestion(key, KEYS)}")
    if keys:
        notices.warn_once(f"ignoring {owner} settings that concern other hardware: {', '.join(sorted(keys))}")


class HardwareConfig:
    """Stands for `ProfilingConfig`, `DumpConfig` and their kin, which `NPURunConfig` names as ignored."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(kwargs)
