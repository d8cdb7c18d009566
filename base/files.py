"""Reads the small files that users write, and writes ours."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any, Iterator

import charset_normalizer

MAX_BYTES = 2**20
MAX_DEPTH = 16
_STREAMS = (Path("/dev"), Path("/dev/fd"))
# Latin-1 takes any bytes.
_ENCODINGS = [
    "utf_8",
    "utf_16",
    "utf_16_le",
    "utf_16_be",
    "utf_32",
    "utf_32_le",
    "utf_32_be",
    "gb18030",
    "latin_1",
]

_TOKEN = re.compile(
    r"""(?P<comment> //[^\n\u2028\u2029]* | /\*.*?(?:\*/|\Z) )
      | (?P<string> "(?:[^"\\\n]|\\.)*"? | '(?:[^'\\\n]|\\.)*'? )
      | [][{}:,] | [^][{}:,"'/\s]+""",
    re.VERBOSE | re.DOTALL,
)


class Text(str):
    """A key or string value that knows where it was written, as `file:line`."""

    where = ""


class _Pairs(list):
    """A JSON object as it was written, repeated keys and all."""


def write_atomically(path: str | os.PathLike, content: str | bytes) -> None:
    """Replaces the file whole or not at all. A symbolic link, a pipe or a device is written through."""
    data = content.encode() if isinstance(content, str) else content
    # /dev/stdout is a link to whatever the shell has opened.
    if os.path.exists(path) and (not os.path.isfile(path) or Path(path).parent in _STREAMS):
        with open(path, "ab") as stream:
            stream.write(data)
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(data)
        if os.path.lexists(target):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if partial.exists():
            partial.unlink()


def without_header(document: Any, format_name: str, newest: int) -> dict[str, Any]:
    """Checks a JSON document's "format" and "version", and returns the rest."""
    if not isinstance(document, dict):
        raise ValueError(f"expected a JSON object, the top of a {format_name} file")
    rest = dict(document)
    found, version = rest.pop("format", format_name), rest.pop("version", 1)
    if found != format_name:
        raise ValueError(f"this is a {found!r} file, not a {format_name} file")
    if not isinstance(version, (int, float)):
        raise ValueError(f"the version must be a number, not {version!r}")
    if version not in range(1, newest + 1):
        raise ValueError(
            f"version {version!r} is not one that this castwise reads (1 to {newest}); upgrade it"
        )
    return rest


def read_text(path: str | os.PathLike, limit: int = MAX_BYTES, kind: str = "a rule file") -> str:
    with open(path, "rb") as file:
        # A pipe has no size to ask for.
        is_large = os.fstat(file.fileno()).st_size > limit
        data = b"" if is_large else file.read(limit + 1)
    if is_large or len(data) > limit:
        raise ValueError(f"{os.fspath(path)} is larger than {limit >> 20} MiB, the limit for {kind}")
    text = decoded(data)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{os.fspath(path)}:{line}: this is not a text file, or it mixes encodings")
    return text


def decoded(data: bytes) -> str:
    """Text with plain newlines, in whichever encoding an editor saved it."""
    readings = map(str, charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf))
    # The library ranks readings as prose. Our files are ASCII apart from their comments.
    text = min(readings, key=lambda each: len(each) - len(each.encode("ascii", "ignore")) + each.count("\0"))
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def read_json5(path: str | os.PathLike) -> Any:
    return parse_json5(read_text(path), os.fspath(path))


def parse_json5(text: str, name: str) -> Any:
    """JSON with comments and trailing commas. Keys and strings come back as `Text`."""
    lines = _string_lines(text, name)
    try:
        # json5 is hundreds of times slower, and most large files are plain JSON.
        parsed = json.loads(text, object_pairs_hook=_Pairs)
    except ValueError:
        parsed = _parse_leniently(text, name)
    return _located(parsed, (f"{name}:{line}" for line in lines))


# A hand-written config entry has its files read for every graph.
@functools.lru_cache(maxsize=8)
def _parse_leniently(text: str, name: str) -> Any:
    import json5

    if not text.strip():
        raise ValueError(f"{name}:1: the file is empty")
    try:
        return json5.loads(text, object_pairs_hook=_Pairs)
    except ValueError as error:
        place = re.fullmatch(r"<string>:(\d+) (.*)", str(error), re.DOTALL)
        line, problem = (f":{place[1]}", place[2]) if place else ("", str(error))
        problem = problem.replace('"\n"', "end of line")
        raise ValueError(f"{name}{line}: not valid JSON: {problem}") from None


def _string_lines(text: str, name: str) -> list[int]:
    """The line of each key and string, which neither parser reports. It also bounds their recursion."""
    lines: list[int] = []
    line, position, depth, unquoted_at = 1, 0, 0, 0
    for token in _TOKEN.finditer(text):
        line += text.count("\n", position, token.start())
        position = token.start()
        if token.lastgroup == "comment":
            continue
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MAX_DEPTH:
            raise ValueError(f"{name}:{line}: nested more than {MAX_DEPTH} levels deep, which is the limit")
        if token.lastgroup == "string":
            lines.append(line)
        elif token[0] == ":" and unquoted_at:
            lines.append(unquoted_at)
        unquoted_at = 0 if token.lastgroup else line
    return lines


def _located(value: Any, places: Iterator[str]) -> Any:
    if isinstance(value, str):
        text = Text(value)
        text.where = next(places)
        return text
    if isinstance(value, _Pairs):
        members = {}
        for name, member in value:
            key = _located(name, places)
            if key in members:
                raise ValueError(f"{key.where}: {key!r} appears twice in one object; merge the two")
            members[key] = _located(member, places)
        return members
    return [_located(item, places) for item in value] if isinstance(value, list) else value
