"""Runs as Python starts under `castwise run`, and brings castwise in once the script imports TensorFlow.

It must import neither. TensorFlow reads its environment as it loads, and scripts set variables first.
"""

from __future__ import annotations

import atexit
import builtins
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_ADAPTERS = ("npu_bridge", "hccl", "npu_device")
# Each imports TensorFlow midway, and castwise must not meet it half loaded.
_WATCHED = ("tensorflow", "castwise", "keras", "tf_keras", "tensorflow_estimator")


class _Finder:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._loading = 0
        self._started = False
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] in _ADAPTERS:
            return self._adapter_spec(name)
        if name not in _WATCHED or self._started or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _adapter_spec(self, name: str) -> Any:
        # The script may reach npu_bridge by a path that reading its source did not show.
        if name == "npu_bridge" and self._settings["tf_api"] is None:
            self._settings.update(tf_api=1, unannounced=True)
        importlib.import_module("tensorflow")
        from castwise import launch

        return launch.adapter_spec(name, self._settings)

    def _execute(self, execute: Any, module: Any) -> None:
        # Keras 3 has no sessions.
        if self._settings["tf_api"] == 1 and self._settings["has_tf_keras"]:
            os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
        self._loading += 1
        try:
            execute(module)
        finally:
            self._loading -= 1
        if not self._loading and not self._started and "tensorflow" in sys.modules:
            self._started = True
            from castwise import launch

            launch.start(self._settings)

    def start_before_importing(self) -> None:
        """Otherwise the statement that first imports TensorFlow would be too early to get the 1.x API."""
        plain_import = builtins.__import__

        def import_(name: str, *args: Any, **kwargs: Any) -> Any:
            if self._started or self._loading or name.partition(".")[0] not in ("tensorflow", "keras"):
                return plain_import(name, *args, **kwargs)
            importlib.import_module("tensorflow")
            return (builtins.__import__ if self._started else plain_import)(name, *args, **kwargs)

        builtins.__import__ = import_

    def warn_if_unused(self) -> None:
        if not self._started and os.getpid() == self._settings["pid"]:
            unwritten = ", and there is no report" if self._settings["report"] else ""
            print(f"castwise: this process did not import TensorFlow{unwritten}", file=sys.stderr)


def _install() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    settings = json.loads(os.environ.get("CASTWISE_RUN", "{}"))
    # A child process may be another installation of Python, which has no castwise.
    if settings.get("prefix") == sys.prefix:
        settings.setdefault("pid", os.getpid())
        os.environ["CASTWISE_RUN"] = json.dumps(settings)
        finder = _Finder(settings)
        sys.meta_path.insert(0, finder)
        if settings["tf_api"] == 1:
            finder.start_before_importing()
        atexit.register(finder.warn_if_unused)
    # This file hides the sitecustomize that Python would have run.
    hidden: Any = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _install()
