"""Measures `castwise.tune` and `castwise.compare`.

    python benchmarks/tuning.py t5       # flan-t5-small in float16: seconds, FLOPs lowered, greedy texts
    python benchmarks/tuning.py gpt2     # distilgpt2 in bfloat16: top-1 agreement on other text
    python benchmarks/tuning.py memory   # peak memory over that of a float32 forward pass
    python benchmarks/tuning.py picks    # the pick against every candidate, timed again in Keras's own steps

The first three need requirements/examples.txt, and download the models.
"""

from __future__ import annotations

import argparse
import functools
import logging
import pydoc_data.topics
import random
import statistics
import subprocess
import sys
import time
import timeit
from typing import Any, Callable

import numpy as np
import tensorflow as tf
from absl.flags import argparse_flags
from memory import peak_resident

import castwise

T5, GPT2 = "google/flan-t5-small", "distilbert/distilgpt2"
# Prompts with answers to tune on, and other prompts to generate from.
PAIRS = [
    ("Translate to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("Answer the question: What is the capital of France?", "Paris"),
    ("Summarize: The storm closed the roads, and the schools stayed shut for a week.", "A storm hit."),
    ("Is this review positive or negative? I loved every minute of it.", "positive"),
    ("Translate to French: I would like a cup of tea.", "Je voudrais une tasse de thé."),
    ("Complete the sentence: The cat sat on the", "mat"),
    ("What is two plus three?", "five"),
    ("Write a sentence about the sea.", "The sea is calm today."),
]
PROMPTS = [
    "Translate to German: How old are you?",
    "Translate to French: The weather is nice today.",
    "Answer the question: Which planet do we live on?",
    "Is this review positive or negative? The food was cold and late.",
    "Summarize: The team trained all winter, and in spring it won the cup for the first time.",
    "Write a sentence about a dog.",
    "What colour is the sky?",
    "Give the opposite of the word tall.",
]
# On a shared machine one round's ratio is off by a tenth, so a difference of 5% takes many rounds to see.
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS, CLEARLY_SLOWER = 21, 90, 30, 1.1


def pretrained(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    kind = transformers.TFAutoModelForSeq2SeqLM if name == T5 else transformers.TFAutoModelForCausalLM
    return transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)


def t5() -> None:
    tokenizer, model = pretrained(T5)

    def encoded(texts: Any) -> Any:
        return tokenizer(list(texts), padding=True, return_tensors="np")

    prompts, answers = map(encoded, zip(*PAIRS))
    data = {**prompts, "decoder_input_ids": np.pad(answers["input_ids"][:, :-1], ((0, 0), (1, 0)))}
    start = time.perf_counter()
    result = castwise.tune(model, data, "allow_mix_precision", batch_size=4)
    print(f"tune took {time.perf_counter() - start:.0f} s")

    def texts(function: Callable[..., Any]) -> list[str]:
        return tokenizer.batch_decode(
            function(**encoded(PROMPTS), max_new_tokens=20), skip_special_tokens=True
        )

    expected = texts(tf.function(model.generate))
    for label, options in (("untuned", {"precision_mode": "allow_mix_precision"}), ("tuned", result.options)):
        same = sum(a == b for a, b in zip(expected, texts(castwise.function(model.generate, **options))))
        share = castwise.plans()[-1].flops_lowered
        print(f"{label}: {same} of {len(PROMPTS)} greedy texts equal float32's, {share:.1%} of FLOPs lowered")


def tokens(
    tokenizer: Any, batches: int, shape: tuple[int, int] = (2, 128), skip: int = 0
) -> list[np.ndarray]:
    """English prose that comes with Python: its language reference."""
    text = " ".join(" ".join(each for _, each in sorted(pydoc_data.topics.topics.items())).split())
    ids = np.int32(tokenizer(text[: 8 * (skip + batches) * shape[0] * shape[1]])["input_ids"])
    return list(ids[: (skip + batches) * shape[0] * shape[1]].reshape(-1, *shape)[skip:])


def gpt2() -> None:
    tokenizer, model = pretrained(GPT2)
    result = castwise.tune(
        model, tokens(tokenizer, 4), "allow_mix_precision_bf16", judge="top1", tolerance=0.02
    )
    other = tokens(tokenizer, 32, skip=4)

    def choices(ids: Any) -> Any:
        return tf.argmax(model(ids).logits, -1)

    expected = list(map(tf.function(choices), other))
    for label, options in (
        ("untuned", {"precision_mode": "allow_mix_precision_bf16"}),
        ("tuned", result.options),
    ):
        agreement = np.mean(np.equal(expected, list(map(castwise.function(choices, **options), other))))
        print(f"{label}: {agreement:.1%} top-1 agreement on {np.size(other)} other tokens")


def memory() -> None:
    def peak(*arguments: Any) -> int:
        command = [sys.executable, __file__, "peak", *map(str, arguments)]
        return int(subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout.split()[-1])

    print("| Batch | Batches | Forward pass, MB | `compare` | `tune` |\n|---|---|---|---|---|")
    for shape, counts in (((1, 8), (1,)), ((2, 128), (4, 40))):
        forward = peak("forward", 1, *shape)
        for count in counts:
            ratios = " | ".join(f"{peak(job, count, *shape) / forward:.2f}" for job in ("compare", "tune"))
            print(
                f"| {shape[0]} x {shape[1]} tokens | {count} | {forward / 1e6:.0f} | {ratios} |", flush=True
            )


def peak(job: str, count: str, *shape: str) -> None:
    tokenizer, model = pretrained(GPT2)
    data = tokens(tokenizer, int(count), (int(shape[0]), int(shape[1])))
    if job == "forward":
        tf.function(model)(data[0])
    elif job == "compare":
        castwise.compare(model, iter(data), gradients=False, quiet=True)
    else:
        castwise.tune(model, data, quiet=True)
    print(peak_resident())


def picks(*names: str) -> None:
    import transformer_workloads
    import workloads

    print("| Model | Task | Seconds | Pick | Over float32 | Closest rival | Over it |")
    print("|---" * 7 + "|", flush=True)
    for name in names or (*workloads.BY_NAME, *transformer_workloads.BY_NAME):
        subprocess.run([sys.executable, __file__, "pick", name], check=True)


def pick(name: str) -> None:
    import transformer_workloads
    import workloads

    is_keras = name in workloads.BY_NAME
    model, inputs, labels = (workloads if is_keras else transformer_workloads).BY_NAME[name]()
    if is_keras:
        import keras

        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
        model.optimizer.build(model.trainable_variables)
        examples: Any = (inputs, labels)
    else:
        model.build_in_name_scope()
        model.compile("adam", jit_compile=False)
        examples = {**inputs, "labels": labels}
    for task, data, step in (
        ("inference", inputs, model.predict_step),
        ("training", examples, model.train_step),
    ):
        start = time.perf_counter()
        result = castwise.tune(model, data, budget=None, quiet=True)
        seconds = time.perf_counter() - start
        print(result, file=sys.stderr)
        # Compiling the hopeless again would take most of the benchmark's time.
        eligible = [
            each
            for each in result.candidates
            if each.label == "float32" or (each.ok is not False and each.speedup > 0.7 * result.speedup)
        ]
        samples = _timed_again(step, data, eligible, result.best.label)
        own = samples.pop(result.best.label)
        # How many times as fast as each other candidate the pick was, in each round.
        ratios = {label: np.divide(each, own[: len(each)]) for label, each in samples.items()}
        print({label: round(float(np.median(each)), 2) for label, each in ratios.items()}, file=sys.stderr)
        gain = np.median(ratios.get("float32", 1))
        # The least of several noisy ratios is too low, so other rounds than those that count find the rival.
        close = [label for label in ratios if len(ratios[label]) == len(own) > 3]
        rival = min(close, key=lambda label: np.median(ratios[label][::3]), default=None)
        lead = f"{rival} | {_with_error(np.delete(ratios[rival], np.s_[::3]))}" if rival else "none | "
        print(f"| {name} | {task} | {seconds:.0f} | {result.best.label} | {gain:.2f} | {lead} |", flush=True)


def _with_error(ratios: np.ndarray) -> str:
    """The median, and its standard error by resampling."""
    error = np.median(np.random.RandomState(0).choice(ratios, (1000, len(ratios))), 1).std()
    return f"{np.median(ratios):.2f} ± {error:.2f}"


def _timed_again(
    step: Callable[[Any], Any], data: Any, candidates: list[Any], picked: str
) -> dict[str, list[float]]:
    """Each candidate's seconds under `castwise.enable`, in shuffled rounds. The clearly slower drop out."""
    data = tf.nest.map_structure(tf.constant, data)
    runs = {
        each.label: functools.partial(tf.function(lambda batch: step(batch)), data) for each in candidates
    }
    samples: dict[str, list[float]] = {label: [] for label in runs}
    order, start = random.Random(0), time.perf_counter()
    for done in range(1, MOST_ROUNDS + 1):
        for each in order.sample(candidates, len(candidates)):
            castwise.enable(**each.options)
            samples[each.label].append(min(timeit.repeat(runs[each.label], repeat=2, number=1)))
        if done >= 3:
            slowest = CLEARLY_SLOWER * statistics.median(samples[picked])
            candidates = [each for each in candidates if min(samples[each.label]) < slowest]
        if len(candidates) == 1 or (done >= FEWEST_ROUNDS and time.perf_counter() - start > SECONDS):
            break
    castwise.disable()
    return samples


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (t5, gpt2, memory, peak, picks, pick)}
    parser = argparse_flags.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("arguments", nargs="*", help="for picks, the models; by default all")
    given = parser.parse_args()
    logging.getLogger("castwise").setLevel(logging.WARNING)
    jobs[given.job](*given.arguments)
