"""Turns parsed JSON into named tuples and dataclasses, and holds each field to its annotation."""

from __future__ import annotations

import functools
import inspect
import typing
from typing import Any, Tuple, Union

from castwise.base import files

_PAIRS = Tuple[Tuple[str, Any], ...]
_WORDS = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def read(kind: Any, value: Any, where: str = "") -> Any:
    """Raises `ValueError` with the place of a field that does not fit, or `RecursionError`."""
    if kind is Any:
        return _frozen(value)
    if kind in _WORDS:
        return value if kind is float and type(value) is int else _checked(kind, value, where)
    if kind == _PAIRS:
        return _frozen(_checked(dict, value, where))
    origin = getattr(kind, "__origin__", None)
    parts = kind.__args__ if origin else []
    if origin is Union:
        return None if value is None else read(parts[0], value, where)
    if origin is tuple:
        items = _checked(list, value, where)
        kinds = parts[:1] * len(items) if parts[-1] is ... else parts
        if len(kinds) != len(items):
            raise ValueError(f"{where} must have {len(kinds)} items, not {len(items)}")
        return tuple([read(part, item, f"{where}[{i}]") for i, (part, item) in enumerate(zip(kinds, items))])
    fields, required = _fields(kind)
    given, prefix = _checked(dict, value, where), f"{where}." * bool(where)
    for name in sorted((given.keys() - fields.keys()) | (required - given.keys())):
        raise ValueError(f"the field {prefix}{name[:80]} is {'unknown' if name in given else 'missing'}")
    return kind(**{name: read(fields[name], item, prefix + name) for name, item in given.items()})


@functools.lru_cache(maxsize=None)
def _fields(record: type) -> tuple[dict[str, Any], set[str]]:
    """The type of each field, and the fields without a default."""
    parameters = inspect.signature(record).parameters
    return typing.get_type_hints(record), {name for name, p in parameters.items() if p.default is p.empty}


def _checked(kind: type, value: Any, where: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{where} must be {_WORDS[kind]}, not {_WORDS[type(value)]}")
    return value


def _frozen(value: Any, depth: int = 4) -> Any:
    """Lists as tuples, and objects as tuples of pairs. Untyped values start at this depth of the file."""
    if not isinstance(value, (dict, list)):
        return value
    if depth > files.MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return tuple([(key, _frozen(item, depth + 1)) for key, item in value.items()])
    return tuple([_frozen(item, depth + 1) for item in value])
