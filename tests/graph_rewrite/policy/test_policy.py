"""`Policy` and its file."""

import re

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise import Policy
from castwise.graph_rewrite.options.checked import from_keywords
from castwise.graph_rewrite.policy import Matcher
from support import graphs, v1

EVERY_KIND = Policy(
    nodes={"head/*": "float32", "body/MatMul": {"compute": "bfloat16", "results": "float32"}},
    ops={"Softmax": "follow", "Exp": "allow", "Sum": {"compute": "float32", "results": "float16"}},
)


def test_a_saved_policy_loads_equal_and_cites_its_lines(tmp_path):
    path = tmp_path / "policy.json"
    EVERY_KIND.save(path)
    loaded = Policy.load(path)
    assert loaded == EVERY_KIND
    lines = path.read_text().splitlines()
    for name, rule in {**loaded.nodes, **loaded.ops}.items():
        file, line = rule.source.rsplit(":", 1)
        assert file == str(path)
        assert f'"{name}"' in lines[int(line) - 1]


def test_a_policy_file_is_read_as_leniently_as_the_others(tmp_path):
    path = tmp_path / "policy.txt"
    path.write_bytes("// 注释\r\n{nodes: null, ops /* : */ : {\r\nExp: 'allow',},}".encode("utf-16"))
    policy = Policy.load(path)
    assert policy == Policy(ops={"Exp": "allow"})
    assert policy.ops["Exp"].source == f"{path}:3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"ops": {\n"Exp": "flaot32"}}', ":2: the rule for 'Exp' must be one of"),
        (
            '{"ops": {\n"Exp": {"compute": "allow", "result": "float32"}}}',
            ":2: the rule for 'Exp' has 'compute'",
        ),
        (
            '{"ops": {"Exp": {"compute": "float16", "results": "bfloat16"}}}',
            ":1: the rule for 'Exp' is float16",
        ),
        ('{\n\n"op": {}}', ":3: unknown section 'op'"),
        ('{"ops": ["Exp"]}', ":1: a policy's 'ops' must map names to rules"),
        ('{"format": "castwise-plan"}', ": this is a 'castwise-plan' file"),
        ('{"version": 2}', ": version 2 is not one that this castwise reads"),
        ('{"version": "1"}', ": the version must be a number"),
        ("[]", ": expected a JSON object"),
    ],
)
def test_a_broken_policy_file_is_named(tmp_path, text, message):
    path = tmp_path / "policy.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=re.escape(f"{path}{message}")):
        Policy.load(path)


def test_the_option_takes_a_policy_a_dict_json_or_a_path(tmp_path):
    policy, path = Policy(ops={"Exp": "allow"}), tmp_path / "policy.json"
    policy.save(path)
    for form in (policy, {"ops": {"Exp": "allow"}}, policy.to_json(), path, str(path)):
        assert from_keywords({"policy": form}).policy == policy
    with pytest.raises(TypeError, match="policy must be"):
        from_keywords({"policy": ["Exp"]})


def test_an_unknown_op_type_is_a_warning(caplog):
    from_keywords({"policy": {"ops": {"MatMulV2": "float32", "MatMul": "allow"}}})
    (message,) = caplog.messages
    assert "no op type 'MatMulV2'" in message
    assert "did you mean 'MatMul'" in message


def test_a_whole_name_beats_a_pattern_and_a_later_pattern_an_earlier():
    matcher = Matcher(Policy({"a/MatMul": "float16", "*": "float32", "a/*": "bfloat16", "b/?": "allow"}))
    chosen = [matcher.for_node(name).compute for name in ("f/a/MatMul", "a/Tanh", "aa/Tanh")]
    assert chosen == ["float16", "bfloat16", "float32"]
    assert matcher.unused == {"b/?"}


def test_the_stronger_policy_wins_among_patterns():
    merged = Policy({"a/*": "float16", "*": "float16"}).merged(Policy({"a/*": "float32"}))
    assert Matcher(merged).for_node("a/MatMul").compute == "float32"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("float32", (1 + 2**-12) * (1 + 2**-9)),
        ("float16", 1 + 2**-9),
        ("bfloat16", 1),
        ("allow", 1 + 2**-9),
        ({"compute": "float32", "results": "bfloat16"}, 1),
    ],
)
def test_each_rule_gives_its_numbers(rule, expected):
    with tf.Graph().as_default():
        x, y = (v1.placeholder(tf.float32, [1, 1]) for _ in "xy")
        total = tf.reduce_sum(tf.matmul(x, y, name="product"))
        config = castwise.session_config("allow_mix_precision", policy=Policy({"product": rule}))
        assert graphs.run(total, {x: [[1 + 2**-12]], y: [[1 + 2**-9]]}, config).values == np.float32(expected)
