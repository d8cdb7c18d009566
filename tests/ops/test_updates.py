import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from castwise.ops import loader, updates
from support import needs_tf2, since, v1

SHAPES = [(4 * 32768 + 7,), (), (3, 5), (0,)]
ADAM = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}


def adam(weights, ms, vs, grads, step=1, **options):
    return updates.adam(weights, ms, vs, grads, step=step, **ADAM, **options)


def sgd(weights, ms, vs, grads, step=1, **options):
    return updates.sgd(weights, ms if options.get("momentum") else None, grads, **options)


RULES = {
    "adam": adam,
    "sgd": sgd,
    "momentum": functools.partial(sgd, momentum=0.9),
    "nesterov": functools.partial(sgd, momentum=0.9, nesterov=True),
}
each_rule = pytest.mark.parametrize("rule", RULES)


def reference(rule, weight, m, v, grad, step, lr, decay):
    weight = weight * (1 - lr * decay)
    if rule == "adam":
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        return weight - lr * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * m / (np.sqrt(v) + 1e-7), m, v
    if rule == "sgd":
        return weight - lr * grad, m, v
    m = 0.9 * m - lr * grad
    return weight + (0.9 * m - lr * grad if rule == "nesterov" else m), m, v


def variables(session, values):
    made = [v1.Variable(value, dtype=tf.float32, use_resource=True) for value in values]
    session.run(v1.variables_initializer(made))
    return made


@each_rule
def test_follows_the_formulas_and_skips_when_told(session, form, rule):
    random = np.random.RandomState(0)
    expected = [[random.uniform(0.5, 1, shape) for shape in SHAPES] for _ in range(3)]
    state = [variables(session, column) for column in expected]
    grads = [v1.placeholder(tf.float32, shape) for shape in SHAPES]
    step, finite = v1.placeholder(tf.int64, []), v1.placeholder(tf.bool, [])
    op = RULES[rule](*state, grads, step=step, lr=0.1, weight_decay=0.05, inv_scale=1 / 64, finite=finite)
    assert isinstance(op, tf.Operation)

    for count in (1, 2, 3):
        values = [random.standard_normal(shape) for shape in SHAPES]
        session.run(op, {step: count, finite: True, **{g: 64 * x for g, x in zip(grads, values)}})
        rows = [reference(rule, *row, count, 0.1, 0.05) for row in zip(*expected, values)]
        expected = list(zip(*rows))
    before = tf.nest.flatten(session.run(state))
    for actual, wanted in zip(before, tf.nest.flatten(expected)):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)

    saved = [np.array(value).tobytes() for value in before]
    session.run(op, {step: 4, finite: False, **{g: np.full(s, np.nan) for g, s in zip(grads, SHAPES)}})
    assert [np.array(value).tobytes() for value in tf.nest.flatten(session.run(state))] == saved


@since(11, "Keras's weight decay")
@each_rule
def test_matches_keras(rule):
    if rule == "adam":
        optimizer = tf.keras.optimizers.Adam(0.1, weight_decay=0.05)
    else:
        momentum = 0.0 if rule == "sgd" else 0.9
        optimizer = tf.keras.optimizers.SGD(0.1, momentum, nesterov=rule == "nesterov", weight_decay=0.05)
    theirs, ours, m, v = (tf.Variable(tf.fill([50], value)) for value in (1.0, 1.0, 0.0, 0.0))
    for step in range(1, 6):
        grad = tf.random.stateless_normal([50], [step, 0])
        optimizer.apply_gradients([(grad, theirs)])
        assert RULES[rule]([ours], [m], [v], [grad], step=step, lr=0.1, weight_decay=0.05) is None
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


def test_more_variables_than_a_table_holds(session, isa):
    weights = variables(session, [np.zeros(i % 3) for i in range(140)])
    session.run(updates.sgd(weights, [], [tf.fill([i % 3], -float(i)) for i in range(140)], lr=1))
    assert [value.tolist() for value in session.run(weights)] == [[i] * (i % 3) for i in range(140)]


def test_sixteen_bit_gradients_are_unscaled_in_float32(session, form):
    weights = variables(session, [[0.0]])
    session.run(updates.sgd(weights, None, [tf.constant([-1], tf.half)], lr=1, inv_scale=2.0**-40))
    assert session.run(weights)[0] == 2.0**-40


def test_an_infinite_weight_stays_infinite_without_decay(session, form):
    weights = variables(session, [[-np.inf] * 9])
    session.run(updates.sgd(weights, None, [tf.zeros([9])], lr=1, weight_decay=0.0))
    assert session.run(weights)[0].tolist() == [-np.inf] * 9


@pytest.mark.parametrize("sparse_mode", [False, True])
def test_an_earlier_read_keeps_the_old_value(session, sparse_mode):
    weight, m = variables(session, [[1.0, 2.0], [0.0, 0.0]])
    if sparse_mode:  # A gather puts the variable in copy-on-read mode for good.
        session.run([weight.sparse_read([0]), m.sparse_read([0])])
    old = [weight.read_value(), m.read_value()]
    with tf.control_dependencies(old):
        op = updates.sgd([weight], [m], [old[0]], lr=0.5, momentum=0.5)
    with tf.control_dependencies([op]):
        after = [old[0] + 0, old[1] + 0, weight.read_value(), m.read_value()]
    assert np.array(session.run(after)).tolist() == [[1, 2], [0, 0], [0.5, 1], [-0.5, -1]]


@needs_tf2
def test_variables_that_share_an_initial_tensor_part_ways():
    zeros = tf.zeros([3])
    weight, m = tf.Variable(zeros), tf.Variable(zeros)
    updates.sgd([weight], [m], [tf.ones([3])], lr=1, momentum=0.5, nesterov=True)
    assert [x.numpy()[0] for x in (zeros, weight, m)] == [0, -1.5, -1]


@pytest.mark.slow
@needs_tf2
def test_a_function_orders_the_update_between_reads_and_writes():
    weight = tf.Variable(1.0)

    @tf.function
    def step():
        before = weight.read_value()
        weight.assign(weight * 10)
        updates.sgd([weight], None, [1.0], lr=1)
        return before, weight.read_value()

    assert np.array([step(), step()]).tolist() == [[1, 9], [9, 89]]


@pytest.mark.timeout(120)
def test_concurrent_updates_neither_deadlock_nor_lose_a_step(session):
    weights = variables(session, [np.zeros(20000)] * 4)
    grads = [-tf.ones([20000])] * 4
    ops = [updates.sgd(order, None, grads, lr=1) for order in (weights, weights[::-1])]
    ops.append([weight.assign_add(-grads[0], read_value=False) for weight in weights])
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(session.run, ops * 200))
    assert set(np.ravel(session.run(weights))) == {600}


def test_each_device_updates_its_own_variables(session):
    weights = variables(session, [1.0])
    with tf.device("/cpu:1"):
        weights += variables(session, [2.0])
    session.run(updates.sgd(weights, None, [1.0, 4.0], lr=1))
    assert session.run(weights) == [0, -2]


def test_no_variables_is_no_work(session):
    assert (
        session.run([adam([], [], [], [], lr=1), updates.sgd([], [], [], lr=1, momentum=0.9)]) == [None] * 2
    )


def test_bad_arguments_are_named(session):
    weight, m = variables(session, [[1.0], [0.0]])
    grad = tf.ones([1])
    for error, message, arguments in [
        (ValueError, "`momentums` has 2 entries, but `grads` has 1", ([weight], [m, m], [grad])),
        (ValueError, r"`momentums\[0\]` is the same variable as `variables\[0\]`", ([m], [m], [grad])),
        (ValueError, "`momentum` is not 0", ([weight], None, [grad])),
        (ValueError, r"`variables\[0\]` has shape \(1,\)", ([weight], [m], [tf.ones([2])])),
        (TypeError, r"`grads\[0\]` must be a dense", ([weight], [m], [None])),
        (TypeError, "not IndexedSlices", ([weight], [m], [tf.IndexedSlices(grad, [0])])),
        (TypeError, r"`grads\[0\]` is float64", ([weight], [m], [tf.ones([1], tf.float64)])),
        (TypeError, "must be a resource variable", ([v1.Variable([1.0], use_resource=False)], [m], [grad])),
        (TypeError, "is float64; it must", ([v1.Variable(np.ones(1), use_resource=True)], [m], [grad])),
    ]:
        with pytest.raises(error, match=message):
            updates.sgd(*arguments, lr=1, momentum=0.9)
    with pytest.raises(TypeError, match="`beta_1` must be a scalar"):
        updates.adam([], [], [], [], lr=1, beta_1=None, beta_2=0.9, epsilon=1, step=1)


def test_the_kernel_refuses_what_tracing_cannot_see_and_writes_nothing(session):
    first, second = variables(session, [[1.0], [1.0]])
    unset = v1.Variable([1.0], use_resource=True, name="unset")
    wide = v1.Variable(np.ones(1), use_resource=True)
    session.run(wide.initializer)
    grad = v1.placeholder(tf.float32)
    for other, value, scalars, message in [
        (second, [1, 1], [1, 0, 1], r"but its gradient has shape \[2\]"),
        (first, [1], [1, 0, 1], "listed twice"),
        (unset, [1], [1, 0, 1], "unset is uninitialized"),
        (wide, [1], [1, 0, 1], "must be float32"),
        (second, [1], [1, 0], "`scalars` must hold 3"),
    ]:
        op = loader.kernels().castwise_sgd([first.handle, other.handle], [[1.0], grad], scalars, True)
        with pytest.raises(tf.errors.OpError, match=message):
            session.run(op, {grad: value})
        assert session.run(first) == [1]
