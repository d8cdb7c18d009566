"""`castwise run`. Most tests start the script's process directly, which saves importing TensorFlow twice."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

import castwise
from castwise import cli
from castwise.cli import flags, run
from castwise.launch import detection
from support import ROOT, TF1, needs_tf1, needs_tf2, run_python, run_script


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, source=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    return write


def command_for(*words):
    return run.python_command(flags.parser().parse_args(["run", *map(str, words)]))


def castwise_run(*words, check=True):
    command, environment = command_for(*words)
    return run_python(*command[1:], env=environment, check=check)


def printed(done):
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_the_example_trains_in_float16_and_the_report_is_of_its_step(tmp_path):
    example, report = ROOT / "examples" / "npu_softmax_regression.py", tmp_path / "plan.json"
    done = run_python("-m", "castwise", "run", "--report", report, example, "--steps", 400)
    assert float(re.search(r"test accuracy (\S+)", done.stdout)[1]) > 0.75
    # float32 would not overflow at the example's first scale.
    assert int(re.findall(r"(\d+) steps skipped", done.stdout)[-1]) > 10
    summary = done.stderr.partition("at exit")[2]
    assert "2 of 2 matrix ops" in summary and "off float32" in summary
    assert "nothing lowered" not in done.stderr and "deprecated" not in done.stderr
    assert [op.dtype for op in castwise.Plan.load(report).matrix_ops] == ["float16"] * 2


WHO_AM_I = """
    import json, sys
    import sibling
    print(json.dumps([__name__, __file__, sys.argv, sys.path, sibling.VALUE, "tensorflow" in sys.modules]))
    sys.exit(7)
"""


@pytest.mark.parametrize("target", [["a folder/script.py"], ["-m", "package.script"], ["-m", "package"]])
def test_it_behaves_like_python(write, target):
    for name in ("a folder/script.py", "package/script.py", "package/__main__.py"):
        write(name, WHO_AM_I)
    write("a folder/sibling.py", "VALUE = 1")
    write("sibling.py", "VALUE = 2")
    words = [*target, "--precision-mode", "its own", "-m", "--", "-h"]
    ours, plain = (
        castwise_run("--precision-mode", "auto", *words, check=False),
        run_python(*words, check=False),
    )
    assert (ours.returncode, printed(ours)) == (7, printed(plain))
    assert ours.stderr == "castwise: this process did not import TensorFlow\n"


def test_tracebacks_and_ctrl_c_are_pythons_own(write):
    write("script.py", "import time\nprint(flush=True)\ntime.sleep(60)")

    def interrupted(command, environment):
        with subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # A shell starts background jobs with this signal ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            frames = re.findall(rb'File "(.*)"|(KeyboardInterrupt)', process.communicate()[1])
        return process.returncode, frames

    assert interrupted(*command_for("script.py")) == interrupted([sys.executable, "script.py"], os.environ)


def test_the_users_sitecustomize_still_runs(write, monkeypatch, tmp_path):
    write("site folder/sitecustomize.py", "VALUE = 3")
    write("script.py", "import sitecustomize; print(sitecustomize.VALUE)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site folder"))
    assert printed(castwise_run("script.py")) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["-m"], "-m needs the name of a module"),
        (["absent.py"], "there is no script 'absent.py'"),
        (["python3", "script.py"], "leave out the interpreter"),
        (["--precision-mode", "mixed", "script.py"], "unknown precision_mode 'mixed'"),
        (["--modify-mixlist", "script.py", "script.py"], "script.py:1: the file is empty"),
        (["--report", "absent/plan.json", "script.py"], "cannot write the report"),
    ],
)
def test_mistakes_end_it_before_the_script_starts(write, words, message):
    write("script.py")
    with pytest.raises(cli.CommandError, match=re.escape(message)):
        command_for(*words)


@pytest.mark.slow
def test_the_flags_reach_every_session_of_a_plain_script(write):
    write("ops.json", '{"black-list": {"to-add": ["BatchMatMul"]}}')
    write("theirs.txt", "kept::InputDtype:float32")
    write(
        "script.py",
        """
        import json, os
        theirs = os.path.abspath("theirs.txt")
        os.chdir("/")
        import castwise
        import numpy as np
        import tensorflow.compat.v1 as tf
        tf.disable_eager_execution()
        X = np.full((1, 1, 1), 1 + 2**-12, "float32")

        def is_rounded(config, name=None, x=X[0]):
            with tf.Graph().as_default(), tf.Session(config=config) as sess:
                fed = tf.placeholder(tf.float32, x.shape)
                return bool(sess.run(tf.matmul(fed, fed, name=name), {fed: x}) == 1)

        def model_fn(features, mode):
            return tf.estimator.EstimatorSpec(mode, tf.matmul(features, features))

        mine = tf.ConfigProto(intra_op_parallelism_threads=1)
        other_mode = castwise.session_config("must_keep_origin_dtype", customize_dtypes=theirs)
        results = [is_rounded(None), is_rounded(mine), is_rounded(other_mode)]
        if hasattr(tf, "estimator"):
            folder = os.path.dirname(theirs)
            estimator = tf.estimator.Estimator(model_fn, folder, tf.estimator.RunConfig(session_config=mine))
            results.append(bool(next(estimator.predict(lambda: tf.data.Dataset.from_tensors(X[0]))) == 1))
        kept = [is_rounded(mine, x=X), is_rounded(other_mode, name="kept")]
        print(json.dumps([all(results), any(kept), mine.HasField("graph_options")]))
        """,
    )
    done = castwise_run(
        "--precision-mode", "allow_mix_precision", "--modify-mixlist", "ops.json", "script.py"
    )
    assert printed(done) == [True, False, False]


@pytest.mark.slow
def test_a_keras_script_written_for_1x_runs_on_every_version(write):
    write(
        "network.py",
        """
        import tensorflow as tf
        import tensorflow.keras.backend as K
        from tensorflow.keras.layers import Dense
        from npu_bridge.estimator.npu.npu_loss_scale_optimizer import NPULossScaleOptimizer
        from npu_bridge.estimator.npu import npu_loss_scale_manager as managers

        def build():
            model = tf.keras.Sequential([Dense(1, None, False, "zeros", input_shape=[1])])
            manager = managers.ExponentialUpdateLossScaleManager(2**16, 1000, 1, decr_ratio=0.5)
            model.compile(NPULossScaleOptimizer(tf.train.GradientDescentOptimizer(0.25), manager), "mse")
            return model, K.get_session()
        """,
    )
    write(
        "script.py",
        """
        import json
        import numpy as np
        import network
        from npu_bridge.npu_init import *
        from npu_bridge.estimator import npu_ops
        from npu_bridge.estimator.npu_unary_ops import npu_unary_ops
        from npu_bridge.hccl import hccl_ops
        from hccl.manage.api import get_rank_size
        from hccl.split.api import set_split_strategy_by_idx

        config = tf.ConfigProto()
        custom_op = config.graph_options.rewrite_options.custom_optimizers.add()
        custom_op.name = "NpuOptimizer"
        custom_op.parameter_map["precision_mode"].s = tf.compat.as_bytes("allow_mix_precision")
        config.graph_options.rewrite_options.remapping = RewriterConfig.OFF
        sess = set_keras_session_npu_config(config=config)
        model, keras_session = network.build()
        assert keras_session is sess and os.sep and util.set_iteration_per_loop and npu_unary_ops.gelu
        model.fit(np.ones((1, 1)), np.full((1, 1), 2.0), epochs=20, verbose=0)
        results = [float(model.get_weights()[0][0, 0]), float(sess.run("loss_scale:0"))]
        close_session(sess)

        lines = ["from npu_bridge.estimator.npu_ops import no_such_op", "import npu_bridge.tbe.ops"]
        if not tf.__version__.startswith("1."):
            lines += ["tf.contrib.slim", "import tensorflow.contrib.slim", "from tensorflow import contrib"]
        for line in lines:
            try:
                exec(line)
            except (ImportError, AttributeError) as error:
                results.append(str(error))
        print(json.dumps(results))
        """,
    )
    weight, scale, name_error, module_error, *contrib_errors = printed(castwise_run("script.py"))
    assert weight == pytest.approx(2, abs=0.01)
    # The first gradient is 4, so float16 holds it from a scale of 2**13 down.
    assert scale == 2**13
    assert "does not supply npu_bridge.estimator.npu_ops.no_such_op" in name_error
    assert "does not supply npu_bridge.tbe" in module_error
    assert ["with TensorFlow 1.15" in error for error in contrib_errors] == [True] * (0 if TF1 else 3)


@pytest.mark.slow
@needs_tf2
def test_an_npu_device_script_sets_its_environment_first_and_the_flag_beats_its_mode(write):
    write(
        "script.py",
        """
        import importlib.util, json, os
        if importlib.util.find_spec("tf_keras"):
            os.environ["TF_USE_LEGACY_KERAS"] = "1"
        import numpy as np
        import tensorflow as tf
        from tensorflow.python.eager import context
        gpus_were_listed = context.context()._physical_devices is not None

        import npu_device as npu
        npu.global_options().precision_mode = "allow_mix_precision"
        npu.open().as_default()
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, None, False, "ones", input_shape=[1])])
        product = model.predict(np.full((1, 1), 1 + 2**-9), verbose=0)
        model.compile(npu.train.optimizer.NpuLossScaleOptimizer(tf.keras.optimizers.SGD(0.25)), "mse")
        model.fit(np.ones((1, 1)), np.full((1, 1), 2.0), epochs=12, verbose=0)
        weight = float(model.get_weights()[0][0, 0])
        is_keras_3 = hasattr(tf.keras, "ops")
        print(json.dumps([is_keras_3, gpus_were_listed, float(product[0, 0]), round(weight, 1)]))
        """,
    )
    # float16 would keep the 2**-9.
    assert printed(castwise_run("--precision-mode", "mixed_bfloat16", "script.py")) == [False, False, 1, 2]


@pytest.mark.slow
@needs_tf2
def test_flags_lower_a_keras_script_and_override_the_detection(write):
    write(
        "script.py",
        """
        import keras
        import numpy as np
        from npu_bridge.npu_init import tf
        assert tf.executing_eagerly() and not hasattr(tf, "Session")
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "ones")])
        print(model.predict(np.full((1, 1), 1 + 2**-9), verbose=0)[0, 0])
        """,
    )
    done = castwise_run(
        "--precision-mode", "mixed_bfloat16", "--tf-api", "2", "--report", "plan.html", "script.py"
    )
    assert printed(done) == 1
    with open("plan.html", encoding="utf-8") as report:
        assert "<html" in report.read()


@needs_tf1
def test_a_spawned_child_also_gets_the_adapter(write):
    write(
        "script.py",
        """
        import multiprocessing

        def size():
            from hccl.manage.api import get_rank_size
            return get_rank_size()

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(size))
        """,
    )
    assert printed(castwise_run("script.py")) == 1


@needs_tf2
@pytest.mark.parametrize(
    ("source", "api"),
    [
        ("import tensorflow as tf\ntf.Session()", 1),
        ("import tensorflow\ntensorflow.train.AdamOptimizer()", 1),
        ("from tensorflow import placeholder", 1),
        ("from tensorflow.contrib import slim", 1),
        ("from models import old", 1),
        ("import tensorflow as tf, npu_bridge.npu_init\ntf.random.set_seed(0)", 1),
        ("import tensorflow as tf, npu_device\ntf.Session", 2),
        ("import tensorflow as tf\n(tf.set_random_seed if old else tf.random.set_seed)(0)", 2),
        ("import tensorflow as tf\ntf.compat.v1.Session(); tf.keras.Model()  # not tf.Session", None),
        ("import tensorflow.compat.v1 as tf\ntf.Session()", None),
        ("import tensorflow as tf\ntf.flags.FLAGS.epochs", 1),
        ("import tensorflow as tf\nif tf.__version__ < '2':\n    tf.enable_eager_execution()", None),
        ("import tensorflow as tf\ntry:\n    tf.Session\nexcept AttributeError:\n    pass", None),
        ("print 'Python 2'", None),
    ],
)
def test_detection(write, source, api):
    write("script.py", source)
    write("models/old.py", "from .layers import dense")
    write("models/layers.py", "import tensorflow as tf\ndense = tf.get_variable")
    for evidence in (detection.of_script("script.py"), detection.of_module("script")):
        assert (evidence and evidence.api) == api


@needs_tf1
def test_the_real_adapter_keeps_its_optimizer_name(write):
    write("npu_bridge/__init__.py")
    done = run_script(
        """
        import npu_bridge
        import castwise
        import tensorflow as tf

        for name in ("NpuOptimizer", "CastwiseOptimizer"):
            config = castwise.session_config("allow_mix_precision")
            config.graph_options.rewrite_options.custom_optimizers[0].name = name
            x = tf.placeholder(tf.float32, [1, 1])
            print(tf.Session(config=config).run(tf.matmul(x, x), {x: [[1 + 2**-12]]})[0, 0] == 1)
        """
    )
    assert done.stdout.split() == ["False", "True"]
    assert "NpuOptimizer is left to Ascend's adapter" in done.stderr
