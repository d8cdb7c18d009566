import numpy as np
import pytest
import tensorflow as tf

from castwise.ops import all_finite, unscale_and_check
from castwise.ops.updates import scaled_finite
from support import needs_tf2, v1

CHUNK = 32768
DTYPES = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
LARGEST = {tf.float16: 65504.0, tf.bfloat16: 2.0**127 * 255 / 128, tf.float32: float(np.finfo("f").max)}
BAD = [np.inf, -np.inf, np.nan]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)


def ones(size, dtype):
    return np.ones(size, np.float32).astype(dtype.as_numpy_dtype)


def all_flags(tensors):
    return [all_finite(tensors), scaled_finite(tensors, 0.5), unscale_and_check(tensors, 2.0)[1]]


@each_dtype
def test_finds_bad_values_at_every_edge(session, form, dtype):
    x = v1.placeholder(dtype, [None])
    flags = all_flags([x])
    values = ones(4 * CHUNK + 139, dtype)
    assert session.run(flags, {x: values}) == [True] * 3
    edges = [
        0,
        CHUNK // 4 - 1,
        CHUNK // 4,
        CHUNK // 2,
        CHUNK - 1,
        CHUNK,
        4 * CHUNK - 1,
        4 * CHUNK,
        -12,
        -11,
        -1,
    ]
    for position in edges:
        for bad in BAD:
            values[position] = bad
            assert session.run(flags, {x: values}) == [False] * 3, (position, bad)
        values[position] = 1


@each_dtype
def test_extreme_finite_values_are_finite(session, form, dtype):
    largest = LARGEST.get(dtype, np.finfo("d").max)
    x = v1.placeholder(dtype, [None])
    values = np.array([largest, -largest, 0.0, -0.0, 1e-40] * 40).astype(dtype.as_numpy_dtype)
    assert session.run(all_flags([x]), {x: values}) == [True] * 3


@each_dtype
def test_a_slice_is_read_to_its_ends_and_no_further(session, isa, dtype):
    x = v1.placeholder(dtype, [3, 301])
    flags = all_flags([tf.unstack(x)[1]])
    values = ones([3, 301], dtype)
    values[0, -1] = values[2, 0] = np.nan
    assert session.run(flags, {x: values}) == [True] * 3
    values[1, -1] = np.inf
    assert session.run(flags, {x: values}) == [False] * 3


@pytest.mark.slow
def test_more_tensors_than_a_table_holds_in_mixed_types(session, isa):
    feeds = {v1.placeholder(DTYPES[i % 4]): ones(i + 1, DTYPES[i % 4]) for i in range(200)}
    flags = all_flags(list(feeds))
    assert session.run(flags, feeds) == [True] * 3
    for i, values in enumerate(feeds.values()):
        values[-1] = BAD[i % 3]
        assert session.run(flags, feeds) == [False] * 3, i
        values[-1] = 1


@pytest.mark.parametrize("before", [0, 87, 88])
def test_an_empty_last_tensor_does_not_hide_the_one_before(session, isa, before):
    x = v1.placeholder(tf.float32)
    flags = all_flags([tf.zeros([0]), *[tf.ones([2])] * before, x, tf.zeros([0, 3])])
    assert session.run(flags, {x: [1, np.nan]}) == [False] * 3
    assert session.run(flags, {x: []}) == [True] * 3


def test_nothing_to_check_is_finite(session):
    assert session.run(all_flags([]) + all_flags([None])) == [True] * 6
    assert unscale_and_check([None], 2.0)[0] == [None]


def test_structure_survives_unscaling(session, form):
    values = v1.placeholder(tf.float32, [2, 1])
    sparse = tf.IndexedSlices(values, tf.constant([4, 1]), tf.constant([9, 1]))
    (nothing, rows, dense), finite = unscale_and_check(iter([None, sparse, tf.constant(6.0, tf.half)]), 4)
    assert nothing is None
    assert rows.indices is sparse.indices and rows.dense_shape is sparse.dense_shape
    assert (rows.values.shape.as_list(), dense.shape.as_list(), dense.dtype) == ([2, 1], [], tf.half)
    assert finite.shape.as_list() == []
    result = session.run([rows.values, dense, finite], {values: [[8], [2]]})
    assert (result[0].tolist(), *result[1:]) == ([[2], [0.5]], 1.5, True)
    assert not session.run(all_finite([None, sparse]), {values: [[8], [np.inf]]})


@each_dtype
def test_unscaling_is_a_correctly_rounded_division(session, isa, dtype):
    values = (np.random.RandomState(0).randn(4 * CHUNK + 13) * 100).astype(dtype.as_numpy_dtype)
    x = v1.placeholder(dtype, [None])
    (unscaled,), _ = unscale_and_check([x], 3.0)
    expected = values.astype(np.float64 if dtype == tf.float64 else np.float32) / 3
    result, untouched = session.run([unscaled, tf.identity(x)], {x: values})
    assert untouched.tobytes() == values.tobytes()
    if dtype == tf.bfloat16:  # NumPy's bfloat16 truncates on TensorFlow 1.15.
        np.testing.assert_allclose(result.astype(np.float32), expected, rtol=2**-8)
    else:
        np.testing.assert_array_equal(result, expected.astype(dtype.as_numpy_dtype))


def test_a_scale_beyond_float16_divides_float16(session, form):
    (unscaled,), finite = unscale_and_check([tf.fill([9], np.float16(32768))], 2**32)
    assert session.run(unscaled).tolist() == [2.0**-17] * 9
    assert session.run(finite)


@pytest.mark.parametrize("dtype", LARGEST, ids=lambda dtype: dtype.name)
def test_a_scale_below_one_can_cause_the_overflow(session, form, dtype):
    x = tf.cast(tf.fill([17], -LARGEST[dtype]), dtype)
    assert session.run([all_finite([x]), unscale_and_check([x], 0.5)[1]]) == [True, False]
    # An update computes in float32, which holds twice the largest float16.
    assert session.run(scaled_finite([x], 2.0)) == (dtype == tf.float16)


@pytest.mark.parametrize("inv_scale", [np.inf, np.nan])
def test_zero_times_a_bad_factor_is_not_finite(session, form, inv_scale):
    assert not session.run(scaled_finite([tf.zeros([3])], inv_scale))


def test_unscaling_has_a_gradient(session, form):
    x, unused, scale = tf.constant([2.0, 4.0]), tf.constant(1.0, tf.half), tf.constant(2.0)
    (y, _), _ = unscale_and_check([x, unused], scale)
    by_x, by_scale = session.run(tf.gradients(y * y, [x, scale]))
    assert (by_x.tolist(), by_scale) == ([1, 2], -5)


def test_each_device_checks_its_own_tensors(session):
    tensors = []
    for device, value in (("/cpu:0", 2.0), ("/cpu:1", np.nan), ("/cpu:0", 6.0)):
        with tf.device(device):
            tensors.append(tf.constant(value))
    unscaled, finite = unscale_and_check(tensors, 2.0)
    assert [tensor.device for tensor in unscaled] == [tensor.device for tensor in tensors]
    np.testing.assert_array_equal(session.run(unscaled), [1, np.nan, 3])
    assert session.run([finite, all_finite(tensors), all_finite(tensors[::2])]) == [False, False, True]


@needs_tf2
def test_eager_inputs_are_left_alone():
    variable, constant = tf.Variable([4.0]), tf.constant([8.0])
    unscaled, finite = unscale_and_check([variable, constant, np.float32([2])], 2)
    assert [tensor.numpy()[0] for tensor in (*unscaled, variable, constant)] == [2, 4, 1, 4, 8]
    assert finite.numpy()
    assert not all_finite([variable, constant / 0]).numpy()


def test_bad_arguments_are_named(session):
    x = tf.ones([2])
    with pytest.raises(TypeError, match=r"`tensors\[2\]` is int32"):
        all_finite([x, None, tf.constant(1)])
    with pytest.raises(TypeError, match="`tensors` must be a list"):
        all_finite(x)
    with pytest.raises(ValueError, match="`loss_scale` must be a scalar"):
        unscale_and_check([x], x)
    for bad in (None, "dynamic"):
        with pytest.raises(TypeError, match="`loss_scale` must be a scalar"):
            unscale_and_check([x], bad)
    scale = v1.placeholder(tf.float32)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`loss_scale` must hold 1 value"):
        session.run(unscale_and_check([x], scale), {scale: []})


def test_an_unknown_instruction_set_is_named(session, monkeypatch):
    monkeypatch.setenv("CASTWISE_CPU_ISA", "sse9")
    x = v1.placeholder(tf.float32)
    with pytest.raises(tf.errors.InvalidArgumentError, match="CASTWISE_CPU_ISA is 'sse9'"):
        session.run(all_finite([x]), {x: 1})
