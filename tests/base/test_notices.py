"""What a run prints."""

import logging

import numpy as np
import pytest
import tensorflow as tf
from absl import logging as absl_logging

import castwise
from castwise.base import notices
from castwise.measure import progress
from support import v1


def test_absls_handler_does_not_dress_up_a_line(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [absl_logging.ABSLHandler(absl_logging.PythonFormatter())])
    notices.info("a line")
    assert capsys.readouterr().err == "castwise: a line\n"


def test_a_record_has_the_place_that_made_it(caplog):
    notices.warn_once("a line")
    assert caplog.records[0].filename == "test_notices.py" and caplog.records[0].lineno


def test_a_session_that_goes_well_gets_one_line(caplog):
    config = castwise.session_config("allow_mix_precision", target="gpu-8.0", verify=False)
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        x = v1.placeholder(tf.float32, [None, 4])
        loss = tf.reduce_sum(tf.matmul(x, v1.Variable(tf.ones([4, 4]))))
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        session.run(v1.global_variables_initializer())
        for fetches in ([loss, step], loss, x * 2):
            session.run(fetches, {x: np.ones([2, 4])})
    (line,) = (record.getMessage() for record in caplog.records if record.name == "castwise")
    assert "session graph: lowered" in line
    assert [len(plan.matrix_ops) for plan in castwise.plans()[-2:]] == [2, 1]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_progress_bar_is_drawn_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    with progress.Progress("tune", quiet=False, budget=10) as bar:
        bar.step("a trial")
    assert bool(capsys.readouterr().err) == is_terminal
