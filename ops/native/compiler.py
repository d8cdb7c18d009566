"""Finds the user's C++ compiler and builds a library against the running TensorFlow."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Sequence

import tensorflow as tf

from castwise.base.tf import VERSION
from castwise.ops.native.errors import BuildError

_INSTALL = (
    "Install one (Debian, Ubuntu: `apt-get install g++`; Fedora: `dnf install gcc-c++`; "
    "conda: `conda install -c conda-forge cxx-compiler`), or set CXX to its path."
)
_LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class TranslationUnit:
    """A source file and the flags that only it needs. Without `command`, the C++ compiler builds it."""

    source: Path
    flags: Sequence[str] = ()
    command: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Library:
    name: str
    units: Sequence[TranslationUnit]
    link_flags: Sequence[str] = ()


def describe(library: Library) -> dict[str, Any]:
    """Everything that the built library depends on.

    The C++ compiler is left out, so that a library built into an image still loads once the compiler is gone.
    """
    sources = {file for unit in library.units for file in _with_headers(unit.source)}
    return {
        "sources": {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in sources},
        "tensorflow": [tf.version.VERSION, tf.version.GIT_VERSION, tf.version.COMPILER_VERSION],
        "platform": [platform.system(), platform.machine(), *platform.libc_ver()],
        "compile_flags": {unit.source.name: [*unit.command, *_flags(unit)] for unit in library.units},
        "link_flags": _link_flags(library),
    }


def find_cxx() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        for name in ("g++", "clang++", "c++"):
            if shutil.which(name):
                return [name]
        raise BuildError(f"castwise needs a C++ compiler, and found none. {_INSTALL}")
    # CXX is either a path, which may hold spaces, or a command such as "ccache g++".
    try:
        command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    except ValueError:
        command = [chosen]
    if not shutil.which(command[0]):
        raise BuildError(f"castwise needs a C++ compiler, and CXX={chosen!r} does not name one. {_INSTALL}")
    return command


def build(library: Library, cxx: Sequence[str], output: Path) -> dict[str, str]:
    """Writes the library to `output`, and its object files beside it. Returns what built it."""

    def compile_unit(unit: TranslationUnit, flags: list[str]) -> str:
        target = str(output.with_name(f"{unit.source.name}.o"))
        run([*(unit.command or cxx), *flags, "-c", str(unit.source), "-o", target])
        return target

    # Asking for the flags imports TensorFlow. Another thread would wait for the import that called us.
    flags = [_flags(unit) for unit in library.units]
    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_unit, library.units, flags))
    run([*cxx, "-shared", *objects, "-o", str(output), *_link_flags(library)])
    return {"compiler": run([*cxx, "--version"]).partition("\n")[0]}


def run(command: Sequence[str]) -> str:
    """Runs a build tool and returns what it printed."""
    shown = " ".join(map(shlex.quote, command))
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise BuildError(f"could not start `{shown}`: {error}") from error
    printed = done.stdout.decode(errors="replace")
    if done.returncode:
        lines = printed.splitlines()
        errors = "\n".join(([line for line in lines if "error" in line] or lines)[:12])
        raise BuildError(
            f"compiling for TensorFlow {tf.version.VERSION} failed with status {done.returncode}:\n{errors}\n"
            f"The command was: {shown}\nIt needs a C++ compiler that supports C++17. {_INSTALL}"
        )
    return printed


def _flags(unit: TranslationUnit) -> list[str]:
    if unit.command:
        return list(unit.flags)
    flags = tf.sysconfig.get_compile_flags()
    if not any("-std=" in flag for flag in flags):
        # The standard decides which string_view the headers pick, and it must be the binary's.
        flags.append("-std=c++17" if VERSION >= (2, 10) else "-std=c++14")
    # TensorFlow's wheels are built with NDEBUG, and the layout of some of their classes depends on it.
    return [*flags, "-DNDEBUG", "-fPIC", "-pipe", "-w", *unit.flags]


def _link_flags(library: Library) -> list[str]:
    return [*tf.sysconfig.get_link_flags(), *library.link_flags]


def _with_headers(source: Path) -> set[Path]:
    files, unread = set(), [source]
    while unread:
        file = unread.pop()
        if file not in files:
            files.add(file)
            try:
                text = file.read_text(encoding="utf-8")
            except OSError as error:
                raise BuildError(f"cannot read {file}: {error.strerror}. Reinstall castwise.") from error
            headers = ((file.parent / name).resolve() for name in _LOCAL_INCLUDE.findall(text))
            unread.extend(header for header in headers if header.is_file())
    return files
