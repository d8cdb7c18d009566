"""What `castwise run` does inside the script's process. Its `sitecustomize` is the only caller."""

from __future__ import annotations

import atexit
import importlib.machinery
import os
from typing import Any, Mapping

import tensorflow

from castwise.base import notices
from castwise.base.tf import TF1, gpus
from castwise.launch import old_api, overrides, summary


def start(settings: Mapping[str, Any]) -> None:
    """Applies the launcher's settings. Called once, as soon as the script has imported TensorFlow."""
    # All ranks have the same plans.
    if os.environ.get("RANK_SIZE", "1") == "1" or os.environ.get("RANK_ID", "0") == "0":
        atexit.register(summary.give, settings["report"], settings["pid"])
    # A script picks its GPU by its local rank, but the launcher shows each rank only its own.
    if settings["has_ranks"]:
        gpus.answer_to(int(os.environ.get("RANK_ID", "0")))
    if settings["tf_api"] == 1 or TF1:
        old_api.install()
    elif settings["uses_npu_device"]:
        old_api.install_keras_2()
    if settings["options"]:
        overrides.install(settings["options"])


def adapter_spec(name: str, settings: Mapping[str, Any]) -> importlib.machinery.ModuleSpec:
    """How to import a module of `npu_bridge`, `hccl` or `npu_device`."""
    # It loads Estimator, which a plain script should not wait for.
    from castwise.npu import modules

    if name == "npu_bridge":
        its_tf = old_api.install() if settings["tf_api"] == 1 else tensorflow
        if settings.get("unannounced") and its_tf is not tensorflow:
            notices.info("npu_bridge was imported, so from here on the script's `tf` is tf.compat.v1")
        vars(modules.module(modules.NPU_INIT))["tf"] = its_tf
    elif name == "npu_device" and settings["tf_api"] != 1:
        old_api.install_keras_2()
    return modules.find_spec(name)
