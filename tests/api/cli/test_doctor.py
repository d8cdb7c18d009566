import tensorflow as tf

from castwise import cli
from castwise.graph_rewrite import bridge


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
