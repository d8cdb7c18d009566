"""Keeps built libraries on disk, for many processes at once and out of other users' reach."""

from __future__ import annotations

import contextlib
import fcntl
import grp
import hashlib
import json
import os
import pwd
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, TypeVar

from castwise.ops.native.errors import BuildError

T = TypeVar("T")


def load(
    name: str,
    inputs: Mapping[str, Any],
    build: Callable[[Path], Mapping[str, Any]],
    open_library: Callable[[Path], T],
) -> tuple[Path, T]:
    """Opens the library that `inputs` describe, building it first unless a sound copy exists.

    `build` writes the library to the path it is given and returns facts to record beside it.
    `open_library` raises `OSError` for a library that does not load.
    """
    filename = f"{name}-{_key(inputs)}.so"
    directories = _directories()
    for directory in directories:
        found = _open_if_sound(directory / filename, open_library)
        if found:
            return found

    path = _first_writable(directories) / filename
    with _locked(path):
        found = _open_if_sound(path, open_library)
        if found:
            return found
        _install(path, inputs, build)
    try:
        return path, open_library(path)
    except OSError as error:
        raise BuildError(
            f"{path} was built but does not load: {error}. "
            "Set CXX to a compiler whose C++ library is the one that this Python uses."
        ) from error


def path_of_note(name: str, inputs: Mapping[str, Any]) -> Path:
    """Where to keep a finding that holds as long as `inputs` do."""
    return _first_writable(_directories()) / f"{name}-{_key(inputs)}.txt"


def _key(inputs: Mapping[str, Any]) -> str:
    return _digest(json.dumps(inputs, sort_keys=True).encode())[:20]


def _directories() -> list[Path]:
    chosen = os.environ.get("CASTWISE_CACHE_DIR")
    if chosen:
        names = [chosen]
    else:
        names = [os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "castwise")]
        with contextlib.suppress(FileNotFoundError):  # Raised when no temporary directory is writable.
            names.append(os.path.join(tempfile.gettempdir(), f"castwise-{os.geteuid()}"))
    expanded = map(os.path.expanduser, names)
    # Resolving links once means that the directory checked is the directory used.
    return [Path(os.path.realpath(name)) for name in expanded if not name.startswith("~")]


def _first_writable(directories: list[Path]) -> Path:
    problems = []
    for directory in directories:
        try:
            for level in [*reversed(directory.parents), directory]:
                if not level.is_dir():
                    level.mkdir(mode=0o755, exist_ok=True)
            _require_private(directory)
            if os.statvfs(directory).f_flag & getattr(os, "ST_NOEXEC", 0):
                raise PermissionError("its file system is mounted noexec")
            tempfile.TemporaryFile(dir=directory).close()
            return directory
        except OSError as error:
            problems.append(f"{directory}: {error}")
    raise BuildError(
        f"there is no directory to keep compiled code in ({'; '.join(problems) or 'no home directory'}). "
        "Set CASTWISE_CACHE_DIR to a directory that only you can write."
    )


def _require_private(path: Path) -> None:
    """Raises `PermissionError` if another user could replace what lies at `path`."""
    for level in [path, *path.parents]:
        status = level.lstat()
        if status.st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{level} belongs to another user")
        shared = status.st_mode & stat.S_IWOTH or (
            status.st_mode & stat.S_IWGRP and not _is_personal_group(status.st_gid)
        )
        # In a sticky directory such as /tmp, others can add entries but cannot replace ours.
        if shared and (level == path or not status.st_mode & stat.S_ISVTX):
            raise PermissionError(f"other users can write to {level}")


def _is_personal_group(gid: int) -> bool:
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def _open_if_sound(path: Path, open_library: Callable[[Path], T]) -> tuple[Path, T] | None:
    try:
        _require_private(path.parent)
        _require_private(path)
        # Opening a truncated library kills the process with SIGBUS, so compare it with its record first.
        if json.loads(path.with_suffix(".json").read_bytes())["sha256"] == _digest(path.read_bytes()):
            return path, open_library(path)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds the right to build `path`. The kernel takes it back from a process that dies."""
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        except OSError:
            pass  # Some network file systems have no locks. Each process then builds, which is only slower.
        else:
            for abandoned in path.parent.glob(f"{path.stem}.building-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _install(path: Path, inputs: Mapping[str, Any], build: Callable[[Path], Mapping[str, Any]]) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix=f"{path.stem}.building-", dir=path.parent) as scratch:
            library = Path(scratch, path.name)
            record = {**inputs, **build(library), "sha256": _digest(library.read_bytes())}
            library.with_suffix(".json").write_text(json.dumps(record, indent=2) + "\n")
            for suffix, mode in ((".so", 0o755), (".json", 0o644)):
                library.with_suffix(suffix).chmod(mode)
                library.with_suffix(suffix).replace(path.with_suffix(suffix))
    except OSError as error:
        raise BuildError(
            f"could not write {path}: {error}. Free some space, or set CASTWISE_CACHE_DIR to another place."
        ) from error


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
