"""The wrapper is invisible to the optimizer inside it."""

import inspect
import logging
import warnings

import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import FixedLossScaleManager, FusedAdam, FusedSGD, LossScaleLogger, LossScaleOptimizer
from support import TF1, needs_tf1, v1

GRADIENTS = np.float32([[[1, -2], [0.5, 4]], [[-1, 3], [2, 0.25]]])


def built_in(module, base):
    """Under each of its names, a class is listed once."""
    found = {each for each in vars(module).values() if inspect.isclass(each) and issubclass(each, base)}
    return sorted((each for each in found if each is not base), key=lambda each: each.__name__)


def variables_of(family, dtype):
    """A kernel with a constraint, a bias, and one that gets no gradient."""
    bounded = lambda value: tf.minimum(value, 1.0)  # noqa: E731
    layers = [
        family.keras.layers.Dense(2, dtype=dtype, kernel_constraint=bounded, name=name) for name in "ab"
    ]
    for layer in layers:
        layer.build((None, 2))
        layer.set_weights([np.ones((2, 2)), np.ones(2)])
    return [*layers[0].weights, layers[1].bias]


def trained(family, optimizer, dtype="float32"):
    variables = variables_of(family, dtype)
    for grad in GRADIENTS:
        with tf.GradientTape() as tape:
            kernel, bias = (tf.cast(variable, tf.float32) for variable in variables[:2])
            loss = tf.reduce_sum(kernel * grad) + tf.reduce_sum(bias * grad[0])
            loss = optimizer.scale_loss(loss) if isinstance(optimizer, LossScaleOptimizer) else loss
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
    exact = (
        optimizer.get_master_weights(variables) if isinstance(optimizer, LossScaleOptimizer) else variables
    )
    return np.concatenate([value.numpy().ravel() for value in exact])


@pytest.mark.slow
@pytest.mark.every_family
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_every_keras_optimizer_makes_the_updates_that_it_makes_alone(eager):
    optimizers = eager.optimizers
    makers = {each.__name__: each for each in built_in(optimizers, optimizers.Optimizer)}
    makers.pop("LossScaleOptimizer", None)
    if "MultiOptimizer" in makers:
        makers["MultiOptimizer"] = lambda: optimizers.MultiOptimizer(
            optimizers.OptimizerMap(optimizers.SGD(), {".*kernel": optimizers.Adam()})
        )
    assert len(makers) >= 8
    for name, make in makers.items():
        alone = trained(eager, make())
        assert (alone != 1).any(), name
        for dtype in ("float32", "float16"):
            wrapped = trained(eager, eager.wrap(make(), scale=8), dtype)
            np.testing.assert_allclose(wrapped, alone, rtol=1e-6, atol=1e-7, err_msg=f"{name}, {dtype}")


def in_session(make, wrap):
    with tf.Graph().as_default(), v1.Session() as session:
        weight, _ = (
            v1.get_variable(name, initializer=np.ones((2, 2), "float32")) for name in ("w", "unused")
        )
        optimizer, global_step = wrap(make()), v1.train.get_or_create_global_step()
        pairs = optimizer.compute_gradients(tf.reduce_sum(weight**2 * GRADIENTS[0]))
        # Alone, AdamW may decay a weight that its gradient has yet to read. The wrapper orders them itself.
        first = [] if isinstance(optimizer, LossScaleOptimizer) else [pairs[0][0]]
        with tf.control_dependencies(first):
            step = optimizer.apply_gradients(pairs, global_step)
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        for _ in range(2):
            session.run(step)
        # An optimizer's own branch comes after the wrapper's.
        return session.run(weight), {
            variable.op.name.replace("cond_1", "cond") for variable in v1.global_variables()
        }


def assert_same_in_a_session(makers):
    for name, make in makers.items():
        alone, names = in_session(make, lambda inner: inner)
        wrapped, wrapped_names = in_session(
            make, lambda inner: LossScaleOptimizer(inner, FixedLossScaleManager(8))
        )
        np.testing.assert_allclose(wrapped, alone, rtol=1e-6, err_msg=name)
        assert names <= wrapped_names and (alone != 1).any(), name


@pytest.mark.slow
def test_every_session_optimizer_does_too():
    makers = {each.__name__: lambda each=each: each(0.1) for each in built_in(v1.train, v1.train.Optimizer)}
    del makers["SyncReplicasOptimizer"]
    makers["MomentumOptimizer"] = lambda: v1.train.MomentumOptimizer(0.1, 0.9)
    makers["AdagradDAOptimizer"] = lambda: v1.train.AdagradDAOptimizer(
        0.1, v1.train.get_or_create_global_step()
    )
    assert len(makers) >= 10
    assert_same_in_a_session(makers)


@needs_tf1
def test_so_do_those_of_tf_contrib_and_its_wrappers():
    opt, adam = tf.contrib.opt, lambda: v1.train.AdamOptimizer(0.1)
    assert_same_in_a_session(
        {
            "moving average": lambda: opt.MovingAverageOptimizer(adam()),
            "clipped by norm": lambda: tf.contrib.estimator.clip_gradients_by_norm(adam(), 0.5),
            "drop stale": lambda: opt.DropStaleGradientOptimizer(adam(), 5),
            "multitask": lambda: opt.MultitaskOptimizerWrapper(v1.train.MomentumOptimizer(0.1, 0.9)),
            "AdamW": lambda: opt.AdamWOptimizer(0.1),
            "LARS": lambda: opt.LARSOptimizer(0.1),
            "lazy Adam": opt.LazyAdamOptimizer,
            "Nadam": opt.NadamOptimizer,
            "AdaMax": opt.AdaMaxOptimizer,
            "power sign": opt.PowerSignOptimizer,
        }
    )


@pytest.mark.every_family
@pytest.mark.parametrize("fused", [False, True])
def test_keras_still_names_a_variable_without_a_gradient(eager, fused, caplog):
    inner = FusedAdam(keras=eager.keras) if fused else eager.optimizers.SGD()
    used, forgotten = tf.Variable(1.0), tf.Variable(1.0, name="forgotten")
    optimizer = eager.wrap(inner)
    tf.get_logger().addHandler(caplog.handler)
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.WARNING, "tensorflow"):
        warnings.simplefilter("always")
        optimizer.apply_gradients([(optimizer.scale_loss(1.0), used), (None, forgotten)])
    tf.get_logger().removeHandler(caplog.handler)
    assert "forgotten" in caplog.text + "".join(str(each.message) for each in caught) and used.numpy() < 1


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("lists_all", [False, True])
def test_accumulation_updates_every_variable_that_had_a_gradient_in_the_round(modern, traced, lists_all):
    inner = modern.optimizers.SGD(1.0, weight_decay=0.5)
    optimizer = LossScaleOptimizer(inner, FixedLossScaleManager(1), accumulation_steps=2)
    variables = trunk, head, idle = [tf.Variable(1.0) for _ in range(3)]
    optimizer.build(variables)

    def step(for_head):
        pairs = [(tf.constant(1.0), trunk), (for_head, head), (None, idle)]
        optimizer.apply_gradients([pair for pair in pairs if lists_all or pair[0] is not None])

    step = tf.function(step) if traced else step
    for first, finite in ((np.inf, False), (4.0, True)):
        step(tf.constant(first))
        step(None)
        assert bool(optimizer.last_step_finite) == finite
    assert [variable.numpy() for variable in variables] == [-0.5, -1.5, 1]


def test_session_steps_for_two_heads_share_a_round_if_both_are_named_first():
    with tf.Graph().as_default(), v1.Session() as session:
        *heads, late = [v1.Variable(0.0, name=name) for name in ("first", "second", "late")]
        inner = v1.train.GradientDescentOptimizer(1.0)
        optimizer = LossScaleOptimizer(inner, FixedLossScaleManager(8), accumulation_steps=2)
        optimizer.build(heads)
        steps = [optimizer.minimize(head * 2) for head in heads]
        with pytest.raises(ValueError, match="accumulation, late:0 comes too late"):
            optimizer.minimize(late * 2)
        session.run(v1.global_variables_initializer())
        for step in steps + steps[::-1]:
            session.run(step)
        assert session.run(heads) == [-2, -2]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["eager", "named first", "late", "late and eager"])
def test_with_accumulation_a_late_variable_is_trained_or_refused(eager, case):
    variables = trunk, first, second = [tf.Variable(0.0) for _ in range(3)]
    inner = v1.train.GradientDescentOptimizer(1.0)
    optimizer = eager.wrap(inner, accumulation_steps=2)

    def stepper(head, is_traced):
        def step():
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(trunk + head)
            optimizer.apply_gradients(zip(tape.gradient(loss, [trunk, head]), [trunk, head]))

        return tf.function(step, autograph=False) if is_traced else step

    if case == "named first":
        optimizer.build(variables)
    early, late = stepper(first, case != "eager"), stepper(second, "eager" not in case)
    early(), early()
    if case.startswith("late"):
        with pytest.raises(ValueError, match="accumulation"):
            late()
        early(), early()
        assert [variable.numpy() for variable in variables] == [-2, -2, 0]
        return
    late(), early()
    assert [variable.numpy() for variable in variables] == [-2, -1.5, -0.5]


@pytest.mark.slow
def test_the_model_is_validated_with_the_averages_of_its_masters(modern):
    if not hasattr(modern.keras.callbacks, "SwapEMAWeights"):
        pytest.skip("needs Keras 3")

    def losses(dtype):
        inner = modern.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.99)
        model = modern.model(modern.wrap(inner, scale=8), dtype, run_eagerly=True)
        data, callbacks = modern.batch(1, size=4), [modern.keras.callbacks.SwapEMAWeights()]
        logs = model.fit(*data, batch_size=1, epochs=2, validation_data=data, callbacks=callbacks, verbose=0)
        return logs.history["loss"] + logs.history["val_loss"]

    np.testing.assert_allclose(losses("float16"), losses("float32"), rtol=0.02)


@pytest.mark.every_family
def test_the_attributes_of_keras_s_own_wrapper(eager):
    dynamic, fixed = eager.wrap(), LossScaleOptimizer(eager.optimizers.SGD(), FixedLossScaleManager(8))
    weight = tf.Variable(1.0)
    dynamic.apply_gradients([(dynamic.scale_loss(1.0) / dynamic.dynamic_scale, weight)])
    assert (dynamic.dynamic, dynamic.initial_scale, dynamic.dynamic_growth_steps) == (True, 1024, 4)
    assert [
        each.numpy() for each in (dynamic.dynamic_counter, dynamic.step_counter, dynamic.dynamic_scale)
    ] == [
        1,
        1,
        1024,
    ]
    assert (fixed.dynamic, fixed.initial_scale, fixed.dynamic_growth_steps, fixed.dynamic_counter) == (
        False,
        8,
        None,
        None,
    )
    assert weight.numpy() == 0.5 and not fixed.check_finite([None, tf.constant(np.inf)])


@pytest.mark.every_family
@pytest.mark.parametrize("nesterov", [False, True])
def test_fused_momentum_treats_the_rows_of_a_sparse_gradient_as_its_family_does(eager, nesterov):
    def table(optimizer, scale=lambda value: value):
        values = tf.Variable(tf.zeros((3, 1)))
        for rows in ([0, 0], [1, 2], [1, 1]):
            grad = tf.IndexedSlices(scale(tf.ones((2, 1))), tf.constant(rows), tf.constant([3, 1]))
            optimizer.apply_gradients([(grad, values)])
        return values.numpy()

    expected = table(eager.keras.optimizers.SGD(0.1, 0.9, nesterov))
    wrapped = eager.wrap(FusedSGD(0.1, 0.9, nesterov, keras=eager.keras))
    np.testing.assert_allclose(table(FusedSGD(0.1, 0.9, nesterov, keras=eager.keras)), expected, rtol=1e-6)
    np.testing.assert_allclose(table(wrapped, wrapped.scale_loss), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.every_family
def test_the_logger_reports_each_optimizer_whether_or_not_it_scales(family):
    model = family.model(family.optimizers.SGD())
    logger = LossScaleLogger(keras=family.keras)
    assert model.fit(*family.batch(1), callbacks=[logger], verbose=0).history["loss_scale"] == [1]
    if not TF1:
        model.critic, model.others = family.wrap(scale=4), [family.wrap(scale=8)]
        history = model.fit(*family.batch(1), callbacks=[logger], verbose=1).history
        keys = ("loss_scale", "loss_scale_critic", "loss_scale_others_0", "skipped_steps_critic")
        assert [history[key] for key in keys] == [[4], [4], [8], [0]]


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16])
@pytest.mark.parametrize("minimizes", [False, True])
def test_the_session_wrapper_hands_on_its_optimizers_own_keywords(minimizes, dtype):
    class Halving(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, pairs, global_step=None, name=None, decay_var_list=()):
            with tf.control_dependencies([variable.assign(variable / 2) for variable in decay_var_list]):
                return super().apply_gradients(pairs, global_step, name)

    with tf.Graph().as_default(), v1.Session() as session:
        variables = [v1.Variable(8.0, dtype=dtype, use_resource=True) for _ in range(3)]
        optimizer, loss = LossScaleOptimizer(Halving(1.0)), sum(variables)
        count, own = v1.train.get_or_create_global_step(), {"decay_var_list": variables[:1]}
        if minimizes:
            step = optimizer.minimize(loss, count, variables[:2], name="train", **own)
        else:
            pairs = optimizer.compute_gradients(loss, variables[:2])
            step = optimizer.apply_gradients(pairs, count, "train", **own)
        session.run(v1.global_variables_initializer())
        session.run(step)
        assert session.run([*variables, count]) == [3, 7, 8, 1] and step.name == "train"


@pytest.mark.every_family
def test_so_does_the_minimize_of_keras_2(eager):
    if not hasattr(eager.optimizers.SGD, "minimize"):
        pytest.skip("Keras 3 has no minimize")

    class Halving(eager.optimizers.SGD):
        def apply_gradients(self, pairs, name=None, decay_var_list=()):
            for variable in decay_var_list:
                variable.assign(variable / 2)
            return super().apply_gradients(pairs)

    variables = [tf.Variable(8.0) for _ in range(2)]
    eager.wrap(Halving(1.0)).minimize(lambda: sum(variables), variables, decay_var_list=variables[:1])
    assert [variable.numpy() for variable in variables] == [3, 7]
