import contextlib

import pytest
import tensorflow as tf

from castwise.ops import stock_ops


@pytest.fixture
def session():
    """A session on a new default graph. Its four threads split the work even on a smaller machine."""
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=4, device_count={"CPU": 2, "GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), tf.device("/cpu:0"), tf.compat.v1.Session(config=config) as session:
        yield session


@pytest.fixture(params=["avx512", "avx2", "portable"])
def isa(request, monkeypatch):
    """Caps the instruction set of the kernels that are created from now on."""
    monkeypatch.setenv("CASTWISE_CPU_ISA", request.param)


@pytest.fixture(params=["avx2", "portable", "stock"])
def form(request, monkeypatch, session):
    """Runs a test on each implementation, and makes sure that it was the one used."""
    stock = request.param == "stock"
    if not stock:
        monkeypatch.setenv("CASTWISE_CPU_ISA", request.param)
    with stock_ops() if stock else contextlib.nullcontext():
        yield request.param
    assert any(op.type.startswith("Castwise") for op in session.graph.get_operations()) != stock
