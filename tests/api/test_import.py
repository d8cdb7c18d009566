"""`import castwise` loads no TensorFlow, and still registers the optimizer."""

import textwrap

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


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import castwise, sys; assert 'tensorflow' not in sys.modules",
        "import castwise; from tensorflow.keras import layers",
        "import castwise.ops",
        "from castwise import LossScaleOptimizer",
    ],
)
def test_a_hand_written_entry_works_in_any_order_of_imports(imports):
    assert "could not join" not in run_script(imports + HAND_WRITTEN).stderr


@pytest.mark.slow
def test_importing_after_tensorflow_registers_the_optimizer_and_replaces_only_the_opening_of_sessions():
    script = """
        import sys, types
        import tensorflow as tf
        tf.keras.Model, tf.keras.callbacks.Callback
        modules = [m for name, m in list(sys.modules.items()) if name.startswith(("tensorflow", "keras"))]
        values = [value for module in modules for value in vars(module).values()]
        classes = [value for value in values if issubclass(type(value), type)]
        stock = [
            (owner, name, value)
            for owner in (*modules, *classes)
            for name, value in vars(owner).items()
            if type(value) in (types.FunctionType, types.BuiltinFunctionType)
        ]
        import castwise
        replaced = [(owner, name) for owner, name, value in stock if vars(owner)[name] is not value]
        assert len(stock) > 10000
        assert {(owner.__name__, name) for owner, name in replaced} == {("BaseSession", "__init__")}, replaced
    """
    assert "could not join" not in run_script(textwrap.dedent(script) + HAND_WRITTEN).stderr


@pytest.mark.parametrize("words", [["--help"], ["--version"], ["run", "--help"], ["convert", "--help"]])
def test_help_loads_no_tensorflow_and_compiles_nothing(words, tmp_path):
    done = run_python("-X", "importtime", "-m", "castwise", *words, env={"CASTWISE_CACHE_DIR": str(tmp_path)})
    assert "castwise" in done.stdout
    assert "tensorflow" not in done.stderr and not list(tmp_path.iterdir())


def test_every_public_name_loads_and_is_listed():
    assert all(hasattr(castwise, name) and name in dir(castwise) for name in castwise.__all__)
    assert not hasattr(castwise, "enabled")


@pytest.mark.slow
def test_a_changed_private_api_spoils_only_what_needs_it():
    script = """
        import tensorflow as tf
        from tensorflow.python.eager import execute
        from tensorflow.python.framework import convert_to_constants
        del convert_to_constants._construct_concrete_function
        del execute.execute_with_callbacks
        import castwise
        tf.compat.v1.enable_eager_execution()
        for _ in range(2):
            try:
                castwise.enable("allow_mix_precision")
            except RuntimeError as error:
                print(tf.__version__ in str(error))
        print(castwise.function(lambda x: x @ x, "force_fp16")(tf.eye(1) + 2**-12).numpy().item())
    """
    assert run_script(textwrap.dedent(script) + HAND_WRITTEN).stdout.split() == ["True", "True", "1.0"]
