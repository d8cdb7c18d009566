"""`Policy` and its file."""

import re

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise import Policy
from castwise.graph_rewrite.options.checked import from_keywords
from castwise.graph_rewrite.policy.matching import Matcher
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
    for section in ("nodes", "ops"):
        for name, rule in getattr(loaded, section).items():
            assert rule.source == f"{path}:{section}.{name}"


def test_a_policy_file_is_read_as_leniently_as_the_others(tmp_path):
    path = tmp_path / "policy.txt"
    path.write_bytes("// 注释\r\n{nodes: null, ops /* : */ : {\r\nExp: 'allow',},}".encode("utf-16"))
    policy = Policy.load(path)
    assert policy == Policy(ops={"Exp": "allow"})
    assert policy.ops["Exp"].source == f"{path}:ops.Exp"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"ops": {\n"Exp": "flaot32"}}', ":ops.Exp: the rule for 'Exp' must be one of"),
        (
            '{"ops": {\n"Exp": {"compute": "allow", "result": "float32"}}}',
            ":ops.Exp: the rule for 'Exp' has 'compute'",
        ),
        (
            '{"ops": {"Exp": {"compute": "float16", "results": "bfloat16"}}}',
            ":ops.Exp: the rule for 'Exp' is float16",
        ),
        ('{\n\n"op": {}}', ":op: unknown section 'op'"),
        ('{"ops": ["Exp"]}', ":ops: a policy's 'ops' must map names to rules"),
        ('{"format": "castwise-plan"}', ": this is a 'castwise-plan' file"),
        ('{"version": 3}', ": version 3 is not one that this castwise reads"),
        ('{"ranges": {\n"a": [2, 1]}}', ":ranges.a: the range of 'a' must be two magnitudes"),
        ('{"layers": {"a": [4, 3]}}', ":layers.a: the layer 'a' needs a place"),
        ('{"shapes": {"x": "8,8"}}', ":shapes.x: the shape of 'x' must list sizes"),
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
    assert list(matcher.complaints()) == ["the rule for node 'b/?' matches no node"]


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


def test_a_leading_slash_keeps_a_name_from_matching_below_a_scope():
    matcher = Matcher(Policy({"/MatMul": "float32"}))
    names = ("MatMul", "StatefulPartitionedCall/MatMul", "gradients/MatMul_grad/MatMul_1", "dense/MatMul")
    assert [bool(matcher.for_node(name)) for name in names] == [True, True, True, False]


def test_every_section_is_saved_and_loaded(tmp_path):
    whole = Policy({"a/b": "float32"}, {}, {"xla": False}, {"a/c": [1, 1e5]}, {"x": [8, 4]}, {"a": [2, 3]})
    for policy in (Policy(whole.nodes), whole):
        policy.save(tmp_path / "policy.json")
        assert Policy.load(tmp_path / "policy.json") == policy


@pytest.mark.parametrize(
    ("layers", "found"),
    [
        (["m/block/dense", "m/block/dense_1", "m/block_1/dense_2", "m/block_1/dense_3"], 2),
        (["m_1/block_9/dense_8", "m_1/block_9/dense_9", "m_1/block_10/dense_10", "m_1/block_10/dense_11"], 2),
        # The old name is there, but is another layer's now.
        (["block_1/dense_2", "block_1/dense_3", "block_2/dense_4", "block_2/dense_5"], 2),
        # Another model, and two copies of which neither is known to be meant.
        (["block_4/dense_8", "block_5/dense_9", "block_6/dense_10"], None),
        ([f"m_{i // 4}/block_{4 + i // 2}/dense_{8 + i}" for i in range(8)], None),
    ],
)
def test_a_layer_is_found_by_its_place_when_it_has_another_number(layers, found):
    policy = Policy(
        {"block_1/dense_2/MatMul": "float32"}, layers={"block_1": [2, 2], "block_1/dense_2": [1, 2]}
    )
    names = [f"{layer}/MatMul" for layer in layers]
    matcher = Matcher(policy, names)
    assert [i for i, name in enumerate(names) if matcher.for_node(name)] == ([] if found is None else [found])
    assert bool(list(matcher.complaints())) == (found is None)
