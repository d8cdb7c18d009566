"""`castwise doctor`."""

from __future__ import annotations

import argparse
import itertools
import platform
from typing import Iterator

import numpy as np
import tensorflow as tf

import castwise
from castwise.base.tf import gpus
from castwise.entry import cudnn_proof
from castwise.entry.session import configured
from castwise.graph_rewrite.devices import device
from castwise.graph_rewrite.options.checked import Options
from castwise.ops import loader, selfcheck


def run(arguments: argparse.Namespace) -> int:
    print(f"castwise {castwise.__version__}, Python {platform.python_version()} on {platform.machine()}")
    keras_version = getattr(tf.keras, "__version__", "2")
    print(f"TensorFlow {tf.__version__}, Keras {keras_version}, NumPy {np.__version__}")
    gpu = device.local_gpu()
    for each in filter(None, (device.local_cpu(), gpu)):
        fast, choice = " and ".join(each.fast) or "none", next(iter(each.fast), "float32")
        print(f"{each.kind}: {each.description}; fast 16-bit types: {fast}; auto picks {choice}")
        if each.rounds_float32:
            print("     its float32 matrix ops round to TF32 already, so 16 bits at most double their speed")
    if not gpu:
        print("GPU: none")
    checks = [*_check_rewrite(), *([_check_xla()] if gpu and gpu.fast else []), *selfcheck.report()]
    checks += _check_attention(gpu)
    for line, passed in checks:
        print(f"{'ok  ' if passed else 'FAIL'} {line}")
    return 0 if all(passed for _, passed in checks) else 1


def _check_rewrite() -> Iterator[tuple[str, bool]]:
    """Multiplies by one a number that only float32 can tell from one. TF32 would round it too."""
    almost_one = np.float32(1 + 2**-12)
    for mode in ("allow_mix_precision", "allow_mix_precision_bf16"):
        try:
            config = configured(None, [Options(mode, quiet=True)])
        except loader.BuildError as error:
            yield f"the Grappler optimizer cannot be built: {error}", False
            return
        with gpus.without_tf32(), tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            x = tf.compat.v1.placeholder(tf.float32, [8, 8])
            result = session.run(tf.matmul(x, tf.eye(8)), {x: np.full((8, 8), almost_one)})[0, 0]
        yield f"{mode}: Grappler ran the rewrite, and {almost_one:.6f} x 1 gave {result:.6f}", result == 1


def _check_xla() -> tuple[str, bool]:
    """XLA needs CUDA's ptxas and libdevice, which a program may have run without."""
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


def _check_attention(gpu: device.Device | None) -> Iterator[tuple[str, bool]]:
    if not (gpu and gpu.has_fused_attention):
        yield "cuDNN's fused attention: not checked, since it needs a GPU of compute capability 8.0", True
        return
    for dtype, mask in itertools.product(gpu.fast, cudnn_proof.MASKS):
        fault = cudnn_proof.fault(dtype, mask)
        yield (
            f"cuDNN's fused attention in {dtype} with mask {mask}: {fault or 'it matches float32'}",
            not fault,
        )
