"""Runs callbacks after a module has been imported, so that castwise need not import it."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from typing import Any, Callable

from castwise.base import notices

# These import each other midway, and an action must not meet one of them half loaded.
_WATCHED = ("tensorflow", "tensorflow_core", "tensorflow_estimator", "keras", "tf_keras")

_waiting: list[tuple[str, Callable[[Any], object]]] = []
_loading: list[str] = []
_searching: set[str] = set()


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action` with TensorFlow or a Keras: now, or else before the statement that imports it ends."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting.append((name, action))
    _act()


def _act() -> None:
    for entry in [] if _loading else _waiting.copy():
        name, action = entry
        # An action imports modules too, and so may have got to this one already.
        if sys.modules.get(name) and entry in _waiting:
            _waiting.remove(entry)
            try:
                action(sys.modules[name])
            except Exception:
                # The statement that is running is the user's own import, which has not failed.
                release = f"{name} {getattr(sys.modules[name], '__version__', '')}".strip()
                notices.warn(
                    f"could not join {release}, and may leave it in float32:\n{traceback.format_exc()}"
                )


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name in _searching or not (name in _WATCHED or name.startswith("castwise.")):
            return None
        _searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            _searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    """Stands in for a module's loader until that runs it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        _loading.append(name)
        try:
            self._loader.exec_module(module)
        finally:
            _loading.remove(name)
        _act()
