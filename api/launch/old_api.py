"""Gives an older script what it was written for: `tf.compat.v1` as `tensorflow`, and Keras 2 as `keras`.

Installed libraries, Keras and castwise among them, keep the real module, so `sys.modules` cannot do it.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import os
import re
import site
import sysconfig
import types
from typing import Any, Mapping, Sequence

import tensorflow as tf

from castwise.base.tf import TF1

_REMOVED = {"contrib": "1.15", "examples": "1.15", "estimator": "1.15 or 2.15"}
_URGES_AN_UPGRADE = re.compile(r"is deprecated\. Please use tf\.|disable_resource_variables .* is deprecated")


def _removed(name: str) -> str:
    return (
        f"tf.{name} does not exist in TensorFlow {tf.__version__}: run this script with TensorFlow "
        f"{_REMOVED[name]}, which castwise also supports"
    )


class _OldTensorFlow(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in ("keras", "layers") and not hasattr(tf.compat.v1.keras.backend, "get_session"):
            raise ImportError(
                f"tf.{name} of 1.x needs Keras 2: pip install tf_keras, and set TF_USE_LEGACY_KERAS=1"
            )
        if name in _REMOVED and not hasattr(tf.compat.v1, name):
            raise AttributeError(_removed(name))
        return getattr(tf if name in ("__file__", "__path__", "compat") else tf.compat.v1, name)

    def __dir__(self) -> list[str]:
        return dir(tf.compat.v1)


@functools.lru_cache(maxsize=None)
def install() -> types.ModuleType:
    """Redirects the script's imports to `tf.compat.v1`, and returns what it now gets as `tensorflow`."""
    # TensorFlow would urge the script towards 2.x for each name that it uses.
    tf.get_logger().addFilter(lambda record: not _URGES_AN_UPGRADE.search(record.getMessage()))
    if TF1:
        return tf
    tf.compat.v1.disable_v2_behavior()
    old, plain_import = _OldTensorFlow("tensorflow", tf.__doc__), builtins.__import__

    def import_(
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        if level or name.partition(".")[0] not in ("tensorflow", "keras") or not _is_script(globals or {}):
            return plain_import(name, globals, locals, fromlist, level)
        path = name.split(".")[1:] if name.startswith("tensorflow") else name.split(".")
        for first in path[:1] or fromlist or ():
            if first in _REMOVED and not hasattr(old, first):
                raise ImportError(_removed(first), name=name)
        module = _public(old, path, fromlist or ()) or plain_import(name, globals, locals, fromlist, level)
        return module if fromlist else old if name.startswith("tensorflow") else old.keras

    builtins.__import__ = import_
    return old


@functools.lru_cache(maxsize=None)
def install_keras_2() -> None:
    """Redirects a 2.x script's `keras` to `tf_keras` if that is its `tf.keras`, since the two do not mix."""
    if os.environ.get("TF_USE_LEGACY_KERAS") != "1" or importlib.util.find_spec("tf_keras") is None:
        return
    plain_import = builtins.__import__

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        is_keras = not level and name.partition(".")[0] == "keras" and _is_script(globals or {})
        return plain_import(f"tf_{name}" if is_keras else name, globals, locals, fromlist, level)

    builtins.__import__ = import_


def _public(old: types.ModuleType, path: Sequence[str], names: Sequence[str]) -> Any:
    """The module of the 1.x API at `path`, if there is one that has all of `names`."""
    try:
        module = functools.reduce(getattr, path, old)
    except AttributeError:
        return None
    return module if all(name == "*" or hasattr(module, name) for name in names) else None


def _is_script(importer: Mapping[str, Any]) -> bool:
    name, file = importer.get("__name__") or "", importer.get("__file__") or ""
    if name == "__main__" or not file:
        return name == "__main__"
    return name.partition(".")[0] != "castwise" and not os.path.abspath(file).startswith(_library_folders())


@functools.lru_cache(maxsize=None)
def _library_folders() -> tuple[str, ...]:
    # TensorFlow may come from a folder that is only on PYTHONPATH.
    beside_tensorflow = os.path.dirname(os.path.dirname(tf.__file__))
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return tuple(os.path.join(folder, "") for folder in (*folders, beside_tensorflow))
