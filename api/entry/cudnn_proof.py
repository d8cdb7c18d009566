"""Tries each form of cuDNN's fused attention on this machine's GPU before a program gets it.

The call is a private interface of XLA's, and a mistake in it may end the process. So another one tries it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from castwise.base import cuda_driver, files, notices
from castwise.base.tf import eager_context, gpus, internals
from castwise.graph_rewrite.stages.attention import cudnn_call as cudnn
from castwise.ops.native import cache
from castwise.ops.native.errors import BuildError

MASKS = ("none", "causal", "bias")
_MODES = {"bfloat16": "allow_mix_precision_bf16", "float16": "allow_mix_precision"}
_SHAPE = (2, 2, 128, 64)
_TOLERANCE = 0.02
_SECONDS = 300
# The trial prints this once float32 has run. A failure before that says nothing about the call.
_READY = "float32 ran"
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
    call = hashlib.sha256(Path(cudnn.__file__).read_bytes() + Path(__file__).read_bytes()).hexdigest()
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
    command = [sys.executable, "-c", f"from {__name__} import trial; trial({dtype!r}, {mask!r})"]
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
    why = f"its process ended with status {done.returncode}" if last in ("", _READY) else last
    # Linux kills a process for which it has no memory.
    lacks_memory = done.returncode == -signal.SIGKILL or _NO_MEMORY.search(done.stdout + done.stderr)
    if _READY not in done.stdout or (done.returncode and lacks_memory):
        advice = "If this program holds all of the GPU's memory, run `castwise doctor` before it"
        return f"cuDNN's call could not be tried: {why}. {advice}", False
    return (f"cuDNN's call failed its trial: {why}" if done.returncode else ""), True


def trial(dtype: str, mask: str) -> None:
    """Compares the results and gradients with float32's. It prints why they differ, and exits with 1."""
    global is_trial
    is_trial = True
    if not gpus.visible():
        _fail("its process got no GPU")
    # The public entry point is above this module.
    castwise = importlib.import_module("castwise")
    importlib.import_module("castwise.entry.precedence").flags = None  # type: ignore[attr-defined]
    random = np.random.RandomState(0)
    is_kept = random.rand(_SHAPE[0], 1, _SHAPE[2], _SHAPE[2]) < 0.8
    is_kept[:, :, 0] = False
    inputs = [*(tf.constant(random.randn(*_SHAPE), tf.float32) for _ in range(4)), tf.constant(is_kept)]
    for masked in _maskings(mask):
        step = functools.partial(_step, masked)
        try:
            expected = tf.function(step, jit_compile=True)(*inputs)
            print(_READY, flush=True)
            results = castwise.function(step, _MODES[dtype], True, target="gpu-8.0")(*inputs)
            errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(results, expected)]
        except tf.errors.OpError as error:
            _fail(f"{type(error).__name__}: {error.message.strip().splitlines()[0]}")
        if not any(edit.kind == "attention" for edit in castwise.plans()[-1].edits):
            _fail("the pass did not write it")
        if not all(error < _TOLERANCE for error in errors):
            _fail(f"its results differ from float32's by {np.max(errors):.0%}")


def _fail(why: str) -> None:
    print(why)
    sys.exit(1)


def _maskings(mask: str) -> Iterator[Callable[[Any, Any], Any]]:
    if mask == "bias":
        yield lambda scores, is_kept: tf.where(is_kept, scores, -1e9)
        yield lambda scores, is_kept: scores - 1e9 * tf.cast(~is_kept, tf.float32)
    elif mask == "causal":
        yield lambda scores, _: tf.where(np.tri(_SHAPE[2], dtype=bool), scores, -1e9)
    else:
        yield lambda scores, _: scores


def _step(masked: Callable[[Any, Any], Any], q: Any, k: Any, v: Any, dy: Any, is_kept: Any) -> list[Any]:
    with tf.GradientTape() as tape:
        tape.watch([q, k, v])
        out = tf.nn.softmax(masked(tf.matmul(q, k, transpose_b=True) * _SHAPE[3] ** -0.5, is_kept)) @ v
    # Float16 attention is fused only under a loss scale.
    scale = internals.as_loss_scale(lambda: tf.maximum(tf.reduce_min(tf.cast(is_kept, tf.float32)), 1))
    return [out, *tape.gradient(out, [q, k, v], dy * scale)]
