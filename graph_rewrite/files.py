"""Reads the small files that users write, and writes ours."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any


def write_atomically(path: str | os.PathLike, content: str | bytes) -> None:
    """Replaces the file whole or not at all."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        os.replace(partial, target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(target)) from None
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
    if version not in range(1, newest + 1):
        raise ValueError(
            f"version {version!r} is not one that this castwise reads (1 to {newest}); upgrade it"
        )
    return rest


def read_json5(path: str | os.PathLike) -> Any:
    import json5

    try:
        return json5.loads(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
