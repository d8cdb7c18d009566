"""A plan and the file or frozen graph agree, and no export holds one of our ops."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import castwise
from castwise.base.tf import tracing
from support import needs_tf2, probes, since, v1
from support.probes import MODE, X, precision_of

each_keras = pytest.mark.parametrize("keras", probes.kerases())


@needs_tf2
@pytest.mark.parametrize("entry_point", ["function", "xla", "model", "enable"])
def test_a_frozen_function_is_lowered_as_its_plan_says(entry_point):
    model, other = probes.model(tf.keras), probes.model(tf.keras)

    def both(x):
        with castwise.keep_dtype_scope():
            kept = other(x)
        return model(x), kept

    try:
        if entry_point == "model":
            castwise.initialize(model, precision_mode=MODE)
        elif entry_point == "enable":
            castwise.enable(MODE)
        plain = entry_point in ("model", "enable")
        compiled = entry_point in ("xla", "enable")
        traced = tf.function(both, jit_compile=compiled) if plain else castwise.function(both, MODE, compiled)
        frozen = convert_variables_to_constants_v2(traced.get_concrete_function(tf.constant(X)))
    finally:
        castwise.disable()
    assert [precision_of(value) for value in frozen(tf.constant(X))] == ["lowered", "float32"]
    assert castwise.plans()[-1].graph == "both, frozen" and castwise.plans()[-1].lowered


@since(13, "Model.export")
@each_keras
def test_an_exported_model_is_float32_and_no_plan_says_otherwise(keras, tmp_path, caplog):
    model = castwise.initialize(probes.model(keras), precision_mode=MODE)
    model.export(str(tmp_path))
    assert precision_of(tf.saved_model.load(str(tmp_path)).serve(X)) == "float32"
    assert "is exported in float32" in caplog.text and ": lowered" not in caplog.text


@needs_tf2
@pytest.mark.usefixtures("clean_process")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("entry_point", ["model", "enable", "function"])
def test_a_concrete_signature_is_float32_unless_it_is_castwises_function(entry_point, nested, tmp_path):
    model, module = probes.model(tf.keras), tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in model.weights]
    if entry_point == "model":
        castwise.initialize(model, precision_mode=MODE)
    elif entry_point == "enable":
        castwise.enable(MODE)
    inner = tf.function(lambda x: {"y": model(x)}, jit_compile=entry_point == "enable")
    inner = castwise.function(inner, MODE) if entry_point == "function" else inner
    serve = (tf.function(lambda x: inner(x)) if nested else inner).get_concrete_function(
        tf.TensorSpec([4, 1])
    )
    tf.saved_model.save(module, str(tmp_path), signatures=serve)
    assert precision_of(serve(tf.constant(X))["y"]) == "lowered"
    castwise.disable()
    loaded = tf.saved_model.load(str(tmp_path))
    exported = precision_of(loaded.signatures["serving_default"](tf.constant(X))["y"])
    assert exported == ("lowered" if entry_point == "function" else "float32")


@needs_tf2
@each_keras
def test_a_step_in_a_function_of_the_users_is_exported_in_float32(keras, tmp_path):
    inputs = keras.Input((512,), batch_size=512)
    hidden = keras.layers.Dense(512)(inputs)
    model = keras.Model(inputs, keras.layers.Activation("tanh")(hidden * hidden + hidden) * 0.5 + hidden)
    castwise.initialize(model, precision_mode=MODE).predict_on_batch(np.zeros((512, 512), "f"))
    assert any(edit.kind == "fuse" for edit in castwise.plans()[-1].edits)
    module = tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in model.weights]
    serve = tf.function(model.predict_step).get_concrete_function(tf.TensorSpec([512, 512]))
    tf.saved_model.save(module, str(tmp_path), signatures=serve)
    saved = (tmp_path / "saved_model.pb").read_bytes()
    assert b"castwise_bfloat16" not in saved and b"Castwise" not in saved


@pytest.mark.slow
@pytest.mark.parametrize("in_function", [False, True])
def test_a_sessions_training_graph_is_exported_in_stock_ops(in_function):
    def trained(graph, names):
        with v1.Session(graph=graph) as session:
            session.run("init")
            for values in ([1, -2], [np.inf, 0], [3, 1]):
                session.run(names[0], {"grad:0": values})
            return session.run(names[1])

    with tf.Graph().as_default() as graph:
        grad = v1.placeholder(tf.float32, [2], "grad")
        state = [v1.Variable([1.0, 2.0], use_resource=True) for _ in range(6)]

        def step(grad):
            (unscaled,), finite = castwise.ops.unscale_and_check([grad], 4.0)
            common = {"lr": 0.1, "finite": finite & castwise.ops.all_finite([grad]), "weight_decay": 0.5}
            a, m, v, b, c, velocity = ([each] for each in state)
            updates = castwise.ops.updates
            done = [
                updates.adam(a, m, v, [unscaled], beta_1=0.9, beta_2=0.99, epsilon=1e-3, step=1, **common),
                updates.sgd(b, None, [grad], inv_scale=0.25, **common),
                updates.sgd(c, velocity, [unscaled], momentum=0.9, nesterov=True, **common),
            ]
            with tf.control_dependencies(done):
                return tf.identity(finite)

        names = (tf.function(step) if in_function else step)(grad).name, tf.stack(state).name
        v1.global_variables_initializer()
        exported = v1.train.export_meta_graph()
    assert b"CastwiseAdam" in tracing.graph_def_of(graph).SerializeToString()
    assert (b"CastwiseAdam" in graph.as_graph_def().SerializeToString()) != in_function
    assert b"Castwise" not in exported.SerializeToString()
    with tf.Graph().as_default() as imported:
        v1.train.import_meta_graph(exported)
    np.testing.assert_allclose(trained(imported, names), trained(graph, names), rtol=1e-5)
