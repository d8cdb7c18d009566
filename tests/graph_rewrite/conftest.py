import pytest

from castwise.graph_rewrite.options.checked import Options


@pytest.fixture(autouse=True)
def _verify_only_on_request(monkeypatch):
    """These tests are about what the graph shows, and the run-time check would make up for a missing rule."""
    monkeypatch.setattr(Options, "verifies", property(lambda options: bool(options.verify)))
