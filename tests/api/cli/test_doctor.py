import tensorflow as tf

from castwise import cli
from castwise.base.tf import gpus
from castwise.cli import doctor
from castwise.graph_rewrite import bridge
from support import needs_tf2


def test_doctor_proves_the_rewrite(capsys):
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"TensorFlow {tf.__version__}" in output and "auto picks" in output
    assert output.count("1.000244 x 1 gave 1.000000") == 2


def test_doctor_fails_if_the_graph_runs_unchanged(capsys, monkeypatch):
    monkeypatch.setattr(bridge, "_optimize", lambda graph_def, *_: graph_def)
    assert cli.main(["doctor"]) == 1
    assert "FAIL allow_mix_precision" in capsys.readouterr().out


def test_build_prints_the_libraries(capsys):
    assert cli.main(["build"]) == 0
    assert "bridge" in capsys.readouterr().out


@needs_tf2
def test_the_probe_runs_without_tf32_which_would_pass_it_by_itself(monkeypatch):
    seen, optimize = [], bridge._optimize
    monkeypatch.setattr(bridge, "_optimize", lambda *args: seen.append(gpus.allow_tf32()) or optimize(*args))
    assert all(passed for _, passed in doctor._check_rewrite())
    assert seen == [False, False] and gpus.allow_tf32()


@needs_tf2
def test_the_check_of_xla(monkeypatch):
    assert doctor._check_xla() == ("XLA compiled and ran a cluster", True)
    monkeypatch.setattr(doctor, "configured", lambda *_: None)
    assert not doctor._check_xla()[1]
