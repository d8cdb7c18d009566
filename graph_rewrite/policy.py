"""The user's own rules, which beat the mode, the lists and the analysis."""

from __future__ import annotations

import fnmatch
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple

from . import files
from .precision import BFLOAT16, FLOAT16, FLOAT32

# As if the op were on the allow list, or followed its input. A type holds in every mode.
ALLOW = "allow"
FOLLOW = "follow"
_TYPES = (FLOAT32, FLOAT16, BFLOAT16)
_FORMAT = "castwise-policy"
_VERSION = 1


class Rule(NamedTuple):
    compute: str
    # The type that the op's results are rounded to or handed on in, if not the one it computes in.
    results: str | None = None
    # Where the user wrote the rule, for the plan to quote.
    source: str = "policy"


@dataclass(frozen=True)
class Policy:
    """Rules by node name and by op type. A node's rule beats its type's.

    A rule is "float32", "float16", "bfloat16", "allow" or "follow". A node name may hold `*` and
    `?`, and also matches below a prefix, such as the one that inlining a function adds.

        Policy(nodes={"head/*": "float32"}, ops={"Softmax": "follow"}).save("policy.json")
    """

    nodes: Mapping[str, Any] = field(default_factory=dict)
    ops: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for section in ("nodes", "ops"):
            rules = getattr(self, section)
            if not isinstance(rules, Mapping):
                raise ValueError(f"a policy's {section!r} must map names to rules, not be {rules!r}")
            object.__setattr__(self, section, {name: _rule(name, rule) for name, rule in rules.items()})

    def __bool__(self) -> bool:
        return bool(self.nodes or self.ops)

    def merged(self, stronger: Policy) -> Policy:
        return Policy({**self.nodes, **stronger.nodes}, {**self.ops, **stronger.ops})

    def to_json(self) -> str:
        def section(rules: Mapping[str, Rule]) -> dict[str, Any]:
            return {name: r.compute if r == Rule(r.compute) else r._asdict() for name, r in rules.items()}

        document = {"format": _FORMAT, "version": _VERSION}
        return json.dumps({**document, "nodes": section(self.nodes), "ops": section(self.ops)}, indent=2)

    @classmethod
    def from_document(cls, document: Any, where: str) -> Policy:
        try:
            sections = files.without_header(document, _FORMAT, _VERSION)
            unknown = sorted(set(sections) - {"nodes", "ops"})
            if unknown:
                raise ValueError(f"unknown section {unknown[0]!r}; a policy has 'nodes' and 'ops'")
            return cls(**sections)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None

    def save(self, path: str | os.PathLike) -> None:
        files.write_atomically(path, self.to_json() + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike) -> Policy:
        return cls.from_document(files.read_json5(path), os.fspath(path))


def _rule(name: str, given: Any) -> Rule:
    try:
        rule = (
            Rule(**given) if isinstance(given, Mapping) else given if isinstance(given, Rule) else Rule(given)
        )
    except TypeError:
        rule = Rule("")
    if (
        not isinstance(name, str)
        or rule.compute not in (*_TYPES, ALLOW, FOLLOW)
        or rule.results not in (*_TYPES, None)
    ):
        choices = ", ".join((*_TYPES, ALLOW, FOLLOW))
        raise ValueError(f"the rule for {name!r} must be one of {choices}, not {given!r}")
    return rule


class Matcher:
    """Looks rules up for the nodes of one graph, and remembers which node rules found no node."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._patterns = [
            (name, re.compile(f"(?:.*/)?{fnmatch.translate(name)}"))
            for name in policy.nodes
            if set(name) & set("*?")
        ]
        self.unused = set(policy.nodes)

    def for_node(self, path: str) -> Rule | None:
        if not self._policy.nodes:
            return None
        scopes = path.split("/")
        suffixes = ("/".join(scopes[start:]) for start in range(len(scopes)))
        # The most specific rule wins: a whole name, else the last pattern given.
        matches = [name for name in suffixes if name in self._policy.nodes]
        matches += [name for name, pattern in reversed(self._patterns) if pattern.match(path)]
        self.unused.difference_update(matches)
        return self._policy.nodes[matches[0]] if matches else None

    def for_op(self, op: str) -> Rule | None:
        return self._policy.ops.get(op)
