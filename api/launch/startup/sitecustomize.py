"""Runs as Python starts under `castwise run`, and brings castwise in once the script imports TensorFlow.

It must not import TensorFlow, which reads its environment as it loads, and scripts set variables first.
"""

from __future__ import annotations

import atexit
import builtins
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_ADAPTERS = ("npu_bridge", "hccl", "npu_device")


class _Launcher:
    """Installs the import hooks, and is the finder of the adapters' modules."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._started = False

    def install(self) -> None:
        from castwise.base import import_hooks
        from castwise.base.keras import backends

        sys.meta_path.insert(0, self)
        import_hooks.when_imported("tensorflow", self._start)
        import_hooks.when_imported(
            "keras", lambda keras: backends.warn_of_other_backend("castwise run", keras)
        )
        if self._settings["options"]:
            backends.require_for_every_model("castwise run")
        if self._settings["tf_api"] == 1 or self._settings["uses_npu_device"]:
            self._choose_keras_2()
            self._start_before_importing()
        atexit.register(self._warn_if_unused)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] not in _ADAPTERS:
            return None
        # The script may reach npu_bridge by a path that reading its source did not show.
        if name == "npu_bridge" and self._settings["tf_api"] is None:
            self._settings.update(tf_api=1, unannounced=True)
        if name in ("npu_bridge", "npu_device"):
            self._choose_keras_2()
        importlib.import_module("tensorflow")
        return importlib.import_module("castwise.launch").adapter_spec(name, self._settings)

    def _choose_keras_2(self) -> None:
        """Selects `tf_keras`. Both adapters are older than Keras 3, which also has no sessions."""
        if self._settings["has_tf_keras"] and not self._started:
            os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

    def _start(self, tensorflow: Any) -> None:
        self._started = True
        importlib.import_module("castwise.launch").start(self._settings)

    def _start_before_importing(self) -> None:
        """Loads TensorFlow ahead of the script's first import of it, so that even that gets the older API."""
        plain_import = builtins.__import__

        def import_(name: str, *args: Any, **kwargs: Any) -> Any:
            if "tensorflow" in sys.modules or name.partition(".")[0] not in ("tensorflow", "keras"):
                return plain_import(name, *args, **kwargs)
            importlib.import_module("tensorflow")
            return (builtins.__import__ if self._started else plain_import)(name, *args, **kwargs)

        builtins.__import__ = import_

    def _warn_if_unused(self) -> None:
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
        _Launcher(settings).install()
    # This file hides the sitecustomize that Python would have run.
    hidden: Any = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    _install()
