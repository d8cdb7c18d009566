import gzip
import re
import shutil

import idx_data
import numpy as np
import pytest

from support import ROOT, needs_tf2, run_python

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_demo(tmp_path):
    subset = idx_data.load()
    for name, array in zip(("train-images", "train-labels", "t10k-images", "t10k-labels"), subset):
        array = array[:1500].reshape(-1, 28, 28) if array.ndim == 2 else array[:1500]
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (tmp_path / f"{name}.idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
    output = run_python(EXAMPLES / "demo.py", "--data", tmp_path, "--epochs", 4).stdout
    rows = [line[56:].split() for line in output.splitlines() if line.startswith("softmax regression")]
    (plain, *_), (mixed, _, lowered, *_), (scaled, _, _, skipped, scale) = rows
    assert float(plain) > 0.5 and abs(float(mixed) - float(plain)) < 0.005 and float(scaled) > 0.4
    assert int(lowered) >= 2 and int(skipped) > 0 and int(scale) < 2**32


@pytest.mark.slow
@needs_tf2
@pytest.mark.parametrize("script", ["keras_fit.py", "custom_loop.py"])
def test_keras_examples(script):
    done = run_python(EXAMPLES / script, "--epochs", 1)
    assert float(re.search(r"test accuracy (\S+)", done.stdout).group(1)) > 0.7
    assert "100% of matrix FLOPs" in done.stderr


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda path: path.unlink(), "train-images-idx3-ubyte is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "ubyte.gz is truncated"),
        (lambda path: path.write_bytes(gzip.decompress(path.read_bytes())[:5000]), "ubyte.gz is truncated"),
        (lambda path: path.write_bytes(b"<html>Not found, but at some length</html>"), "not an IDX file"),
    ],
)
def test_a_damaged_data_file_is_named(tmp_path, damage, message):
    folder = shutil.copytree(idx_data.SUBSET, tmp_path / "my data")
    damage(folder / "train-images-idx3-ubyte.gz")
    with pytest.raises(idx_data.DataError, match=message):
        idx_data.load(str(folder))
