"""A check changes nothing: updates, elements, random numbers and other effects happen once, in order."""

import time

import numpy as np
import pytest
import tensorflow as tf

import castwise
from castwise.base.tf import eager_ops
from support import ROOT, TF1, compiled, needs_tf2, run_script, seed, v1
from support.checking import BF16, OFFSET, PLAIN, WEIGHTS, WIDTH, error, expected, network, types


def numbered(count=12, data=OFFSET):
    rows = tf.data.Dataset.from_tensors(data).unbatch().repeat().batch(len(data))
    return tf.data.Dataset.zip((tf.data.Dataset.range(count), rows))


class Program:
    """A training step with every kind of effect."""

    def __init__(self):
        self.weights = [tf.Variable(matrix) for matrix in WEIGHTS]
        self.steps, self.logged = tf.Variable(0), []

    def step(self, number, x):
        y = network(x, self.weights)
        noise = tf.random.uniform([], seed=1)
        gradients = tf.gradients(tf.reduce_mean(y * y) * (1 + noise), self.weights)
        updates = [weight.assign_sub(1e-9 * gradient) for weight, gradient in zip(self.weights, gradients)]
        updates += [self.steps.assign_add(1), tf.numpy_function(self.logged.append, [number], [])]
        with tf.control_dependencies([update for update in updates if not isinstance(update, list)]):
            return number + 0, noise, tf.identity(y)


def assert_same_history(plain, mixed):
    assert [(int(n), float(noise)) for n, noise, _ in mixed] == [
        (int(n), float(noise)) for n, noise, _ in plain
    ]
    assert len(mixed) == 12 and all(1e-4 < error(y, expected(OFFSET)) < 0.02 for *_, y in mixed)


@needs_tf2
@pytest.mark.parametrize("entry", ["enable", "function"])
@pytest.mark.parametrize("reading", ["next", "optional", "loop"])
def test_in_a_function(entry, reading, tmp_path):
    def history(wrap):
        tf.random.set_seed(0)
        program, iterator, results = Program(), iter(numbered()), []
        writer = tf.summary.create_file_writer(str(tmp_path / wrap.__name__))

        def step(element):
            with writer.as_default():
                tf.raw_ops.WriteScalarSummary(writer=writer._resource, step=element[0], tag="n", value=1.0)
            return program.step(*element)

        def read(iterator):
            if reading != "loop":
                return step(
                    next(iterator) if reading == "next" else iterator.get_next_as_optional().get_value()
                )
            start = (0, (tf.constant(0, tf.int64), 0.0, tf.zeros([64, WIDTH])))
            shapes = (tf.TensorShape([]), (tf.TensorShape([]),) * 2 + (tf.TensorShape([None, WIDTH]),))
            return tf.while_loop(
                lambda i, _: i < 2, lambda i, _: (i + 1, step(next(iterator))), start, shapes
            )[1]

        function = wrap(read)
        while len(results) < 12:
            results += [function(iterator)] * (1 + (reading == "loop"))
        assert program.steps.numpy() == 12
        with pytest.raises((tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError, StopIteration)):
            function(iterator)
        writer.flush()
        [events] = (tmp_path / wrap.__name__).iterdir()
        written = [event.step for event in v1.train.summary_iterator(str(events)) if event.summary.value]
        assert program.logged == written == list(range(12))
        return results

    def plain(function):
        return tf.function(function, autograph=False)

    def mixed(function):
        if entry == "enable":
            castwise.enable(BF16)
        return plain(function) if entry == "enable" else castwise.function(function, BF16, autograph=False)

    assert_same_history(history(plain), history(mixed))


@pytest.mark.parametrize("source", ["iterator", "queue", "python"])
def test_in_a_session(source):
    def history(config):
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            program, numbers = Program(), iter(range(99))
            if source == "iterator":
                element = v1.data.make_one_shot_iterator(numbered()).get_next()
            elif source == "queue":
                queue = tf.queue.FIFOQueue(99, [tf.int64, tf.float32], [[], OFFSET.shape])
                session.run([queue.enqueue_many([np.arange(12), np.stack([OFFSET] * 12)])])
                element = queue.dequeue()
            else:
                element = v1.py_func(lambda: (next(numbers), OFFSET), [], [tf.int64, tf.float32])
                element[1].set_shape(OFFSET.shape)
            fetches = [*program.step(*element)[1:], element[0]]
            session.run(v1.global_variables_initializer())
            session.graph.finalize()
            run = session.make_callable(fetches)
            results = [(n, noise, y) for noise, y, n in (run() for _ in range(12))]
            assert program.logged == list(range(12)) and session.run(program.steps) == 12
            if source == "iterator":
                with pytest.raises(tf.errors.OutOfRangeError):
                    run()
        return results

    assert_same_history(history(v1.ConfigProto()), history(castwise.session_config(BF16)))


@pytest.mark.parametrize("reads", [1, 2, 3])
def test_the_iterator_that_stands_in_reads_nothing_ahead(reads):
    def read(handle):
        return int(
            eager_ops.run("IteratorGetNext", [handle], ("output_types", [tf.int64], "output_shapes", [[]]))[0]
        )

    with eager_ops.eagerly():
        iterator = iter(tf.data.Dataset.range(9))
        handle = iterator._iterator_resource
        replay = eager_ops.Replay([tf.constant(read(handle), tf.int64)], [tf.TensorShape([])], handle)
        numbers = [read(replay.handle) for _ in range(reads)]
        time.sleep(0.05)
        replay.close()
        assert [*numbers, read(handle)] == list(range(reads + 1))


@needs_tf2
def test_an_element_is_not_taken_for_a_branch_that_the_lowered_call_may_skip():
    def maybe(iterator):
        # In bfloat16 the product is 1.
        is_read = tf.matmul([[1 + 2.0**-12]] + tf.random.uniform([1, 1]) * 0, [[1.0]])[0, 0] > 1
        return tf.cond(is_read, lambda: network(next(iterator)[1]), lambda: tf.zeros([1, WIDTH]))

    iterator = iter(numbered())
    castwise.function(maybe, BF16, autograph=False, policy={"nodes": {"/MatMul": "allow"}})(iterator)
    assert next(iterator)[0] == 0


@needs_tf2
def test_a_bad_element_raises_once_and_the_next_is_not_lost():
    data = numbered(3).map(
        lambda n, x: (n, tf.debugging.check_numerics(x / tf.cast(n, tf.float32), "bad record"))
    )
    castwise.enable(BF16)
    iterator, step = (
        iter(data),
        tf.function(lambda it: (lambda n, x: (n, network(x)))(*next(it)), autograph=False),
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad record"):
        step(iterator)
    number, y = step(iterator)
    assert number == 1 and error(y, expected(OFFSET)) < 0.02


@needs_tf2
def test_a_new_plan_does_not_repeat_seeded_random_numbers():
    step = castwise.function(lambda x: (network(x), tf.random.uniform([], seed=1)), BF16, autograph=False)
    draws = [float(step(data)[1]) for data in [PLAIN] * 2 + [OFFSET] * 4]
    assert types()["first"] == "float32" and len(set(draws)) == 6


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["enable", "initialize"])
@pytest.mark.parametrize("how", [{}, {"xla": True}, {"steps_per_execution": 4}], ids=str)
def test_keras_trains_on_an_offset_as_in_float32(entry, how):
    if TF1 and how:
        pytest.skip("needs TensorFlow 2")
    labels = (PLAIN[:, :1] > 0).astype("float32")

    def losses(is_mixed):
        seed(tf.keras)
        layers, start = tf.keras.layers, tf.keras.initializers.Constant(WEIGHTS[0])
        model = tf.keras.Sequential([tf.keras.Input((WIDTH,)), layers.Dense(WIDTH, kernel_initializer=start)])
        for layer in (
            layers.BatchNormalization(epsilon=1e-5),
            layers.Dense(1, "sigmoid", kernel_initializer="zeros"),
        ):
            model.add(layer)
        if is_mixed:
            castwise.enable(BF16) if entry == "enable" else castwise.initialize(model, precision_mode=BF16)
        more = {key: value for key, value in how.items() if key != "xla"}
        model.compile(tf.keras.optimizers.SGD(0.5), "binary_crossentropy", **compiled("xla" in how), **more)
        data = np.tile(OFFSET, [8, 1]), np.tile(labels, [8, 1])
        return model.fit(*data, batch_size=64, epochs=2, shuffle=False, verbose=0).history["loss"]

    wanted = losses(False)
    np.testing.assert_allclose(losses(True), wanted, rtol=0.03)
    assert any(plan.lowered for plan in castwise.plans()[-2:])


@needs_tf2
@pytest.mark.slow
def test_replicas_are_checked_and_read_each_element_once():
    script = """
        import numpy as np, tensorflow as tf, castwise
        from support.checking import *
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            weights = [tf.Variable(matrix) for matrix in WEIGHTS]
        data = tf.data.Dataset.from_tensor_slices((np.arange(128 * 10), np.tile(OFFSET, [20, 1]))).batch(128)
        iterator = iter(strategy.experimental_distribute_dataset(data))
        castwise.enable(BF16)

        def replica(numbers, x):
            total = tf.distribute.get_replica_context().all_reduce("sum", numbers[0])
            return total, network(x, weights)

        step = tf.function(lambda: strategy.experimental_local_results(strategy.run(replica, next(iterator))))
        for call in range(10):
            for total, y in step():
                assert total == 256 * call + 64 and 1e-4 < error(y, expected(OFFSET)) < 0.02
    """
    run_script(script, env={"PYTHONPATH": str(ROOT / "tests")})
