"""What tests of every folder share: version facts and a way to run a script in a new process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tensorflow as tf

ROOT = Path(__file__).resolve().parents[2]
TF1 = tf.__version__.startswith("1.")
v1 = tf.compat.v1

needs_tf1 = pytest.mark.skipif(not TF1, reason="needs TensorFlow 1.15")
needs_tf2 = pytest.mark.skipif(TF1, reason="needs TensorFlow 2")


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
