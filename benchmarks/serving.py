"""Converts the pretrained DistilBERT, and prints the memory and time that serving each form of it takes.

Each form is loaded and called in a process of its own, without castwise. Its memory is that process's peak,
less what it held before the load.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app, flags

MODEL = "distilbert/distilbert-base-uncased"
TOKENS = 128
FORMS = {
    "`--target cpu`, which lowers nothing": "--target cpu",
    "`--target cpu --weights float16`": "--target cpu --weights float16",
    "`--target cpu-bf16`": "--target cpu-bf16",
    "`--target cpu-bf16 --weights bfloat16`": "--target cpu-bf16 --weights bfloat16",
}
EXPORT = f"""
import sys, tensorflow as tf, transformers
model = transformers.TFAutoModel.from_pretrained({MODEL!r})
module = tf.Module()
module.weights = model.weights
spec = tf.TensorSpec([None, {TOKENS}], tf.int32)
serve = tf.function(lambda ids: model(ids).last_hidden_state, input_signature=[spec])
tf.saved_model.save(module, sys.argv[1], serve)
"""
SERVE = f"""
import json, resource, sys, time, numpy as np, tensorflow as tf
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
ids = tf.constant(np.random.RandomState(0).randint(1000, 20000, (int(sys.argv[2]), {TOKENS}), "int32"))
before, times = peak(), [time.perf_counter()]
model = tf.saved_model.load(sys.argv[1])
for _ in range(3):
    times.append(time.perf_counter())
    [result] = model.signatures["serving_default"](ids=ids).values()
print(json.dumps([peak() - before, *np.diff(times)[:2], result[0, 0].numpy().tolist()]))
"""


def python(*words: object) -> str:
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    done = subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def main(_: object) -> None:
    batch = flags.FLAGS.batch
    print("| Model | Memory | Of the original's | `explain`'s estimate | Load | First call | Error |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "original")
        python("-c", EXPORT, source)
        original = json.loads(python("-c", SERVE, source, batch))

        def row(title: str, served: list, estimate: str) -> None:
            memory, load, first, result = served
            error = max(abs(a - b) for a, b in zip(result, original[3])) / max(map(abs, original[3]))
            cells = f"{memory / 1e6:.0f} MB | {memory / original[0]:.2f} | {estimate}"
            print(f"| {title} | {cells} | {load:.1f} s | {first:.1f} s | {error:.2%} |", flush=True)

        for index, (title, options) in enumerate(FORMS.items()):
            words = [*options.split(), "--input-shapes", f"ids:{batch},{TOKENS}"]
            said = python("-m", "castwise", "explain", source, *words)
            [(plain, mixed)] = re.findall(r"on a CPU: ([\d.]+ \w+) in float32, ([\d.]+ \w+) mixed", said)
            if not index:
                row("The original", original, plain)
            output = Path(scratch, str(index))
            python("-m", "castwise", "convert", source, output, *words)
            row(title, json.loads(python("-c", SERVE, output, batch)), mixed)


if __name__ == "__main__":
    flags.DEFINE_integer("batch", 8, f"examples of {TOKENS} tokens in a call", lower_bound=1)
    app.run(main)
