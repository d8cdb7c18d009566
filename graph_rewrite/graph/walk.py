"""The three ways in which analyses and stages walk a graph."""

from __future__ import annotations

from typing import Callable, Container, Iterable, Iterator, Mapping, TypeVar

from .view import Graph, Node, Tensor, is_back_edge

T = TypeVar("T")


def reachable(
    starts: Iterable[T],
    step: Callable[[T], Iterable[T]],
    limit: int | None = None,
    seen: set[T] | None = None,
) -> Iterator[T]:
    """Yields the starts and all that `step` leads to from them, breadth first, each once.

    It stops after `limit` items. Walks that share `seen` yield nothing that an earlier one has.
    """
    seen = set() if seen is None else seen
    pending, count = list(starts), 0
    for item in pending:
        if item not in seen:
            if count == limit:
                return
            seen.add(item)
            count += 1
            yield item
            pending.extend(step(item))


def skip(tensor: Tensor, ops: Container[str]) -> Tensor:
    """Looks through a chain of `ops`, by their first inputs, to the tensor before it."""
    while tensor.node.op in ops:
        tensor = tensor.node.inputs[0]
    return tensor


def propagate(
    graph: Graph, bits: Mapping[Node, int], backwards: bool = False, cut: Container[Node] = ()
) -> dict[Node, int]:
    """For each node, the union of its own `bits` and those of all that it depends on, in any iteration.

    With `backwards`, it gets those of all that depends on it. The nodes in `cut` depend on nothing.
    """
    found = {**dict.fromkeys(graph, 0), **bits}
    edges = [(source, node) for node in graph if node not in cut for source in dependencies(node)]
    # The edges are in order, so only a loop calls for another round.
    has_loop = any(map(is_back_edge, graph))
    if backwards:
        edges = [(node, source) for source, node in reversed(edges)]
    while True:
        before = dict(found)
        for start, end in edges:
            found[end] |= found[start]
        if not has_loop or found == before:
            return found


def dependencies(node: Node) -> list[Node]:
    """The producers of its inputs, back edges included, and its control dependencies."""
    return [tensor.node for tensor in node.inputs] + node.controls


def consumers(node: Node) -> list[Node]:
    """The nodes that read its results, once for each use."""
    return [user for tensor in node.outputs for user, _ in tensor.uses]
