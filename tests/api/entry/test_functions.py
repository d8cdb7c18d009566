"""`castwise.function` and `enable` on tf.functions, proven by the numbers."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import graphs, needs_tf1, needs_tf2, run_script, since, v1
from support.probes import ALMOST_ONE, MODE, X, precision_of

both_compilers = pytest.mark.parametrize("jit_compile", [False, True])


def product(x):
    return tf.matmul(x, tf.ones([1, 1]))


@needs_tf2
@both_compilers
def test_function_as_a_call_a_decorator_and_a_method(jit_compile):
    class Model:
        @castwise.function(precision_mode=MODE, jit_compile=jit_compile)
        def apply(self, x, *, twice=False):
            if tf.size(x) > 0:  # AutoGraph has to convert this.
                x = product(x)
            return {"y": product(x) if twice else x}

    assert precision_of(Model().apply(X, twice=True)["y"]) == "lowered"
    assert precision_of(castwise.function(product, MODE, jit_compile)(x=X)) == "lowered"
    assert precision_of(tf.function(product, jit_compile=jit_compile)(X)) == "float32"


@needs_tf2
def test_function_keeps_a_tf_functions_settings():
    original = tf.function(product, input_signature=[tf.TensorSpec([None, 1])], jit_compile=True)
    lowered = castwise.function(original, MODE)
    assert lowered.input_signature == original.input_signature
    assert "bf16" in lowered.experimental_get_compiler_ir(tf.constant(X))("hlo")
    assert precision_of(original(X)) == "float32"


@needs_tf2
def test_function_around_a_concrete_function():
    concrete = tf.function(product).get_concrete_function(tf.TensorSpec([None, 1]))
    assert precision_of(castwise.function(lambda x: concrete(x), MODE)(X)) == "lowered"


@needs_tf2
@both_compilers
def test_variables_are_created_and_updated_in_float32(jit_compile):
    state = []

    @castwise.function(precision_mode=MODE, jit_compile=jit_compile)
    def step(x):
        if not state:
            state.append(tf.Variable([[ALMOST_ONE]]))
        state[0].assign_add(tf.matmul(x, state[0]))

    step(X[:1])
    assert state[0].numpy() == ALMOST_ONE + 1


@pytest.mark.slow
@needs_tf2
@both_compilers
@pytest.mark.parametrize("tape_in_a_graph", [False, True])
def test_gradients_through_a_function(jit_compile, tape_in_a_graph):
    random = np.random.RandomState(0)
    w, x = tf.Variable(random.randn(8, 8) / 3, dtype=tf.float32), tf.constant(random.randn(8, 8), tf.float32)

    @tf.custom_gradient
    def weighted(h):
        factor = tf.cos(h)
        return tf.identity(h), lambda dy: dy * factor

    def model(x):
        h = tf.tanh(x @ w)
        # TensorFlow cannot hand the state of a compiled branch or loop to its gradient.
        if not jit_compile:
            h = tf.cond(x[0, 0] > 0, lambda: h @ w, lambda: x)
            h = tf.while_loop(lambda *_: True, lambda h: [tf.tanh(h @ w)], [h], maximum_iterations=2)[0]
        return tf.reduce_sum(tf.square(weighted(h) @ w))

    def gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = function(x)
        return tape.gradient(loss, [w, x])

    lowered = castwise.function(model, "allow_mix_precision", jit_compile)
    results = (tf.function(gradients) if tape_in_a_graph else gradients)(lowered)
    for result, expected in zip(results, gradients(model)):
        assert 1e-5 < np.abs(result - expected).max() / np.abs(expected).max() < 0.01


@needs_tf2
@both_compilers
def test_the_backward_function_is_lowered_too(jit_compile):
    w = tf.Variable([[1.0]])
    with tf.GradientTape() as tape:
        y = castwise.function(lambda x: x @ w, MODE, jit_compile)(tf.ones([1, 1]))
    assert precision_of(tape.gradient(y, w, output_gradients=tf.constant(X[:1]))) == "lowered"


@pytest.mark.slow
@needs_tf2
def test_an_exported_function_runs_without_castwise(tmp_path):
    module = tf.Module()
    module.w = tf.Variable([[1.0]])
    branching = lambda x: tf.cond(tf.size(x) > 0, lambda: x @ module.w, lambda: x)  # noqa: E731
    module.f = castwise.function(branching, MODE, input_signature=[tf.TensorSpec([None, 1])])
    castwise.enable(MODE)
    tf.saved_model.save(module, str(tmp_path))
    script = """
        import sys, tensorflow as tf
        loaded = tf.saved_model.load(sys.argv[1])
        print(float(loaded.f([[1.0002]])[0, 0]))
        """
    assert run_script(script, tmp_path).stdout == "1.0\n"


@needs_tf2
def test_enable_and_disable_reach_traced_functions_in_every_thread():
    traced = tf.function(product)
    with ThreadPoolExecutor(1) as pool:

        def precisions():
            return {precision_of(traced(X)), precision_of(pool.submit(traced, X).result())}

        assert precisions() == {"float32"}
        castwise.enable(MODE)
        tf.config.optimizer.set_experimental_options({"constant_folding": True})
        assert precisions() == {"lowered"}
        castwise.disable()
        assert precisions() == {"float32"}


@needs_tf2
@pytest.mark.parametrize("starts_on", [False, True])
@pytest.mark.parametrize("kind", ["compiled", "concrete", "nested", "in a branch", "no mode", "taped"])
def test_a_function_follows_the_setting_in_force_when_it_is_called(kind, starts_on):
    traces, weight = [], tf.Variable([[1.0]])

    def counted(x):
        traces.append(x)
        return x @ weight

    inner = (
        castwise.function(counted, target="cpu")
        if kind == "no mode"
        else tf.function(counted, jit_compile=True)
    )

    def gradient(x):
        with tf.GradientTape() as tape:
            y = inner(x)
        return tape.gradient(y, weight)

    if starts_on:
        castwise.enable(MODE)
    function = {
        "concrete": lambda: inner.get_concrete_function(tf.constant(X)),
        "nested": lambda: tf.function(lambda x: inner(x)),
        "in a branch": lambda: tf.function(lambda x: tf.cond(x[0, 0] > 0, lambda: inner(x), lambda: x)),
        "taped": lambda: gradient,
    }.get(kind, lambda: inner)()

    def ran_in():
        # The gradient adds up four rows.
        return precision_of(function(tf.constant(X)) / (4 if kind == "taped" else 1))

    assert ran_in() == ("lowered" if starts_on else "float32")
    count = len(traces)
    for mode, expected in [("must_keep_origin_dtype", "float32"), (MODE, "lowered"), (None, "float32")] * 2:
        castwise.enable(mode) if mode else castwise.disable()
        assert ran_in() == expected, mode
    assert len(traces) == count


@pytest.mark.slow
@needs_tf2
def test_a_function_that_was_compiled_before_castwise_was_used_follows_it_too():
    run_script("""
        import tensorflow as tf
        x = tf.fill([4, 4], 1 + 2**-12)
        square = tf.function(lambda x: x @ x, jit_compile=True)
        assert square(x)[0, 0] > 4
        import castwise
        castwise.enable("allow_mix_precision_bf16")
        assert square(x)[0, 0] == 4
    """)


@since(9, "the list of the runtime's functions")
def test_the_variants_of_a_function_go_with_it():
    from tensorflow.python.eager import context

    function = tf.function(lambda x: product(x), jit_compile=True)
    castwise.enable(MODE)
    function(X)
    castwise.enable("allow_mix_precision")
    before = set(context.context().list_function_names())
    function(X)
    variants = set(context.context().list_function_names()) - before
    del function
    for _ in range(2):
        gc.collect()
    assert variants and not any(map(context.context().has_function, variants))


@needs_tf2
def test_enable_leaves_tf_data_alone():
    castwise.enable(MODE)
    assert precision_of(next(iter(tf.data.Dataset.from_tensors(X).map(product).prefetch(1)))) == "float32"


def test_enable_reaches_a_session_without_a_config():
    castwise.enable(MODE)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 1])
        assert precision_of(session.run(product(x), {x: X})) == "lowered"


def test_function_inside_a_sessions_graph():
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [None, 1])
        y = castwise.function(product, MODE)(x)
        values = graphs.run([y, tf.gradients(y, x, x)[0]], {x: X}).values
    assert [precision_of(value) for value in values] == ["lowered"] * 2


@needs_tf2
@pytest.mark.parametrize("entry_point", ["enable", "function", "xla"])
def test_keep_dtype_scope(entry_point):
    w, bias = tf.Variable([[1.0]]), tf.Variable([0.0])

    def both(x):
        with castwise.keep_dtype_scope():
            kept = tf.cond(x[0, 0] > 0, lambda: tf.nn.bias_add(x @ w, bias), lambda: x)
        return kept, x @ w

    if entry_point == "enable":
        castwise.enable(MODE)
    traced = (
        tf.function(both) if entry_point == "enable" else castwise.function(both, MODE, entry_point == "xla")
    )
    assert [precision_of(value) for value in traced(tf.constant(X))] == ["float32", "lowered"]


@needs_tf2
def test_eager_code_gets_a_warning(caplog):
    with castwise.keep_dtype_scope():
        tf.keras.layers.Dense(1)
    assert "keep_dtype_scope had no effect" in caplog.text
    tf.config.run_functions_eagerly(True)
    try:
        castwise.function(product, MODE)(X)
    finally:
        tf.config.run_functions_eagerly(False)
    assert "product is running eagerly" in caplog.text


def test_plans_are_bounded_and_the_latest_is_last():
    with tf.Graph().as_default() as graph:
        product(v1.placeholder(tf.float32, [1, 1]))
    results = [castwise.rewrite(graph.as_graph_def(), precision_mode=MODE) for _ in range(40)]
    assert len(castwise.plans()) == 32
    assert castwise.plans()[-1] is results[-1].plan


def test_mistakes_raise_before_anything_changes():
    with pytest.raises(ValueError, match="Valid modes"):
        castwise.enable("bf16")
    with pytest.raises(TypeError, match="precision_mode by keyword"):
        castwise.function("auto")
    with pytest.raises(TypeError, match="expected a Keras model"):
        castwise.initialize(product)


@needs_tf1
def test_eager_execution_in_tensorflow_1():
    done = run_script(
        """
        import numpy as np, tensorflow as tf
        import castwise
        tf.enable_eager_execution()
        x, w = tf.constant([[1.0002]]), tf.Variable([[1.0]])
        branching = lambda x: tf.cond(x[0, 0] > 0, lambda: x @ w, lambda: x)
        with tf.GradientTape() as tape:
            y = castwise.function(branching, "allow_mix_precision")(x)
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="ones", input_shape=[1])])
        castwise.initialize(model, precision_mode="allow_mix_precision")

        def step(model):
            with tf.GradientTape() as tape:
                y = model(x)
            return tape.gradient(y, model.weights[0])

        values = [y, tape.gradient(y, w), tf.function(step)(model), model.predict(x.numpy())]
        castwise.enable("allow_mix_precision")
        values += [tf.function(branching)(x), tf.function(step)(tf.keras.models.clone_model(model))]
        print([np.array(value).item() for value in values])
        x @ w
        """
    )
    assert done.stdout == "[1.0, 1.0, 1.0, 1.0, 1.0, 1.0]\n"
    assert "a MatMul ran eagerly" in done.stderr
