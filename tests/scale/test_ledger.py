"""A gradient is unscaled exactly once, or the call raises and the weights stay as they were."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from castwise.scale import ExponentialUpdateLossScaleManager as Exponential
from castwise.scale import FixedLossScaleManager, FusedSGD, LossScaleOptimizer
from support import TF1, needs_tf2, v1

X = np.float32([1, 2])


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
    run = {"eager": lambda f: f, "function": lambda f: tf.function(f, autograph=False)}[mode]
    try:
        run(lambda: steps(program) and None)()
    except RuntimeError:
        assert not program.w.numpy().any()
        raise
    return -program.w.numpy() / X


@pytest.fixture(params=["eager", "function", "session"])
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


def one_pass_for_two_scales(p):
    with tf.GradientTape() as tape:
        other = p.sum + 0
        loss = p.first.scale_loss(p.loss()) + p.apart.scale_loss(tf.reduce_sum(other))
    p.apply(tape.gradient(loss, [p.w, other])[0])


def in_two_pieces(p):
    with tf.GradientTape(persistent=True) as tape:
        hidden = p.w * X
        loss = p.first.scale_loss(tf.reduce_sum(hidden))
    p.apply(tape.gradient(hidden, p.w, output_gradients=tape.gradient(loss, hidden)))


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
    "one pass for two scales": one_pass_for_two_scales,
    "in two pieces": in_two_pieces,
}
WRONG = {
    "scaled already": lambda p: p.apply(
        p.gradient(lambda loss: p.apart.scale_loss(p.first.scale_loss(loss)))
    ),
    "already unscaled": lambda p: p.apply(p.unscaled(p.unscaled(p.scaled()) + 0)),
    "twice": lambda p: p.apply(p.unscaled(p.scaled()) / p.first.loss_scale),
    "was not scaled": lambda p: p.apply(p.unscaled([p.scaled(), p.gradient()][1])),
    "both scaled and unscaled": lambda p: p.apply(p.scaled() + p.gradient()),
    "different scales": lambda p: p.apply(p.scaled() + p.scaled(p.apart)),
}


@pytest.mark.slow
def test_each_gradient_is_unscaled_once(mode):
    for name, steps in RIGHT.items():
        np.testing.assert_allclose(step_of(mode, steps), 1, rtol=1e-5, err_msg=name)


def test_what_no_division_puts_right_is_an_error(mode):
    for message, steps in WRONG.items():
        with pytest.raises(RuntimeError, match=message):
            step_of(mode, steps)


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


class Calls(RuleBasedStateMachine):
    """Each gradient is kept beside what float32 would have given, as a multiple of X."""

    def __init__(self, mode):
        super().__init__()
        self.mode, self.calls = mode, []

    @initialize(by=any_optimizer)
    def begin(self, by):
        self.differentiate(by)

    @rule(by=st.none() | any_optimizer)
    def differentiate(self, by):
        self.calls.append(
            lambda p, kept: kept.append((p.gradient() if by is None else p.scaled(p.optimizers[by]), 1))
        )

    @rule(by=any_optimizer)
    def scale_a_loss_for_the_log(self, by):
        self.calls.append(lambda p, kept: p.optimizers[by].scale_loss(p.loss()))

    @rule(which=any_gradient, by=any_optimizer)
    def unscale(self, which, by):
        self.on(which, lambda p, kept, grad, size: kept.append((p.unscaled(grad, p.optimizers[by]), size)))

    @rule(which=any_gradient, other=any_gradient)
    def add(self, which, other):
        def add(p, kept, grad, size):
            second, its_size = kept[-1 - other % len(kept)]
            kept.append((grad + second, size + its_size))

        self.on(which, add)

    @rule(which=any_gradient, by=any_optimizer)
    def apply(self, which, by):
        def apply(p, kept, grad, size):
            p.apply(grad, p.optimizers[by])
            self.expected += size

        self.on(which, apply)

    def on(self, which, call):
        self.calls.append(lambda p, kept: call(p, kept, *kept[-1 - which % len(kept)]))

    def teardown(self):
        if self.calls:
            self.apply(0, 0)

        def steps(program):
            kept, self.expected = [], 0
            for call in self.calls:
                with contextlib.suppress(RuntimeError):
                    call(program, kept)

        np.testing.assert_allclose(step_of(self.mode, steps), self.expected)
        Calls.moved += bool(self.expected)


@pytest.mark.slow
def test_any_sequence_of_calls_updates_as_float32_does_or_raises(mode):
    Calls.moved = 0
    examples = 40 if mode == "eager" and not TF1 else 12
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
