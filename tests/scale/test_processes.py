"""What needs a process of its own: logical devices, eager mode on 1.15, fresh imports and workers."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import FusedAdam
from support import ROOT, TF1, run_python, run_script

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def test_two_logical_devices_and_eager_mode():
    files = [
        "mirrored_cases.py",
        *(["test_loops.py", "test_units.py", "test_transparency.py", "eager_fit_cases.py"] if TF1 else []),
        *(["../api/entry/test_autocast.py"] if TF1 else []),
    ]
    source = """
        import sys
        import pytest
        import tensorflow as tf

        tf.compat.v1.enable_eager_execution()
        config = tf.config.experimental
        (cpu,) = config.list_physical_devices("CPU")
        config.set_virtual_device_configuration(cpu, [config.VirtualDeviceConfiguration()] * 2)
        sys.exit(pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *sys.argv[1:]]))
    """
    assert " passed" in run_script(source, *(HERE / name for name in files), cwd=ROOT).stdout


@pytest.mark.every_family
def test_a_model_loads_without_castwise_and_with_nothing_but_its_import(tmp_path, family):
    if family.name == "legacy":
        pytest.skip("one Keras library registers both its families")
    model = family.model(family.wrap(FusedAdam(0.1, keras=family.keras) if family.modern else None))
    np.save(tmp_path / "kernel.npy", family.train(model, [1, None])[0])
    path = tmp_path / ("model.keras" if family.modern else "model.h5")
    model.save(str(path))
    source = """
        import importlib, sys
        import numpy as np
        import tensorflow as tf
        from tensorflow.python.eager import context

        path, kernel, library = sys.argv[1:]

        def keras():
            return tf.keras if library == "tf.keras" else importlib.import_module(library)

        def load_plain():
            weights = keras().models.load_model(path, compile=False).get_weights()
            np.testing.assert_array_equal(weights[0], np.load(kernel))

        if library == "tf.keras":
            load_plain()
            import castwise.scale
        else:
            import castwise.scale
            assert library not in sys.modules
            assert context.context_safe() is None or context.context_safe()._context_handle is None
        optimizer = keras().models.load_model(path).optimizer
        print(type(optimizer).__name__, float(keras().backend.get_value(optimizer.loss_scale)))
    """
    library = "tf.keras" if family.keras is tf.keras else "tf_keras"
    assert (
        run_script(source, path, tmp_path / "kernel.npy", library).stdout
        == "CastwiseLossScaleOptimizer 512.0\n"
    )


def reports(output, event):
    """What each worker said of its state at `event`, in order."""
    return [re.findall(rf"worker {index} \S+ \S+ {event}:.* (batch=.*)", output) for index in (0, 1)]


@pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="starts four workers, so it runs on one version")
def test_two_workers_skip_together_and_resume_after_one_is_killed(tmp_path):
    command = [ROOT / "examples" / "two_workers.py", "--checkpoints", tmp_path, "--save-every", 10]
    with open(tmp_path / "errors.txt", "w") as errors:
        job = subprocess.Popen(
            [sys.executable, *map(str, command), "--batches", "5000"],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
    first = ""
    with job:
        for line in job.stdout:
            first += line
            if line.startswith("worker 1") and " batch=40 " in line:
                os.kill(int(re.search(r"pid (\d+)", line).group(1)), signal.SIGKILL)
    assert job.returncode == 1 and " batch=40 " in first, (tmp_path / "errors.txt").read_text()
    chief, other = reports(first, "saved")
    assert chief[:3] == other[:3] and "scale=512 skipped=1" in chief[0]

    kept = tf.train.load_variable(str(tmp_path), "batches/.ATTRIBUTES/VARIABLE_VALUE")
    second = run_python(*command, "--batches", kept + 30)
    (start,), (other_start,) = reports(second.stdout, "starts")
    assert start == other_start and start in chief + other and start.startswith(f"batch={kept} ")
    (end,), (other_end,) = reports(second.stdout, "ends")
    assert end == other_end and end.startswith(f"batch={kept + 30} ") and "nan" not in end
    assert "float16" in second.stderr
