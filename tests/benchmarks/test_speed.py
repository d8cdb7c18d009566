"""The speed benchmark's arithmetic and verdicts, on made-up times, and one real run."""

import importlib

import chart
import pytest

from support import ROOT, run_python, run_script, since

needs_keras_3 = since(16, "Keras 3")


@pytest.fixture
def speed_report(monkeypatch):
    monkeypatch.syspath_prepend(str(ROOT / "benchmarks"))
    return importlib.import_module("speed_report")


def timed(speed_report, seconds):
    """The machine is three times slower in the second round. None is a variant that did not finish."""
    return {
        name.replace("_", "-"): speed_report.Measurement({"training": [s, 3 * s, s]}, 1.0, [1.0 + (s != 12)])
        if s
        else speed_report.Measurement(trouble="crawls: stopped")
        for name, s in seconds.items()
    }


def cells(lines, title):
    return next([cell.strip() for cell in line.split("|")[2:-1]] for line in lines if f"| {title} " in line)


def test_each_model_is_judged_against_its_own_best_peer(speed_report):
    results = {
        "a": timed(speed_report, {"float32": 12, "tf_pass": 12, "keras": 8, "auto": 4, "fused_adam": 4}),
        "b": timed(speed_report, {"float32": 12, "tf_pass": 9, "keras": None, "auto": 10, "fused_adam": 8}),
    }
    lines = list(speed_report.report(results, has_bfloat16=True))
    assert cells(lines, "tf-pass") == ["1.00*", "1.33", "1.15"]
    assert cells(lines, "keras") == ["1.50", "crawls", ""]
    assert cells(lines, "training: auto") == ["2.00", "0.90", "1.34", "1.30, each 0.97", "MISSED"]
    assert cells(lines, "training: fused-adam")[2::2] == ["1.50", "met"]
    assert "- keras on b crawls: stopped" in lines

    elsewhere = list(speed_report.report(results, has_bfloat16=False))
    assert cells(elsewhere, "training: fused-adam")[-1] == "needs a bfloat16 CPU"


def test_a_gpu_has_one_target_without_xla_and_one_with(speed_report):
    results = {"a": timed(speed_report, {"float32": 12, "keras_xla": 2, "auto": 3, "auto_xla": 2.5})}
    lines = list(speed_report.report(results, True, "GPU"))
    assert cells(lines, "training: auto over float32") == ["4.00", "4.00", "3.00", "met"]
    assert cells(lines, "training: auto-xla") == ["0.80", "0.80", "1.00, each 0.97", "MISSED"]


def test_attention_is_judged_against_the_step_without_it(speed_report):
    model = timed(speed_report, {"float32": 12, "auto": 4, "no_attention": 5})
    model["auto"].peak, model["no-attention"].peak = 800, 1000
    lines = list(speed_report.report({"long": model}, True, "Long sequences"))
    assert cells(lines, "training: with fused") == ["1.25", "1.25", "1.2", "met"]
    assert cells(lines, "peak memory:") == ["0.80", "0.80", "0.7", "MISSED"]


def test_a_model_that_castwise_did_not_finish_meets_no_target(speed_report):
    results = {
        "a": timed(speed_report, {"float32": 12, "keras": 8, "auto": 4}),
        "b": timed(speed_report, {"float32": 12, "keras": 8, "auto": None}),
    }
    assert cells(speed_report.report(results, has_bfloat16=True), "training: auto")[-1] == "incomplete"


@pytest.mark.slow
@needs_keras_3
def test_processes_that_fail_or_exceed_a_cap_are_ended():
    script = """
        from speed_process import CappedProcess, Stopped

        for gigabytes, seconds, model in ((8, 100, "nonesuch"), (0.01, 100, "tiny"), (8, 0, "transformer")):
            process = CappedProcess(gigabytes)
            try:
                process.call(seconds, "build", model, "float32")
                process.call(seconds, "time", "training", 1000)
            except Stopped as reason:
                print(reason)
    """
    failed, large, slow = run_script(script, cwd=ROOT / "benchmarks").stdout.splitlines()
    assert failed == "failed: KeyError: 'nonesuch'"
    assert "more than 0.01 GB" in large
    assert slow.startswith("crawls")


@pytest.mark.slow
@needs_keras_3
def test_a_real_run_tells_which_variants_lowered_anything():
    arguments = ["--cpu", "--models", "tiny", "--variants", "auto", "bf16", "--rounds", "1"]
    lines = run_python(ROOT / "benchmarks" / "speed.py", *arguments, timeout=900).stdout.splitlines()
    assert cells(lines, "auto")[0].endswith("*")
    assert float(cells(lines, "bf16")[0]) > 0


def test_the_chart_is_drawn_from_the_report(speed_report):
    results = {"mlp": timed(speed_report, {"float32": 4, "keras": 2, "auto": 2.5})}
    panels = chart.speeds("\n".join(speed_report.report(results, has_bfloat16=True)))
    assert list(panels.values()) == [{"mlp": 1.6}, {"mlp": 0.8}]
    assert ">0.80<" in chart.draw(panels)
