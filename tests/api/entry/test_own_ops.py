"""A traced function gets castwise's own ops, and still works wherever their kernels cannot follow."""

import re

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import castwise
from castwise.base.tf import eager_context, tracing
from castwise.graph_rewrite.graph import functions
from support import needs_cpu_clusters, needs_tf2, run_script, since, v1
from support.probes import MODE

pytestmark = [needs_tf2, pytest.mark.usefixtures("clean_process")]
SHAPE = (4, 256, 64)
OPTIONS = {"precision_mode": MODE, "target": "cpu-bf16"}


class Block(tf.Module):
    """Attention and a chain of cheap ops, on tensors that are large enough to be fused."""

    def __init__(self):
        random = np.random.RandomState(0)
        self.x = tf.constant(random.randn(*SHAPE), tf.float32)
        self.weights = [tf.Variable(random.randn(64, 64) / 8, dtype=tf.float32) for _ in range(2)]
        signature = [tf.TensorSpec(SHAPE)]
        self.lowered = castwise.function(self.plain, input_signature=signature, autograph=False, **OPTIONS)

    def plain(self, x):
        q = x @ self.weights[0]
        hidden = (tf.nn.softmax(tf.matmul(q, q, transpose_b=True) / 64) @ x) @ self.weights[1]
        return tf.tanh(hidden * hidden + hidden) * 0.5 + hidden

    def step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.plain(x)))
        return tape.gradient(loss, self.weights)


@pytest.fixture(scope="module")
def block():
    """Its function has been traced and called, so each caller finds our ops in that trace."""
    block = Block()
    block.y = block.lowered(block.x).numpy()
    assert own_ops(block.lowered.get_concrete_function().name) == {"CastwiseAttention", "CastwiseMatMul"}
    return block


def own_ops(name):
    """Those of the runtime's function of this name, and of all that it calls."""
    runtime, names, found = context.context(), [tf.compat.as_str(name)], set()
    for name in names:
        for node in runtime.get_function_def(name).node_def:
            names += [callee for callee in functions.named_by(node) if runtime.has_function(callee)]
            found.add(node.op)
    return {op for op in found if op.startswith("Castwise")}


@pytest.fixture
def called(monkeypatch):
    """The names of the functions that eager code has called."""
    names, execute = [], eager_context.execute.execute

    def record(name, *args, **kwargs):
        names.append(name)
        return execute(name, *args, **kwargs)

    monkeypatch.setattr(eager_context.execute, "execute", record)
    return names


def assert_close(got, wanted, share=0.02):
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(wanted)):
        np.testing.assert_allclose(a, b, atol=share * np.abs(b).max())


def assert_stock(serialized):
    """In a serialized proto, the name of an op follows its field's tag and its length."""
    assert not re.search(rb"(?s)[\n\x12].Castwise", serialized)


def stages_of(function, x):
    function(x)
    return {edit.stage for edit in castwise.plans()[-1].edits}


def test_a_function_gets_the_stages_of_enable(block):
    by_function = stages_of(castwise.function(block.step, **OPTIONS), block.x)
    castwise.enable(**OPTIONS)
    assert by_function == stages_of(tf.function(block.step), block.x) >= {"attention", "fusion"}


def test_an_update_is_fused_and_exported(tmp_path):
    block = Block()

    def train(x):
        for weight, grad in zip(block.weights, block.step(x)):
            weight.assign_sub(0.5 * grad + 0.1 * weight)

    block.train = castwise.function(train, input_signature=[tf.TensorSpec(SHAPE)], **OPTIONS)
    del block.lowered
    tf.saved_model.save(block, str(tmp_path))
    assert_stock((tmp_path / "saved_model.pb").read_bytes())
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.train(block.x), block.train(block.x)
    assert_close(list(loaded.weights), list(block.weights), 1e-3)
    ops = own_ops(block.train.get_concrete_function().name)
    is_single = len(tf.config.list_logical_devices()) == 1
    assert "CastwiseAttentionGrad" in ops and ("CastwiseFusedUpdate" in ops) == is_single


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.square(function(x)))
    return tape.gradient(loss, x)


def second_derivative(function, x):
    return gradient(lambda x: gradient(function, x), x)


def forward_mode(function, x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y = function(x)
    return accumulator.jvp(y)


def jacobian(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(function(x)[:2], [1, 2])
    return tape.jacobian(y, x)


def vectorized(function, x):
    return tf.vectorized_map(function, tf.stack([x, -x]))


def compiled(function, x):
    return tf.function(lambda x: function(x), jit_compile=True)(x)


def compiled_branch(function, x):
    return compiled(lambda x: tf.cond(x[0, 0, 0] > 0, lambda: function(x), lambda: x), x)


def compiled_gradient(function, x):
    return gradient(lambda x: compiled(function, x), x)


def gradient_of_loop(function, x):
    def loop(x):
        return tf.while_loop(lambda i, x: i < 1, lambda i, x: (i + 1, function(x)), (tf.constant(0), x))[1]

    return gradient(tf.function(loop, autograph=False), x)


def compiled_in_graph(function, x):
    concrete = tf.function(function).get_concrete_function(x)
    return tf.function(lambda x: v1.xla.experimental.compile(concrete, [x])[0])(x)


def distributed(function, x):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    return tf.function(lambda x: strategy.run(lambda: function(x)))(x)


def in_serialized_dataset(function, x):
    dataset = tf.data.Dataset.from_tensors(x).map(function)
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    assert_stock(dataset._as_serialized_graph(external_state_policy=policy).numpy())
    return next(iter(dataset))


QUICK = (gradient, vectorized, distributed, in_serialized_dataset)
SLOW = (second_derivative, forward_mode, jacobian, gradient_of_loop)
WITH_XLA = (compiled, compiled_branch, compiled_gradient, compiled_in_graph)


@pytest.mark.parametrize(
    "use", [*QUICK, *(pytest.param(use, marks=pytest.mark.slow) for use in (*SLOW, *WITH_XLA))]
)
def test_a_caller_gets_what_float32_gives(block, use):
    assert_close(use(block.lowered, block.x), use(block.plain, block.x), 0.05)


@pytest.mark.slow
def test_xla_needs_no_constants_for_a_fused_op_that_gives_shapes(block):
    signature = [tf.TensorSpec([None, *SHAPE[1:]])]
    step = castwise.function(lambda x: gradient(block.plain, x), input_signature=signature, **OPTIONS)
    wanted = step(block.x)
    assert_close(compiled(lambda x: step(x + 1e-9 * tf.random.normal(SHAPE)), block.x), wanted, 0.05)


@pytest.mark.slow
@needs_cpu_clusters
def test_a_caller_may_be_clustered(block):
    assert_close(castwise.function(lambda x: block.lowered(x) + 1, MODE, xla=True)(block.x), block.y + 1)


def test_a_session_gets_stock_ops():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        block = Block()
        results = block.lowered(block.x), block.plain(block.x)
        session.run(v1.global_variables_initializer())
        assert_close(*session.run(results))
    assert_stock(tracing.graph_def_of(graph).SerializeToString())


def test_a_call_in_a_cluster_runs_stock_ops(block, called, monkeypatch):
    monkeypatch.setattr(tracing, "may_run_elsewhere", lambda: True)
    assert_close(block.lowered(block.x), block.y)
    assert not own_ops(called[0])


@pytest.mark.parametrize("outer", ["function", "enable"])
def test_an_outer_setting_sees_into_the_function(outer):
    x = tf.ones((256, 256))
    inner = castwise.function(lambda x: tf.tanh(x @ x) * 1e6 + 1e6, **OPTIONS)
    assert own_ops(inner.get_concrete_function(x).name)
    both = tf.function(lambda x: inner(x) @ (x / 256))
    if outer == "enable":
        both(x)
        castwise.enable("allow_mix_precision")
    else:
        both = castwise.function(both, "allow_mix_precision")
    assert_close(both(x), np.full(x.shape, 2e6))


def test_a_callers_graph_def_and_its_frozen_form_hold_stock_ops(block):
    caller = tf.function(lambda x: block.lowered(x)).get_concrete_function(block.x)
    assert own_ops(caller.name)
    assert_stock(caller.graph.as_graph_def(add_shapes=True).SerializeToString())
    frozen = convert_variables_to_constants_v2(caller)
    assert not own_ops(frozen.name)
    assert_close(frozen(block.x), block.y)


def test_an_export_is_differentiable_and_no_later_pass_lowers_its_decompositions(block, tmp_path):
    tf.saved_model.save(block, str(tmp_path))
    assert_stock((tmp_path / "saved_model.pb").read_bytes())
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(gradient(loaded.lowered, block.x), gradient(block.plain, block.x), 0.05)
    y = loaded.lowered(block.x)
    castwise.enable("allow_mix_precision")
    # Fused again, its bfloat16 ops round at other points.
    assert_close(loaded.lowered(block.x), y, 0.03)
    assert not any(op.dtype == "float16" for op in castwise.plans()[-1].decisions)


@pytest.mark.slow
@since(13, "a converter that takes casts to float16")
@pytest.mark.parametrize("is_nested", [False, True])
def test_tflite_converts_it(is_nested):
    def chain(x):
        y = x @ tf.eye(256)
        return tf.tanh(y * y + y) * 0.5

    x = np.random.RandomState(0).rand(256, 256).astype(np.float32)
    lowered = castwise.function(chain, "allow_mix_precision", target="cpu")
    concrete = (tf.function(lambda x: lowered(x)) if is_nested else lowered).get_concrete_function(x)
    assert own_ops(concrete.name)
    interpreter = tf.lite.Interpreter(
        model_content=tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module()).convert()
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    assert_close(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), chain(x))


@pytest.mark.slow
def test_exports_load_without_castwise_and_give_the_same_numbers(block, tmp_path):
    inputs = tf.keras.Input(SHAPE[1:], batch_size=SHAPE[0])
    hidden = tf.keras.layers.Dense(64)(inputs)
    model = tf.keras.Model(inputs, tf.keras.layers.Activation("tanh")(hidden * hidden + hidden) + hidden)
    castwise.initialize(model, **OPTIONS)
    callables = {
        "function": block.lowered,
        "step": castwise.function(lambda x: block.step(x)[0], **OPTIONS),
        "compiled": tf.function(lambda x: block.lowered(x), jit_compile=True),
        "model": tf.function(lambda x: model(x)),
    }
    module = tf.Module()
    module.weights = [*block.weights, *(getattr(weight, "_value", weight) for weight in model.weights)]
    signatures = {name: function.get_concrete_function(block.x) for name, function in callables.items()}
    assert [name for name in signatures if not own_ops(signatures[name].name)] == ["compiled"]
    tf.saved_model.save(module, str(tmp_path), signatures)
    np.save(tmp_path / "x.npy", block.x)
    script = """
        import sys, numpy as np, tensorflow as tf
        loaded, x = tf.saved_model.load("."), tf.constant(np.load("x.npy"))
        np.savez("y.npz", **{name: f(x)["output_0"] for name, f in loaded.signatures.items()})
        assert "castwise" not in sys.modules
    """
    run_script(script, cwd=tmp_path)
    for name, y in np.load(tmp_path / "y.npz").items():
        # A model's export is float32, and the kernel of attention's gradient may multiply in bfloat16.
        # On a CPU without bfloat16, TensorFlow's MatMul cuts its result off and does not round it.
        assert_close(y, callables[name](block.x), 0.016 if name in ("function", "compiled") else 0.03)
