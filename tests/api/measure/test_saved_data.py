"""The .npz files of `tune` and `convert --data`, as people save them."""

import tracemalloc
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from castwise.measure import npz, saved_data
from castwise.measure.npz import DataError, NpzFile

X = np.arange(1000 * 6, dtype=np.float32).reshape(1000, 2, 3)
SPEC = {"x": tf.TensorSpec([None, 2, 3])}


@pytest.fixture
def read(tmp_path):
    def read(*positional, specs=SPEC, size=None, spread=0, save=np.savez, **named):
        save(tmp_path / "data.npz", *positional, **named)
        return saved_data.read(NpzFile(tmp_path / "data.npz"), specs, size, spread)

    return read


def joined(batches):
    return np.concatenate([batch["x"] for batch in batches])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f8"), X.astype("i2")], ids=range(4))
def test_every_layout_gives_the_same_rows(read, save, stored, monkeypatch):
    monkeypatch.setattr(npz, "_CHUNK", 100)
    first = joined(read(x=stored, save=save, size=3))
    assert first.dtype == np.float32 and (first == X[:300]).all()
    assert (joined(read(x=stored, save=save, size=300, spread=2)) == np.r_[X[:300], X[900:]]).all()


@pytest.mark.parametrize("order", "CF")
def test_memory_follows_the_rows_that_are_used(tmp_path, order):
    np.savez(tmp_path / "data.npz", x=np.ones([200_000, 256], np.uint8, order), unused=np.ones(10**6))
    tracemalloc.start()
    try:
        batches = saved_data.read(NpzFile(tmp_path / "data.npz"), {"x": tf.TensorSpec([None, 256])}, None, 64)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert joined(batches).sum() == 64 * 32 * 256 and peak < 25e6


def test_unused_arrays_are_ignored_and_a_lone_input_takes_the_one_that_fits(read):
    others = {"labels": np.ones(7), "notes": {"split": "test"}}
    for batches in (read(x=X, **others), read(X), read(X, **others), read(np.ones(1000), X)):
        assert (joined(batches) == X).all()


def test_text_scalars_and_a_fixed_batch(read):
    specs = {"x": tf.TensorSpec([2], tf.string), "rate": tf.TensorSpec([])}
    (batch,) = read(x=["a", "één", "left over"], rate=0.5, specs=specs)
    assert batch["x"].tolist() == ["a", "één"] and batch["rate"] == np.float32(0.5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": X, "b": X}, "no array for the input 'x', but only a, b"),
        ({"x": X.astype(object)}, r"'x' does not fit .* Python objects.*astype\('float32'\)"),
        ({"x": X, "y": X[:5], "specs": {**SPEC, "y": SPEC["x"]}}, "'x' has 1000, 'y' has 5"),
        ({"ids": [2**40], "specs": {"ids": tf.TensorSpec([None], tf.int32)}}, "'ids' has numbers that int32"),
        ({"x": X[:3], "specs": {"x": tf.TensorSpec([4, 2, 3])}}, "takes 4 rows, but a batch of 'x' has 3"),
        ({"x": X, "size": 0}, "at least 1"),
    ],
)
def test_an_error_names_the_array(read, given, message):
    with pytest.raises(DataError, match=message):
        read(**given)


def test_a_batch_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(saved_data.batches, "MOST_BYTES", 500)
    with pytest.raises(DataError, match="a batch takes 768 bytes, and the limit is 500 bytes"):
        read(x=X)


def test_an_array_that_is_cut_short_is_named(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x.npy", (tmp_path / "x.npy").read_bytes()[:500])
    with pytest.raises(DataError, match=r"the array 'x' of .* shorter than its shape"):
        saved_data.read(NpzFile(tmp_path / "data.npz"), SPEC, None, 0)
