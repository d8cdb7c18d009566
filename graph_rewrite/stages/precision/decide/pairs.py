"""Finds the ops that must have one type: a cuDNN op, and the gradients that it saves a buffer for.

The buffer's layout depends on that type, and a cast would corrupt it.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Node

_GRADIENTS = opinfo.NORM_GRADIENTS | opinfo.RECURRENT_GRADIENTS
# Every such op gives what it saves after its first three results.
_SAVED = slice(3, None)


class Pair(NamedTuple):
    # The forward op comes first. A gradient whose forward op is elsewhere stands alone.
    ops: list[Node]
    # The Identity ops that pass a buffer on under the ops' float type.
    carriers: list[Node]
    # False if the buffer comes from, or goes to, anything else.
    is_whole: bool


def find(graph: Graph) -> Iterator[Pair]:
    paired: set[Node] = set()
    for node in graph:
        if node.op in opinfo.NORMS or node.op in opinfo.RECURRENT:
            pair = _from_forward(node, graph)
            paired.update(pair.ops)
            yield pair
        elif node.op in _GRADIENTS and node not in paired:
            yield Pair([node], [], is_whole=False)


def _from_forward(forward: Node, graph: Graph) -> Pair:
    ops, carriers, is_whole = [forward], [], True
    pending = [(tensor, tensor.slot.lowerable) for tensor in forward.outputs[_SAVED]]
    for tensor, has_type in pending:
        for user, _ in tensor.uses:
            if user.op == "Identity" and user not in graph.fed and user not in graph.fetched:
                carriers += [user] * has_type
                pending.append((user.outputs[0], has_type))
            elif user.op not in _GRADIENTS:
                is_whole &= user.op in opinfo.IGNORE_VALUES
            elif user not in ops:
                ops.append(user)
    return Pair(ops, carriers, is_whole)
