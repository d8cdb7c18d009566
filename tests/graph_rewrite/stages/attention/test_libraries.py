"""The attention of Keras 2, Keras 3 and Hugging Face, on a CPU and planned for a GPU."""

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import probes, run_python, since
from support.probes import MODE

pytestmark = since(15, "causal masks in Keras, and XLA's call of cuDNN")
RANDOM = np.random.RandomState(0)
X, OTHER = (RANDOM.randn(4, count, 32).astype("f") for count in (24, 10))
KEPT = np.arange(24) < np.array([[24], [20], [7], [0]])
CALLS = {
    "self": lambda layer, x, other, kept: layer(x, x),
    "cross": lambda layer, x, other, kept: layer(x, other),
    "causal": lambda layer, x, other, kept: layer(x, x, use_causal_mask=True),
    "padded": lambda layer, x, other, kept: layer(x, x, attention_mask=kept[:, None] & kept[..., None]),
    "both": lambda layer, x, other, kept: layer(x, x, attention_mask=kept[:, None], use_causal_mask=True),
}


def check(forward, weights, inputs, mask, count=1):
    """On a CPU the batch's size is open."""

    def step(*given):
        with tf.GradientTape() as tape:
            out = forward(*given)
            loss = tf.reduce_sum(out * np.random.RandomState(1).randn(*out.shape[1:]).astype("f"))
        grads = tape.gradient(loss, weights(), unconnected_gradients="zero")
        return out, tf.concat([tf.reshape(grad, [-1]) for grad in grads], 0)

    inputs = [tf.constant(each) for each in inputs]
    expected = step(*inputs)
    castwise.enable(MODE)
    try:
        signature = [tf.TensorSpec([None, *each.shape[1:]], each.dtype) for each in inputs]
        results = tf.function(step, input_signature=signature)(*inputs)
    finally:
        castwise.disable()
    plan = castwise.plans()[-1]
    assert [edit.kind for edit in plan.edits].count("attention") == count, plan
    for result, wanted in zip(results, expected):
        assert np.linalg.norm(result - wanted) < 0.01 * np.linalg.norm(wanted)
    hlo = castwise.function(step, MODE, True, target="gpu-9.0").experimental_get_compiler_ir(*inputs)("hlo")
    target = "__cudnn$fmha" + "ScaleBias" * (mask == "bias") + "Softmax"
    assert hlo.count(f'"{target}"') == hlo.count(f'"{target}Backward"') == count, castwise.plans()[-1].notes
    assert ("CAUSAL" in hlo) == (mask == "causal")


@pytest.mark.slow
@pytest.mark.parametrize("keras", probes.kerases())
@pytest.mark.parametrize(
    ("name", "dropout"), [*((name, 0) for name in CALLS), ("causal", 0.1), ("padded", 0.1)]
)
def test_multi_head_attention(keras, name, dropout):
    """With a rate of dropout, Keras 3 takes another path, even where it is not active."""
    layer = keras.layers.MultiHeadAttention(2, 16, dropout=dropout)
    mask = {"self": "none", "cross": "none", "causal": "causal"}.get(name, "bias")
    check(lambda *given: CALLS[name](layer, *given), lambda: layer.trainable_weights, (X, OTHER, KEPT), mask)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="needs Keras 3")
def test_dot_product_attention_with_a_bias():
    dense, slopes = (
        tf.keras.layers.Dense(32),
        -0.1 * np.abs(np.subtract.outer(*[np.arange(24, dtype="f")] * 2)),
    )

    def forward(x):
        heads = tf.reshape(dense(x), [-1, 24, 2, 16])
        return tf.keras.ops.dot_product_attention(heads * 0.3, heads[:, ::-1], heads, slopes, is_causal=True)

    check(forward, lambda: dense.trainable_weights, [X], "bias")


@pytest.mark.slow
@pytest.mark.parametrize("keras", probes.kerases())
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_fit_of_an_initialized_model(keras, dropout):
    x = keras.Input((24, 32))
    model = keras.Model(x, keras.layers.MultiHeadAttention(2, 16, dropout=dropout)(x, x))
    castwise.initialize(model, precision_mode=MODE).compile("sgd", "mse")
    assert np.isfinite(model.fit(X, X, batch_size=3, verbose=0).history["loss"][0])
    plan = castwise.plans()[-1]
    assert any(edit.kind == "attention" for edit in plan.edits)


@pytest.mark.slow
def test_keras_compiled_steps_planned_for_a_gpu_still_run_without_one():
    x = tf.keras.Input((24, 32), batch_size=4)
    model = tf.keras.Model(x, tf.keras.layers.MultiHeadAttention(2, 16)(x, x, use_causal_mask=True))
    expected = model(X)
    castwise.enable(target="gpu-9.0", xla=False)
    try:
        model.compile("sgd", "mse", jit_compile=True)
        loss = model.train_on_batch(X, X)
    finally:
        castwise.disable()
    assert any("cuDNN" in edit.reason for plan in castwise.plans()[-3:] for edit in plan.edits)
    assert loss == pytest.approx(np.mean((expected - X) ** 2), rel=0.01)


@pytest.mark.models
def test_hugging_face():
    """Importing transformers switches tf.keras, so this has a process of its own."""
    run_python("-m", __name__, cwd=__file__.rsplit("tests", 1)[0], env={"PYTHONPATH": "tests"})


if __name__ == "__main__":
    import transformers as library

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    sizes["initializer_range"] = 0.1
    ids, padded = RANDOM.randint(0, 50, (4, 24)), KEPT[:, ::-1].astype("int32")
    gpt2 = library.GPT2Config(50, 24, 32, 2, 2, use_cache=False, initializer_range=0.1)
    for model, inputs, mask in (
        (library.TFBertModel(library.BertConfig(50, **sizes)), (ids, padded), "bias"),
        (library.TFGPT2Model(gpt2), (ids,), "causal"),
        (library.TFGPT2Model(gpt2), (ids, padded), "bias"),
        (
            library.TFViTModel(library.ViTConfig(image_size=32, patch_size=8, **sizes)),
            [RANDOM.rand(4, 3, 32, 32).astype("f")],
            "none",
        ),
    ):

        def forward(first, kept=None, model=model):
            return model(first, **({} if kept is None else {"attention_mask": kept})).last_hidden_state

        check(forward, lambda model=model: model.trainable_weights, inputs, mask, count=2)
