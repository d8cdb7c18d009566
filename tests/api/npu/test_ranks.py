"""Two ranks, each a real process. Few tests do much, since each start of TensorFlow takes seconds."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from castwise.base import network
from castwise.cli import flags, run
from support import ROOT, needs_tf2, run_python, v1

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("scripts")
EXAMPLE = ROOT / "examples" / "npu_softmax_regression.py"


@pytest.fixture(scope="module")
def launcher():
    isolates = run_python("-c", f"import {network.__name__} as n; n.isolate()", check=False).returncode == 0
    return ["-m", "castwise", "run", "--ranks", 2, *["--share-network"] * (not isolates)]


def findings(done):
    lines = dict(re.findall(r"^\[rank (\d)\] (\{.*)", done.stdout, re.MULTILINE))
    return json.loads(lines["0"]), json.loads(lines["1"])


def test_two_ranks_end_with_the_weights_of_one_process_on_the_doubled_batch(launcher, tmp_path):
    # At first a gradient may overflow in a half batch alone, so the two would skip other steps.
    common = [EXAMPLE, "--steps", 150, "--initial-scale", 1024, "--save"]
    run_python(
        *launcher, *common, tmp_path / "two", "--batch-size", 50, env={"http_proxy": "http://localhost:1"}
    )
    command, variables = run.python_command(
        flags.parser().parse_args(["run", *map(str, common), f"{tmp_path}/one"])
    )
    run_python(*command[1:], env=variables)
    first, second, alone = (np.load(tmp_path / f"{name}.npy") for name in ("two0", "two1", "one0"))
    assert np.array_equal(first, second) and np.abs(alone).max() > 0.1
    assert np.abs(first - alone).max() < 2e-3 * np.abs(alone).max()


def test_sessions_keras_and_estimators(launcher, tmp_path):
    first, second = findings(run_python(*launcher, SCRIPTS / "sessions.py", tmp_path))
    assert first.pop("collectives") == [6, [4, 6], [8, 12], [3, 4], [1, 2, 3, 4], [4], [2, 3]]
    assert second.pop("collectives")[5] == [6]
    skipped = [True, False, True]
    assert first.pop("unaveraged") == [skipped, [[8]], [-2, -2, 0], 512]
    assert second.pop("unaveraged") == [skipped, [[4]], [0, -1, -1], 512]
    averaged = [skipped, [[6]], [-1, -1.5, -0.5], 512]
    estimator = {"estimator": 2} if hasattr(v1, "estimator") else {}
    assert first == second == {"inside": averaged, "outside": averaged, "keras": 6, **estimator}


@needs_tf2
def test_a_converted_script_gets_keras_2_and_trains(launcher, monkeypatch):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS", raising=False)
    first, second = findings(run_python(*launcher, SCRIPTS / "converted.py"))
    assert (first.pop("shard"), second.pop("shard")) == ([[0, 2], 4], [[1, 3], 4])
    weights = dict.fromkeys(("callback", "late", "own", "scope"), 6)
    assert (
        first == second == {"keras": [True, False], **weights, "sparse": [-2, -2, -1.5], "mean": [1.5, 1.5]}
    )


def test_ranks_get_their_number_as_an_argument_and_outlive_another_child(launcher, tmp_path):
    (tmp_path / "train.py").write_text("import sys, time\ntime.sleep(1)\nprint(*sys.argv[1:])")
    command = [sys.executable, *map(str, launcher), tmp_path / "train.py", "--device_id={rank}"]
    done = subprocess.run(["sh", "-c", 'true & exec "$@"', "sh", *command], capture_output=True, text=True)
    assert sorted(done.stdout.splitlines()) == [f"[rank {n}] --device_id={n}" for n in (0, 1)], done.stderr
    assert done.returncode == 0
