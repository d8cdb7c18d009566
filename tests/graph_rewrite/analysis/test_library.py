"""TensorFlow's and Keras's own functions that hold a matrix op give float32's results, within 3%."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import castwise
from support import TF1, graphs

pytestmark = pytest.mark.slow

if TF1:
    pytest.skip("1.15 lacks many of these functions", allow_module_level=True)

MODES = [{"precision_mode": mode} for mode in graphs.MODE.values()] + [{"target": "cpu-bf16"}]
RANDOM = np.random.RandomState(0)
linalg, signal = tf.linalg, tf.signal


def normal(*shape):
    return RANDOM.randn(*shape).astype("f")


def picture(side):
    """Smooth and bright, with a little grain."""
    y, x = np.mgrid[:side, :side] / side
    scene = 0.6 + 0.3 * np.stack([np.sin(3 * x), np.cos(4 * y), x * y], -1)
    return (scene + 0.01 * normal(2, side, side, 3)).astype("f")


N = 96
A, B, VECTOR = normal(N, N), normal(N, N), normal(N)
# Features that share a factor, as real ones do.
TALL = normal(512, N) + 5 * normal(512, 1)
POSITIVE = TALL.T @ TALL / 512
IMAGE, OTHER = picture(176), picture(176)
SOUND = (0.8 * np.sin(np.arange(8192) / 5) + 0.01 * normal(2, 8192)).astype("f")


def mel(sound, power):
    spectrum = tf.abs(signal.stft(sound, 1024, 256)) ** power
    return tf.math.log(tf.tensordot(spectrum, signal.linear_to_mel_weight_matrix(40, 513, 16000), 1) + 1e-6)


def conjugate_gradient(matrix, vector):
    operator = linalg.LinearOperatorFullMatrix(matrix, is_self_adjoint=True, is_positive_definite=True)
    return linalg.experimental.conjugate_gradient(operator, vector, max_iter=60).x


def with_gradient(function):
    def both(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nest.flatten(function(x, *rest))[0]
            total = tf.reduce_sum(y * y)
        return y, tape.gradient(total, x)

    return both


def using(make):
    """All that a linear operator can do, for one that is made of a matrix."""

    def uses(matrix, x):
        operator = make(matrix)
        return operator.matmul(x), operator.to_dense(), operator.solve(x), operator.log_abs_determinant()

    return uses, POSITIVE, B


def full(matrix):
    return linalg.LinearOperatorFullMatrix(matrix, is_non_singular=True)


def triangle(matrix):
    return linalg.LinearOperatorLowerTriangular(matrix + 30 * tf.eye(matrix.shape[0]))


HALF = N // 2
FUNCTIONS = {
    "matmul": (tf.matmul, A, B),
    "matvec": (linalg.matvec, A, VECTOR),
    "tensordot": (lambda a, b: tf.tensordot(a, b, 1), A, B),
    "einsum": (lambda a, b: tf.einsum("ij,jk,kl->il", a, b, a), A, B),
    "expm": (linalg.expm, A / 4),
    "expm of a generator": (linalg.expm, A - A.T),
    "pinv": (linalg.pinv, TALL),
    "pinv, applied": (lambda a, x: linalg.pinv(a) @ (a @ x), TALL, B),
    "lstsq": (with_gradient(linalg.lstsq), TALL, TALL @ B),
    "lstsq, underdetermined": (lambda a, b: linalg.lstsq(a, b, 1e-3), TALL.T.copy(), B),
    "lu_reconstruct": (lambda a: linalg.lu_reconstruct(*linalg.lu(a)), POSITIVE),
    "lu_reconstruct of given factors": (linalg.lu_reconstruct, A, np.arange(N, dtype="i")),
    "conjugate_gradient": (conjugate_gradient, POSITIVE, VECTOR),
    "eigh_tridiagonal": (
        lambda a, b: tf.abs(linalg.eigh_tridiagonal(a, b, eigvals_only=False)[1]),
        VECTOR[:16],
        VECTOR[16:31],
    ),
    **{
        f"{function.__name__} and its gradient": (with_gradient(function), POSITIVE)
        for function in (linalg.cholesky, linalg.inv, linalg.logdet, linalg.eigvalsh, linalg.qr)
    },
    "sqrtm and its gradient": (with_gradient(linalg.sqrtm), POSITIVE[:8, :8]),
    "det and its gradient": (with_gradient(linalg.det), POSITIVE[:8, :8]),
    "the spectral norm and its gradient": (with_gradient(lambda a: linalg.norm(a, 2, (0, 1))), A),
    "LinearOperatorFullMatrix": using(full),
    "LinearOperatorLowerTriangular": using(triangle),
    "LinearOperatorAdjoint": using(lambda m: full(m).adjoint()),
    "LinearOperatorInversion": using(lambda m: full(m).inverse()),
    "LinearOperatorHouseholder": using(lambda m: linalg.LinearOperatorHouseholder(m[0])),
    "LinearOperatorComposition": using(
        lambda m: linalg.LinearOperatorComposition([full(m / 25), triangle(m)])
    ),
    "LinearOperatorKronecker": using(
        lambda m: linalg.LinearOperatorKronecker([full(m[:8, :8]), full(m[:12, :12])])
    ),
    "LinearOperatorBlockDiag": using(lambda m: linalg.LinearOperatorBlockDiag([full(m[:HALF, :HALF])] * 2)),
    "LinearOperatorBlockLowerTriangular": using(
        lambda m: linalg.LinearOperatorBlockLowerTriangular(
            [[full(m[:HALF, :HALF])], [full(m[HALF:, :HALF]), full(m[HALF:, HALF:])]]
        )
    ),
    "LinearOperatorLowRankUpdate": using(
        lambda m: linalg.LinearOperatorLowRankUpdate(linalg.LinearOperatorDiag(tf.ones(N)), m[:, :4])
    ),
    **{
        function.__name__: (function, IMAGE)
        for function in (tf.image.rgb_to_yiq, tf.image.yiq_to_rgb, tf.image.rgb_to_yuv, tf.image.yuv_to_rgb)
    },
    "rgb_to_grayscale": (tf.image.rgb_to_grayscale, IMAGE),
    "rgb_to_grayscale of bytes": (tf.image.rgb_to_grayscale, (255 * IMAGE).astype("uint8")),
    "sobel_edges": (tf.image.sobel_edges, IMAGE),
    "ssim": (with_gradient(lambda a, b: tf.image.ssim(a, b, 1.0)), IMAGE, OTHER),
    "ssim of bytes": (
        lambda a, b: tf.image.ssim(a, b, 255),
        *((255 * x).astype("uint8") for x in (IMAGE, OTHER)),
    ),
    "ssim_multiscale": (with_gradient(lambda a, b: tf.image.ssim_multiscale(a, b, 1.0)), IMAGE, OTHER),
    "a log mel spectrogram": (lambda x: mel(x, 1), SOUND),
    "the same of its power": (lambda x: mel(x, 2), SOUND),
    "the same of a quiet sound": (lambda x: mel(x, 2), SOUND / 1000),
    "mfccs": (lambda x: signal.mfccs_from_log_mel_spectrograms(mel(x, 1)), SOUND),
    "rfft's gradient": (with_gradient(lambda x: tf.abs(signal.rfft(x))), SOUND[:, :512]),
    "stft's gradient": (with_gradient(lambda x: tf.abs(signal.stft(x, 256, 128))), SOUND),
    "dct's gradient": (with_gradient(signal.dct), SOUND[:, :512]),
}


def check(make, *arguments):
    """`make` gives the function anew, with any seeds as they were."""
    wanted = tf.nest.flatten(tf.function(make(), autograph=False)(*arguments))
    for options in MODES:
        function = castwise.function(tf.function(make(), autograph=False), **options)
        for index, (got, reference) in enumerate(zip(tf.nest.flatten(function(*arguments)), wanted)):
            got, reference = got.numpy(), reference.numpy()
            assert np.isfinite(reference).all()
            allowed = 0 if reference.dtype.kind in "iub" else 0.03 * np.abs(reference).max()
            assert np.abs(got.astype("d") - reference).max() <= allowed, (options, index)
        assert castwise.plans()[-1].matrix_ops


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    function, *arguments = FUNCTIONS[name]
    check(lambda: lambda *given: function(*given), *arguments)


def holds_matrix_op(function, *arguments):
    graph_def = tf.function(function, autograph=False).get_concrete_function(*arguments).graph.as_graph_def()
    nodes = [*graph_def.node, *(node for each in graph_def.library.function for node in each.node_def)]
    return any(word in node.op for node in nodes for word in ("MatMul", "Conv", "Einsum"))


# AugMix and RandAugment call these, and take a minute to trace.
PIXELS = 255 * picture(48)
LAYERS = {
    "MelSpectrogram": ({"fft_length": 1024, "sequence_stride": 256}, SOUND),
    "STFTSpectrogram": ({"mode": "log"}, SOUND[..., None]),
    "STFTSpectrogram psd": ({"mode": "psd", "frame_length": 1024, "frame_step": 256}, SOUND[..., None]),
    "STFTSpectrogram angle": ({"mode": "angle"}, SOUND[..., None]),
    "RandomSharpness": ({"factor": (0.9, 1.0), "seed": 0}, PIXELS),
    "RandomGaussianBlur": ({"seed": 0}, PIXELS),
    "RandomElasticTransform": ({"seed": 0}, PIXELS),
    "RandomPerspective": ({"seed": 0}, PIXELS),
    "RandomGrayscale": ({"factor": 1.0, "seed": 0}, PIXELS),
    "RandomColorDegeneration": ({"factor": 0.5, "seed": 0}, PIXELS),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_preprocessing_layer(name):
    kind = getattr(tf.keras.layers, name.split()[0], None)
    if kind is None:
        pytest.skip("this Keras has no such layer")
    settings, given = LAYERS[name]

    def make():
        tf.keras.utils.set_random_seed(0)
        layer = kind(**settings)
        layer.build(given.shape)
        return lambda x: layer(x, **{"training": True} if "seed" in settings else {})

    check(make, given)


def test_every_loss_and_metric():
    embeddings = tf.math.l2_normalize(normal(64, 32) + 2, 1)
    arguments = {"circle": (RANDOM.randint(0, 4, 64), embeddings)}
    usual = (np.eye(8, dtype="f")[RANDOM.randint(0, 8, 64)], tf.nn.softmax(normal(64, 8)))
    members = [*inspect.getmembers(tf.keras.losses), *inspect.getmembers(tf.keras.metrics)]
    functions = {
        name: function
        for name, function in members
        if inspect.isfunction(function) and "y_true" in inspect.signature(function).parameters
    }
    assert len(functions) > 20
    for name, function in functions.items():
        takes_classes = "sparse" in name or "generalized" in name
        given = (usual[0].argmax(1), usual[1]) if takes_classes else arguments.get(name, usual)
        parameters = inspect.signature(function).parameters.values()
        given += tuple(0.5 for each in list(parameters)[2:] if each.default is each.empty)
        if name != "ctc" and holds_matrix_op(function, *given):
            check(lambda function=function: lambda *values: function(*values), *given)
