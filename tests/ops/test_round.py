import numpy as np
import pytest
import tensorflow as tf

from castwise.ops import loader
from support import v1


def representable(dtype):
    """Every finite value of the type from zero up, and then where the next one would lie."""
    if dtype == tf.float16:
        return np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(float), 2.0**16)
    return np.append((np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32).astype(float), 2.0**128)


def rounded(session, values, dtype):
    x = v1.placeholder(tf.float32)
    return session.run(loader.kernels().castwise_round(x, to=dtype), {x: values})


each_dtype = pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)


@each_dtype
def test_every_value_and_every_tie_with_its_neighbours(session, isa, dtype):
    grid = representable(dtype)
    ties = ((grid[:-1] + grid[1:]) / 2).astype(np.float32)
    below, above = grid[:-1], np.append(grid[1:-1], np.inf)
    even = np.where(np.arange(len(ties)) % 2, above, below)
    neighbours = [(ties.view(np.int32) + step).view(np.float32) for step in (-1, 1)]
    values = np.concatenate([below.astype(np.float32), ties, *neighbours])
    expected = np.concatenate([below, even, below, above]).astype(np.float32)
    for sign in (1, -1):
        result = rounded(session, sign * values, dtype)
        np.testing.assert_array_equal(result.view(np.int32), (sign * expected).view(np.int32))


@each_dtype
def test_overflow_and_every_kind_of_nan(session, isa, dtype):
    nans = np.uint32([0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF] * 9).view(np.float32)
    assert np.isnan(rounded(session, nans, dtype)).all()
    huge = np.float32([np.inf, -np.inf, 3.4e38, -3.4e38, 1e-45] * 9)
    assert rounded(session, huge, dtype).tolist() == [np.inf, -np.inf, np.inf, -np.inf, 0] * 9


def test_shape_is_kept_and_a_shared_input_is_not_overwritten(session):
    x = v1.placeholder(tf.float32, [None, 3])
    shared = x + 1
    y = loader.kernels().castwise_round(shared, to=tf.bfloat16)
    assert y.shape.as_list() == [None, 3]
    with tf.control_dependencies([y]):
        difference = shared - y
    assert session.run(difference, {x: [[2**-10] * 3]}).tolist() == [[2**-10] * 3]
    assert session.run(y, {x: np.zeros([0, 3])}).shape == (0, 3)


def test_an_unshared_input_is_rounded_in_place(session, isa):
    x = v1.placeholder(tf.float32)
    y = loader.kernels().castwise_round(x + 1, to=tf.half, name="round")
    metadata = v1.RunMetadata()
    options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
    result = session.run(y, {x: np.full(1001, 2**-12)}, options, metadata)
    assert result.tolist() == [1] * 1001
    buffers = {
        node.node_name: node.output[0].tensor_description.allocation_description.ptr
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
        if node.output
    }
    assert buffers["round"] == buffers["add"] != 0
