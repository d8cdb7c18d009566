"""Attention in the forms that people write it, each as a function of queries, keys, values and a mask."""

import collections

import numpy as np
import tensorflow as tf

BATCH, HEADS, TOKENS, WIDTH = 3, 2, 20, 16
SCALE = WIDTH**-0.5
where = tf.compat.v2.where

# q, k, v and dy have the axes [batch, heads, tokens, width], and `kept` [batch, 1, queries, keys].
Given = collections.namedtuple("Given", "q k v dy kept")


def given(queries=TOKENS, keys=TOKENS, width=WIDTH, batch=BATCH, seed=0):
    """One query is masked as a whole, and one example is padded on the left."""
    random = np.random.RandomState(seed)
    arrays = [
        random.randn(batch, HEADS, count, width).astype("f") for count in (queries, keys, keys, queries)
    ]
    kept = random.rand(batch, 1, queries, keys) < 0.8
    kept[0, :, -1], kept[-1, ..., :3] = False, False
    return Given(*arrays, kept)


def scores(q, k):
    return tf.matmul(q, k, transpose_b=True)


def as_float(kept):
    return tf.cast(kept, tf.float32)


def triangle(q, k, shift=0):
    return tf.range(tf.shape(q)[2])[:, None] + shift >= tf.range(tf.shape(k)[2])


def masked(mask):
    return lambda q, k, v, kept: tf.nn.softmax(mask(scores(q, k) * SCALE, q, k, kept)) @ v


def tokens_first(q, k, v, kept):
    q, k, v = (tf.transpose(x, [0, 2, 1, 3]) for x in (q, k, v))
    weights = tf.nn.softmax(tf.einsum("aecd,abcd->acbe", k, q * SCALE) + (1 - as_float(kept)) * -1e9)
    return tf.transpose(tf.einsum("acbe,aecd->abcd", weights, v), [0, 2, 1, 3])


def heads_between(q, k, v, kept):
    logits = where(tf.transpose(kept, [0, 2, 1, 3]), tf.einsum("bhqd,bhkd->bqhk", q, k * SCALE), -1e30)
    return tf.einsum("bhkd,bqhk->bhqd", v, tf.nn.softmax(logits))


def keys_first(q, k, v, kept):
    weights = tf.nn.softmax(tf.transpose(scores(k, q) * SCALE, [0, 1, 3, 2]))
    return tf.matmul(tf.transpose(weights, [0, 1, 3, 2]), v, transpose_a=True)


def one_head(q, k, v, kept):
    return (tf.nn.softmax(q[:, 0] @ tf.transpose(k[:, 0], [0, 2, 1]) / WIDTH**0.5) @ v[:, 0])[:, None] + q


def zeroed_again(q, k, v, kept, fill=-1e9):
    return where(kept, tf.nn.softmax(where(kept, scores(q, k) * SCALE, fill)), 0.0) @ v


def like_gpt2(s, q, k, kept):
    visible = as_float(triangle(s, tf.linalg.matrix_transpose(s)))
    return s * visible - 1e4 * (1 - visible) + (1 - as_float(kept[:, :, 1:2])) * -1e4 + 1e-9


def older_select(s, q, k, kept):
    return tf.compat.v1.where(tf.tile(~kept, [1, HEADS, 1, 1]), tf.ones_like(s) * (1.0 - 2**32), s)


def shared_keys(q, k, v, kept):
    return tf.nn.softmax(scores(q, k[:, :1]) * SCALE) @ v[:, :1]


def shared_keys_by_einsum(q, k, v, kept):
    return tf.einsum(
        "bhqk,bkd->bhqd", tf.nn.softmax(tf.einsum("bhqd,bkd->bhqk", q * SCALE, k[:, 0])), v[:, 0]
    )


# Each with the kind of mask that cuDNN gets for it, or None if it cannot run it.
FORMS = {
    "plain": (masked(lambda s, q, k, kept: s), "none"),
    "one head": (one_head, "none"),
    "keys first": (keys_first, "none"),
    "causal, selected": (masked(lambda s, q, k, kept: where(triangle(q, k), s, -np.inf)), "causal"),
    "causal, added": (masked(lambda s, q, k, kept: s - 1e9 * as_float(~triangle(q, k))), "causal"),
    "almost causal": (masked(lambda s, q, k, kept: where(triangle(q, k, 1), s, -1e9)), "bias"),
    "causal, with an empty row": (masked(lambda s, q, k, kept: where(triangle(q, k, -1), s, -1e9)), "bias"),
    "causal, but weak": (masked(lambda s, q, k, kept: s - 3 * as_float(~triangle(q, k))), "bias"),
    "selected": (masked(lambda s, q, k, kept: where(kept & triangle(q, k), s, -1e9)), "bias"),
    "selected by the older op": (masked(older_select), "bias"),
    "zeroed again": (zeroed_again, "bias"),
    "infinite, and zeroed again": (lambda *given: zeroed_again(*given, fill=-np.inf), "bias"),
    "added": (masked(lambda s, q, k, kept: s + (1 - as_float(kept)) * -1e4), "bias"),
    "added, and huge": (masked(lambda s, q, k, kept: s - 1e30 * (1 - as_float(kept))), "bias"),
    "like GPT-2": (masked(like_gpt2), "bias"),
    "tokens first": (tokens_first, "bias"),
    "heads between": (heads_between, "bias"),
    "shared keys": (shared_keys, None),
    "shared keys, by einsum": (shared_keys_by_einsum, None),
}
BY_EINSUM = ("tokens first", "heads between", "shared keys, by einsum")


def step(form):
    """Gives the result and the three gradients."""

    def results(q, k, v, dy, kept):
        with tf.GradientTape() as tape:
            tape.watch([q, k, v])
            out = form(q, k, v, kept)
        return [out, *tape.gradient(out, [q, k, v], dy)]

    return results


def assert_near(results, expected, tolerance=0.01):
    for result, wanted in zip(results, expected):
        assert np.shape(result) == np.shape(wanted)
        assert np.linalg.norm(np.float32(result) - wanted) <= tolerance * np.linalg.norm(wanted)


def with_a_masked_nan(data):
    """No query selects the first key of the last example, and only one query selects its fourth."""
    k, kept = data.k.copy(), data.kept.copy()
    k[-1, :, 0, 1], k[-1, 0, 3, 2] = np.nan, np.nan
    kept[-1, :, :, 3] = np.arange(kept.shape[2]) == 1
    return data._replace(k=k, kept=kept)


def assert_near_where_finite(results, expected):
    """For `with_a_masked_nan`. Only the second head's gradients count, since no query selects a NaN there."""
    np.testing.assert_array_equal(np.isfinite(results[0]), np.isfinite(expected[0]))
    for index, pair in enumerate(zip(results, expected)):
        result, wanted = (np.asarray(each)[:, min(index, 1) :] for each in pair)
        assert_near([result[np.isfinite(wanted)]], [wanted[np.isfinite(wanted)]])
