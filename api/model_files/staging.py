"""Scratch folders that a killed process does not leave behind for good."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from typing import Iterator

_PREFIX = ".castwise-partial-"


@contextlib.contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """A new hidden folder, locked while it is in use."""
    with tempfile.TemporaryDirectory(
        prefix=_PREFIX, dir=str(parent)
    ) as name, contextlib.ExitStack() as stack:
        # Where the file system has no locks, `clear` removes nothing.
        with contextlib.suppress(OSError):
            stack.enter_context(_locked(Path(name)))
        yield Path(name)


def publish(staged: Path, destination: Path) -> None:
    """Moves it into place, or raises `OSError`. Nothing is replaced but an empty folder, by a folder."""
    if staged.is_file():
        try:
            return os.link(staged, destination)
        except OSError:
            # A file system may have no hard links.
            destination.touch(exist_ok=False)
    os.replace(staged, destination)


def clear(parent: Path) -> None:
    """Removes the scratch folders that no process holds."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(folder):
            shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(handle)
