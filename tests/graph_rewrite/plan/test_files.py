import json
from pathlib import Path

import pytest

from castwise import Plan

# Users keep plans of this version. Never regenerate it; a new version gets a file of its own.
VERSION_1 = Path(__file__).with_name("fixtures") / "plan_v1.json"


def test_a_version_1_plan_loads():
    plan = Plan.load(VERSION_1)
    assert (plan["dense/MatMul"].dtype, plan["dense/MatMul"].inputs) == ("float16", ("x", "w"))
    assert plan["logits"].detail == "mul reaches 1e+05"
    assert (plan.flops_lowered, plan.casts, plan.edits[0].kind) == (0.5, 6, "hoist")
    assert "2  a value is too large for 16 bits (Mul, MatMul)" in str(plan)


def test_the_suffix_picks_the_format(tmp_path):
    plan = Plan.load(VERSION_1)
    plan.save(tmp_path / "plan.json")
    plan.save(str(tmp_path / "plan.HTML"))
    assert Plan.load(tmp_path / "plan.json") == plan
    assert (tmp_path / "plan.HTML").read_text().startswith("<!doctype html>")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "plan.json is not a castwise plan"),
        (lambda text: json.dumps({**json.loads(text), "version": 99}), "version 99 .* upgrade"),
        (lambda text: text.replace("castwise-plan", "castwise-policy"), "'castwise-policy' file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    (tmp_path / "plan.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=message):
        Plan.load(tmp_path / "plan.json")
