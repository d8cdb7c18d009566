"""What tests of every folder share: version facts and a way to run a script in a new process."""

import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

ROOT = Path(__file__).resolve().parents[2]
RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
TF1 = RELEASE < (2,)
# Of CI's environments only the latest is this recent, and only it has the optional packages.
RECENT = RELEASE >= (2, 16)
v1 = tf.compat.v1

needs_tf1 = pytest.mark.skipif(not TF1, reason="needs TensorFlow 1.15")
needs_tf2 = pytest.mark.skipif(TF1, reason="needs TensorFlow 2")


def since(minor, what):
    return pytest.mark.skipif((2, minor) > RELEASE, reason=f"needs {what}, from TensorFlow 2.{minor} on")


on_one_release = pytest.mark.skipif(not RECENT, reason="does not depend on TensorFlow")
needs_cpu_clusters = since(8, "XLA's auto-clustering on a CPU")
needs_compiled_keras = since(8, "Keras's jit_compile")


def missing(what):
    """Skips a test for want of an optional package, unless CI should have installed it."""
    (pytest.fail if RECENT and os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def compiled(xla):
    """The arguments of Keras's `compile`."""
    return {"jit_compile": xla} if RELEASE >= (2, 8) else {}


def seed(keras):
    if hasattr(keras.utils, "set_random_seed"):
        return keras.utils.set_random_seed(0)
    for set_seed in (random.seed, np.random.seed, v1.set_random_seed):
        set_seed(0)


def run_python(*args, env=None, cwd=None, timeout=300, check=True):
    """Runs this interpreter with `args`; `env` adds to the environment."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_script(source, *args, **kwargs):
    return run_python("-c", textwrap.dedent(source), *args, **kwargs)
