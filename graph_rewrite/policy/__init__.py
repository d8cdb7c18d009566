"""The user's own rules, which beat the mode, the lists and the analysis."""

from __future__ import annotations

import json
import numbers
import os
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, NamedTuple

from castwise.base import files
from castwise.base.spelling import suggestion
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16, FLOAT32, LARGEST, SMALLEST

from .numbering import Place

# As if the op were on the allow list, or followed its input. A type holds in every mode.
ALLOW = "allow"
FOLLOW = "follow"
_TYPES = (FLOAT32, FLOAT16, BFLOAT16)
_FORMAT = "castwise-policy"
_VERSION = 2
# Other data will have larger values than the sample.
_HEADROOM = 4


@dataclass(frozen=True)
class Rule:
    compute: str
    # The type that the op's results are rounded to or handed on in, if not the one it computes in.
    results: str | None = None
    # Where the user wrote the rule, for the plan to quote.
    source: str = field(default="policy", compare=False)


class Range(NamedTuple):
    """Each of an op's operands and results had a largest magnitude: these are the least and the greatest."""

    low: float
    high: float

    def overflows(self, dtype: str) -> bool:
        return self.high > LARGEST[dtype] / _HEADROOM

    def vanishes(self, dtype: str) -> bool:
        return 0 < self.low < SMALLEST[dtype]


@dataclass(frozen=True)
class Policy:
    """Rules by node name and by op type. A node's rule beats its type's.

    A rule is "float32", "float16", "bfloat16", "allow" or "follow". A node name may hold `*` and
    `?`, and also matches below a prefix, such as the one that inlining a function adds.

        Policy(nodes={"head/*": "float32"}, ops={"Softmax": "follow"}).save("policy.json")

    `castwise.tune` fills the other fields: the `options` that hold where an entry point is given no others,
    the `ranges` of ops and the `shapes` of inputs that it measured, and the places of the `layers` in the
    names, by which they are found again when Keras has numbered them differently.
    """

    nodes: Mapping[str, Any] = field(default_factory=dict)
    ops: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    ranges: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, Any] = field(default_factory=dict)
    layers: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for section, check in _SECTIONS.items():
            entries = _entries(section, getattr(self, section))
            object.__setattr__(
                self, section, {str(name): check(name, entry) for name, entry in entries.items()}
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks the later fields."""
        vars(self).update(vars(Policy()), **state)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{key}={entry!r}' for key, entry in vars(self).items() if entry)})"

    def merged(self, stronger: Policy) -> Policy:
        def joined(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
            # Among patterns the last one wins, so a repeated name must move to the end.
            return {**{name: entry for name, entry in weak.items() if name not in strong}, **strong}

        return Policy(**{key: joined(getattr(self, key), getattr(stronger, key)) for key in _SECTIONS})

    def to_json(self, sources: bool = True) -> str:
        def written(rule: Any) -> Any:
            if not isinstance(rule, Rule):
                return rule
            fields = {"compute": rule.compute}
            if rule.results:
                fields["results"] = rule.results
            if sources and rule.source != Rule.source:
                fields["source"] = rule.source
            return fields if len(fields) > 1 else rule.compute

        sections = {
            key: {name: written(entry) for name, entry in getattr(self, key).items()}
            for key in _SECTIONS
            if key in _RULES or getattr(self, key)
        }
        return json.dumps({"format": _FORMAT, "version": _VERSION, **sections}, indent=2)

    @classmethod
    def from_document(cls, document: Any, where: str, cite_keys: bool = False) -> Policy:
        # With `cite_keys`, a rule's source is the key of `files.read_json5`'s document that holds it.
        sections: dict[str, dict[str, Any]] = {}
        at = None
        try:
            for section, entries in files.without_header(document, _FORMAT, _VERSION).items():
                at = section
                if section not in _SECTIONS:
                    raise ValueError(
                        f"unknown section {section!r}; a policy has 'nodes' and 'ops'"
                        + suggestion(str(section), _SECTIONS)
                    )
                sections[section] = {}
                for at, entry in _entries(section, {} if entries is None else entries).items():
                    cited = (at.where,) if cite_keys and section in _RULES else ()
                    sections[section][at] = _SECTIONS[section](at, entry, *cited)
        except ValueError as error:
            raise ValueError(f"{getattr(at, 'where', where)}: {error}") from None
        return cls(**sections)

    def save(self, path: str | os.PathLike) -> None:
        """Writes it as JSON."""
        files.write_atomically(path, self.to_json(sources=False) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike) -> Policy:
        """Reads a JSON or JSON5 file."""
        return cls.from_document(files.read_json5(path), os.fspath(path), cite_keys=True)


def _entries(section: str, given: Any) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        what = "rules" if section in _RULES else "values"
        raise ValueError(f"a policy's {section!r} must map names to {what}, not be {given!r}")
    return given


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


def _range(name: str, given: Any) -> Range:
    if not (_are_numbers(given, numbers.Real) and len(given) == 2 and 0 <= given[0] <= given[1]):
        raise ValueError(f"the range of {name!r} must be two magnitudes, the smaller first, not {given!r}")
    return Range(*map(float, given))


def _place(name: str, given: Any) -> Place:
    if not (_are_numbers(given, numbers.Integral) and len(given) == 2 and 1 <= given[0] <= given[1]):
        raise ValueError(
            f"the layer {name!r} needs a place such as [2, 3], the second of three, not {given!r}"
        )
    return int(given[0]), int(given[1])


def _shape(name: str, given: Any) -> tuple[int, ...]:
    if not (_are_numbers(given, numbers.Integral) and all(0 < size < 2**31 for size in given)):
        raise ValueError(f"the shape of {name!r} must list sizes from 1 to 2**31, not {given!r}")
    return tuple(map(int, given))


def _are_numbers(given: Any, kind: type) -> bool:
    return isinstance(given, (list, tuple)) and all(isinstance(number, kind) for number in given)


# What checks an entry of each section. Version 1 has the first two.
_SECTIONS: dict[str, Callable[[str, Any], Any]] = {
    "nodes": _rule,
    "ops": _rule,
    # options/checked.py knows these.
    "options": lambda name, given: given,
    "ranges": _range,
    "shapes": _shape,
    "layers": _place,
}
_RULES = ("nodes", "ops")
