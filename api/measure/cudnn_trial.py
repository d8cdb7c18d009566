"""The trial of cuDNN's fused attention, which `entry.cudnn_proof` runs in a process of its own."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from castwise.base.tf import gpus, internals
from castwise.entry import cudnn_proof, one_function, precedence
from castwise.graph_rewrite import history

_MODES = {"bfloat16": "allow_mix_precision_bf16", "float16": "allow_mix_precision"}
_SHAPE = (2, 2, 128, 64)
_TOLERANCE = 0.02


def trial(dtype: str, mask: str) -> None:
    """Compares the results and gradients with float32's. It prints why they differ, and exits with 1."""
    cudnn_proof.is_trial = True
    if not gpus.visible():
        _fail("its process got no GPU")
    precedence.flags = None
    random = np.random.RandomState(0)
    is_kept = random.rand(_SHAPE[0], 1, _SHAPE[2], _SHAPE[2]) < 0.8
    is_kept[:, :, 0] = False
    inputs = [*(tf.constant(random.randn(*_SHAPE), tf.float32) for _ in range(4)), tf.constant(is_kept)]
    for masked in _maskings(mask):
        step = functools.partial(_step, masked)
        try:
            expected = tf.function(step, jit_compile=True)(*inputs)
            print(cudnn_proof.READY, flush=True)
            results = one_function.function(step, _MODES[dtype], True, target="gpu-8.0", verify=False)(
                *inputs
            )
            errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(results, expected)]
        except tf.errors.OpError as error:
            _fail(f"{type(error).__name__}: {error.message.strip().splitlines()[0]}")
        if not any(edit.kind == "attention" for edit in history.plans()[-1].edits):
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
