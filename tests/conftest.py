import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest

from castwise.ops import notices


@pytest.fixture(autouse=True)
def _hear_every_warning():
    notices.forget()
