"""Finds the feeds that `Session.partial_run` is sure to have been given by the time that a node runs.

It may fetch a tensor before all feeds are given, so no fetch may come to need more. The domain is sets of
feeds, as bits. They go forward to the fetches, and then backward: a node that serves `f(a)` and `g(a, b)` has
only `a` at hand.
"""

from __future__ import annotations

from typing import Iterable

from castwise.graph_rewrite.graph.view import Graph, Node
from castwise.graph_rewrite.graph.walk import propagate


def feeds_at_hand(graph: Graph, fetched: Iterable[Node]) -> dict[Node, int]:
    # A function gets all its arguments at once.
    feeds = [node for node in graph.fed if node.op != "_Arg"]
    if len(feeds) < 2:
        return dict.fromkeys(graph, ~0)
    needed = propagate(graph, {node: 1 << index for index, node in enumerate(feeds)})
    missing = propagate(graph, {node: ~needed[node] for node in fetched}, backwards=True)
    return {node: ~bits for node, bits in missing.items()}
