import numpy as np
import pytest
import tensorflow as tf

from castwise.scale import FusedAdam, FusedSGD
from support import RELEASE, needs_tf2

FUSED = {"Adam": FusedAdam, "SGD": FusedSGD}
CASES = [
    ("Adam", {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}),
    ("Adam", {"weight_decay": 0.3}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.3}),
    ("Adam", {"global_clipnorm": 0.5, "use_ema": True, "ema_overwrite_frequency": 2}),
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.3, "clipvalue": 0.5}),
    ("SGD", {"momentum": 0.8}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.3}),
]


@pytest.fixture
def fusable(family):
    if family.name == "legacy" and RELEASE >= (2, 11):
        pytest.skip("the fused optimizers are of the default generation")
    return family


def schedule(family):
    return family.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.7)


def trained(family, optimizer, steps=(1, 2, 3), run=lambda step: step, float64=False):
    """Trains a matrix, a bias without decay and a table with sparse gradients. None is a step with a NaN."""
    shapes = {"kernel": (5, 3), "bias": (3,), "table": (6, 2)}
    variables = [tf.Variable(tf.ones(shape), name=name) for name, shape in shapes.items()]
    variables += [tf.Variable([1.0], dtype=tf.float64)] * float64
    optimizer.exclude_from_weight_decay(var_names=["bias"])

    @run
    def step(x):
        with tf.GradientTape() as tape:
            parts = [
                variables[0] * x,
                variables[1] + x,
                tf.gather(variables[2], [4, 1]) * x[:2],
                *variables[3:],
            ]
            loss = sum(tf.cast(tf.reduce_sum(tf.sin(part)), tf.float32) for part in parts)
            loss = optimizer.scale_loss(loss) if hasattr(optimizer, "loss_scale") else loss
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    for seed in steps:
        step(tf.constant(np.random.RandomState(seed).randn(3) * (np.nan if seed is None else 1), tf.float32))
    state = family.state(getattr(optimizer, "inner_optimizer", optimizer))
    return np.concatenate([np.ravel(value) for value in [*variables, *state]])


@pytest.mark.slow
@pytest.mark.parametrize("name, options", CASES)
def test_they_match_keras_alone_and_under_loss_scaling(modern, name, options):
    def fused():
        return FUSED[name](schedule(modern), keras=modern.keras, **options)

    expected = trained(modern, getattr(modern.optimizers, name)(schedule(modern), **options))
    if modern.name == "keras2" and not options.get("momentum", name == "Adam"):
        # Keras 2 keeps unused momentum slots for plain SGD.
        expected = expected[:31]
    actual = [trained(modern, fused()), trained(modern, modern.wrap(fused()), (1, None, 2, 3), tf.function)]
    for values in actual:
        np.testing.assert_allclose(values[: len(expected)], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name, options", [CASES[1], CASES[4], CASES[7]])
def test_they_match_keras_under_xla_and_with_float64_variables(modern, name, options):
    def xla(step):
        return tf.function(step, jit_compile=True)

    def fused():
        return FUSED[name](0.1, keras=modern.keras, **options)

    expected = trained(modern, getattr(modern.optimizers, name)(0.1, **options), float64=True)[:30]
    for values in (
        trained(modern, modern.wrap(fused()), (1, None, 2, 3), xla),
        trained(modern, fused(), float64=True),
    ):
        np.testing.assert_allclose(values[:30], expected, rtol=1e-5, atol=1e-6)


def test_repeated_rows_of_a_sparse_gradient_are_summed_first(modern):
    sparse = tf.IndexedSlices(tf.constant([[1.0], [3.0]]), tf.constant([1, 1]), tf.constant([2, 1]))
    ours, theirs = tf.Variable(tf.ones([2, 1])), tf.Variable(tf.ones([2, 1]))
    FusedAdam(0.1, keras=modern.keras).apply_gradients([(sparse, ours)])
    modern.optimizers.Adam(0.1).apply_gradients([(tf.convert_to_tensor(sparse), theirs)])
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name, options", [CASES[0], CASES[4], ("SGD", {"momentum": 0.8, "nesterov": True})])
def test_they_are_drop_in_for_compile(fusable, name, options):
    stock = getattr(fusable.optimizers, name)
    expected = fusable.train(fusable.model(stock(schedule(fusable), **options)), [1, 2, 3])
    for wrap, steps in ((lambda optimizer: optimizer, [1, 2, 3]), (fusable.wrap, [1, None, 2, 3])):
        optimizer = FUSED[name](schedule(fusable), keras=fusable.keras, **options)
        assert isinstance(optimizer, stock) and isinstance(optimizer, FUSED[name])
        for ours, theirs in zip(fusable.train(fusable.model(wrap(optimizer)), steps), expected):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
        assert fusable.value(optimizer.iterations) == 3


@pytest.mark.skipif(RELEASE >= (2, 11), reason="later versions are compared with Keras's own decay")
@pytest.mark.parametrize("amsgrad", [False, True])
def test_weight_decay_where_keras_has_none(family, amsgrad):
    start = family.model().get_weights()
    plain = family.train(family.model(family.optimizers.Adam(0.1, amsgrad=amsgrad)), [1])
    decayed = family.train(family.model(FusedAdam(0.1, weight_decay=0.5, amsgrad=amsgrad)), [1])
    for before, without, actual in zip(start, plain, decayed):
        np.testing.assert_allclose(actual, without - 0.05 * before, atol=1e-6)


@needs_tf2
def test_under_loss_scaling_a_step_is_one_check_and_one_update(fusable):
    variables = [tf.Variable(tf.ones([3])) for _ in range(4)]
    optimizer = fusable.wrap(FusedAdam(keras=fusable.keras))

    @tf.function
    def step(grads):
        optimizer.scale_loss(0.0)
        optimizer.apply_gradients(zip(grads, variables))

    graph = step.get_concrete_function([tf.ones([3])] * 4).graph
    readers = [op for op in graph.inputs[0].consumers() if op.type != "If"]
    assert sorted(op.type for op in readers) == ["CastwiseAdam", "CastwiseAllFinite"]
    # The only branch names the culprit at the floor, and cannot touch a weight.
    (branch,) = [op for op in graph.get_operations() if op.type == "If"]
    assert sum(tensor.dtype == tf.resource for tensor in branch.inputs) == 1
