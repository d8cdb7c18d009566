import re

import fine_tune
import idx_data
import pytest
import tensorflow as tf

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="slow; checked with Keras 3")
def test_the_example_learns_in_16_bits_and_exports_float32(monkeypatch, capsys, caplog):
    subset = idx_data.load()
    monkeypatch.setattr(idx_data, "load", lambda _: idx_data.Data(*(array[:1000] for array in subset)))
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "")
    fine_tune.run(None, 2, "10MB")
    rows = re.findall(r"accuracy ([\d.]+), weights ([\d.]+) MB", capsys.readouterr().out)
    (before, full_size), (tuned, half_size), (exported, size) = ([float(x) for x in row] for row in rows)
    assert tuned > max(before + 0.2, 0.5)
    assert abs(exported - tuned) < 0.01
    assert half_size < 0.6 * full_size and size == full_size
    assert "runs in parts" in caplog.text
