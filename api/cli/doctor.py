"""`castwise doctor`."""

from __future__ import annotations

import argparse
import functools
import itertools
import logging
import os
import platform
from pathlib import Path
from typing import Any, Callable, Iterator, Tuple

import numpy as np
import tensorflow as tf

import castwise
from castwise.base.tf import gpus
from castwise.entry import cudnn_proof
from castwise.entry.session import configured
from castwise.graph_rewrite.devices import device
from castwise.graph_rewrite.options.checked import Options
from castwise.ops import loader, selfcheck

# Only float32 can tell it from one. TF32 would round it too.
_ALMOST_ONE = np.float32(1 + 2**-12)
_FLOAT16 = "allow_mix_precision"
Check = Tuple[str, bool]


def run(arguments: argparse.Namespace) -> int:
    # Otherwise the first check takes all of the GPU's memory, and the trials' processes get none.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    print(f"castwise {castwise.__version__}, Python {platform.python_version()} on {platform.machine()}")
    print(f"TensorFlow {tf.__version__}, NumPy {np.__version__}")
    owners = _owners_of_tensorflow(Path(tf.__file__).parents[1])
    if len(owners) > 1:
        print(
            f"WARNING: {' and '.join(owners)} are installed over each other, so TensorFlow's files may be "
            "a mix. Uninstall them all, install one, and then castwise with `pip install --no-deps`."
        )
    gpu = device.local_gpu()
    for processor in filter(None, (device.local_cpu(), gpu)):
        fast, choice = " and ".join(processor.fast) or "none", next(iter(processor.fast), "float32")
        print(f"{processor.kind}: {processor.description}; fast 16-bit types: {fast}; auto picks {choice}")
        if processor.rounds_float32:
            print("     its float32 matrix ops round to TF32 already, so 16 bits at most double their speed")
    if not gpu:
        print("GPU: none")
    checks: dict[str, Callable[[], Check]] = {
        f"a session with {mode}": functools.partial(_check_session, mode)
        for mode in (_FLOAT16, "allow_mix_precision_bf16")
    }
    checks.update({"a tf.function": _check_function, "a Keras step with loss scaling": _check_keras})
    results = [_outcome(title, check) for title, check in checks.items()]
    results += [_outcome("bfloat16 matmuls", _check_matmul)] if device.local_cpu().fast else []
    results += [*([_check_xla()] if gpu and gpu.fast else []), *selfcheck.report(), *_check_attention(gpu)]
    for line, passed in results:
        print(f"{'ok  ' if passed else 'FAIL'} {line}")
    return 0 if all(passed for _, passed in results) else 1


def _owners_of_tensorflow(site: Path) -> list[str]:
    """The installed packages that have each put a `tensorflow` folder there."""
    records = sorted(site.glob("*.dist-info/RECORD"))
    return [
        record.parent.stem
        for record in records
        if b"\ntensorflow/__init__.py," in b"\n" + record.read_bytes()
    ]


def _outcome(title: str, check: Callable[[], Check]) -> Check:
    logger = logging.getLogger("castwise")
    level = logger.level
    # What the checks would say of emulation and of their plans is not about the user's program.
    logger.setLevel(logging.ERROR)
    try:
        with gpus.without_tf32():
            line, passed = check()
    except Exception as error:
        line, passed = f"{type(error).__name__}: {error}", False
    finally:
        logger.setLevel(level)
    return f"{title}: {line}", passed


def _rounded(product: Any) -> Check:
    return f"{_ALMOST_ONE:.6f} x 1 gave {product[0, 0]:.6f}", bool(product[0, 0] == 1)


def _check_session(mode: str) -> Check:
    config = configured(None, [Options(mode, quiet=True)])
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        x = tf.compat.v1.placeholder(tf.float32, [8, 8])
        return _rounded(session.run(tf.matmul(x, tf.eye(8)), {x: np.full((8, 8), _ALMOST_ONE)}))


def _check_function() -> Check:
    product = castwise.function(lambda x: tf.matmul(x, tf.eye(8)), _FLOAT16, autograph=False, verify=False)
    if tf.executing_eagerly():
        return _rounded(product(tf.fill([8, 8], _ALMOST_ONE)).numpy())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return _rounded(session.run(product(tf.fill([8, 8], _ALMOST_ONE))))


def _check_keras() -> Check:
    """Trains a Keras model for one step, to check both the rewrite and the loss scale."""
    # The gradient is 2**-30, which float16 holds only if it is scaled. Unrounded, it would be larger.
    keras, x = tf.keras, np.full((1, 1), _ALMOST_ONE)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = castwise.initialize(keras.Sequential([keras.Input((1,)), layer]), precision_mode=_FLOAT16)
    model.compile(keras.optimizers.SGD(2.0**29), lambda _, y: y * 2.0**-30)
    model.train_on_batch(x, x)
    weight = model.get_weights()[0].item()
    version = getattr(keras, "__version__", tf.__version__)
    return f"in Keras {version}, a weight went from 1 to {weight:.6g}, and 0.5 is right", weight == 0.5


def _check_matmul() -> Check:
    loops = loader.matmul_loops()
    if not loops:
        why = (
            "this TensorFlow exports no oneDNN for AMX" if device.local_cpu().has_amx else "ours lack AVX-512"
        )
        return f"on TensorFlow's kernels, which pack the weights in every call, since {why}", True
    with tf.Graph().as_default(), tf.device("CPU:0"), tf.compat.v1.Session() as session:
        factors = [np.full((64, 64), _ALMOST_ONE), np.eye(64, dtype="f")]
        product = loader.fusion().castwise_mat_mul(factors, [tf.float32], ["Product"], [""], [], [], [2])
        line, passed = _rounded(session.run(product[0]))
    return f"on {loops} loops, with weights packed once: {line}", passed


def _check_xla() -> Check:
    """Checks that XLA compiles. It needs CUDA's ptxas and libdevice, which other programs do not."""
    try:
        config = configured(None, [Options(xla=True, quiet=True)])
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            x, metadata = tf.compat.v1.placeholder(tf.float32, [8]), tf.compat.v1.RunMetadata()
            traced = tf.compat.v1.RunOptions(output_partition_graphs=True)
            session.run(tf.exp(tf.sin(x) + x) * x, {x: np.ones(8)}, traced, metadata)
    except (tf.errors.OpError, loader.BuildError) as error:
        return f"XLA cannot compile here, so auto needs xla=False: {error}", False
    if not any(node.op == "_XlaRun" for graph in metadata.partition_graphs for node in graph.node):
        return "XLA is switched off or missing, so auto will gain little on the GPU", False
    return "XLA compiled and ran a cluster", True


def _check_attention(gpu: device.Device | None) -> Iterator[Check]:
    if not (gpu and gpu.has_fused_attention):
        yield "cuDNN's fused attention: not checked, since it needs a GPU of compute capability 8.0", True
        return
    for dtype, mask in itertools.product(gpu.fast, cudnn_proof.MASKS):
        fault = cudnn_proof.fault(dtype, mask)
        yield (
            f"cuDNN's fused attention in {dtype} with mask {mask}: {fault or 'it matches float32'}",
            not fault,
        )
