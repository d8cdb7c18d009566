"""What a stage's `apply` writes to. The nodes that it was given stay as they are."""

from __future__ import annotations

from typing import Iterable

from tensorflow.core.framework.node_def_pb2 import NodeDef

from . import view
from .marks import REWRITTEN


class Output:
    """Starts as the graph's nodes, in their given order. Each is copied when it is first changed."""

    def __init__(self, graph: view.Graph) -> None:
        self._given = graph.by_name
        self._nodes = {name: node.proto for name, node in graph.by_name.items()}

    def edit(self, name: str) -> NodeDef:
        if name in self._given and self._nodes[name] is self._given[name].proto:
            self._nodes[name] = view.copy(self._nodes[name])
        return self._nodes[name]

    def put(self, proto: NodeDef) -> None:
        """Replaces the node of that name, or adds it at the end."""
        self._nodes[proto.name] = proto

    def remove(self, name: str) -> None:
        del self._nodes[name]

    def nodes(self) -> list[NodeDef]:
        return list(self._nodes.values())


def new_node(name: str, op: str, inputs: Iterable[str], device: str, **types: int) -> NodeDef:
    """A node that a later pass will leave alone. `types` are its attributes."""
    node = NodeDef(name=name, op=op, input=inputs, device=device)
    for key, dtype in types.items():
        node.attr[key].type = dtype
    node.attr[REWRITTEN].b = True
    return node
