"""Translates Ascend's two rule files, `modify_mixlist` and `customize_dtypes`, into policies."""

from __future__ import annotations

import re
import unicodedata
from typing import Any, Collection, Iterator

from castwise.base import files, notices
from castwise.base.spelling import suggestion
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16, FLOAT32

from . import ALLOW, FOLLOW, Policy, Rule, op_names

_LISTS = {"black-list": FLOAT32, "white-list": ALLOW, "gray-list": FOLLOW}
_ACTIONS = ("to-add", "to-remove")

_FLOATS = {
    **dict.fromkeys(("float32", "float", "fp32"), FLOAT32),
    **dict.fromkeys(("float16", "half", "fp16"), FLOAT16),
    **dict.fromkeys(("bfloat16", "bf16"), BFLOAT16),
}
_OTHER_TYPES = re.compile(r"[qu]{0,2}int\d+|bool|double|float64|complex\d+|string")
# Names hold no colon, so the colons alone divide a line.
_DTYPES_RULE = re.compile(
    r"(?:optype::(?P<op>[^:]+):|(?P<node>[^:]+)::)inputdtype:(?P<inputs>[^:]*?)(?:outputdtype:(?P<outputs>[^:]*))?",
    re.IGNORECASE,
)


def read_mixlist(path: str) -> Policy:
    document = files.read_json5(path)
    if not isinstance(document, dict):
        raise ValueError(f"{path}:1: expected an object with 'black-list', 'white-list' or 'gray-list'")
    added: dict[str, Rule] = {}
    removed: dict[str, Rule] = {}
    for list_name, key, section in _members(document, _LISTS):
        if not isinstance(section, dict):
            raise ValueError(f"{key.where}: {key!r} must be an object with 'to-add' or 'to-remove'")
        for action, action_key, names in _members(section, _ACTIONS):
            for op, where in _ops(action_key, names):
                if action == "to-add":
                    _add(added, op, Rule(_LISTS[list_name], source=where))
                elif _list_of(op) == _LISTS[list_name]:
                    _add(removed, op, Rule(FLOAT32 if _list_of(op) == FOLLOW else FOLLOW, source=where))
                else:
                    notices.info_once(
                        f"{where}: {op} is not on castwise's {list_name}, so it stays where it is"
                    )
    # Files move an op by removing it from one list and adding it to the other.
    return Policy(ops={**_with_later_versions(removed), **_with_later_versions(added)})


def _list_of(op: str) -> str:
    """An op that is on no list stays in float32, like one that is denied."""
    return ALLOW if op in opinfo.ALLOW else FOLLOW if op in opinfo.FOLLOW else FLOAT32


def _members(members: dict[files.Text, Any], known: Collection[str]) -> Iterator[tuple[str, files.Text, Any]]:
    """The members that are not empty, each with the usual spelling of its key."""
    spellings = {name.replace("-", ""): name for name in known}
    for key, value in members.items():
        name = spellings.get(re.sub(r"[-_\s]", "", key.lower()))
        if name is None:
            raise ValueError(f"{key.where}: expected {' or '.join(map(repr, known))}, not {key!r}")
        if value not in (None, "", [], {}):
            yield name, key, value


def _ops(key: files.Text, names: Any) -> Iterator[tuple[str, str]]:
    for entry in names if isinstance(names, list) else [names]:
        if not isinstance(entry, files.Text):
            raise ValueError(f"{key.where}: {key!r} must list op types as strings, but holds {entry!r}")
        for name in entry.replace(",", " ").split():
            op = op_names.translate(name, entry.where)
            if op:
                yield op, entry.where


def read_dtypes(path: str) -> Policy:
    nodes: dict[str, Rule] = {}
    ops: dict[str, Rule] = {}
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        # A Chinese keyboard types full-width colons and commas.
        text = re.split("#|//", unicodedata.normalize("NFKC", line))[0].strip()
        if not text:
            continue
        where = f"{path}:{number}"
        files.check_decoded(text, where)
        parts = _DTYPES_RULE.fullmatch("".join(text.split()))
        if not parts:
            raise ValueError(
                f"{where}: expected <node>::InputDtype:<types>,OutputDtype:<types> or "
                f"OpType::<op>:InputDtype:<types>,OutputDtype:<types>, not {text[:200]!r}"
            )
        rule = _dtypes_rule(_floats(parts["inputs"], where), _floats(parts["outputs"] or "", where), where)
        name = parts["node"] or op_names.translate(parts["op"], where)
        if rule and name:
            _add(nodes if parts["node"] else ops, name, rule)
    if not (nodes or ops):
        notices.warn_once(f"{path} holds no rule that applies")
    return Policy(nodes, _with_later_versions(ops))


def _floats(names: str, where: str) -> list[str]:
    """The float types in a list. The others are those of shapes, axes and masks."""
    types = [re.sub("^dt_", "", name) for name in names.lower().split(",") if name]
    for name in types:
        if name not in _FLOATS and not _OTHER_TYPES.fullmatch(name):
            raise ValueError(f"{where}: unknown type {name!r}{suggestion(name, _FLOATS)}")
    return [_FLOATS[name] for name in types if name in _FLOATS]


def _dtypes_rule(inputs: list[str], outputs: list[str], where: str) -> Rule | None:
    if not inputs:
        notices.warn_once(f"{where}: ignoring this rule, whose inputs are not float32, float16 or bfloat16")
        return None
    # A third input is a bias, which TensorFlow adds in an op of its own, in the type of the results.
    compute = inputs[0]
    if compute not in inputs[1:2] and len(inputs) > 1:
        notices.warn_once(
            f"{where}: a TensorFlow op has one type for both operands, so this rule uses float32"
        )
        compute = FLOAT32
    results = outputs[0] if outputs and outputs[0] != compute else None
    if results and FLOAT32 not in (compute, results):
        raise ValueError(f"{where}: {compute} inputs can give {compute} or float32 results, not {results}")
    return Rule(compute, results, where)


def _add(rules: dict[str, Rule], name: str, rule: Rule) -> None:
    earlier = rules.setdefault(name, rule)
    if earlier != rule:
        raise ValueError(f"{rule.source}: the rule for {name} contradicts the one at {earlier.source}")


def _with_later_versions(rules: dict[str, Rule]) -> dict[str, Rule]:
    return {**{later: rule for op, rule in rules.items() for later in op_names.later_versions(op)}, **rules}
