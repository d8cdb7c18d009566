"""Where an op puts the axis of an input along which the examples lie.

A rule takes the op, the input's index and the axis. It gives the result's axis; or a label, if the op sums
over the axis; or None, if it does anything else along it. An op with no rule mixes examples.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Union

import numpy as np
import tensorflow as tf

from castwise.base.tf import internals
from castwise.graph_rewrite.graph import matmul, opinfo

Destination = Union[int, str, None]
Rule = Callable[[tf.Operation, int, int], Destination]
SUMMED = "summed"

_RULES: dict[str, Rule] = {}


def destination(op: tf.Operation, index: int, axis: int) -> Destination:
    return _RULES[op.type](op, index, axis) if op.type in _RULES else None


class Unknown(Exception):
    """The graph does not state a rank or a constant that a rule needs."""


def rank(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise Unknown
    return int(tensor.shape.rank)


def constant(tensor: tf.Tensor) -> np.ndarray:
    value = internals.constant_value(tensor)
    if value is None:
        raise Unknown
    return np.asarray(value)


def known_entries(tensor: tf.Tensor) -> list[Any]:
    """The entries of a vector or a scalar, with None for those that are not constant."""
    op = tensor.op
    if op.type in ("Pack", "ConcatV2", "Cast", "Identity"):
        operands = op.inputs[:-1] if op.type == "ConcatV2" else op.inputs
        return [entry for operand in operands for entry in known_entries(operand)]
    value = tf.get_static_value(tensor)
    if value is not None:
        return list(np.ravel(value).tolist())
    if tensor.shape.num_elements() is None:
        raise Unknown
    return [None] * tensor.shape.num_elements()


def axes_in(tensor: tf.Tensor, of: tf.Tensor) -> list[int]:
    """The axes of `of` that a constant names."""
    return [axis if axis >= 0 else axis + rank(of) for axis in constant(tensor).ravel().tolist()]


def _rule(names: str, ops: Iterable[str] = ()) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys((*names.split(), *ops), rule))
        return rule

    return register


@_rule(
    """Atan Asinh Acosh Erfinv Ndtri BesselI0e BesselI1e TruncateDiv Mod TruncateMod Atan2 Igamma Igammac
    Betainc Polygamma Zeta Complex ApproximateEqual LogicalAnd LogicalOr LogicalNot Invert
    BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift StringJoin""",
    (op for op in opinfo.having(opinfo.Kind.ELEMENTWISE) if not opinfo.info(op).gradient),
)
def _broadcast(op: tf.Operation, index: int, axis: int) -> Destination:
    """A later rule takes its place for BiasAdd and Select, which align their operands otherwise."""
    if all(tensor.shape.rank == 0 or tensor is op.inputs[index] for tensor in op.inputs):
        return axis
    return axis + max(map(rank, op.inputs)) - rank(op.inputs[index])


@_rule("""
    Identity Snapshot DeepCopy StopGradient PreventGradient EnsureShape CheckNumericsV2 Cast Bitcast
    PlaceholderWithDefault ZerosLike OnesLike OptionalFromValue OptionalGetValue
    Real Imag Conj Angle ComplexAbs Bucketize
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    AsString StringToNumber StringLower StringUpper StringStrip StringLength StaticRegexReplace
    StringToHashBucket StringToHashBucketFast StringToHashBucketStrong LookupTableFindV2 BiasAdd BiasAddV1
""")
def _same(op: tf.Operation, index: int, axis: int) -> Destination:
    return axis if index == (op.type == "LookupTableFindV2") else None


@_rule("Select")
def _select(op: tf.Operation, index: int, axis: int) -> Destination:
    return axis


@_rule("""
    Conv Conv2D Conv3D DepthwiseConv2dNative Dilation2D MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D LRN
    ResizeBilinear ResizeBicubic ResizeArea ResizeNearestNeighbor ScaleAndTranslate DepthToSpace SpaceToDepth
    ExtractImagePatches ExtractVolumePatches AdjustContrastv2 AdjustHue AdjustSaturation RGBToHSV HSVToRGB
    Multinomial StatelessMultinomial
""")
def _first_axis_of_first_input(op: tf.Operation, index: int, axis: int) -> Destination:
    return 0 if index == axis == 0 else None


@_rule("""
    SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits InTopK InTopKV2 LowerBound UpperBound
    ImageProjectiveTransformV2 ImageProjectiveTransformV3
""")
def _first_axis_of_two_inputs(op: tf.Operation, index: int, axis: int) -> Destination:
    return 0 if index < 2 and axis == 0 else None


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def _transposed_convolution(op: tf.Operation, index: int, axis: int) -> Destination:
    return 0 if (index, axis) == (2, 0) else None


@_rule("CudnnRNN CudnnRNNV2 CudnnRNNV3")
def _cudnn(op: tf.Operation, index: int, axis: int) -> Destination:
    batch = int(op.type != "CudnnRNNV3" or op.get_attr("time_major"))
    return batch if axis == {0: batch, 1: batch, 2: batch, 4: 0}.get(index) else None


@_rule("Softmax LogSoftmax TopKV2 NthElement FFT IFFT RFFT IRFFT MatrixDiag MatrixDiagV2 MatrixDiagV3")
def _along_last_axis(op: tf.Operation, index: int, axis: int) -> Destination:
    return axis if index == 0 and axis < rank(op.inputs[0]) - 1 else None


@_rule("""
    MatrixBandPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3 MatrixSetDiag MatrixSetDiagV2
    MatrixSetDiagV3 Cholesky MatrixInverse MatrixSolve MatrixTriangularSolve MatrixDeterminant
    LogMatrixDeterminant Qr Svd SelfAdjointEigV2 FFT2D IFFT2D RFFT2D IRFFT2D
""")
def _on_matrices(op: tf.Operation, index: int, axis: int) -> Destination:
    is_aligned = index == 0 or "Diag" in op.type or rank(op.inputs[index]) == rank(op.inputs[0])
    return axis if is_aligned and axis < rank(op.inputs[0]) - 2 else None


@_rule("Einsum", opinfo.MATMULS)
def _matmul(op: tf.Operation, index: int, axis: int) -> Destination:
    if op.type == "Einsum":
        equation, result_rank = matmul.Equation.parse(op.get_attr("equation")), rank(op.outputs[0])
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        equation, result_rank = matmul.Equation.of_matmul(*map(op.get_attr, flags)), max(map(rank, op.inputs))
    label = matmul.labels(equation.operands[index], rank(op.inputs[index]))[axis]
    result = matmul.labels(equation.result, result_rank)
    return result.index(label) if label in result else label


@_rule("Sum Mean Prod Max Min All Any EuclideanNorm ArgMax ArgMin")
def _reduction(op: tf.Operation, index: int, axis: int) -> Destination:
    data, axes = op.inputs
    takes_all = axes.op.type == "Range" and axes.op.inputs[1].op.type == "Rank" and data.shape.rank is None
    reduced = list(range(int(constant(axes.op.inputs[0])), axis + 1)) if takes_all else axes_in(axes, data)
    if axis in reduced:
        return SUMMED if op.type in ("Sum", "Mean") else None
    keeps = op.type not in ("ArgMax", "ArgMin") and op.get_attr("keep_dims")
    return axis if keeps else axis - sum(other < axis for other in set(reduced))


@_rule("L2Loss")
def _sum_of_squares(op: tf.Operation, index: int, axis: int) -> Destination:
    return SUMMED


@_rule("UnsortedSegmentSum ScatterNd Bincount")
def _scatter(op: tf.Operation, index: int, axis: int) -> Destination:
    ids = op.inputs[int(op.type == "UnsortedSegmentSum")]
    return SUMMED if axis < rank(ids) - (op.type == "ScatterNd") else None


@_rule("DenseBincount")
def _bincount(op: tf.Operation, index: int, axis: int) -> Destination:
    if rank(op.inputs[0]) == 2:
        return 0 if axis == 0 else None
    return None if op.get_attr("binary_output") else SUMMED


@_rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_given_axes(op: tf.Operation, index: int, axis: int) -> Destination:
    return axis if index == 0 and axis not in axes_in(op.inputs[-1], op.inputs[0]) else None


@_rule("ConcatV2 Split SplitV")
def _joined_or_split(op: tf.Operation, index: int, axis: int) -> Destination:
    along = op.inputs[0 if op.type == "Split" else -1]
    return None if axis in axes_in(along, op.inputs[index]) else axis


@_rule("ReverseSequence")
def _reverse_sequence(op: tf.Operation, index: int, axis: int) -> Destination:
    return op.get_attr("batch_dim") if index or axis == op.get_attr("batch_dim") else None


@_rule("Transpose ConjugateTranspose")
def _transpose(op: tf.Operation, index: int, axis: int) -> Destination:
    return axes_in(op.inputs[1], op.inputs[0]).index(axis)


@_rule("ExpandDims Pack OneHot")
def _new_axis(op: tf.Operation, index: int, axis: int) -> Destination:
    new = constant(op.inputs[1]).item() if op.type == "ExpandDims" else op.get_attr("axis")
    return axis if new == -1 else axis + ((new if new >= 0 else new + rank(op.outputs[0])) <= axis)


@_rule("Squeeze Unpack")
def _fewer_axes(op: tf.Operation, index: int, axis: int) -> Destination:
    data = op.inputs[0]
    given = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    dropped = [other % rank(data) for other in given] or [i for i in range(rank(data)) if data.shape[i] == 1]
    return None if axis in dropped else axis - sum(other < axis for other in dropped)


@_rule("Pad PadV2 MirrorPad")
def _pad(op: tf.Operation, index: int, axis: int) -> Destination:
    return axis if index == 0 and known_entries(op.inputs[1])[2 * axis : 2 * axis + 2] == [0, 0] else None


@_rule("GatherV2 ResourceGather")
def _gather(op: tf.Operation, index: int, axis: int) -> Destination:
    table, indices = op.inputs[:2]
    shared = op.get_attr("batch_dims")
    shared += rank(indices) if shared < 0 else 0
    along = axes_in(op.inputs[2], table)[0] if op.type == "GatherV2" else shared
    if axis < shared:
        return axis
    if index == 1:
        return along + axis - shared
    return None if axis == along else axis + (axis > along) * (rank(indices) - shared - 1)


@_rule("GatherNd ResourceGatherNd")
def _gather_nd(op: tf.Operation, index: int, axis: int) -> Destination:
    return axis if index == 1 and axis < rank(op.inputs[1]) - 1 else None
