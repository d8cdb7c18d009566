"""A body after its casts are in, as the later stages see it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

from tensorflow.core.framework.node_def_pb2 import NodeDef

from . import shapes
from .device import Machine
from .options import Options
from .plan import Edit
from .program import Body, Program
from .view import Graph


@dataclass
class Draft:
    """A stage replaces `nodes`, and files an `Edit` with its reason for each change that it makes."""

    nodes: list[NodeDef]
    # The body as it was before the casts; its `fed` and `fetched` nodes keep their names in `nodes`.
    body: Body
    program: Program
    options: Options
    machine: Machine
    # Whether the graph will run only in this process, uncompiled, and our kernels load.
    may_use_own_ops: Callable[[], bool]
    edits: list[Edit] = field(default_factory=list)

    def view(self) -> Graph:
        """`nodes` with their edges and shapes."""
        graph = Graph(self.nodes, self.program.signatures)
        fed = {graph.by_name[node.name] for node in self.body.fed}
        shapes.annotate(graph, self.body.argument_shapes, fed, self.program.library)
        return graph
