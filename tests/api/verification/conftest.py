import pytest


@pytest.fixture(autouse=True)
def _after_every_test(clean_process):
    pass
