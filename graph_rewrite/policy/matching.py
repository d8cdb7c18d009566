"""Looks a policy's rules and ranges up for the nodes of one graph."""

from __future__ import annotations

import fnmatch
import re
from typing import Iterable, Iterator

from castwise.graph_rewrite.graph import naming
from castwise.graph_rewrite.graph.precision import FLOAT32

from . import Policy, Range, Rule
from .numbering import Layers

_NAMES_SHOWN = 5


class Matcher:
    """It remembers which names found no node. `node_names` are read only if layers may have new numbers."""

    def __init__(self, policy: Policy, node_names: Iterable[str] = ()) -> None:
        layers = Layers(node_names if policy.layers else ())
        self._rules = {layers.renamed(name, policy.layers): rule for name, rule in policy.nodes.items()}
        self._ranges = {layers.renamed(name, policy.layers): range_ for name, range_ in policy.ranges.items()}
        self._ops = policy.ops
        self._patterns = [
            (name, re.compile(f"(?:.*/)?{fnmatch.translate(name)}"))
            for name in self._rules
            if set(name) & set("*?")
        ]
        self._unused_rules, self._unused_ranges = set(self._rules), set(self._ranges)
        # The beginnings of names that a call's path, which ends in a slash, may match.
        names = (*self._rules, *self._ranges)
        heads = {name[: cut.end()] for name in names for cut in re.finditer(r"[/*?\]]", name)}
        self._open_heads = [head for head in sorted(heads) if set(head) & set("*?")]
        self._plain_heads = heads.difference(self._open_heads)

    def begun_by(self, path: str) -> frozenset[str]:
        """Two calls whose paths give the same here get the same rules for the nodes that they call."""
        open_heads = (head for head in self._open_heads if fnmatch.fnmatchcase(f"/{path}", f"*/{head}"))
        return frozenset((*self._plain_heads.intersection(naming.suffixes(path)), *open_heads))

    def for_node(self, name: str, calls: str = "") -> Rule | None:
        """Its own rule, or else that of the op that it differentiates, if that says float32."""
        if not self._rules:
            return None
        own, forward = self._rule(name, calls), naming.differentiated(name)
        inherited = self._rule(forward, calls) if forward and not own else None
        return inherited if inherited == Rule(FLOAT32) else own

    def for_op(self, op: str) -> Rule | None:
        return self._ops.get(op)

    def range_of(self, name: str, calls: str = "") -> Range | None:
        """An op's gradient reads the same operands, and so has its range."""
        keys = _keys(naming.differentiated(name) or name, calls) if self._ranges else ()
        matches = [key for key in keys if key in self._ranges]
        self._unused_ranges.difference_update(matches)
        return self._ranges[matches[0]] if matches else None

    def complaints(self) -> Iterator[str]:
        """Once every node has been looked up."""
        yield from (f"the rule for node {name!r} matches no node" for name in sorted(self._unused_rules))
        names = sorted(self._unused_ranges)
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            yield f"the measured range matches no node for {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}"

    def _rule(self, name: str, calls: str) -> Rule | None:
        # The most specific rule wins: a whole name, else the last pattern given.
        matches = [key for key in _keys(name, calls) if key in self._rules]
        matches += [key for key, pattern in reversed(self._patterns) if pattern.match(calls + name)]
        self._unused_rules.difference_update(matches)
        return self._rules[matches[0]] if matches else None


def _keys(name: str, calls: str) -> tuple[str, ...]:
    return (f"/{naming.as_written(name)}", *naming.suffixes(calls + name))
