"""Small networks and data for the run-time check, and ways to run them through an entry point."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import needs_tf2, v1

BF16, FP16 = "allow_mix_precision_bf16", "allow_mix_precision"
WIDTH = 16
_RANDOM = np.random.RandomState(0)
WEIGHTS = (_RANDOM.randn(3, WIDTH, WIDTH) / WIDTH**0.5).astype("float32")
PLAIN = _RANDOM.randn(64, WIDTH).astype("float32")
# Like latitudes: the examples differ by less than bfloat16 can show.
OFFSET = 40 + PLAIN / 20
LARGE = PLAIN * 1e5


def network(x, weights=WEIGHTS):
    """Its first layer is normalised, so that it can read data of any offset and size."""
    x = tf.matmul(x, weights[0], name="first")
    mean, variance = tf.nn.moments(x, [0])
    x = tf.nn.relu((x - mean) * tf.math.rsqrt(variance))
    return tf.matmul(tf.nn.relu(tf.matmul(x, weights[1], name="second")), weights[2], name="last")


def expected(x):
    x = x.astype("float64") @ WEIGHTS[0]
    return np.maximum(np.maximum((x - x.mean(0)) / x.std(0), 0) @ WEIGHTS[1], 0) @ WEIGHTS[2]


def error(got, wanted):
    return np.linalg.norm(np.asarray(got) - wanted) / np.linalg.norm(wanted)


def types():
    """Those of the forward matrix ops in the plan in force, by the last part of their names."""
    return {
        op.name.split("/")[-1]: op.dtype for op in castwise.plans()[-1].matrix_ops if "grad" not in op.name
    }


@contextlib.contextmanager
def runner(entry, build, mode, **options):
    """What calls `build` on one array with rows of WIDTH, through the entry point."""
    spec = tf.TensorSpec([None, WIDTH])
    if entry in ("session", "callable", "hand-written"):
        config = castwise.session_config(mode, **options)
        if entry == "hand-written":
            config = v1.ConfigProto()
            parameters = config.graph_options.rewrite_options.custom_optimizers.add(
                name="NpuOptimizer"
            ).parameter_map
            parameters["precision_mode"].s = mode.encode()
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            x = v1.placeholder(tf.float32, spec.shape)
            y = build(x)
            session.run(v1.global_variables_initializer())
            yield (
                session.make_callable(y, [x])
                if entry == "callable"
                else lambda data: session.run(y, {x: data})
            )
        return
    compiled = {"jit_compile": True} if "compiled" in entry else {}
    if entry.startswith("function"):
        function = castwise.function(
            build, mode, input_signature=[spec], autograph=False, **compiled, **options
        )
    else:
        castwise.enable(mode, **options)
        function = tf.function(build, input_signature=[spec], autograph=False, **compiled)
    outer = tf.function(lambda x: function(x), autograph=False) if "nested" in entry else function
    yield lambda data: tf.nest.map_structure(np.asarray, outer(data))


def entries(*names):
    return pytest.mark.parametrize(
        "entry",
        [
            pytest.param(n, marks=() if n in ("session", "callable", "hand-written") else needs_tf2)
            for n in names
        ],
    )
