"""The user's own rules, which beat the mode, the lists and the analysis."""

from __future__ import annotations

import fnmatch
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any, Mapping

from castwise.base import files
from castwise.base.spelling import suggestion
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16, FLOAT32

# As if the op were on the allow list, or followed its input. A type holds in every mode.
ALLOW = "allow"
FOLLOW = "follow"
_TYPES = (FLOAT32, FLOAT16, BFLOAT16)
_SECTIONS = ("nodes", "ops")
_FORMAT = "castwise-policy"
_VERSION = 1


@dataclass(frozen=True)
class Rule:
    compute: str
    # The type that the op's results are rounded to or handed on in, if not the one it computes in.
    results: str | None = None
    # Where the user wrote the rule, for the plan to quote.
    source: str = field(default="policy", compare=False)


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
        for section in _SECTIONS:
            rules = getattr(self, section)
            if not isinstance(rules, Mapping):
                raise ValueError(f"a policy's {section!r} must map names to rules, not be {rules!r}")
            object.__setattr__(self, section, {str(name): _rule(name, rule) for name, rule in rules.items()})

    def __bool__(self) -> bool:
        return bool(self.nodes or self.ops)

    def merged(self, stronger: Policy) -> Policy:
        # Among patterns the last one wins, so a repeated name must move to the end.
        nodes = {name: rule for name, rule in self.nodes.items() if name not in stronger.nodes}
        return Policy({**nodes, **stronger.nodes}, {**self.ops, **stronger.ops})

    def to_json(self, sources: bool = True) -> str:
        def written(rule: Rule) -> Any:
            fields = {"compute": rule.compute}
            if rule.results:
                fields["results"] = rule.results
            if sources and rule.source != Rule.source:
                fields["source"] = rule.source
            return fields if len(fields) > 1 else rule.compute

        sections = {key: {n: written(rule) for n, rule in getattr(self, key).items()} for key in _SECTIONS}
        return json.dumps({"format": _FORMAT, "version": _VERSION, **sections}, indent=2)

    @classmethod
    def from_document(cls, document: Any, where: str, cite_lines: bool = False) -> Policy:
        """With `cite_lines`, a rule's source is the line of `files.read_json5`'s document that holds it."""
        sections: dict[str, dict[str, Rule]] = {}
        at = None
        try:
            for section, rules in files.without_header(document, _FORMAT, _VERSION).items():
                at = section
                if section not in _SECTIONS:
                    raise ValueError(f"unknown section {section!r}; a policy has 'nodes' and 'ops'")
                if not isinstance(rules, (Mapping, type(None))):
                    raise ValueError(f"a policy's {section!r} must map names to rules, not be {rules!r}")
                sections[section] = {}
                for at, rule in (rules or {}).items():
                    sections[section][at] = _rule(at, rule, at.where if cite_lines else Rule.source)
        except ValueError as error:
            raise ValueError(f"{getattr(at, 'where', where)}: {error}") from None
        return cls(**sections)

    def save(self, path: str | os.PathLike) -> None:
        files.write_atomically(path, self.to_json(sources=False) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike) -> Policy:
        return cls.from_document(files.read_json5(path), os.fspath(path), cite_lines=True)


def _rule(name: Any, given: Any, source: str = Rule.source) -> Rule:
    if not isinstance(name, str):
        raise ValueError(f"a rule's name must be a string, not {name!r}")
    if isinstance(given, Rule):
        given = vars(given)
    fields = dict(given) if isinstance(given, Mapping) else {"compute": given}
    compute, results = fields.pop("compute", None), fields.pop("results", None)
    source = fields.pop("source", source)
    if fields:
        raise ValueError(f"the rule for {name!r} has 'compute' and 'results', but no {next(iter(fields))!r}")
    choices = (*_TYPES, ALLOW, FOLLOW)
    if compute not in choices:
        raise ValueError(
            f"the rule for {name!r} must be one of {', '.join(choices)}, not {given!r}"
            f"{suggestion(str(compute), choices)}"
        )
    possible = {FLOAT32: _TYPES, ALLOW: (FLOAT32,), FOLLOW: ()}.get(compute, (compute, FLOAT32))
    if results is not None and results not in possible:
        raise ValueError(
            f"the rule for {name!r} is {compute}, so its results cannot be {results!r}: "
            + (f"use {' or '.join(possible)}" if possible else "leave them out")
        )
    return Rule(str(compute), results and str(results), str(source))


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
        # The beginnings of rules that a call's path, which ends in a slash, may match.
        heads = {name[: cut.end()] for name in policy.nodes for cut in re.finditer(r"[/*?\]]", name)}
        self._open_heads = [head for head in sorted(heads) if set(head) & set("*?")]
        self._plain_heads = heads.difference(self._open_heads)

    def begun_by(self, path: str) -> frozenset[str]:
        """Two calls whose paths give the same here get the same rules for the nodes that they call."""
        suffixes = (path[cut.end() :] for cut in re.finditer("^|/", path))
        open_heads = (head for head in self._open_heads if fnmatch.fnmatchcase(f"/{path}", f"*/{head}"))
        return frozenset((*self._plain_heads.intersection(suffixes), *open_heads))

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
