"""A patch is one change to a graph, as plain data. A Plan stores it as an Edit, so it can be replayed."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterable

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph
from castwise.graph_rewrite.plan import Edit

from .builder import Builder

_KINDS: dict[str, type[Patch]] = {}


@dataclasses.dataclass
class Patch:
    """A subclass adds fields of plain data. Its name, in lower case, is the kind of its edits."""

    name: str
    reason: str

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__.lower()] = cls

    def write(self, build: Builder) -> None:
        """Makes the change. It decides nothing, and reads no shapes, since a replay runs no analysis."""

    def as_edit(self, stage: str, body: Body) -> Edit:
        fields = tuple(vars(self).items())[2:]
        return Edit(
            type(self).__name__.lower(), self.name, self.reason, body.name, body.number, stage, fields
        )


def from_edit(edit: Edit) -> Patch:
    return _KINDS[edit.kind](edit.name, edit.reason, **dict(edit.change))


def apply(graph: Graph, patches: Iterable[Any]) -> list[NodeDef]:
    """The graph's nodes with the patches written, each starting at the node that it names."""
    build = Builder(graph)
    for patch in patches:
        if patch.name in graph.by_name:
            build.at(graph.by_name[patch.name])
        patch.write(build)
    return build.nodes()
