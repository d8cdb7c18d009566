import os
import random
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# A stage that writes an invalid graph raises, where a user would get a warning.
os.environ["CASTWISE_STRICT"] = "1"

import pytest
import tensorflow as tf

import castwise
from castwise.base import notices
from support import TF1


@pytest.fixture
def clean_process():
    yield
    castwise.disable()
    if TF1:
        tf.keras.backend.clear_session()


@pytest.fixture(autouse=True)
def _restore_the_environment():
    """Importing transformers sets TF_USE_LEGACY_KERAS, which later tests' processes would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _hear_every_warning():
    notices.forget()


@pytest.fixture(autouse=True)
def _same_weights_every_time():
    """Recent Keras seeds its initializers from here. Old releases need `support.seed` as well."""
    random.seed(0)


@pytest.fixture(autouse=True)
def _fail_if_the_pass_crashed(caplog):
    """Inside Grappler a crash only becomes a warning and a float32 run, which could pass a test."""
    yield
    crashes = [r.getMessage() for r in caplog.get_records("call") if "the pass failed" in r.getMessage()]
    assert not crashes, crashes[0]
