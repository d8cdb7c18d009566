"""Converts between a Plan's edits and the named tuples in a stage's edits.py.

Such a tuple's class names the edit's kind. Its fields are `name`, `reason`, and then any plain data.
"""

from __future__ import annotations

import collections
from typing import Any, Iterable, NamedTuple, Sequence, TypeVar, Union

from castwise.graph_rewrite.graph.body import Body

from . import Decision, Edit

T = TypeVar("T")
# One stage's part of a plan, for one body.
Entries = Sequence[Union[Decision, Edit]]


class Remark(NamedTuple):
    """Why a stage leaves a node alone that a user may expect it to change."""

    name: str
    reason: str
    is_warning: bool = False


def as_notes(remarks: Iterable[Remark]) -> list[str]:
    names = collections.defaultdict(list)
    for remark in remarks:
        names[remark.reason].append(remark.name)
    return [
        f"{reason} ({first}{f' and {len(rest)} more' if rest else ''})"
        for reason, (first, *rest) in names.items()
    ]


def as_entries(changes: Iterable[Any], stage: str, body: Body) -> list[Decision | Edit]:
    def edit(change: Any) -> Edit:
        fields = tuple(change._asdict().items())[2:]
        kind = type(change).__name__.lower()
        return Edit(kind, change.name, change.reason, body.name, body.number, stage, fields)

    return [
        change if isinstance(change, Decision) else edit(change)
        for change in changes
        if not isinstance(change, Remark)
    ]


def of_kind(kind: type[T], entries: Entries) -> list[T]:
    make: Any = kind
    name = kind.__name__.lower()
    edits = (entry for entry in entries if isinstance(entry, Edit) and entry.kind == name)
    return [make(edit.name, edit.reason, **dict(edit.change)) for edit in edits]
