"""Tries each form of cuDNN's fused attention on this machine's GPU before a program gets it.

The call is a private interface of XLA's, and a mistake in it may end the process. So another one tries it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import tensorflow as tf

from castwise.base import cuda_driver, files, notices
from castwise.base.tf import eager_context, gpus
from castwise.graph_rewrite.stages.attention import cudnn_call as cudnn
from castwise.ops.native import cache
from castwise.ops.native.errors import BuildError

MASKS = ("none", "causal", "bias")
_TRIAL = "castwise.measure.cudnn_trial"
_SECONDS = 300
# The trial prints this once float32 has run. A failure before that says nothing about the call.
READY = "float32 ran"
_NO_MEMORY = re.compile(r"ResourceExhausted|RESOURCE_EXHAUSTED|OUT_OF_MEMORY|ALLOC_FAILED|[Oo]ut of memory")

# True in the process that tries it.
is_trial = False


def works(dtype: str, mask: str) -> bool:
    """Without a GPU, the plan is for a described one, and there is nothing to ask."""
    found = "" if is_trial or not gpus.visible() else fault(dtype, mask, _gpu_in_use())
    if found:
        notices.warn_once(f"attention stays unfused, because {found}", key="cuDNN's attention")
    return not found


def _gpu_in_use() -> int:
    """Its place among the visible ones."""
    placement = tf.DeviceSpec.from_string(eager_context.device())
    index = int(placement.device_index or 0) if placement.device_type == "GPU" else 0
    # One GPU may be split into several logical ones.
    return min(index, len(gpus.visible()) - 1)


@functools.lru_cache(maxsize=None)
def fault(dtype: str, mask: str, gpu: int = 0) -> str:
    """Empty if the form works. The verdict is kept for each GPU, set of libraries and version of the call."""
    trial = Path(__file__).parents[1] / "measure/cudnn_trial.py"
    call = hashlib.sha256(Path(cudnn.__file__).read_bytes() + trial.read_bytes()).hexdigest()
    versions = [
        tf.version.GIT_VERSION,
        cuda_driver.version(),
        cuda_driver.cudnn_version(),
        gpus.capabilities()[gpu : gpu + 1],
    ]
    key = {"form": [dtype, mask], "versions": versions, "call": call}
    with contextlib.suppress(OSError, BuildError):
        return cache.path_of_note("attention", key).read_text()
    found, is_final = _try(dtype, mask, gpu)
    if is_final:
        with contextlib.suppress(OSError, BuildError):
            files.write_atomically(cache.path_of_note("attention", key), found)
    return found


def _try(dtype: str, mask: str, gpu: int) -> tuple[str, bool]:
    notices.info(f"trying cuDNN's fused attention in {dtype} with mask {mask} on this GPU (done once)")
    command = [sys.executable, "-c", f"from {_TRIAL} import trial; trial({dtype!r}, {mask!r})"]
    environment = {
        **os.environ,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUDA_VISIBLE_DEVICES": gpus.cuda_name(gpu),
    }
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"the trial of cuDNN's call took over {_SECONDS} s", False
    last = done.stdout.strip().rpartition("\n")[2]
    why = f"its process ended with status {done.returncode}" if last in ("", READY) else last
    # Linux kills a process for which it has no memory.
    lacks_memory = done.returncode == -signal.SIGKILL or _NO_MEMORY.search(done.stdout + done.stderr)
    if READY not in done.stdout or (done.returncode and lacks_memory):
        advice = "If this program holds all of the GPU's memory, run `castwise doctor` before it"
        return f"cuDNN's call could not be tried: {why}. {advice}", False
    return (f"cuDNN's call failed its trial: {why}" if done.returncode else ""), True
