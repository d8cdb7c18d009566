import pytest
import tensorflow as tf

import castwise
from support import TF1


@pytest.fixture(autouse=True)
def _clean_process():
    yield
    castwise.disable()
    if TF1:
        tf.keras.backend.clear_session()
