"""Tells from a script's source, and that of the modules beside it, which TensorFlow it is written for."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import os
import re
import types
import warnings
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import tensorflow as tf

_MAX_FILES = 300
_ADAPTERS = {"npu_bridge": 1, "npu_device": 2}
# PYTHONPATH may lead to installed libraries too.
_NOT_THE_SCRIPTS = (*_ADAPTERS, "hccl", "tensorflow", "keras", "tf_keras", "castwise")
# Keras is left out: it loads slowly, and what it has depends on which Keras is installed.
_UNTELLING = ("compat", "python", "core", "keras")


class Evidence(NamedTuple):
    api: int
    what: str
    # An adapter serves one API, while a name may sit in a branch for another version.
    certain: bool = False


def of_script(path: str) -> Evidence | None:
    script = Path(path).resolve()
    script = script / "__main__.py" if script.is_dir() else script
    return _verdict([script], [script.parent, *_python_path()])


def of_module(name: str) -> Evidence | None:
    roots = [Path.cwd(), *_python_path()]
    return _verdict(list(_sources(f"{name}.__main__", roots)), roots)


def _python_path() -> list[Path]:
    return [Path(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def _verdict(files: list[Path], roots: Sequence[Path]) -> Evidence | None:
    found: list[Evidence] = []
    for file in files:
        tree = _parsed(file)
        for node in ast.walk(tree):
            for name in _imported(node):
                level = getattr(node, "level", 0)
                beside = list(file.parents)[level - 1 : level] if level else roots
                files += [f for f in _sources(name, beside) if f not in files and len(files) < _MAX_FILES]
        found += _evidence(tree, file.name)
    # 2.x wins a tie, because that leaves the script alone.
    return max(found, key=lambda evidence: (evidence.certain, evidence.api), default=None)


def _parsed(file: Path) -> ast.AST:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Reading a pipe would leave nothing for Python.
            return ast.parse(file.read_bytes() if file.is_file() else "")
    except (OSError, SyntaxError, ValueError, RecursionError):
        # Python says it better when it runs the file.
        return ast.parse("")


def _sources(name: str, roots: Sequence[Path]) -> Iterator[Path]:
    """The files that importing `name` would run, if it is below one of `roots`."""
    folders = [] if name.partition(".")[0] in _NOT_THE_SCRIPTS else [str(root) for root in roots]
    for part in name.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin)
        folders = list(spec.submodule_search_locations or ())


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
    return []


def _evidence(tree: ast.AST, file: str) -> Iterator[Evidence]:
    nodes = list(ast.walk(tree))
    imports = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    aliases = {alias.asname or alias.name for alias in imports if alias.name == "tensorflow"}
    guarded = {inner for node in nodes if _is_version_guard(node) for inner in ast.walk(node)}
    for node in nodes:
        names = [name.split(".") for name in _imported(node)]
        root, *attributes = _dotted(node)
        for package, *path in [*names, ["tensorflow", *attributes]] if root in aliases else names:
            where = f"{file}:{getattr(node, 'lineno', 1)}"
            if package in _ADAPTERS:
                yield Evidence(_ADAPTERS[package], f"{where} imports {package}", certain=True)
            api = package == "tensorflow" and path and _only_api_with(tuple(path))
            if api and node not in guarded:
                yield Evidence(api, f"{where} uses tf.{'.'.join(path)}")


def _is_version_guard(node: ast.AST) -> bool:
    """Whether the code within may be meant for another version than the rest of the script."""
    if isinstance(node, ast.Try):
        return any(re.search("'(Attribute|Import)Error'", ast.dump(h.type)) for h in node.handlers if h.type)
    return isinstance(node, (ast.If, ast.IfExp)) and bool(
        re.search("(?i)version|hasattr", ast.dump(node.test))
    )


def _dotted(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


@functools.lru_cache(maxsize=None)
def _only_api_with(path: tuple[str, ...]) -> int | None:
    if path[0] in ("contrib", "layers"):
        return 1
    if path[0] in _UNTELLING:
        return None
    in_1, in_2 = (_has(api, path) for api in (tf.compat.v1, tf))
    return None if in_1 == in_2 else 1 if in_1 else 2


def _has(holder: object, path: Sequence[str]) -> bool:
    for name in path:
        # Asking an object can have effects: tf.flags.FLAGS would parse our command line.
        if not isinstance(holder, (types.ModuleType, type)):
            break
        try:
            holder = getattr(holder, name)
        except (AttributeError, ImportError):
            return False
    return True
