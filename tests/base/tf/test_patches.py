"""The table of replaced functions fits the release under test."""

import importlib

import pytest
import tensorflow as tf

from castwise.base.keras import keras_compat
from castwise.base.tf import UnsupportedRelease, patches

ROWS = {name: row for name, row in vars(patches).items() if isinstance(row, patches.MonkeyPatch)}
NEGATIVE = patches.MonkeyPatch("negate", ("tensorflow.python.ops.gen_math_ops:neg",))


@pytest.mark.parametrize("name", ROWS)
def test_every_row_has_a_target(name):
    row, keras = ROWS[name], keras_compat.library_of(tf.keras.Sequential())
    if any(target.startswith(".") for target in row.targets):
        keras = importlib.import_module(keras_compat.private_package(keras))
    found = patches.find(row, keras)
    assert all(callable(getattr(owner, attribute)) for owner, attribute in found)
    # The latest release has every optional row but Keras 2's.
    assert found or row is patches.AUTOCAST_COPY or not keras_compat.is_keras_3(tf.keras)


def test_a_row_is_installed_once_and_can_be_undone():
    def labelled(function, label):
        return lambda *args: (label, function(*args))

    [(module, _)] = patches.find(NEGATIVE)
    stock = module.neg
    undo = patches.install(NEGATIVE, labelled, "ours")
    try:
        patches.install(NEGATIVE, labelled, "ours")
        assert module.neg(1.0)[0] == "ours" and module.neg.__wrapped__ is stock
    finally:
        undo()
    assert module.neg is stock


def test_a_missing_target_names_the_release_and_the_purpose():
    row = patches.MonkeyPatch("levitate", ("tensorflow.python.ops.gen_math_ops:levitate",))
    with pytest.raises(UnsupportedRelease, match=f"cannot levitate on TensorFlow {tf.__version__}"):
        patches.install(row, lambda function: function)
    assert patches.find(row._replace(is_optional=True)) == []
