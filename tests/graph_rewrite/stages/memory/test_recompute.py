import collections

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.graph_rewrite.analysis.memory.peak_memory import estimate
from castwise.graph_rewrite.devices import device
from castwise.graph_rewrite.stages import memory
from support import needs_tf2, v1
from support.control_flow import control_flow

MODE = "allow_mix_precision_bf16"
ROWS, WIDTH = 1024, 64
DATA = np.random.RandomState(0).randn(ROWS, WIDTH).astype("float32")


@pytest.fixture
def any_size(monkeypatch):
    """Lets the stage work on graphs that are quick to run."""
    monkeypatch.setattr(memory, "WORTHWHILE_BYTES", 1)
    monkeypatch.setattr(memory, "_SMALLEST_BYTES", 1024)
    monkeypatch.setattr(memory, "_costs_speed", lambda context: False)


def weight(shape=(WIDTH, WIDTH), use_resource=True):
    seed = len(v1.global_variables())
    value = np.random.RandomState(seed).randn(*shape).astype("float32") / 8
    return v1.Variable(value, use_resource=use_resource)


def block(x, w, gain):
    h = tf.matmul(x, w)
    centred = h - tf.reduce_mean(h, -1, keepdims=True)
    h = centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-3) * gain
    return h * tf.nn.softmax(h) + tf.math.erf(h)


def tower(x, depth=3, use_resource=True):
    for _ in range(depth):
        x = block(x, weight(use_resource=use_resource), weight((WIDTH,), use_resource))
    return x


class Model:
    """`build(x)` gives a tensor. The graph's `out` holds its gradients, and `loss` its mean square."""

    def __init__(self, build, rows=ROWS):
        with tf.Graph().as_default() as self.graph:
            v1.set_random_seed(1)
            x = v1.placeholder(tf.float32, [rows, WIDTH], name="x")
            loss = tf.reduce_mean(tf.square(build(x)), name="loss")
            grads = [tf.reshape(g, [-1]) for g in tf.gradients(loss, v1.global_variables()) if g is not None]
            tf.concat(grads, 0, name="out")
            v1.variables_initializer(v1.global_variables(), name="init")

    def rewrite(self, outputs=("out", "init"), mode=MODE, **options):
        return castwise.rewrite(self.graph.as_graph_def(), list(outputs), mode, **options)


def run(graph_def, fetch="out:0", **feeds):
    """Without Grappler, which may order a sum differently once its terms have control inputs."""
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def, name="")
        with v1.Session(config=config) as session:
            session.run("init")
            return session.run(fetch, {f"{name}:0": value for name, value in {"x": DATA, **feeds}.items()})


def with_and_without(model, **options):
    plain = model.rewrite(skip_stages=["memory"], **options).graph_def
    frugal = model.rewrite(**options).graph_def
    assert repeats(frugal) and not repeats(plain)
    return frugal, plain


def repeats(graph_def):
    nodes = [
        *graph_def.node,
        *(node for function in graph_def.library.function for node in function.node_def),
    ]
    return [node for node in nodes if "castwise_again" in node.name]


def assert_same(actual, expected):
    # AddN starts from whichever of its inputs it can overwrite, so any two runs may differ in a last bit.
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=np.abs(expected).max() * 2**-7)
    assert np.mean(actual == expected) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "rows"), [("gpu-7.0", ROWS * 64), pytest.param("cpu", None, marks=needs_tf2)]
)
def test_the_peak_falls_well_below_float32(target, rows, request, monkeypatch):
    monkeypatch.setattr(device, "_USUAL_GPU_BYTES", 256 << 20)
    if rows is None:
        request.getfixturevalue("any_size")
    model = Model(lambda x: tower(x, depth=6), rows)
    lowered = model.rewrite(mode="allow_mix_precision", target=target).graph_def
    assert estimate(lowered, ["out"], ROWS) < 0.5 * estimate(model.graph.as_graph_def(), ["out"], ROWS)


@pytest.mark.parametrize("rows", [ROWS, None])
def test_the_numbers_stay_the_same(any_size, rows):
    frugal, plain = with_and_without(Model(tower, rows))
    assert_same(run(frugal), run(plain))


def test_each_change_is_in_the_plan_and_a_second_pass_makes_none(any_size):
    first = Model(tower).rewrite()
    edited = collections.defaultdict(set)
    for edit in first.plan.edits:
        edited[edit.kind].add(edit.name)
    assert edited["recompute"] == {n.name.rpartition("/castwise_again")[0] for n in repeats(first.graph_def)}
    assert {node.name for node in repeats(first.graph_def) if node.input[-1][0] == "^"} & edited["wait"]
    assert castwise.rewrite(first.graph_def, ["out", "init"], MODE).graph_def == first.graph_def


def test_grappler_keeps_the_repeats(any_size):
    model, metadata = Model(tower), v1.RunMetadata()
    with v1.Session(graph=model.graph, config=castwise.session_config(MODE)) as session:
        session.run("init")
        session.run("out:0", {"x:0": DATA}, v1.RunOptions(output_partition_graphs=True), metadata)
    nodes = metadata.partition_graphs[0].node
    softmaxes = [step for node in nodes for step in node.attr["steps"].list.s if step == b"RowMax"]
    assert len(softmaxes) > 3


def test_small_graphs_and_auto_are_left_alone():
    def control_inputs(graph_def):
        return {text for node in graph_def.node for text in node.input if text[0] == "^"}

    small, large = Model(tower), Model(tower, ROWS * 256)
    for model, mode in ((small, MODE), (large, "auto")):
        result = model.rewrite(mode=mode, target="gpu-7.0")
        assert not repeats(result.graph_def)
        assert control_inputs(result.graph_def) <= control_inputs(model.graph.as_graph_def())


@pytest.mark.slow
@needs_tf2
def test_a_cpu_that_computes_in_16_bits_saves_memory_only_when_it_is_short(monkeypatch):
    def is_frugal(rows, gigabytes, target="cpu-bf16", **options):
        monkeypatch.setattr(device, "host_memory", lambda: gigabytes * 2**30)
        return bool(repeats(Model(tower, rows).rewrite(target=target, **options).graph_def))

    assert not is_frugal(ROWS * 256, 64)
    assert is_frugal(ROWS * 256, 1)
    assert is_frugal(ROWS * 256, 64, target="cpu")
    assert not is_frugal(None, 1)
    assert is_frugal(None, 1, input_shapes={"x": [ROWS * 256, WIDTH]})


def test_a_gpu_saves_memory_only_when_it_is_short():
    def is_frugal(rows):
        return bool(
            repeats(Model(tower, rows).rewrite(mode="allow_mix_precision", target="gpu-7.0").graph_def)
        )

    assert not is_frugal(ROWS * 256) and is_frugal(ROWS * 256 * 64)


def test_a_random_mask_is_drawn_once(any_size):
    def build(x):
        return tower(tower(x, 2) * tf.round(tf.random.uniform([ROWS, WIDTH], seed=3)), 2)

    frugal, plain = with_and_without(Model(build))
    assert sum(node.op == "RandomUniform" for node in frugal.node) == 1
    assert_same(run(frugal), run(plain))


def test_no_repeat_reads_a_reference_variable(any_size):
    graph_def = Model(lambda x: tower(x, use_resource=False)).rewrite().graph_def
    reads = {f"{node.name}/read" for node in graph_def.node if node.op == "VariableV2"}
    assert repeats(graph_def)
    assert not [node.name for node in repeats(graph_def) if reads.intersection(node.input)]


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_branches_and_loops(any_size, version):
    def build(x):
        flag, w, gain = v1.placeholder(tf.bool, [], name="flag"), weight(), weight((WIDTH,))
        h = tower(x, 2)
        h = h + tf.cond(flag, lambda: block(block(h, w, gain), w, gain), lambda: tf.tanh(h))
        _, h = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, h + block(h, w, gain)), (0, h))
        return tower(h, 2)

    with control_flow(version):
        frugal, plain = with_and_without(Model(build))
    for flag in (True, False):
        assert_same(run(frugal, flag=flag), run(plain, flag=flag))


def test_each_output_still_needs_only_its_own_inputs(any_size):
    def build(x):
        tf.reduce_sum(tower(v1.placeholder(tf.float32, [ROWS, WIDTH], name="other")), name="side")
        return tower(x)

    frugal, plain = with_and_without(Model(build), outputs=["out", "side", "loss", "init"])
    assert_same(run(frugal), run(plain))
    assert run(frugal, "loss:0") == run(plain, "loss:0")


def test_a_tensor_fed_or_fetched_in_the_middle_is_not_repeated(any_size):
    model = Model(lambda x: tower(tf.tanh(tower(x, 2), name="middle"), 2))
    frugal, plain = with_and_without(model, inputs=["middle"], outputs=["out", "Softmax", "init"])
    assert_same(run(frugal, middle=DATA), run(plain, middle=DATA))
    assert_same(run(frugal, "Softmax:0"), run(plain, "Softmax:0"))


@pytest.mark.slow
@needs_tf2
def test_a_traced_step_with_updates(any_size):
    def train(*skipped):
        pairs = [(tf.Variable(DATA[i : i + WIDTH] / 8), tf.Variable(DATA[i])) for i in range(4)]
        variables = tf.nest.flatten(pairs)

        @castwise.function(precision_mode=MODE, skip_stages=skipped)
        def step(x):
            with tf.GradientTape() as tape:
                for w, gain in pairs:
                    x = block(x, w, gain)
                loss = tf.reduce_mean(tf.square(x))
            for variable, grad in zip(variables, tape.gradient(loss, variables)):
                variable.assign(grad)

        step(DATA)
        body = step.get_concrete_function(DATA).function_def.node_def
        softmaxes = sum(list(node.attr["steps"].list.s).count(b"RowMax") for node in body)
        return np.concatenate([np.ravel(v) for v in variables]), softmaxes

    frugal, softmaxes = train()
    assert softmaxes > 4
    assert_same(frugal, train("memory")[0])
