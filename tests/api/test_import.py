"""`import castwise` loads no TensorFlow, and still registers the optimizer."""

import pytest

import castwise
from support import run_python, run_script

HAND_WRITTEN = """
import tensorflow.compat.v1 as v1
config = v1.ConfigProto()
entry = config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer")
entry.parameter_map["precision_mode"].s = b"allow_mix_precision"
with v1.Graph().as_default(), v1.Session(config=config) as session:
    x = v1.placeholder(v1.float32, [1, 1])
    assert session.run(x @ v1.Variable([[1.0]]).initial_value @ x, {x: [[1 + 2**-12]]}) == 1
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import castwise, sys; assert 'tensorflow' not in sys.modules",
        "import tensorflow, castwise",
        "import castwise; from tensorflow.keras import layers",
        "import castwise.ops",
        "from castwise import LossScaleOptimizer",
    ],
)
def test_a_hand_written_entry_works_in_any_order_of_imports(imports):
    assert "could not join" not in run_script(imports + HAND_WRITTEN).stderr


@pytest.mark.parametrize("words", [["--help"], ["--version"], ["run", "--help"], ["convert", "--help"]])
def test_help_loads_no_tensorflow_and_compiles_nothing(words, tmp_path):
    done = run_python("-X", "importtime", "-m", "castwise", *words, env={"CASTWISE_CACHE_DIR": str(tmp_path)})
    assert "castwise" in done.stdout
    assert "tensorflow" not in done.stderr and not list(tmp_path.iterdir())


def test_every_public_name_loads_and_is_listed():
    assert all(hasattr(castwise, name) and name in dir(castwise) for name in castwise.__all__)
    assert not hasattr(castwise, "enabled")
