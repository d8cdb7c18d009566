"""`Session.partial_run` may fetch a tensor before all feeds are given, so no fetch may come to need more."""

from __future__ import annotations

from typing import Iterable

from castwise.graph_rewrite.graph.view import Graph, Node

_ALL = -1


def feeds_at_hand(graph: Graph, fetched: Iterable[Node]) -> dict[Node, int]:
    """For each node, a bit for each feed that is sure to have been given by the time that it runs."""
    at_hand = dict.fromkeys(graph, _ALL)
    # A function gets all its arguments at once.
    feeds = [node for node in graph.fed if node.op != "_Arg"]
    if len(feeds) < 2:
        return at_hand
    edges = [(source, node) for node in graph for source in (*(t.node for t in node.inputs), *node.controls)]
    unneeded = {**at_hand, **{node: ~(1 << index) for index, node in enumerate(feeds)}}
    _intersect_along(edges, unneeded)
    at_hand.update({node: ~unneeded[node] for node in fetched})
    _intersect_along([(node, source) for source, node in reversed(edges)], at_hand)
    return at_hand


def _intersect_along(edges: list[tuple[Node, Node]], bits: dict[Node, int]) -> None:
    """The edges are in order, so only those that close a loop call for another round."""
    changed = True
    while changed:
        changed = False
        for start, end in edges:
            before, bits[end] = bits[end], bits[end] & bits[start]
            changed |= before != bits[end]
