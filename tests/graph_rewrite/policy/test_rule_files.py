"""Ascend's `modify_mixlist` and `customize_dtypes` files."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise import Policy
from castwise.base import files
from castwise.graph_rewrite.options.checked import from_keywords
from castwise.graph_rewrite.policy import ascend_files
from support import graphs, v1

MIXLIST = """{
  "black-list": {  // 黑名单
    "to-add": ["MatMulV2",
               "ReduceSumD"],
    "to-remove": ["SoftmaxV2"]
  },
  "white-list": {"to-add": ["Tanh"]}
}
"""
DTYPES = """# 矩阵乘法
OpType::MatMulV2:InputDtype:float16,float16,float32,OutputDtype:float32
head/MatMul::InputDtype:float32,float32,OutputDtype:float32
"""
SAMPLES = {
    "modify_mixlist": (
        MIXLIST,
        Policy(ops={"MatMul": "float32", "Sum": "float32", "Softmax": "follow", "Tanh": "allow"}),
    ),
    "customize_dtypes": (
        DTYPES,
        Policy({"head/MatMul": "float32"}, {"MatMul": {"compute": "float16", "results": "float32"}}),
    ),
}
# Only float32 can tell it from 1.
ALMOST_ONE = np.float32(1 + 2**-12)


@pytest.fixture
def write(tmp_path):
    def write(content, name="my rules.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


def read(option, path):
    return from_keywords({"precision_mode": "allow_mix_precision", option: path}).policy


def entry(**parameters):
    config = v1.ConfigProto()
    optimizer = config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer")
    for key, value in parameters.items():
        optimizer.parameter_map[key].s = value.encode()
    config.graph_options.rewrite_options.remapping = config.graph_options.rewrite_options.OFF
    return config


def products(config, size=1.0):
    """x @ 1 in two scopes, which gives x in float32 and 1 in float16."""
    with tf.Graph().as_default():
        feeds, fetches = {}, {}
        for scope in ("body", "head"):
            x = v1.placeholder(tf.float32, [2, 2])
            feeds[x] = np.full((2, 2), ALMOST_ONE)
            fetches[scope] = tf.matmul(x, tf.eye(2) * size, name=f"{scope}/MatMul")[0, 0]
        return graphs.run(fetches, feeds, config).values


@pytest.mark.parametrize("option", SAMPLES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gbk"])
def test_encodings_and_line_ends(write, option, newline, encoding):
    text, expected = SAMPLES[option]
    path = write(text.replace("\n", newline).encode(encoding))
    policy = read(option, path)
    assert policy == expected
    assert (
        policy.ops["MatMul"].source == f"{path}:{'black-list.to-add[0]' if option == 'modify_mixlist' else 2}"
    )


@pytest.mark.parametrize(
    "text",
    [
        MIXLIST.lower(),
        MIXLIST.upper(),
        MIXLIST.replace('"]', '",]').replace("]}", "],},"),
        MIXLIST.replace('"', "'").replace("// 黑名单", '/* "a" [ */'),
        MIXLIST.replace('"black-list"', "black_list").replace('["Tanh"]', '"Tanh", "to-remove": []'),
        MIXLIST.replace('["Tanh"]', '["Tanh", ""], "to-remove": null'),
        MIXLIST.replace("黑名单", "précision").encode("cp1252"),
    ],
)
def test_mixlists_as_people_type_them(write, text):
    assert read("modify_mixlist", write(text)) == SAMPLES["modify_mixlist"][1]


@pytest.mark.parametrize(
    "text",
    [
        DTYPES.replace("OpType::MatMulV2", "optype::matmulv2").replace(
            "InputDtype:float16", "INPUTDTYPE:FP16"
        ),
        DTYPES.replace(",", " , ").replace("Dtype:", "Dtype: ").replace("32\n", "32,  # why\n\n"),
        DTYPES.replace(",Output", "Output"),
        DTYPES.replace(",", "\uff0c").replace(":", "\uff1a"),
        DTYPES + DTYPES,
    ],
)
def test_dtypes_as_people_type_them(write, text):
    assert read("customize_dtypes", write(text)) == SAMPLES["customize_dtypes"][1]


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("ReduceMeanD", "Mean"),
        ("StridedSliceD", "StridedSlice"),
        ("concatv2d", "ConcatV2"),
        ("Pad", "Pad"),
        ("PadD", "Pad"),
        ("Muls", "Mul"),
        ("Add", "Add AddV2"),
        ("AddV2", "AddV2"),
        ("BatchMatMul", "BatchMatMul BatchMatMulV2 BatchMatMulV3"),
        ("Gather", "Gather GatherV2"),
    ],
)
def test_ascend_names_are_translated(write, name, ops):
    policy = read("modify_mixlist", write(f'{{"black-list": {{"to-add": ["{name}"]}}}}'))
    assert policy == Policy(ops=dict.fromkeys(ops.split(), "float32"))


def test_an_op_moves_between_lists_in_either_order(write):
    text = '{"white-list": {"to-add": ["Exp", "Add"]}, "black-list": {"to-remove": "Exp", "to-add": "AddV2"}}'
    expected = Policy(ops={"Exp": "allow", "Add": "allow", "AddV2": "float32"})
    assert read("modify_mixlist", write(text)) == expected


def test_unknown_ops_are_named_once_and_the_rest_applies(write, caplog):
    path = write('{"black-list": {"to-add": [\n"MatMu1V2",\n"LayerNormGrad", "Tanh"]}}')
    for _ in range(2):
        assert read("modify_mixlist", path) == Policy(ops={"Tanh": "float32"})
    typo, fused = caplog.messages
    assert (
        f"{path}:black-list.to-add[0]: ignoring the unknown op 'MatMu1V2'; did you mean 'MatMulV2'?" in typo
    )
    assert f"{path}:black-list.to-add[1]: ignoring 'LayerNormGrad', which is no single op" in fused


def test_dtypes_that_tensorflow_cannot_honour_are_named(write, caplog):
    text = "a::InputDtype:float16,float32\nb::InputDtype:int8,OutputDtype:int8\nc::InputDtype:int32,float16\n"
    assert read("customize_dtypes", write(text)) == Policy({"a": "float32", "c": "float16"})
    assert [re.search(r":(\d): ", message)[1] for message in caplog.messages] == ["1", "2"]


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("modify_mixlist", "", ":1: the file is empty"),
        ("modify_mixlist", '["MatMul"]', ":1: expected an object"),
        ("modify_mixlist", MIXLIST.replace('V2",', 'V2"'), ":4: not valid JSON"),
        (
            "modify_mixlist",
            MIXLIST.replace("white-list", "grey-list"),
            ":grey-list: expected 'black-list' or",
        ),
        (
            "modify_mixlist",
            MIXLIST.replace("to-remove", "to-add"),
            ":black-list.to-add: 'to-add' appears twice",
        ),
        ("modify_mixlist", MIXLIST.replace('"Tanh"', "3"), ":white-list.to-add: 'to-add' must list op types"),
        (
            "modify_mixlist",
            MIXLIST.replace("Tanh", "MatMul"),
            ":white-list.to-add[0]: the rule for MatMul contradicts",
        ),
        ("modify_mixlist", '{\n"black-list": ["Tanh"]}', ":black-list: 'black-list' must be an object"),
        ("modify_mixlist", "[" * 5000, ": nested more than 16 levels"),
        ("modify_mixlist", "// unclosed\n" + "[" * 5000, ": nested more than 16 levels"),
        ("modify_mixlist", "[" * 17 + "]" * 17, ": nested more than 16 levels"),
        ("modify_mixlist", '{"é": {}}'.encode("cp1252"), ":\ufffd: '\ufffd' is not UTF-8"),
        (
            "customize_dtypes",
            "a::InputDtype:half\xa0".encode("cp1252"),
            ":1: 'a::InputDtype:half\ufffd' is not UTF-8",
        ),
        ("modify_mixlist", " " * (files.MAX_BYTES + 1), " is larger than 1 MiB"),
        ("modify_mixlist", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", ":3: this is not a text file"),
        ("customize_dtypes", DTYPES + "MatMul float16", ":4: expected <node>::InputDtype"),
        (
            "customize_dtypes",
            DTYPES.replace("float16", "flaot16"),
            ":2: unknown type 'flaot16'; did you mean",
        ),
        (
            "customize_dtypes",
            DTYPES + "head/MatMul::InputDtype:float16",
            ":4: the rule for head/MatMul contra",
        ),
        ("customize_dtypes", "a::InputDtype:float16,OutputDtype:bfloat16", ":1: float16 inputs can give"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_file_is_named_with_the_place(write, option, content, message):
    path = write(content)
    with pytest.raises(ValueError, match=re.escape(path + message)):
        read(option, path)


def test_a_syntax_error_names_a_code_page_as_its_likely_cause(write):
    with pytest.raises(ValueError, match="the file is not UTF-8"):
        read("modify_mixlist", write(MIXLIST.replace(",", "\uff0c").encode("gbk")))


@pytest.mark.parametrize("option", SAMPLES)
def test_paths(tmp_path, option):
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        read(option, tmp_path / "absent.json")
    with pytest.raises(TypeError, match=f"{option} must be a file's path"):
        read(option, 0)
    assert not read(option, "")


@pytest.mark.parametrize("mode", ["force_fp16", "allow_fp32_to_fp16", "must_keep_origin_dtype"])
def test_a_mixlist_needs_a_mixed_mode(write, mode):
    with pytest.raises(ValueError, match=f"modify_mixlist needs a mixed precision_mode.* {mode}"):
        castwise.session_config(mode, modify_mixlist=write(MIXLIST))


@pytest.mark.parametrize("make_config", [entry, castwise.session_config])
def test_a_mixlist_changes_the_numbers_and_the_plan_quotes_it(write, make_config):
    assert products(make_config(precision_mode="allow_mix_precision")) == {"body": 1, "head": 1}
    path = write(MIXLIST)
    kept = products(make_config(precision_mode="allow_mix_precision", modify_mixlist=path))
    assert kept == {"body": ALMOST_ONE, "head": ALMOST_ONE}
    decision = castwise.plans()[-1]["body/MatMul"]
    assert "your rule" in decision.reason
    assert decision.detail == f"{path}:black-list.to-add[0]"


def test_node_rules_beat_type_rules_and_both_beat_the_mode(write):
    config = entry(precision_mode="must_keep_origin_dtype", customize_dtypes=write(DTYPES))
    assert products(config) == {"body": 1, "head": ALMOST_ONE}


def test_a_rule_beats_the_analysis(write):
    assert np.isfinite(products(entry(precision_mode="allow_mix_precision"), size=1e6)["body"])
    path = write('{"white-list": {"to-add": ["MatMulV2"]}}')
    assert np.isinf(
        products(entry(precision_mode="allow_mix_precision", modify_mixlist=path), size=1e6)["body"]
    )


def test_a_policy_beats_customize_dtypes_which_beats_a_mixlist(write):
    rules = {"modify_mixlist": write(MIXLIST, "a"), "customize_dtypes": write(DTYPES, "b")}
    config = castwise.session_config(
        "allow_mix_precision", policy=Policy({"head/MatMul": "float16"}), **rules
    )
    assert products(config) == {"body": 1, "head": 1}


def test_function_takes_rule_files(write):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [2, 2])
        options = {"precision_mode": "must_keep_origin_dtype", "customize_dtypes": write(DTYPES)}
        result = castwise.function(lambda x: tf.matmul(x, x / x), **options)(x)
        assert graphs.run(result, {x: np.full((2, 2), ALMOST_ONE)}).values[0, 0] == 2


def test_mistakes_in_a_hand_written_entry_fail_the_run(write, tmp_path):
    mixed = {"precision_mode": "allow_mix_precision"}
    for parameters, message in [
        ({**mixed, "modify_mixlist": str(tmp_path / "absent.json")}, r"No such file.*absent\.json"),
        ({**mixed, "customize_dtypes": write("\nnonsense", "bad.cfg")}, r"bad\.cfg:2: expected"),
        ({"modify_mixlist": write(MIXLIST)}, "needs a mixed precision_mode"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            products(entry(**parameters))


def test_the_gray_list_and_removals_from_a_list_that_the_op_is_not_on(tmp_path):
    lists = {
        "gray-list": {"to-add": ["Conv2D"], "to-remove": ["Relu", "Exp"]},
        "black-list": {"to-remove": ["MatMul", "Sum"]},
        "white-list": {"to-remove": ["Softmax"]},
    }
    (tmp_path / "ops.json").write_text(json.dumps(lists))
    rules = ascend_files.read_mixlist(str(tmp_path / "ops.json")).ops
    assert {op: rule.compute for op, rule in rules.items()} == {
        "Conv2D": "follow",
        "Relu": "float32",
        "Sum": "follow",
    }
