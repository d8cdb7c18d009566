"""Installs a copy of the checkout as a user would, and trains and serves with it from elsewhere."""

import shutil
import subprocess

import pytest

from support import ROOT, run_python, run_script

pytestmark = pytest.mark.slow

WORKFLOW = """
    import sys
    import tensorflow.compat.v1 as tf
    import castwise
    from castwise import cli

    assert castwise.ops.__file__.startswith(sys.argv[1])
    tf.disable_eager_execution()
    x = tf.placeholder(tf.float32, [None, 4])
    y = tf.identity(tf.matmul(x, tf.Variable(tf.zeros([4, 1]))))
    loss = tf.reduce_mean(tf.square(y - 1))
    init = tf.global_variables_initializer()
    manager = castwise.ExponentialUpdateLossScaleManager(2**32, 1000, 2, decr_ratio=0.5)
    optimizer = castwise.LossScaleOptimizer(tf.train.GradientDescentOptimizer(0.01), manager)
    train_op = optimizer.minimize(loss)
    config = tf.ConfigProto()
    entry = config.graph_options.rewrite_options.custom_optimizers.add()
    entry.name = "CastwiseOptimizer"
    entry.parameter_map["precision_mode"].s = b"allow_mix_precision"
    with tf.Session(config=config) as sess:
        sess.run(init)
        losses = [sess.run([loss, train_op], {x: [[1, 2, 3, 4]]})[0] for _ in range(60)]
        assert sess.run(optimizer.skipped_steps) > 0 and losses[-1] < 1e-3
        castwise.plans()[-1].save("plan.html")
        tf.saved_model.simple_save(sess, "model", {"x": x}, {"y": y})

    assert cli.main(["convert", "model", "mixed", "--precision-mode", "allow_mix_precision"]) == 0
    with tf.Session(graph=tf.Graph()) as sess:
        tf.saved_model.load(sess, ["serve"], "mixed")
        assert abs(sess.run(y.name, {x.name: [[1, 2, 3, 4]]}) - 1) < 0.04
        assert any(op.type == "Cast" for op in sess.graph.get_operations())
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    for name in ("api", "base", "graph_rewrite", "ops", "scale"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, project)
        (requirement,) = tmp_path.glob("castwise-*-py3-none-any.whl")
    else:
        git = ["git", "-C", str(project), "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            subprocess.run(git + command, check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "castwise"}
    run_script(WORKFLOW, site, env={"PYTHONPATH": str(site)}, cwd=tmp_path)
    assert (tmp_path / "plan.html").stat().st_size > 1000
