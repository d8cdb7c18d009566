"""`auto` lowers nearly all the work of the benchmark's models for a bfloat16 CPU, on any machine."""

import json

import pytest

from support import ROOT, run_script

pytestmark = pytest.mark.models

# Each step fails at its start, once Grappler is done: a CPU without bfloat16 would take hours to run it.
SCRIPT = """
    import contextlib, json, sys
    import keras, tensorflow as tf, transformer_workloads, workloads, castwise

    castwise.enable("auto", target="cpu-bf16", verify=False)
    for name in sys.argv[1:]:
        if name in workloads.BY_NAME:
            model, inputs, labels = workloads.BY_NAME[name]()
            loss = lambda x, y: keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), True)
        else:
            model, inputs, labels = transformer_workloads.BY_NAME[name]()
            model.build_in_name_scope()
            loss = lambda x, y: model(**x, labels=y, training=True).loss

        def gradients(x, y):
            with tf.control_dependencies([tf.Assert(tf.reduce_min(y) < 0, ["stop"])]):
                x = tf.nest.map_structure(tf.identity, x)
            with tf.GradientTape() as tape:
                value = loss(x, y)
            return tape.gradient(value, model.trainable_variables)

        for known in (True, False):
            data = tf.data.Dataset.from_tensor_slices((inputs, labels)).batch(len(labels), known)
            with contextlib.suppress(tf.errors.OpError):
                tf.function(gradients, input_signature=data.element_spec, autograph=False)(*next(iter(data)))
            plan = castwise.plans()[-1]
            flops = sum(op.flops for op in plan.matrix_ops) / (len(labels) if known else 128)
            print(json.dumps([name, plan.flops_lowered, flops, all(op.flops for op in plan.matrix_ops)]))
"""


@pytest.mark.parametrize(
    "names",
    [
        ("distilbert", "gpt2", "t5", "vit"),
        ("vgg16", "resnet50", "mobilenet"),
        ("mlp", "resnet", "transformer", "rotary", "lstm", "autoencoder", "recommender"),
    ],
)
def test_at_least_95_percent_of_flops_are_lowered_with_a_known_or_an_unknown_batch(names):
    output = run_script(SCRIPT, *names, cwd=ROOT / "benchmarks", timeout=600).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row[0] for row in rows[::2]] == list(names)
    for known, unknown in zip(rows[::2], rows[1::2]):
        assert known[1] >= 0.95 and unknown[1] >= 0.95, (known, unknown)
        assert known[3] and unknown[3]
        assert unknown[2] == pytest.approx(known[2], rel=0.01)
        if known[0] == "lstm":
            # 28 steps of three products with the 512 x 2048 recurrent weights.
            assert known[2] > 28 * 3 * 2 * 512 * 2048
