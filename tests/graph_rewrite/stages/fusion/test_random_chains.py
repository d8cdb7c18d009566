"""Seeded random graphs of cheap ops give the same bits fused and unfused."""

import os

import numpy as np
import pytest
import tensorflow as tf

from castwise.graph_rewrite.stages.fusion import extents
from support import TF1, fusing, v1

SEEDS = int(os.environ.get("CASTWISE_FUSION_SEEDS", 24))
# Sizes on both sides of a vector, a tile and a block.
SIZES = (1, 2, 3, 5, 8, 31, 32, 33, 64, 100, 257, 1024, 1025, 2500)
TYPES = (tf.float32,) if TF1 else (tf.float32, tf.float32, tf.bfloat16, tf.float16)
SPECIAL = (np.nan, np.inf, -np.inf, 0.0, 6.0, 1e30, 70000.0)
UNARY = (tf.negative, tf.abs, tf.square, tf.nn.relu)
BINARY = (tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum)


class Chain:
    """Uses only ops that round alike in any implementation, and sums only of whole numbers."""

    def __init__(self, seed):
        self.random = np.random.RandomState(seed)
        self.full = [self.pick(SIZES) for _ in range(self.random.randint(1, 5))]
        while np.prod(self.full) > 150000:
            self.full[self.random.randint(len(self.full))] = self.pick(SIZES[:6])
        self.feeds = {}
        self.pool = [self.source(self.full, known=True), self.source(self.full)]
        self.final = []
        for _ in range(self.random.randint(4, 30)):
            controls = [self.pick(self.pool)[0].op] if self.random.rand() < 0.15 else []
            with tf.control_dependencies(controls):
                self.pool.append(self.pick(self.MOVES)(self, *self.operand()))
        self.fetches = [x for x, _ in self.pool[2:-1] if self.random.rand() < 0.2 and x not in self.feeds]
        self.fetches += [-(self.pool[-1][0] * tf.cast(self.pool[0][0], self.pool[-1][0].dtype)), *self.final]

    def pick(self, options):
        return options[self.random.randint(len(options))]

    def source(self, shape, known=False, dtype=None):
        values = np.round(self.random.randn(*shape) * np.float32(64)) / 32
        values = np.where(self.random.rand(*shape) < 0.02, self.random.choice(SPECIAL, shape), values)
        declared = self.pick([shape, shape, [None, *shape[1:]] if shape else None, None])
        x = v1.placeholder(tf.float32, shape if known else declared)
        self.feeds[x] = values
        # The barrier stands for a matrix op with a 16-bit result.
        return tf.identity(tf.cast(x, dtype or self.pick(TYPES))), tuple(shape)

    def operand(self, dtype=None):
        if self.random.rand() < 0.2:
            shape = [self.pick([1, size]) for size in self.full[self.random.randint(len(self.full) + 1) :]]
            x, shape = self.source(shape)
        else:
            x, shape = self.pick(self.pool[-4:] if self.random.rand() < 0.7 else self.pool)
        return tf.cast(x, dtype or x.dtype), shape

    def unary(self, x, shape):
        return self.pick(UNARY)(x), shape

    def binary(self, x, shape):
        y, other = self.operand(x.dtype)
        return self.pick(BINARY)(*self.pick([(x, y), (y, x)])), _broadcast(shape, other)

    def convert(self, x, shape):
        return tf.cast(tf.cast(x, self.pick((*TYPES, tf.float16))), self.pick(TYPES)), shape

    def select(self, x, shape):
        (y, second), (z, third) = self.operand(x.dtype), self.operand(x.dtype)
        test = self.pick([tf.less, tf.less_equal, tf.greater, tf.greater_equal, tf.equal])(x, y)
        if self.random.rand() < 0.3:
            self.final.append(test)
        return tf.compat.v2.where(test, z, x), _broadcast(shape, second, third)

    def alike(self, x, shape):
        y = self.source(shape, dtype=x.dtype)[0]
        return tf.add_n([x, y]) if self.random.rand() < 0.5 else tf.raw_ops.ReluGrad(
            gradients=x, features=y
        ), shape

    def bias(self, x, shape):
        return tf.nn.bias_add(x, self.source(shape[-1:], dtype=x.dtype)[0]) if len(shape) > 1 else -x, shape

    def spread(self, x, shape):
        if len(shape) == len(self.full) and self.random.rand() < 0.6:
            return tf.tile(x, [to // size for size, to in zip(shape, self.full)]), tuple(self.full)
        return tf.broadcast_to(x, self.full), tuple(self.full)

    def count(self, x, shape):
        signs = tf.cast(x > 0, tf.float32)
        axes = [axis - self.pick([0, len(shape)]) for axis in range(len(shape)) if self.random.rand() < 0.5]
        fed = v1.placeholder(tf.int32, [None])
        self.feeds[fed] = axes
        self.final.append(
            tf.reduce_sum(signs, fed) if len(shape) < 2 else tf.raw_ops.BiasAddGrad(out_backprop=signs)
        )
        self.final.append(tf.reduce_sum(signs, tf.constant(axes[:1], tf.int64)))
        kept = np.zeros(shape, bool).sum(tuple(axes), keepdims=True).shape
        return tf.reduce_sum(signs, self.pick([fed, tf.constant(axes, tf.int32)]), keepdims=True), kept

    def barrier(self, x, shape):
        return tf.identity(x), shape

    def reshape(self, x, shape):
        cut = self.random.randint(len(shape) + 1)
        there = self.pick([tf.raw_ops.Shape(input=x), [-1, *shape[cut:]], [1, *shape], shape[::-1]])
        y = self.pick(UNARY)(tf.reshape(x, tf.cast(there, tf.int32)))
        if self.random.rand() < 0.3:
            self.final.append(y)
        return tf.reshape(y, self.pick([tf.raw_ops.Shape(input=x), tf.constant(shape, tf.int32)])), shape

    MOVES = (unary, binary, binary, convert, select, alike, bias, spread, count, barrier, reshape, reshape)


def _broadcast(*shapes):
    return np.broadcast(*(np.zeros(shape, bool) for shape in shapes), 0).shape


@pytest.mark.parametrize("seed", range(SEEDS))
def test_fused_graph_gives_the_same_bits(seed, monkeypatch):
    monkeypatch.setenv("CASTWISE_CPU_ISA", ("avx512", "avx2", "avx512", "portable")[seed % 4])
    chain = Chain(seed)
    # With the higher limit, broadcast operands count as small and much more is inlined.
    monkeypatch.setattr(extents, "LARGE", int(np.prod(chain.full)) if seed % 2 else 1)
    assert fusing.fused_nodes(fusing.assert_same(chain.fetches, chain.feeds))
