"""Which ops become castwise's own matmul, what joins them, and that kept weights are never stale."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import castwise
import castwise.cli
from support import RELEASE, graphs, needs_tf2, run_script, since, v1

pytestmark = [needs_tf2, since(9, "bfloat16 kernels"), pytest.mark.usefixtures("clean_process")]
BF16 = {"precision_mode": "allow_mix_precision_bf16", "target": "cpu-bf16", "verify": False}


def normal(*shape):
    return tf.constant(np.random.RandomState(sum(shape)).randn(*shape).astype("f") / shape[0] ** 0.5)


def weights(*shape):
    return tf.Variable(normal(*shape))


def lowered(function, *arguments, **options):
    """Its own matmuls, and all the ops that ran. Its results must be near float32's."""
    wanted = tf.nest.flatten(function(*arguments))
    step, results = castwise.function(function, **{**BF16, **options}), []
    nodes = graphs.ran_in(lambda: results.extend(tf.nest.flatten(step(*arguments))))
    for got, exact in zip(results, wanted):
        assert got.shape == exact.shape and 0 < np.linalg.norm(got - exact) < 0.03 * np.linalg.norm(exact)
    return [node for node in nodes if node.op == "CastwiseMatMul"], {node.op for node in nodes}


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("ab,bc->ac", (5, 24), (24, 32)),
        ("abc,cde->abde", (3, 5, 24), (24, 2, 16)),
        ("abcd,cde->abe", (3, 5, 2, 16), (2, 16, 24)),
        ("abc,dc->abd", (3, 5, 24), (32, 24)),
        ("cd,abc->abd", (24, 32), (3, 5, 24)),
    ],
)
def test_an_einsum_and_its_gradients(equation, a, b):
    w = weights(*b)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.tanh(tf.einsum(equation, x, w))
        return y, tape.gradient(y, [x, w])

    ours, _ = lowered(step, normal(*a))
    assert len(ours) == 3 and not any(node.attr["keeps_weights"].b for node in ours)


@pytest.mark.parametrize("equation", ["abc,acd->abd", "abc,bd->adc", "aab,bc->ac"])
def test_other_einsums_stay_stock(equation):
    a, b = (normal(*[16] * len(term)) for term in equation.partition("-")[0].split(","))
    assert lowered(lambda a, b: tf.einsum(equation, a, b), a, b)[0] == []


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_and_its_gradients(stride):
    w = weights(3, 3, 8, 16)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.tanh(tf.nn.conv2d(x, w, stride, "SAME") / 4)
        return y, tape.gradient(y, [x, w])

    forms = {node.attr["form"].s for node in lowered(step, normal(2, 9, 9, 8))[0]}
    assert forms == {b"convolution", b"input_gradient", b"filter_gradient"}
    castwise.function(step, **{**BF16, "target": "cpu-amx"}).get_concrete_function(normal(2, 9, 9, 8))
    plan = castwise.plans()[-1]
    assert plan.flops_lowered == 1 and "matmul" not in {edit.kind for edit in plan.edits}
    # In these releases, TensorFlow's own kernel needs the target's instructions.
    if RELEASE not in ((2, 9), (2, 10)):
        assert lowered(step, normal(2, 9, 9, 8), target="cpu-amx")[0] == []


def test_padding_a_batch_norm_a_residual_and_an_activation_join_a_convolution():
    w, moments = weights(3, 3, 16, 16), [tf.Variable(tf.abs(normal(16)) + i) for i in range(4)]

    def block(x):
        y = tf.nn.conv2d(tf.pad(x, [[0, 0], [2, 0], [1, 1], [0, 0]]), w, 1, "VALID")
        return tf.nn.relu(v1.nn.fused_batch_norm(y, *moments, is_training=False)[0] + x)

    [ours], ran = lowered(block, normal(2, 8, 8, 16))
    assert ours.attr["keeps_weights"].b and not any("Norm" in op or op in ("Pad", "Relu") for op in ran)


def test_a_layer_norm_and_a_softmax_join_a_product():
    w, bias = weights(32, 300), weights(300)

    def layer(x):
        y = x @ w + bias
        mean, variance = tf.nn.moments(y, -1, keepdims=True)
        return tf.nn.softmax((y - mean) * tf.math.rsqrt(variance + 1e-6))

    [_], ran = lowered(layer, normal(200, 32))
    assert not any(word in op for op in ran for word in ("Mean", "Softmax", "Fused"))


def test_two_products_that_meet_stay_two_ops():
    gate, signal = weights(32, 48), weights(32, 49)[:, 1:]
    assert len(lowered(lambda x: tf.sigmoid(x @ gate) * (x @ signal), normal(9, 32))[0]) == 2


def test_auto_lowers_a_head_and_does_not_round_its_result():
    hidden, head = weights(512, 512), weights(512, 600)

    def model(x):
        return tf.nn.relu(x @ hidden) @ head

    ours, _ = lowered(model, normal(128, 512), precision_mode="auto")
    logits = castwise.function(model, **{**BF16, "precision_mode": "auto"})(normal(128, 512)).numpy()
    assert len(ours) == 2 and (logits.view(np.uint32) & 0xFFFF != 0).mean() > 0.9


def test_a_loop_and_a_tied_embedding_take_the_variable_itself():
    table, w = weights(40, 32), weights(32, 32)

    def model(ids):
        x = tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, x @ w), (0, tf.gather(table, ids)))[1]
        return tf.matmul(x[None], [table], transpose_b=True)

    castwise.enable(**BF16)
    nodes = graphs.ran_in(lambda: tf.function(model)(tf.range(5)))
    ours = [node for node in nodes if node.op == "CastwiseMatMul"]
    assert [node.attr["Tin"].list.type[1] for node in ours] == [tf.float32] * 2
    assert all(node.attr["keeps_weights"].b for node in ours)


def restore(w, value, folder):
    tf.train.Checkpoint(w=w).restore(tf.train.Checkpoint(w=tf.Variable(value)).save(str(folder / "saved")))


def rows(w, value):
    return tf.IndexedSlices(w - value, tf.range(w.shape[0]))


WRITES = {
    "assign": lambda w, value, _: w.assign(value),
    "numpy": lambda w, value, _: w.assign(value.numpy()),
    "assign_sub": lambda w, value, _: w.assign_sub(w - value),
    "slice": lambda w, value, _: w[:, :].assign(value),
    "scatter": lambda w, value, _: w.scatter_sub(rows(w, value)),
    "scatter_nd": lambda w, value, _: w.scatter_nd_update(tf.range(w.shape[0])[:, None], value),
    "after a gather": lambda w, value, _: w.assign_sub(tf.gather(w, tf.range(w.shape[0])) - value),
    "optimizer": lambda w, value, _: v1.train.GradientDescentOptimizer(1.0).apply_gradients([(w - value, w)]),
    "sparse optimizer": lambda w, value, _: v1.train.GradientDescentOptimizer(1.0).apply_gradients(
        [(rows(w, value), w)]
    ),
    "fused optimizer": lambda w, value, _: castwise.FusedSGD(1.0).apply_gradients([(w - value, w)]),
    "function": lambda w, value, _: tf.function(lambda: w.assign_sub(w - value))(),
    "xla": lambda w, value, _: tf.function(lambda: w.assign_sub(w - value), jit_compile=True)(),
    "checkpoint": restore,
    "in place": lambda w, value, _: tf.raw_ops.InplaceUpdate(x=w.value(), i=tf.range(w.shape[0]), v=value),
}


@pytest.mark.parametrize("write", WRITES)
def test_each_way_of_writing_a_variable_is_seen(write, tmp_path):
    w, x = tf.Variable(tf.fill([64, 64], 1.0)), tf.ones([2, 64])
    step = castwise.function(lambda: x @ w, **BF16)
    assert [node.attr["keeps_weights"].b for node in graphs.ran_in(step) if "MatMul" in node.op] == [True]
    for value in (2.0, 3.0, 4.0):
        step()
        WRITES[write](w, tf.fill([64, 64], value), tmp_path)
        np.testing.assert_array_equal(step(), np.full((2, 64), 64 * value))


def test_a_write_within_the_function_is_seen():
    w, x = tf.Variable(tf.fill([64, 64], 1.0)), tf.ones([2, 64])

    @castwise.function(**BF16)
    def step():
        totals = tf.TensorArray(tf.float32, 4)
        for i in tf.range(4):
            totals = totals.write(i, (x @ w)[0, 0])
            w.assign_add(tf.ones_like(w))
        return totals.stack()

    np.testing.assert_array_equal([step(), step()], 64 * np.arange(1, 9).reshape(2, 4))


def test_a_reference_variable_and_a_fed_array_are_read_each_time():
    with tf.Graph().as_default():
        x, w = v1.placeholder(tf.float32, [2, 64]), v1.Variable(tf.ones([64, 64]), use_resource=False)
        read = v1.Variable(tf.ones([64, 64]), use_resource=True).value()
        results, grow, array = [x @ w, x @ read], w.assign_add(tf.ones([64, 64])), np.ones((64, 64), "f")
        with v1.Session(config=castwise.session_config(**BF16)) as session:
            session.run(v1.global_variables_initializer())
            for value in (1, 2, 3):
                np.testing.assert_array_equal(
                    session.run(results, {x: np.ones((2, 64)), read: array}), 64 * value
                )
                session.run(grow)
                array += 1


def test_memory_that_another_library_writes_is_read_each_time():
    spare = np.zeros(64 * 64 + 16, "f")
    array = spare[-spare.ctypes.data % 64 // 4 :][: 64 * 64].reshape(64, 64)
    w, x = tf.Variable(tf.zeros([64, 64])), tf.ones([2, 64])
    w.assign(tf.experimental.dlpack.from_dlpack(array.__dlpack__()))
    step = castwise.function(lambda: x @ w, **BF16)
    for _ in range(3):
        array += 1
        np.testing.assert_array_equal(step(), x @ w)


@pytest.mark.parametrize("write", ["assign_sub", "optimizer", "scatter"])
def test_a_write_from_another_thread_is_seen_once_it_is_done(write):
    w, x, done = tf.Variable(tf.zeros([256, 256])), tf.ones([1, 256]) / 256, [0]
    step = castwise.function(lambda: x @ w, **BF16)
    step()

    def count():
        for value in range(1, 120):
            WRITES[write](w, tf.fill([256, 256], float(value)), None)
            done[0] = value

    writer = threading.Thread(target=count)
    writer.start()
    while writer.is_alive():
        before, result = done[0], step().numpy()
        assert before <= result.min() <= result.max() <= done[0] + 1
    np.testing.assert_array_equal(step(), np.full((1, 256), 119))


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.slow
def test_a_saved_model_gets_it_under_enable(tmp_path, is_converted):
    module = tf.Module()
    module.w, module.bias = weights(64, 64), weights(64)
    serve = tf.function(
        lambda x: tf.tanh(x @ module.w + module.bias), input_signature=[tf.TensorSpec([None, 64])]
    )
    tf.saved_model.save(module, str(tmp_path / "plain"), serve)
    flags = ["--precision-mode", BF16["precision_mode"], "--target", "cpu-bf16"]
    assert castwise.cli.main(["convert", str(tmp_path / "plain"), str(tmp_path / "mixed"), *flags]) == 0
    castwise.enable(**BF16)
    loaded = tf.saved_model.load(str(tmp_path / ("mixed" if is_converted else "plain")))
    with context.collect_graphs(optimized=True) as collected:
        results = list(loaded.signatures["serving_default"](normal(8, 64)).values())
    # Any that TensorFlow has left over from an earlier collection come first.
    *_, [ours] = filter(None, ([node for node in graph.node if "MatMul" in node.op] for graph in collected))
    assert ours.attr["keeps_weights"].b and b"Tanh" in ours.attr["steps"].list.s
    np.testing.assert_allclose(results[0], np.tanh(normal(8, 64) @ module.w + module.bias), atol=0.01)


MEMORY = f"""
    import ctypes, gc, os, tensorflow as tf, castwise

    def resident():
        ctypes.CDLL(None).malloc_trim(0)
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    def step_of(w):
        return castwise.function(lambda x: x @ w, **{BF16})

    w, small = tf.Variable(tf.ones([4096, 4096])), tf.Variable(tf.ones([512, 512]))
    any_rows = step_of(small).get_concrete_function(tf.TensorSpec([None, 512]))
    any_rows(tf.ones([400, 512]))
    marks, step = [resident()], step_of(w)
    for rows in (1, 2, 3):
        step(tf.ones([rows, 4096]))
    marks.append(resident())
    del step
    gc.collect()
    marks.append(resident())
    for rows in range(1, 400):
        any_rows(tf.ones([rows, 512]))
    print(*(mark - marks[0] for mark in (*marks[1:], resident())))
"""


@pytest.mark.slow
def test_traces_share_half_the_weights_memory_and_free_it_and_new_sizes_take_none():
    kept, freed, after_many_sizes = map(float, run_script(MEMORY).stdout.split())
    assert 32 <= kept < 48 and freed < kept - 28 and after_many_sizes < freed + 30
