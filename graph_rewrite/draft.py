"""A body after its casts are in, as the later stages see it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

from tensorflow.core.framework.node_def_pb2 import NodeDef

from .analysis.program import Body, Program
from .devices.device import Machine
from .graph import sizes
from .graph.view import Graph
from .options.checked import Options
from .plan import Edit

# These may be named after a tensor such as `split:1`, which reads like the unrelated node `split_1`.
_SHAPED_AS_INPUT = ("Cast", "Identity", "Enter", "ReadVariableOp")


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
        """`nodes` with their edges, and the sizes of the nodes that they were made from."""
        graph = Graph(self.nodes, self.program.signatures)
        for node in graph:
            # A new op is named after the one that it copies or converts.
            stem = self.body.graph.by_name.get(node.name.partition("/castwise")[0])
            is_copy = stem and stem.op == node.op and node.op not in _SHAPED_AS_INPUT
            original = self.body.graph.by_name.get(node.name) or (stem if is_copy else None)
            node.runs = original.runs if original else max((t.node.runs for t in node.inputs), default=1)
            # Nearly all other new ops are elementwise.
            largest = sorted(node.inputs, key=lambda tensor: sizes.elements(tensor.likely) or 0)[-1:]
            for tensor, like in zip(node.outputs, original.outputs if original else largest):
                tensor.shape, tensor.likely, tensor.guessed = like.shape, like.likely, like.guessed
        return graph
