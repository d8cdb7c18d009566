import inspect

import pytest
import tensorflow as tf

import castwise
from castwise.cli import flags
from castwise.graph_rewrite import pipeline
from castwise.graph_rewrite.options import table
from support import graphs, v1

ENTRY_POINTS = ("enable", "session_config", "rewrite", "function", "initialize", "compare", "tune")


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_entry_point_names_and_documents_each_option(name):
    function = getattr(castwise, name)
    parameters = inspect.signature(function).parameters
    assert not any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for key in table.KEYS:
        assert parameters[key].default is None and f"    {key}: " in function.__doc__
    with pytest.raises(TypeError, match=r"unknown option 'skip_stage'.*skip_stages"):
        function(skip_stage=["fusion"])


@pytest.mark.parametrize(
    "command", [["explain", "m"], ["convert", "m", "n"], ["run"], ["tune", "m", "--data", "d"]]
)
def test_a_command_has_a_flag_for_each(command):
    assert set(table.KEYS) <= set(vars(flags.parser().parse_args(command)))


def test_the_table_lists_the_stages_in_their_order():
    assert tuple(stage.name for stage in pipeline.STAGES) == table.STAGES


@pytest.mark.parametrize("skipped", [["fusion"], "memory, fusion", {"precision"}])
def test_a_stage_that_is_switched_off_does_not_run_and_the_plan_says_so(skipped):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [1024, 512])
        y = tf.exp(tf.tanh(x @ tf.eye(512)) * x + 1)
        feeds = {x: [[0.5] * 512] * 1024}
        with_all, ran = (graphs.run_mixed(y, feeds, "bfloat16", skip_stages=each) for each in ([], skipped))

    def is_fused(nodes):
        return any(b"Exp" in node.attr["steps"].list.s for node in nodes)

    assert is_fused(with_all.nodes)
    if "precision" in skipped:
        assert graphs.matrix_types(ran.nodes) == ["float32"]
        assert "the precision stage is switched off" in castwise.plans()[-1].headline()
    else:
        assert not is_fused(ran.nodes)
        assert graphs.matrix_types(ran.nodes) == ["bfloat16"]
    assert "Stages switched off: " in str(castwise.plans()[-1])


@pytest.mark.parametrize(
    ("skipped", "message"), [(["fuson"], r"unknown stage 'fuson'.*fusion"), (True, "must list names")]
)
def test_a_wrong_stage_is_named(skipped, message):
    with pytest.raises((ValueError, TypeError), match=message):
        castwise.session_config(skip_stages=skipped)
