"""Runs the manual's code, and checks its links and what is generated for it."""

import ast
import builtins
import logging
import re
import runpy
import shlex

import chart
import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.cli import flags
from support import ROOT, run_script, since, v1

pytestmark = pytest.mark.slow

DOCS = ROOT / "docs"
WALKTHROUGHS = sorted(DOCS.glob("walkthroughs/*.md"))
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
X, Y = np.random.RandomState(0).randn(2, 32, 4).astype(np.float32)


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", WALKTHROUGHS, ids=lambda page: page.stem)
def test_a_walkthrough_runs_as_one_script(page, tmp_path):
    assert "100% of matrix FLOPs" in run_script("\n".join(blocks(page)), cwd=tmp_path).stderr


def dense_model(dtype="float32"):
    layer = tf.keras.layers.Dense(4, name="dense", dtype=dtype)
    model = tf.keras.Sequential([tf.keras.Input((4,)), layer], name="model")
    model.compile("sgd", "mse")
    return model


def graph_def():
    with tf.Graph().as_default() as graph:
        product = tf.matmul(v1.placeholder(tf.float32, [None, 4]), X[:4], name="model/dense/MatMul")
        tf.identity(product, "logits")
    return graph.as_graph_def()


def saved():
    module = tf.Module()
    tf.saved_model.save(module, "mixed", tf.function(lambda x: x).get_concrete_function(tf.constant(X)))
    return tf.constant(X)


def weights():
    return [tf.Variable(X)]


# What a fragment may take for granted.
GIVEN = {
    **dict.fromkeys(("x", "h"), lambda: X),
    **dict.fromkeys(("model", "generator", "critic", "full_model"), dense_model),
    **dict.fromkeys(("inner", "g_optimizer", "c_optimizer"), lambda: tf.keras.optimizers.SGD()),
    **dict.fromkeys(("grads", "scaled_grads"), lambda: [tf.constant(X)]),
    **dict.fromkeys(("scale", "loss_scale"), lambda: 8.0),
    **dict.fromkeys(("config", "my_config"), v1.ConfigProto),
    "castwise": lambda: castwise,
    "tf": lambda: tf,
    "keras": lambda: tf.keras,
    "y": lambda: Y,
    "w": lambda: X.T,
    "batch": saved,
    "weights": weights,
    "graph_def": graph_def,
    "half_model": lambda: dense_model("float16"),
    "optimizer": lambda: castwise.LossScaleOptimizer(tf.keras.optimizers.SGD()),
    "loss": lambda: "mse",
    "loss_fn": lambda: tf.keras.losses.MeanSquaredError(),
}
FRAGMENTS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(blocks(page), 1)
]


@since(16, "Keras 3")
@pytest.mark.parametrize("block", FRAGMENTS)
def test_a_fragment_runs(block, tmp_path, monkeypatch, request, clean_process):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: tf.config.experimental.enable_tensor_float_32_execution(True))
    request.addfinalizer(lambda: logging.getLogger("castwise").setLevel(logging.NOTSET))
    castwise.rewrite(graph_def(), precision_mode="allow_mix_precision")
    names = {node.id for node in ast.walk(ast.parse(block)) if isinstance(node, ast.Name)}
    scope = {name: GIVEN[name]() for name in sorted(names & set(GIVEN))}
    exec(block, scope)
    # Also in the body of a function that the fragment only defines.
    stored = set(re.findall(r"\w+", " ".join(re.findall(r"def .*|.* = |for .* in | as \w+", block))))
    assert not names - set(scope) - stored - set(vars(builtins))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in re.findall(r"^(?:\w+=\S+ )*castwise (.*)", "".join(blocks(page, "sh")), re.M):
        assert flags.parser().parse_args(shlex.split(line, comments=True)).command
    check_links(page)


@pytest.mark.parametrize("page", WALKTHROUGHS, ids=lambda page: page.stem)
def test_a_walkthroughs_links_lead_somewhere(page):
    check_links(page)


def check_links(page):
    prose = "".join(page.read_text(encoding="utf-8").split("```")[::2])
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], path


def test_the_reference_is_that_of_the_docstrings():
    reference = runpy.run_path(str(DOCS / "reference.py"))
    assert reference["page"]() == (DOCS / "reference.md").read_text(encoding="utf-8"), "run `make docs`"
    listed = {name.partition(".")[0] for names in reference["SECTIONS"].values() for name in names.split()}
    assert listed == set(castwise.__all__)


def test_the_chart_is_that_of_the_figures():
    speeds = chart.speeds((DOCS / "performance.md").read_text(encoding="utf-8"))
    assert len(speeds) == 5
    assert chart.draw(speeds) == (DOCS / "speed.svg").read_text(encoding="utf-8"), "run `make docs`"
