import re
from pathlib import Path

import pytest
import tensorflow as tf

from castwise import cli
from castwise.base.tf import gpus
from castwise.cli import doctor
from castwise.entry import trace_time
from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.devices import device
from support import needs_cpu_clusters, needs_tf2


@pytest.mark.slow
def test_doctor_proves_the_rewrite(capsys):
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"TensorFlow {tf.__version__}" in output and "auto picks" in output
    assert output.count("1.000244 x 1 gave 1.000000") == 3 + ("with weights packed once" in output)
    assert ("ok   bfloat16 matmuls: on" in output) == bool(device.local_cpu().fast)
    assert re.search(r"in Keras [23]\.\d+\S*, a weight went from 1 to 0\.5,", output)


@pytest.mark.slow
def test_doctor_fails_if_the_graph_runs_unchanged(capsys, monkeypatch):
    monkeypatch.setattr(bridge, "_optimize", lambda graph_def, *_: graph_def)
    assert cli.main(["doctor"]) == 1
    assert "FAIL a session with allow_mix_precision" in capsys.readouterr().out


@pytest.mark.slow
def test_doctor_names_each_part_that_raises(capsys, monkeypatch):
    monkeypatch.setattr(trace_time, "requested", None)
    assert cli.main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "ok   a session" in output and "FAIL a tf.function: TypeError" in output


def test_doctor_finds_one_tensorflow_over_another(tmp_path):
    for name, file in (
        ("tensorflow-2.15.1", "tensorflow/__init__.py"),
        ("tensorflow_cpu-2.13.0", "tensorflow/__init__.py"),
        ("tensorflow_hub-0.16.1", "tensorflow_hub/tensorflow/__init__.py"),
    ):
        (tmp_path / f"{name}.dist-info").mkdir()
        (tmp_path / f"{name}.dist-info" / "RECORD").write_text(f"{file},sha256=x,1\n")
    assert doctor._owners_of_tensorflow(tmp_path) == ["tensorflow-2.15.1", "tensorflow_cpu-2.13.0"]
    assert len(doctor._owners_of_tensorflow(Path(tf.__file__).parents[1])) == 1


def test_build_prints_the_libraries(capsys):
    assert cli.main(["build"]) == 0
    assert "bridge" in capsys.readouterr().out


@needs_tf2
def test_the_probe_runs_without_tf32_which_would_pass_it_by_itself(monkeypatch):
    seen, optimize = [], bridge._optimize
    monkeypatch.setattr(bridge, "_optimize", lambda *args: seen.append(gpus.allow_tf32()) or optimize(*args))
    assert doctor._outcome("", lambda: doctor._check_session("allow_mix_precision"))[1]
    assert set(seen) == {False} and gpus.allow_tf32()


@needs_cpu_clusters
def test_the_check_of_xla(monkeypatch):
    assert doctor._check_xla() == ("XLA compiled and ran a cluster", True)
    monkeypatch.setattr(doctor, "configured", lambda *_: None)
    assert not doctor._check_xla()[1]
