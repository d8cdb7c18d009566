"""Reads the small files that users write, and writes ours."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

MAX_BYTES = 2**20
MAX_DEPTH = 16
_STREAMS = (Path("/dev"), Path("/dev/fd"))
# What a byte that cannot be decoded becomes.
UNDECODED = "\N{REPLACEMENT CHARACTER}"


class Text(str):
    """A key or string value that knows where it was written, as in `rules.json:black-list.to-add[0]`."""

    where = ""


class _Pairs(list):
    """A JSON object as it was written, repeated keys and all."""


def write_atomically(path: str | os.PathLike, content: str | bytes) -> None:
    """Replaces the file whole or not at all. A symbolic link, a pipe or a device is written through."""
    data = content.encode() if isinstance(content, str) else content
    if _is_stream(path):
        with open(path, "ab") as stream:
            stream.write(data)
        return
    target = Path(os.path.realpath(path))
    partial = _partial(target)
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


def check_writable(path: str | os.PathLike) -> None:
    """Raises the `OSError` that `write_atomically` would, and changes nothing."""
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "it is a folder", os.fspath(path))
    if not _is_stream(path):
        partial = _partial(Path(os.path.realpath(path)))
        partial.touch()
        partial.unlink()


def _is_stream(path: str | os.PathLike) -> bool:
    # /dev/stdout is a link to whatever the shell has opened.
    return os.path.exists(path) and (not os.path.isfile(path) or Path(path).parent in _STREAMS)


def _partial(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex}")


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
    """UTF-8, UTF-16 or UTF-32 text, with plain newlines.

    A comment may be in any code page, so bad bytes are replaced. Pass what is no comment to `check_decoded`.
    """
    text = data.decode(json.detect_encoding(data), "replace")
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def check_decoded(text: str, where: str) -> None:
    if UNDECODED in text:
        raise ValueError(f"{where}: {text.strip()[:80]!r} is not UTF-8; save the file as UTF-8")


def read_json5(path: str | os.PathLike) -> Any:
    return parse_json5(read_text(path), os.fspath(path))


def parse_json5(text: str, name: str) -> Any:
    """JSON with comments and trailing commas. Keys and strings come back as `Text`."""
    try:
        return _located(_parse(text, name), name, ())
    except RecursionError:
        raise ValueError(f"{name}: nested more than {MAX_DEPTH} levels deep, which is the limit") from None


# A hand-written config entry has its files read for every graph.
@functools.lru_cache(maxsize=8)
def _parse(text: str, name: str) -> Any:
    # json5 is hundreds of times slower, and most large files are plain JSON.
    with contextlib.suppress(ValueError):
        return json.loads(text, object_pairs_hook=_Pairs)
    import json5

    if not text.strip():
        raise ValueError(f"{name}:1: the file is empty")
    try:
        return json5.loads(text, object_pairs_hook=_Pairs)
    except ValueError as error:
        place = re.fullmatch(r"<string>:(\d+) (.*)", str(error), re.DOTALL)
        line, problem = (f":{place[1]}", place[2]) if place else ("", str(error))
        problem = problem.replace('"\n"', "end of line")
        hint = "; the file is not UTF-8, so save it as that" if UNDECODED in text else ""
        raise ValueError(f"{name}{line}: not valid JSON: {problem}{hint}") from None


def _located(value: Any, name: str, path: tuple[str, ...]) -> Any:
    """Turns each key and string into a `Text`. `path` has the keys and indices that lead to `value`."""
    if isinstance(value, str):
        text = Text(value)
        text.where = f"{name}:{''.join(path).lstrip('.')}"
        check_decoded(text, text.where)
        return text
    if not isinstance(value, list):
        return value
    if len(path) == MAX_DEPTH:
        raise RecursionError
    if not isinstance(value, _Pairs):
        return [_located(item, name, (*path, f"[{index}]")) for index, item in enumerate(value)]
    members = {}
    for key, member in value:
        inner = (*path, f".{key}")
        key = _located(key, name, inner)
        if key in members:
            raise ValueError(f"{key.where}: {key!r} appears twice in one object; merge the two")
        members[key] = _located(member, name, inner)
    return members
