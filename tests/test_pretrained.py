"""Pretrained models from huggingface.co. These need requirements/examples.txt, and download 900 MB once."""

import re

import pytest

from castwise.graph_rewrite.devices import device
from support import ROOT, run_python, run_script

pytestmark = pytest.mark.models


def test_the_example_fine_tunes_distilbert():
    done = run_python(ROOT / "examples" / "distilbert.py", "--steps", 8, "--test-batches", 3, timeout=600)
    plain, mixed = map(float, re.findall(r"^(?:float32|enable\S+) +(\S+)", done.stdout, re.MULTILINE))
    assert plain > 0.3 and abs(mixed - plain) < 0.08
    assert ("100% of matrix FLOPs" in done.stderr) == bool(device.local_cpu().fast)


def test_distilgpt2_generates_text():
    script = """
        import tensorflow as tf, transformers, castwise

        name = "distilbert/distilgpt2"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.TFAutoModelForCausalLM.from_pretrained(name)
        prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="tf")
        for mode in ("force_fp32", "allow_mix_precision_bf16"):
            castwise.enable(mode)
            generate = tf.function(model.generate)
            print(repr(tokenizer.decode(generate(**prompt, max_new_tokens=4)[0])))
        print(castwise.plans()[-1].flops_lowered)
    """
    plain, mixed, lowered = run_script(script).stdout.splitlines()[-3:]
    assert "Wednesday, Thursday," in plain and "Wednesday, Thursday," in mixed
    assert float(lowered) > 0.95


def test_flan_t5_generates_the_same_texts_in_float16():
    """Its feed-forward layers overflow, which only data shows."""
    script = """
        import tensorflow as tf, transformers, castwise

        name = "google/flan-t5-small"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.TFAutoModelForSeq2SeqLM.from_pretrained(name)
        prompts = ["translate English to German: How old are you?", "Write a sentence about a dog."]
        prompts = tokenizer(prompts, return_tensors="tf", padding=True)
        for mode in ("force_fp32", "allow_mix_precision"):
            castwise.enable(mode)
            generate = tf.function(model.generate)
            print(tokenizer.batch_decode(generate(**prompts, max_new_tokens=8), skip_special_tokens=True))
        print(castwise.plans()[-1].flops_lowered)
    """
    plain, mixed, lowered = run_script(script, timeout=400).stdout.splitlines()[-3:]
    assert "Wie" in plain and mixed == plain and float(lowered) >= 0.9, (plain, mixed, lowered)
