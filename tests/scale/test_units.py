"""A step makes float32's update, or it raises and the weights stay as they were."""

import contextlib
import gc

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from tensorflow.python.eager import context

from castwise.scale import ExponentialUpdateLossScaleManager as Exponential
from castwise.scale import FixedLossScaleManager, FusedAdam, FusedSGD, LossScaleOptimizer
from support import TF1, needs_tf2, v1

X = np.float32([1, 2])
NORM = 5**0.5


class Program:
    """Three optimizers with a rate of 1. The first two share a manager, whose scale changes each update."""

    def __init__(self, inner=lambda: v1.train.GradientDescentOptimizer(1.0)):
        shared = Exponential(2**4, 1)
        managers = (shared, shared, Exponential(2**9, 1))
        self.optimizers = [LossScaleOptimizer(inner(), manager) for manager in managers]
        self.first, self.second, self.apart = self.optimizers
        self.w, self.sum = (v1.Variable(tf.zeros(2), use_resource=True) for _ in range(2))
        self.updates = []

    def loss(self):
        return tf.reduce_sum(self.w * X)

    def gradient(self, scale=lambda loss: loss):
        """X, times whatever `scale` does to the loss."""
        with tf.GradientTape() as tape:
            loss = scale(self.loss())
        return tape.gradient(loss, self.w)

    def scaled(self, optimizer=None):
        return self.gradient((optimizer or self.first).scale_loss)

    def unscaled(self, grad, optimizer=None):
        return (optimizer or self.first).get_unscaled_gradients([grad])[0]

    def apply(self, grad, optimizer=None):
        with self.in_order():
            self.updates.append((optimizer or self.first).apply_gradients([(grad, self.w)]))

    def store(self, grad):
        with self.in_order():
            self.updates.append(self.sum.assign_add(grad))
        with self.in_order():
            return self.sum.read_value()

    def by_hand(self, grad):
        with self.in_order():
            self.updates.append(self.w.assign_sub(grad))

    def in_order(self):
        in_session = not tf.executing_eagerly() and not v1.get_default_graph().building_function
        return tf.control_dependencies(self.updates) if in_session else contextlib.nullcontext()


def step_of(mode, steps, **options):
    """How far `steps(program)` moves the weights, in units of X."""
    if mode == "session":
        with tf.Graph().as_default(), v1.Session() as session:
            program = Program(**options)
            steps(program)
            session.run(v1.global_variables_initializer())
            session.run(program.updates)
            return -session.run(program.w) / X
    program = Program(**options)
    options = {"jit_compile": True} if mode == "xla" else {}
    run = (lambda f: f) if mode == "eager" else tf.function(autograph=False, **options)
    try:
        run(lambda: [steps(program)].clear())()
    except RuntimeError:
        assert not program.w.numpy().any()
        raise
    return -program.w.numpy() / X


@pytest.fixture(params=["eager", "function", pytest.param("xla", marks=needs_tf2), "session"])
def mode(request):
    if request.param != "session" and not tf.executing_eagerly():
        pytest.skip("needs eager mode, in which test_processes.py runs this on TensorFlow 1.15")
    return request.param


def inspected(p, then=lambda grad: grad):
    grad = p.scaled()
    tf.norm(p.unscaled(grad))
    p.apply(then(grad))


def spare_loss(p):
    grad = p.unscaled(p.scaled())
    p.first.scale_loss(p.loss())
    p.apply(grad + 0)


def plain_beside_scaled(p):
    p.scaled()
    p.apply(p.gradient() + 0)


def shared_loss(p):
    grad = p.scaled()
    for optimizer in p.optimizers:
        p.apply(grad / 3, optimizer)


def clipped_by_the_true_norm(p):
    grad = p.scaled()
    p.apply(grad * (5**0.5 / tf.norm(p.unscaled(grad))))


def summed_in_a_variable(p):
    grad = p.scaled()
    p.unscaled(grad)
    p.apply(p.store(grad))


def with_a_gradient_penalty(p):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = p.first.scale_loss(tf.reduce_sum((p.w + 1) ** 2 * X) / 2)
        penalty = p.first.scale_loss(tf.reduce_sum(p.unscaled(inner.gradient(loss, p.w))))
    p.apply(outer.gradient(penalty, p.w))


def in_two_pieces(p):
    with tf.GradientTape(persistent=True) as tape:
        hidden = p.w * X
        loss = p.first.scale_loss(tf.reduce_sum(hidden))
    p.apply(tape.gradient(hidden, p.w, output_gradients=tape.gradient(loss, hidden)))


def sharpness_aware(direction):
    """The loss's gradient is X only at the point that `direction` must lead to."""

    def steps(p):
        uphill = direction(p.scaled())
        p.by_hand(-uphill)
        with p.in_order():
            grad = p.unscaled(p.gradient(lambda loss: p.first.scale_loss(loss**2 / 2 / NORM)))
        with tf.control_dependencies([grad]):
            p.by_hand(uphill)
        with p.in_order():
            p.apply(grad + 0.01 * p.w)

    return steps


def summed_in_a_loop(p, then=lambda grad: grad / 2):
    grad = p.scaled()
    p.apply(then(tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, s + grad), (0, tf.zeros(2)))[1]))


def through(function):
    return lambda p: p.apply(function(p, p.scaled()))


RIGHT = {
    "inspected": inspected,
    "inspected, and a copy applied": lambda p: inspected(p, lambda grad: grad * 2 / 2),
    "a spare loss": spare_loss,
    "a plain gradient beside a scaled one": plain_beside_scaled,
    "one loss for three optimizers": shared_loss,
    "unscaled by another optimizer": lambda p: p.apply(p.unscaled(p.scaled(), p.apart), p.second),
    "divided by hand": lambda p: p.apply(p.scaled() / p.first.loss_scale),
    "multiplied by the inverse": lambda p: p.apply(1 / p.first.loss_scale * p.scaled()),
    "scaled and divided by hand": lambda p: p.apply(
        p.gradient(lambda loss: loss * p.first.loss_scale) / p.first.loss_scale
    ),
    "a threshold scaled by hand": lambda p: p.apply(tf.clip_by_norm(p.scaled(), 9 * p.first.loss_scale)),
    "clipped by the true norm": clipped_by_the_true_norm,
    "two parts": lambda p: p.apply((p.scaled() + p.scaled(p.second)) / 2),
    "summed in a variable": summed_in_a_variable,
    "unscaled, then summed": lambda p: p.apply(p.store(p.unscaled(p.scaled()))),
    "a gradient penalty": with_a_gradient_penalty,
    "in two pieces": in_two_pieces,
    "scaled by hand": lambda p: p.apply(p.gradient(lambda loss: loss * p.first.loss_scale)),
    "sharpness-aware": sharpness_aware(lambda grad: grad / tf.norm(grad)),
    "sharpness-aware, with an epsilon": sharpness_aware(
        lambda grad: grad / (tf.linalg.global_norm([grad]) + 1e-12)
    ),
    "normalised": through(lambda p, grad: tf.math.l2_normalize(grad) * NORM),
    "a root of a square": through(lambda p, grad: (grad**2) ** 0.5),
    "signs": through(lambda p, grad: tf.sign(grad) * X),
    "zeros where it is not finite": through(
        lambda p, grad: tf.where(tf.math.is_finite(grad), grad, tf.zeros(2))
    ),
    "clipped at zero and infinity": through(lambda p, grad: tf.clip_by_value(grad, 0.0, np.inf)),
    "a global threshold scaled by hand": through(
        lambda p, grad: tf.clip_by_global_norm([grad * 2], NORM * p.first.loss_scale)[0][0]
    ),
    "unscaled, then clipped": through(lambda p, grad: tf.clip_by_norm(p.unscaled(grad * 2), NORM)),
    "mixed only for a log": through(lambda p, grad: [tf.math.log(tf.norm(grad) + 1), grad][1]),
    "the scale itself compared": through(lambda p, grad: grad * tf.cast(p.first.loss_scale > 2, tf.float32)),
    "summed in a loop": summed_in_a_loop,
    "unscaled for a plain optimizer": lambda p: p.apply(p.unscaled(p.scaled()), p.first.inner_optimizer),
    "unscaled for an update by hand": lambda p: p.by_hand(p.scaled() / p.first.loss_scale),
}
MIXED, TOO_LARGE = "both scaled and unscaled.*get_unscaled_gradients", "still carry the loss scale"
WRONG = [
    ("scaled already", lambda p: p.gradient(lambda loss: p.apart.scale_loss(p.first.scale_loss(loss)))),
    ("already unscaled", lambda p: p.apply(p.unscaled(p.unscaled(p.scaled()) + 0))),
    ("was not scaled", lambda p: p.apply(p.unscaled([p.scaled(), p.gradient()][1]))),
    ("twice", through(lambda p, grad: p.unscaled(grad) / p.first.loss_scale)),
    ("twice", through(lambda p, grad: grad * grad)),
    ("different scales", through(lambda p, grad: grad + p.scaled(p.apart))),
    ("Tanh", through(lambda p, grad: tf.tanh(grad))),
    (MIXED, through(lambda p, grad: grad + p.gradient())),
    (MIXED, through(lambda p, grad: grad + 0.01 * (p.w + 1))),
    (MIXED, through(lambda p, grad: grad + tf.random.normal([2]))),
    (MIXED, through(lambda p, grad: tf.clip_by_value(grad, -1.0, 1.0))),
    (MIXED, through(lambda p, grad: tf.clip_by_norm(grad, 1.0))),
    (MIXED, through(lambda p, grad: tf.clip_by_global_norm([grad], 1.0)[0][0])),
    (MIXED, through(lambda p, grad: grad / (tf.norm(grad) + 0.1))),
    (MIXED, through(lambda p, grad: grad / (tf.abs(grad) + 1e-8))),
    (MIXED, through(lambda p, grad: tf.where([True, False], grad, X))),
    (MIXED, through(lambda p, grad: tf.concat([grad[:1], [1.0]], 0))),
    (MIXED, through(lambda p, grad: tf.cond(tf.norm(grad) > 1, lambda: grad / 2, lambda: grad))),
    (MIXED, through(lambda p, grad: p.unscaled(tf.minimum(grad, 1.0)))),
    (MIXED, through(lambda p, grad: tf.minimum(p.store(grad), 1.0))),
    (MIXED, lambda p: summed_in_a_loop(p, lambda grad: tf.minimum(grad, 1.0))),
    (MIXED, lambda p: p.apply(p.gradient(lambda loss: p.first.scale_loss(loss) + tf.reduce_sum(p.w)))),
    (MIXED, lambda p: p.apply(p.gradient(lambda loss: loss * p.first.loss_scale + 0.1 * p.loss()))),
    (TOO_LARGE, lambda p: p.apply(p.scaled(), p.first.inner_optimizer)),
    (TOO_LARGE, lambda p: p.apply(p.store(p.scaled()), p.first.inner_optimizer)),
    (TOO_LARGE, lambda p: p.by_hand(0.1 * p.scaled())),
    (TOO_LARGE, lambda p: p.by_hand(p.gradient(lambda loss: loss * p.first.loss_scale))),
    (TOO_LARGE, lambda p: p.w.scatter_sub(tf.IndexedSlices(p.scaled(), tf.range(2)))),
    (TOO_LARGE, lambda p: p.w[:].assign(p.scaled())),
    (MIXED, lambda p: p.w.assign(p.w + 1 - p.scaled())),
]


@pytest.mark.slow
def test_each_gradient_is_unscaled_once(mode):
    # Compiling takes long, and units are found before it.
    for name, steps in list(RIGHT.items())[:: 4 if mode == "xla" else 1]:
        np.testing.assert_allclose(step_of(mode, steps), 1, rtol=1e-5, err_msg=name)


@pytest.mark.slow
def test_what_no_division_puts_right_is_an_error(mode):
    for position, (message, steps) in enumerate(WRONG):
        with pytest.raises(RuntimeError, match=message):
            pytest.fail(f"case {position} moved the weights by {step_of(mode, steps)}")


@pytest.mark.every_family
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_without_the_wrapper_refuses_scaled_gradients_before_it_decays(eager, traced, fused):
    p, decay = Program(), {"weight_decay": 0.5} if fused or eager.modern else {}
    plain = FusedAdam(keras=eager.keras, **decay) if fused else eager.optimizers.Adam(**decay)
    p.w.assign(X)
    apply = (tf.function if traced else lambda f: f)(lambda grad: [p.apply(grad, plain)].clear())
    with pytest.raises(RuntimeError, match=TOO_LARGE):
        apply(p.scaled())
    np.testing.assert_equal(p.w.numpy(), X)
    apply(p.unscaled(p.scaled()))
    assert (p.w.numpy() < X).all()


def test_reference_variables_are_guarded_too():
    with tf.Graph().as_default():
        w, total = (v1.Variable(tf.zeros(2), use_resource=False) for _ in range(2))
        optimizer = LossScaleOptimizer(v1.train.GradientDescentOptimizer(1.0))
        (grad,) = tf.gradients(optimizer.scale_loss(tf.reduce_sum(w * X)), [w])
        add, clear = v1.assign_add(total, grad), v1.assign(total, tf.zeros(2))
        with pytest.raises(RuntimeError, match=TOO_LARGE):
            v1.assign_sub(w, total)
        with pytest.raises(RuntimeError, match=MIXED):
            optimizer.apply_gradients([(grad + 0.1 * w, w)])
        train = optimizer.apply_gradients([(total, w)])
        with v1.Session() as session:
            for op in (v1.global_variables_initializer(), add, add, train, clear, add, train):
                session.run(op)
            np.testing.assert_equal(session.run(w), -3 * X)


def test_the_variable_of_the_scale_carries_it(eager):
    p = Program()
    scale = p.first.dynamic_scale
    for run in (lambda f: f, tf.function) * 2:
        run(lambda: p.apply(p.gradient(lambda loss: loss * scale)))()
        run(lambda: p.apply(p.scaled() / scale))()
    np.testing.assert_equal(p.w.numpy(), -8 * X)


ADD = {"assign_add": lambda v, grad: v.assign_add(grad), "assign": lambda v, grad: v.assign(v + grad)}
CLEAR = {
    "zeros": lambda v: v.assign(tf.zeros(2)),
    "times zero": lambda v: v.assign(v * 0),
    "minus itself": lambda v: v.assign_sub(v),
}


@pytest.mark.slow
@pytest.mark.parametrize("traced", ["", "add", "flush", "add flush"])
def test_a_sum_in_a_variable_keeps_its_scale_between_functions(eager, traced):
    def wrapped(name, function):
        return tf.function(lambda: [function()].clear(), autograph=False) if name in traced else function

    def check(add_to, clear):
        p = Program()
        add = wrapped("add", lambda: add_to(p.sum, p.scaled()))
        flush = wrapped("flush", lambda: (p.apply(p.sum), clear(p.sum)))
        for call in (add, add, flush) * 2 + (add,):
            call()
        with pytest.raises(RuntimeError, match=MIXED):
            wrapped("flush", lambda: p.apply(tf.clip_by_norm(p.sum, 1.0)))()
        with pytest.raises(RuntimeError, match=MIXED):
            wrapped("flush", lambda: p.apply(tf.minimum(p.sum, 1.0)))()
        with pytest.raises(RuntimeError, match=TOO_LARGE):
            wrapped("flush", lambda: p.by_hand(p.sum))()
        np.testing.assert_equal(p.w.numpy(), -4 * X)

    for add_to, clear in zip([*ADD.values()] * 2, CLEAR.values()):
        check(add_to, clear)


@needs_tf2
@pytest.mark.slow
def test_a_step_that_applies_its_sum_in_a_branch_may_run_in_a_loop():
    p, count = Program(), tf.Variable(0)

    def flush():
        p.apply(p.sum)
        p.sum.assign(tf.zeros_like(p.sum))

    @tf.function
    def steps():
        for _ in tf.range(3):
            p.sum.assign(p.sum + p.scaled())
            tf.cond(count.assign_add(1) % 2 == 0, flush, lambda: None)

    for _ in range(4):
        steps()
    np.testing.assert_equal(p.w.numpy(), -12 * X)


def test_a_function_is_checked_for_what_it_is_given(eager):
    p = Program()
    clip, add = tf.function(lambda grad: tf.clip_by_norm(grad, NORM)), tf.function(lambda a, b: a + b)
    p.apply(clip(p.unscaled(p.scaled() * 2)))
    p.apply(add(tf.zeros(2), p.scaled()))
    for grad in (clip(p.scaled()), add(tf.ones(2), p.scaled())):
        with pytest.raises(RuntimeError, match=MIXED):
            p.apply(grad)
    np.testing.assert_allclose(p.w.numpy(), -2 * X, rtol=1e-6)


def test_a_function_that_is_gone_is_still_followed_by_its_caller(eager):
    p = Program()
    step = tf.function(lambda: tf.function(p.scaled)()).get_concrete_function()
    gc.collect()
    with pytest.raises(RuntimeError, match=TOO_LARGE):
        p.by_hand(step())


def test_eager_ops_are_watched_only_while_a_scaled_value_is_alive(eager):
    def is_watched():
        runtime = context.context()
        return bool(runtime.post_execution_callbacks if TF1 else runtime.op_callbacks)

    gc.collect()
    p = Program()
    grad = p.scaled()
    assert is_watched()
    grad = p.unscaled(grad)
    assert not is_watched()
    p.apply(grad)
    p.store(p.scaled())
    assert is_watched()
    p.apply(p.sum)
    p.sum.assign(tf.zeros(2))
    tf.function(lambda: p.apply(p.scaled()))()
    with tf.GradientTape() as tape:
        loss = p.first.scale_loss(p.w + p.sum)
    tape.gradient(loss, [p.w, p.sum])
    del loss
    assert not is_watched()
    np.testing.assert_equal(p.w.numpy(), -3 * X)


def test_fed_gradients_go_by_the_calls_before_them():
    with tf.Graph().as_default(), v1.Session() as session:
        p, fed = Program(), v1.placeholder(tf.float32, [2])
        grad = p.scaled()
        p.apply(fed)
        session.run(v1.global_variables_initializer())
        for _ in range(2):
            session.run(p.updates, {fed: session.run(grad)})
        np.testing.assert_equal(session.run(p.w), -2 * X)


def test_gradients_that_left_tensorflow_beside_true_ones_are_refused(eager):
    p = Program()
    true = p.unscaled(p.scaled()).numpy()
    p.scaled()
    with pytest.raises(RuntimeError, match="in doubt"):
        p.apply(tf.constant(true))


def test_tf_gradients_are_followed_too():
    def steps(p):
        loss = p.loss()
        scaled, plain = (tf.gradients(each, p.w)[0] for each in (p.first.scale_loss(loss), loss))
        p.unscaled(scaled)
        p.apply(plain)
        p.apply(scaled)

    np.testing.assert_allclose(step_of("session", steps), 2)


def test_scaled_and_unscaled_gradients_in_one_call(eager):
    p = Program(lambda: FusedSGD(1.0, keras=eager.keras))
    p.first.apply_gradients([(p.scaled(), p.w), (p.unscaled(p.scaled()), p.sum)])
    np.testing.assert_equal([p.w.numpy(), p.sum.numpy()], [-X, -X])


def test_gradients_from_a_function_keep_the_scale_of_their_call(eager):
    p = Program()
    both = tf.function(lambda: (lambda grad: (grad, p.unscaled(grad)))(p.scaled()))
    for _ in range(2):
        scaled, unscaled = both()
        for grad, optimizer in ((unscaled, p.first), (scaled, p.second), (scaled + 0, p.apart)):
            p.apply(grad, optimizer)
    np.testing.assert_equal(p.w.numpy(), -6 * X)


def test_a_loss_scaled_in_a_function_under_a_tape(eager):
    p = Program()
    scale = tf.function(p.first.scale_loss)
    for _ in range(2):
        inspected(p)
        p.apply(p.gradient(scale))
    np.testing.assert_equal(p.w.numpy(), -4 * X)


def test_a_function_that_applies_its_arguments_checks_them(eager):
    p = Program()
    apply = tf.function(p.apply)
    grad = p.scaled()
    apply(grad)
    # The scale has doubled since.
    apply(grad)
    with pytest.raises(RuntimeError, match="traced for scaled gradients"):
        apply(p.unscaled(p.scaled()))
    np.testing.assert_equal(p.w.numpy(), -2 * X)


@needs_tf2
def test_gradients_summed_in_a_loop_or_chosen_in_a_branch():
    def steps(p):
        _, total = tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, s + p.scaled()), (0, tf.zeros(2)))
        chosen = tf.cond(p.sum[0] < 1, lambda: total / 4, lambda: total)
        p.unscaled(chosen)
        p.apply(chosen)
        p.apply(chosen, p.second)

    np.testing.assert_allclose(step_of("function", steps), 1)


def test_gradients_that_left_tensorflow_go_by_the_calls_before_them(eager):
    p = Program()
    p.apply(tf.constant(p.scaled().numpy()))
    grad = p.unscaled(p.scaled()).numpy()
    p.first.scale_loss(1.0)
    p.apply(tf.constant(grad))
    np.testing.assert_equal(p.w.numpy(), -2 * X)


def test_an_optimizer_that_does_not_scale_unscales_the_gradients_of_one_that_does(eager):
    p = Program()
    p.apply(p.scaled(), LossScaleOptimizer(eager.optimizers.SGD(1.0), FixedLossScaleManager(1)))
    np.testing.assert_equal(p.w.numpy(), -X)


any_optimizer, any_gradient = st.integers(0, 2), st.integers(0, 7)
CLIPS = {
    "value": lambda grad: tf.clip_by_value(grad, -X / 2, X / 2),
    "norm": lambda grad: tf.clip_by_norm(grad, NORM / 2),
    "global norm": lambda grad: tf.clip_by_global_norm([grad], NORM / 2)[0][0],
}


class Calls(RuleBasedStateMachine):
    """Each gradient is kept beside what float32 would have given, as a multiple of X."""

    def __init__(self, mode):
        super().__init__()
        self.mode, self.calls = mode, []

    @initialize(by=any_optimizer)
    def begin(self, by):
        self.differentiate(by, False)

    @rule(by=st.none() | any_optimizer, with_a_term=st.booleans())
    def differentiate(self, by, with_a_term):
        def differentiate(p, kept):
            scale = (lambda loss: loss) if by is None else p.optimizers[by].scale_loss
            grad = p.gradient(lambda loss: scale(loss) + loss if with_a_term else scale(loss))
            kept.append((grad, 1 + with_a_term))

        self.calls.append(differentiate)

    @rule(by=any_optimizer)
    def scale_a_loss_for_the_log(self, by):
        self.calls.append(lambda p, kept: p.optimizers[by].scale_loss(p.loss()))

    @rule(which=any_gradient, by=any_optimizer)
    def unscale(self, which, by):
        self.derive(which, lambda p, grad, size: (p.unscaled(grad, p.optimizers[by]), size))

    @rule(which=any_gradient, how=st.sampled_from(sorted(CLIPS)))
    def clip(self, which, how):
        self.derive(which, lambda p, grad, size: (CLIPS[how](grad), min(size, 0.5)))

    @rule(which=any_gradient)
    def normalise(self, which):
        self.derive(which, lambda p, grad, size: (grad / tf.norm(grad), 1 / NORM))

    @rule(which=any_gradient)
    def add_a_term(self, which):
        self.derive(which, lambda p, grad, size: (grad + X, size + 1))

    @rule(which=any_gradient)
    def store(self, which):
        def store(p, grad, size):
            total = p.store(grad)
            self.stored += size
            return total, self.stored

        self.derive(which, store)

    @rule(which=any_gradient, other=any_gradient)
    def add(self, which, other):
        def add(p, kept, grad, size):
            second, its_size = kept[-1 - other % len(kept)]
            kept.append((grad + second, size + its_size))

        self.on(which, add)

    @rule(which=any_gradient, by=any_optimizer | st.sampled_from(["unwrapped", "hand"]))
    def apply(self, which, by):
        def apply(p, kept, grad, size):
            if by == "hand":
                p.by_hand(grad)
            else:
                p.apply(grad, p.first.inner_optimizer if by == "unwrapped" else p.optimizers[by])
            self.expected += size

        self.on(which, apply)

    def derive(self, which, change):
        self.on(which, lambda p, kept, grad, size: kept.append(change(p, grad, size)))

    def on(self, which, call):
        self.calls.append(lambda p, kept: call(p, kept, *kept[-1 - which % len(kept)]))

    def teardown(self):
        if self.calls:
            self.apply(0, 0)

        def steps(program):
            kept, self.expected, self.stored = [], 0, 0
            for call in self.calls:
                with contextlib.suppress(RuntimeError):
                    call(program, kept)

        # A traced function may also be refused as a whole, when it is called.
        with contextlib.suppress(RuntimeError):
            np.testing.assert_allclose(step_of(self.mode, steps), self.expected, rtol=1e-5)
            Calls.moved += bool(self.expected)


@pytest.mark.slow
def test_any_sequence_of_calls_updates_as_float32_does_or_raises(mode):
    Calls.moved = 0
    examples = 60 if mode == "eager" and not TF1 else 6 if mode == "xla" else 16
    quick = settings(
        max_examples=examples,
        stateful_step_count=14,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Calls(mode), settings=quick)
    assert Calls.moved >= examples / 4
