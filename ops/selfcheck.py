"""Runs the fused kernels on this machine's devices and compares them with their decompositions."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Tuple

import numpy as np
import tensorflow as tf

from castwise.base import files
from castwise.base.tf import eager_context, tracing
from castwise.ops import composites, loader

_CPU, _FIRST_GPU = "/device:CPU:0", "/device:GPU:0"
_LARGE = 140_001  # Several chunks and a ragged tail.
# What one run of a session fetches, and what it feeds.
Run = Tuple[Any, Dict[tf.Tensor, Any]]

_lock = threading.Lock()
# For each GPU library, why it is not used; empty if it is sound.
_faults: dict[Path, str] = {}


def report() -> list[tuple[str, bool]]:
    """Lines for `castwise doctor`, each with whether it is good news."""
    lines = [_check_device("CPU kernels", _CPU, loader.kernels)]
    count = len(loader.gpus())
    for index in range(count):
        lines.append(_check_device(f"GPU {index} kernels", f"/device:GPU:{index}", loader.gpu_kernels))
    if not count:
        lines.append(("GPU kernels: not checked, since TensorFlow sees no GPU", True))
    return lines


def prove_gpu_kernels() -> None:
    """Raises `BuildError` unless they match stock ops. Each library has to pass only once."""
    library = loader.gpu_library_path()
    receipt = library.with_suffix(".checked")
    with _lock:
        if library not in _faults and not receipt.exists():
            line, passed = _check_in_new_process() if tracing.is_for_session() else _check_first_gpu()
            _faults[library] = "" if passed else line
            if passed:
                # The cache may be read-only, and then each process checks.
                with contextlib.suppress(OSError):
                    files.write_atomically(receipt, line)
    if _faults.get(library):
        raise loader.BuildError(_faults[library])


def _check_first_gpu() -> tuple[str, bool]:
    return _check_device("the GPU kernels", _FIRST_GPU, loader.gpu_kernels)


def _check_in_new_process() -> tuple[str, bool]:
    """A process's first session fixes how it numbers and shares its GPUs, which is the user's choice."""
    script = f"from {__name__} import _check_first_gpu as f; line, ok = f(); print(line); exit(not ok)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    line = done.stdout.strip() or f"the check of the GPU kernels ended with status {done.returncode}"
    return line, done.returncode == 0


def _check_device(label: str, device: str, load: Callable[[], Any]) -> tuple[str, bool]:
    try:
        kernels = load()
    except loader.BuildError as error:
        return f"{label}: not available, so stock ops run in their place: {error}", False
    cases = {"all_finite": _checks, "unscale_and_check": _unscaling, "Adam and SGD": _updates}
    for name, build in cases.items():
        with tf.Graph().as_default() as graph:
            runs = [
                ([fetch.name for fetch in tf.nest.flatten(fetches)], feeds)
                for fetches, feeds in build(kernels)
            ]
        fused, expanded = tracing.graph_def_of(graph), tracing.graph_def_of(graph)
        composites.expand(expanded.library, expanded.node)
        expected = _results(expanded, runs, _CPU)
        try:
            actual = _results(fused, runs, device)
        except tf.errors.OpError as error:
            return f"{label}: {name} failed: {error.message}", False
        if not all(map(_agree, actual, expected)):
            return f"{label}: the results of {name} differ from those of stock ops", False
    return f"{label}: {', '.join(cases)} match stock ops", True


def _results(graph_def: Any, runs: list[Run], device: str) -> list[np.ndarray]:
    with tf.Graph().as_default(), tf.device(device), _session() as session:
        tf.import_graph_def(graph_def, name="")
        results = [session.run(fetches, {x.name: feeds[x] for x in feeds}) for fetches, feeds in runs]
    return [result for result in tf.nest.flatten(results) if result is not None]


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    # TensorFlow 1.15 truncates to bfloat16, where the kernels round.
    tolerance = 2**-7 if expected.dtype.itemsize == 2 else 1e-5
    return np.allclose(actual.astype(float), expected.astype(float), tolerance, 1e-6, equal_nan=True)


def _checks(kernels: Any) -> Iterator[Run]:
    feeds = _feeds(_mixed_arrays())
    flags = [kernels.castwise_all_finite(list(feeds), factor, name="all_finite") for factor in (1.0, 3e38)]
    yield flags, feeds
    for placeholder, array in list(feeds.items())[:4]:
        for position, value in ((0, np.inf), (8191, -np.inf), (-1, np.nan)):
            spoiled = array.copy()
            spoiled[position] = value
            yield flags, {**feeds, placeholder: spoiled}


def _unscaling(kernels: Any) -> Iterator[Run]:
    feeds = _feeds(_mixed_arrays())
    yield [kernels.castwise_unscale(list(feeds), scale) for scale in (3.0, 2.0**-20)], feeds


def _updates(kernels: Any) -> Iterator[Run]:
    random = np.random.RandomState(0)
    feeds = _feeds([random.randn(size).astype(np.float32) for size in (_LARGE, 3, 0)])
    state = [tf.compat.v1.Variable(tf.ones(grad.shape), use_resource=True) for grad in [*feeds] * 3]
    weights, ms, vs = ([variable.handle for variable in state[start : start + 3]] for start in (0, 3, 6))
    grads, finite = list(feeds), tf.compat.v1.placeholder(tf.bool, [])
    # The inverse scale, the weight decay and the learning rate.
    scalars = [0.25, 0.001, 0.1]
    yield tf.compat.v1.variables_initializer(state), {}
    for step in (
        kernels.castwise_adam(weights, ms, vs, grads, [*scalars, 0.1, 0.01, 1e-7], finite),
        kernels.castwise_sgd(weights, grads, scalars, finite),
        *(kernels.castwise_momentum(weights, ms, grads, [*scalars, 0.9], finite, n) for n in (False, True)),
    ):
        yield from ((step, {**feeds, finite: flag}) for flag in (True, False))
    yield [variable.read_value() for variable in state], {}


def _mixed_arrays() -> list[np.ndarray]:
    random = np.random.RandomState(0)
    dtypes = [dtype.as_numpy_dtype for dtype in (tf.float32, tf.float16, tf.bfloat16, tf.float64)]
    # More tensors than one launch holds, and an empty one at the end.
    sizes = [*[_LARGE] * len(dtypes), *range(190, -1, -1)]
    return [random.randn(size).astype(dtypes[i % len(dtypes)]) for i, size in enumerate(sizes)]


def _feeds(arrays: list[np.ndarray]) -> dict[tf.Tensor, np.ndarray]:
    # With constants, TensorFlow would fold the op on the CPU, and the GPU kernel would never run.
    return {tf.compat.v1.placeholder(tf.as_dtype(array.dtype), array.shape): array for array in arrays}


def _session() -> tf.compat.v1.Session:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=False)
    # A session must number the GPUs as the eager runtime does.
    config.gpu_options.CopyFrom(eager_context.config().gpu_options)
    config.gpu_options.allow_growth |= not config.gpu_options.experimental.virtual_devices
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.compat.v1.Session(config=config)
