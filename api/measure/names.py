"""Writes what is known of a subject's ops as a policy that holds in other graphs of the same model."""

from __future__ import annotations

from typing import Any, Mapping

from castwise.graph_rewrite.graph import graph_state, naming, opinfo
from castwise.graph_rewrite.graph.marks import GRADIENT
from castwise.graph_rewrite.policy import Policy
from castwise.graph_rewrite.policy.numbering import Layers, Place

from .subjects import Subject


class Names:
    def __init__(self, subject: Subject) -> None:
        nodes = [node for node in graph_state.all_nodes(subject.graph_def) if not GRADIENT.match(node.name)]
        self._layers = Layers(naming.as_written(node.name) for node in nodes)
        self._selectors = naming.Selectors(node.name for node in nodes)
        outermost = {naming.as_written(node.name).split("/")[0] for node in nodes if node.op in opinfo.ALLOW}
        self._has_own_scope = subject.is_model or len(outermost) == 1

    def policy(self, section: str, by_node: Mapping[str, Any]) -> Policy:
        entries, places = {}, {}
        for node, entry in by_node.items():
            name, its_places = self._portable(naming.as_written(node))
            entries[name] = entry
            places.update(its_places)
        return Policy(**{section: entries}, layers=places)

    def _portable(self, name: str) -> tuple[str, dict[str, Place]]:
        if GRADIENT.match(name):
            return name, {}
        # A model's own scope is missing in 1.15's `fit`, and where a part of the model is called alone.
        scope, _, rest = name.partition("/")
        if self._has_own_scope and "/" in rest and self._selectors.is_sole(rest):
            return rest, self._layers.places(rest, below=scope)
        return self._selectors.of(name), self._layers.places(name)
