"""The changes that the memory stage makes."""

from __future__ import annotations

import dataclasses

from castwise.graph_rewrite.graph.marks import REWRITTEN
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch


@dataclasses.dataclass
class Recompute(Patch):
    """The node gets a copy, for some of its consumers."""

    copy: str
    # Each is a node, which may be a copy too, and the index of its input.
    readers: tuple[tuple[str, int], ...]

    def write(self, build: Builder) -> None:
        proto = build.copy(build.graph.by_name[self.name], self.copy)
        if REWRITTEN not in proto.attr:
            proto.attr[REWRITTEN].b = True
        for consumer, index in self.readers:
            build.rewire(consumer, index, self.copy)


class Drop(Patch):
    def write(self, build: Builder) -> None:
        build.remove(self.name)


@dataclasses.dataclass
class Wait(Patch):
    gate: str

    def write(self, build: Builder) -> None:
        build.edit(self.name).input.append(f"^{self.gate}")
