"""Tells from a script's source, and that of the modules beside it, which TensorFlow it is written for."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import os
import warnings
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import tensorflow as tf

_MAX_FILES = 300
_ADAPTERS = {"npu_bridge": 1, "npu_device": 2}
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
    folders = [str(root) for root in roots]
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
    for node in nodes:
        names = [name.split(".") for name in _imported(node)]
        root, *attributes = _dotted(node)
        for package, *path in [*names, ["tensorflow", *attributes]] if root in aliases else names:
            where = f"{file}:{getattr(node, 'lineno', 1)}"
            if package in _ADAPTERS:
                yield Evidence(_ADAPTERS[package], f"{where} imports {package}", certain=True)
            api = package == "tensorflow" and path and _only_api_with(tuple(path))
            if api:
                yield Evidence(api, f"{where} uses tf.{'.'.join(path)}")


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


def _has(api: object, path: Sequence[str]) -> bool:
    try:
        functools.reduce(getattr, path, api)
    except (AttributeError, ImportError):
        return False
    return True
