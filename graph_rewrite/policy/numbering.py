"""Finds a layer again in a model that was built anew, where Keras may have named it `dense_4` for `dense_1`.

Its number has changed, but not its place among the layers of its kind: it is still the second of three.
"""

from __future__ import annotations

import collections
import re
from typing import Iterable, Iterator, Mapping, Tuple

from castwise.graph_rewrite.graph import naming

# Counted from 1, and how many there are.
Place = Tuple[int, int]
_NUMBERS = re.compile(r"(_\d+)*$")


class Layers:
    """The name scopes of a graph, in groups that share a parent and differ only in their numbers."""

    def __init__(self, node_names: Iterable[str]) -> None:
        groups: dict[str, dict[str, set[str]]] = collections.defaultdict(lambda: collections.defaultdict(set))
        for scope in {(naming.differentiated(name) or name).rpartition("/")[0] for name in node_names}:
            while scope:
                parent, _, label = scope.rpartition("/")
                groups[_stem(label)][parent].add(label)
                scope = parent
        self._groups = {
            stem: {parent: sorted(labels, key=_numbers) for parent, labels in by_parent.items()}
            for stem, by_parent in groups.items()
        }

    def places(self, name: str, below: str = "") -> dict[str, Place]:
        """Of each scope in a node's name, which goes on from the scope `below`."""
        found, parent, scope = {}, below, ""
        for label in name.split("/")[:-1]:
            group, scope = self._groups.get(_stem(label), {}).get(parent, []), _joined(scope, label)
            if label in group:
                found[scope] = group.index(label) + 1, len(group)
            parent = _joined(parent, label)
        return found

    def renamed(self, name: str, places: Mapping[str, Place]) -> str:
        """What a name from another graph is in this one. If that is in doubt, it stays as it is."""
        *scopes, last = name.split("/")
        if not scopes or scopes[0] not in places:
            return name
        parents = self._groups.get(_stem(scopes[0]), {})
        paths = [
            (parent.count("/") + bool(parent), path)
            for parent in parents
            for path in self._find(parent, scopes, places)
        ]
        # Names begin at a model's own layers, so a like group deeper down is not meant.
        outermost = min((depth for depth, _ in paths), default=0)
        found = {"/".join([*path, last]) for depth, path in paths if depth == outermost}
        return found.pop() if len(found) == 1 else name

    def _find(self, parent: str, scopes: list[str], places: Mapping[str, Place]) -> Iterator[list[str]]:
        path = []
        for depth, label in enumerate(scopes, 1):
            group = self._groups.get(_stem(label), {}).get(parent, [])
            place, count = places.get("/".join(scopes[:depth]), (0, 0))
            if place and count == len(group):
                label = group[place - 1]
            elif label not in group:
                return
            path.append(label)
            parent = _joined(parent, label)
        yield path


def _stem(label: str) -> str:
    return _NUMBERS.sub("", label, count=1)


def _numbers(label: str) -> list[int]:
    return [int(number) for number in label[len(_stem(label)) :].split("_")[1:]]


def _joined(parent: str, label: str) -> str:
    return f"{parent}/{label}" if parent else label
