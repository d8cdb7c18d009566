"""The facts about each op type: what it computes, and what it does in 16 bits.

An op stands in one row of the table, which gives its kind and its precision. An op in no row stays as it is
written. The sets after the table are the facts that cut across its rows.
"""

from __future__ import annotations

import enum
import functools
import re
from typing import Any, NamedTuple

Kind = enum.Enum("Kind", "MATMUL CONVOLUTION RECURRENT VIEW MOVEMENT ELEMENTWISE REDUCTION NORM SHAPE OTHER")
# ALLOW is lowered where that pays, and FOLLOW where its inputs are. DENY stays in float32 unless the mode
# forces it down, and NEVER even then.
Precision = enum.Enum("Precision", "ALLOW FOLLOW DENY NEVER UNLISTED")


class OpInfo(NamedTuple):
    kind: Kind = Kind.OTHER
    precision: Precision = Precision.UNLISTED
    # Why it stays in float32, for DENY and NEVER.
    reason: str = ""
    # Whether its result is its first input's buffer.
    aliases_input: bool = False
    # Whether it writes its result over an input that nothing else holds.
    in_place: bool = False
    # Whether it draws random numbers, or keeps a generator's state.
    random: bool = False
    # Whether it only ever computes a gradient. A convolution's input gradient is also a forward op.
    gradient: bool = False
    # Whether it puts its other inputs into its first, if that is a variable.
    writes: bool = False
    # Whether it is an optimizer's update.
    optimizes: bool = False
    # Whether its only state is a variable.
    on_variable: bool = False
    # Whether it takes elements from an input pipeline.
    reads_dataset: bool = False


@functools.lru_cache(maxsize=None)
def info(op: str) -> OpInfo:
    facts: dict[str, Any] = {fact: bool(re.search(pattern, op)) for fact, pattern in _FAMILIES.items()}
    row = _TABLE.get(op, OpInfo())
    return row._replace(aliases_input=op in VIEWS or op in CONTROL_FLOW, in_place=op in IN_PLACE, **facts)


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


def having(fact: Kind | Precision) -> frozenset[str]:
    """The ops of one kind, or of one precision."""
    return frozenset(op for op, row in _TABLE.items() if fact in (row.kind, row.precision))


_TABLE: dict[str, OpInfo] = {}


def _row(precision: Precision, reason: str, kind: Kind, names: str) -> frozenset[str]:
    ops = op_set(names)
    assert ops.isdisjoint(_TABLE), f"{sorted(ops.intersection(_TABLE))} would stand in two rows"
    _TABLE.update(dict.fromkeys(ops, OpInfo(kind, precision, reason)))
    return ops


# Matrix ops, which are where 16 bits pay.
_allow = functools.partial(_row, Precision.ALLOW, "")
MATMULS = _allow(Kind.MATMUL, "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
_allow(Kind.MATMUL, "Einsum")
_allow(Kind.CONVOLUTION, "Conv Conv2D Conv3D DepthwiseConv2dNative")
CONV_INPUT_GRADIENTS = _allow(
    Kind.CONVOLUTION,
    """Conv2DBackpropInput Conv2DBackpropInputV2 Conv3DBackpropInput Conv3DBackpropInputV2
    DepthwiseConv2dNativeBackpropInput""",
)
CONV_FILTER_GRADIENTS = _allow(
    Kind.CONVOLUTION,
    """Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv3DBackpropFilter Conv3DBackpropFilterV2
    DepthwiseConv2dNativeBackpropFilter""",
)
# cuDNN's recurrent layers. Each hands its gradient an opaque buffer under its float type.
RECURRENT = _allow(Kind.RECURRENT, "CudnnRNN CudnnRNNV2 CudnnRNNV3")
RECURRENT_GRADIENTS = _allow(Kind.RECURRENT, "CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")

_follow = functools.partial(_row, Precision.FOLLOW, "")
# Their result is their first input's buffer under another name or shape.
VIEWS = _follow(Kind.VIEW, "Identity StopGradient PreventGradient EnsureShape Reshape Squeeze ExpandDims")
# They keep every element of one input, so they can as well run after a cast as before it.
REARRANGE = VIEWS | _follow(Kind.ELEMENTWISE, "Relu Relu6 Neg Abs")
REARRANGE |= _follow(
    Kind.MOVEMENT,
    """Snapshot DeepCopy Transpose ConjugateTranspose Reverse ReverseV2 ReverseSequence Roll
    Split SplitV Unpack Tile BroadcastTo Pad MirrorPad Fill OneHot
    DepthToSpace SpaceToDepth SpaceToBatch SpaceToBatchND""",
)
_MAX_POOL_GRADIENTS = _follow(
    Kind.MOVEMENT,
    "MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad MaxPoolGradGrad MaxPoolGradGradV2 MaxPool3DGradGrad",
)
# Each result is one of the inputs' elements, or zero, so nothing is rounded.
EXACT = REARRANGE | _MAX_POOL_GRADIENTS | _follow(Kind.REDUCTION, "Max Min")
EXACT |= _follow(Kind.ELEMENTWISE, "Select SelectV2 Maximum Minimum ClipByValue ReluGrad Relu6Grad")
EXACT |= _follow(
    Kind.MOVEMENT,
    """Slice StridedSlice StridedSliceGrad Gather GatherV2 GatherNd BatchToSpace BatchToSpaceND
    Concat ConcatV2 Pack PadV2 MatrixBandPart ResizeNearestNeighbor DynamicPartition DynamicStitch
    ZerosLike OnesLike MaxPool MaxPoolV2 MaxPool3D""",
)
# These round once more.
SUMS = _follow(Kind.ELEMENTWISE, "Add AddV2 AddN Sub BiasAdd BiasAddV1")
MULTIPLICATIONS = _follow(Kind.ELEMENTWISE, "Mul MulNoNan")
SATURATING = _follow(Kind.ELEMENTWISE, "Tanh Sigmoid Softsign Erf Erfc Elu Selu")
SMOOTH = _follow(
    Kind.ELEMENTWISE,
    "LeakyRelu Softplus LeakyReluGrad TanhGrad SigmoidGrad SoftplusGrad SoftsignGrad EluGrad SeluGrad",
)
# These read and write 16 bits, but keep their statistics and arithmetic in float32.
NORMS = _follow(Kind.NORM, "FusedBatchNormV2 FusedBatchNormV3 _FusedBatchNormEx")
NORM_GRADIENTS = _follow(Kind.NORM, "FusedBatchNormGradV2 FusedBatchNormGradV3 _FusedBatchNormGradEx")
ARITHMETIC = SUMS | MULTIPLICATIONS | SATURATING | SMOOTH | NORMS | NORM_GRADIENTS
SHAPE_ONLY = _follow(Kind.SHAPE, "Shape ShapeN Size Rank")

_long_sum = functools.partial(_row, Precision.DENY, "a long sum loses its small terms in 16 bits")
_long_sum(Kind.REDUCTION, "Sum Mean Prod EuclideanNorm L2Loss")
# On a GPU these follow their input, if their window is small.
POOLS = _long_sum(Kind.OTHER, "AvgPool AvgPool3D AvgPoolGrad AvgPool3DGrad")
_long_sum(
    Kind.OTHER,
    """Cumsum Cumprod CumulativeLogsumexp BiasAddGrad SegmentSum SegmentMean UnsortedSegmentSum ScatterNd
    SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN MirrorPadGrad ResizeNearestNeighborGrad""",
)

_wide_range = functools.partial(_row, Precision.DENY, "its result can leave the range of 16 bits")
DIVISIONS = _wide_range(Kind.ELEMENTWISE, "RealDiv Div DivNoNan Xdivy Reciprocal Inv")
_wide_range(Kind.ELEMENTWISE, "Exp Expm1 Pow Square SquaredDifference Sinh Cosh Tan Rsqrt")
_wide_range(Kind.ELEMENTWISE, "ReciprocalGrad InvGrad SqrtGrad RsqrtGrad")

_magnifies = functools.partial(_row, Precision.DENY, "it magnifies the rounding of its input")
_magnifies(Kind.ELEMENTWISE, "Log Log1p Xlogy Xlog1py Sqrt Sin Cos Asin Acos Atanh Lgamma Digamma")
_magnifies(Kind.ELEMENTWISE, "Floor Ceil Round Rint FloorDiv FloorMod")

_statistics = functools.partial(_row, Precision.DENY, "probabilities, losses and statistics need float32")
SOFTMAXES = _statistics(Kind.OTHER, "Softmax LogSoftmax")
CROSS_ENTROPIES = _statistics(Kind.OTHER, "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
_statistics(Kind.NORM, "LRN LRNGrad FusedBatchNorm FusedBatchNormGrad")

# The remapper's forms, each with the matrix op in it. The `unfuse` stage splits those that it can.
REMAPPED = {
    "_FusedMatMul": "MatMul",
    "_FusedConv2D": "Conv2D",
    "_FusedConv3D": "Conv3D",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "_MklFusedBatchMatMulV2": "BatchMatMulV2",
}
_remapped = functools.partial(
    _row, Precision.DENY, "the remapper made it for a float32 kernel, before castwise saw the graph"
)
_remapped(Kind.OTHER, " ".join(REMAPPED))
_remapped(Kind.OTHER, "_MklLayerNorm _MklSwish _MklFusedMish _MklFusedInstanceNorm _UnaryOpsComposition")

_never = functools.partial(_row, Precision.NEVER)
_tests = functools.partial(_never, "it compares or tests values, and rounding would change its answer")
COMPARISONS = _tests(Kind.ELEMENTWISE, "Equal NotEqual Greater GreaterEqual Less LessEqual")
_tests(Kind.ELEMENTWISE, "Sign IsFinite IsInf IsNan CheckNumerics")
_tests(Kind.OTHER, "Where ArgMax ArgMin TopK TopKV2")
_never(
    "its kernel would add up a recurrent state in 16 bits",
    Kind.OTHER,
    """BlockLSTM BlockLSTMV2 BlockLSTMGrad BlockLSTMGradV2 LSTMBlockCell LSTMBlockCellGrad
    GRUBlockCell GRUBlockCellGrad""",
)
_never("its kernel gains nothing from 16 bits", Kind.OTHER, "ResizeBilinear FusedPadConv2D")
_never("it hands on several tensors as they are", Kind.OTHER, "IdentityN SaveV2 While StatelessWhile")

ALLOW = having(Precision.ALLOW)
FOLLOW = having(Precision.FOLLOW)
DENY = having(Precision.DENY)
NEVER = having(Precision.NEVER)
CONVOLUTIONS = having(Kind.CONVOLUTION)
REDUCTIONS = having(Kind.REDUCTION)

DEPTHWISE = frozenset(op for op in CONVOLUTIONS if op.startswith("Depthwise"))
BATCH_NORMS = NORMS | {"FusedBatchNorm"}
IGNORE_VALUES = SHAPE_ONLY | op_set("ZerosLike OnesLike")
# What makes a layer's result a hidden value.
ACTIVATIONS = SATURATING | BATCH_NORMS | RECURRENT | op_set("Relu Relu6 LeakyRelu Softplus")
# Ops for which the differences within a row of their first input count, and not its size.
CHOICES = CROSS_ENTROPIES | SOFTMAXES
CHOICES |= op_set("ArgMax ArgMin TopK TopKV2 ApproxTopK Multinomial StatelessMultinomial")
# Denied, but their result is as near to the true one as their input is.
AVERAGES = op_set("Mean AvgPool AvgPool3D")
# Gradients that compute from their activation's result, which is this input.
SLOPE_FROM_RESULT = {"SigmoidGrad": 0, "TanhGrad": 0, "EluGrad": 1, "SeluGrad": 1}
# Inputs of which an op uses only the shape, the sign or the position of the largest, by index.
STEERING_INPUTS = {
    **dict.fromkeys(IGNORE_VALUES - SHAPE_ONLY, (0,)),
    **dict.fromkeys(op_set("ReluGrad LeakyReluGrad"), (1,)),
    **dict.fromkeys(_MAX_POOL_GRADIENTS, (0, 1)),
}

# Consumers that magnify the rounding of a matrix op before them without bound.
PERIODIC = op_set("Sin Cos Tan FloorMod Mod TruncateMod")
STEEP = op_set("Acos Asin Acosh Atanh Erfinv Ndtri Atan2 Angle")
ROUNDING = op_set("""
    Floor Ceil Round Rint FloorDiv TruncateDiv Bucketize
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 QuantizeV2
""")
FACTORISATIONS = op_set("""
    Cholesky CholeskyGrad Qr Lu Svd Eig SelfAdjointEig SelfAdjointEigV2 MatrixInverse MatrixSquareRoot
    MatrixLogarithm MatrixExponential MatrixDeterminant LogMatrixDeterminant
    MatrixSolve MatrixSolveLs MatrixTriangularSolve BandedTriangularSolve TridiagonalSolve
    XlaSvd XlaSelfAdjointEig
""")

# A CPU computes these more slowly in 16 bits than with two casts around float32.
SLOW_ON_CPU = op_set("Erf Erfc Elu Selu Softplus Softsign SoftplusGrad SoftsignGrad")
# The elementwise ops of a forward pass that cost one pass over memory, and give the same bits each time.
CHEAP_ELEMENTWISE = (SATURATING | MULTIPLICATIONS) | op_set("""
    Add AddV2 Sub BiasAdd RealDiv DivNoNan Neg Abs Square SquaredDifference Maximum Minimum Select SelectV2
    Relu Relu6 LeakyRelu Softplus Exp Log Sqrt Rsqrt Pow Reciprocal _UnaryOpsComposition
""")
IN_PLACE = CHEAP_ELEMENTWISE | SMOOTH | op_set("AddN Softmax ReluGrad Relu6Grad SqrtGrad RsqrtGrad")

SWITCHES = op_set("Switch RefSwitch _SwitchN")
MERGES = op_set("Merge RefMerge")
ENTERS = op_set("Enter RefEnter")
EXITS = op_set("Exit RefExit")
BACK_EDGES = op_set("NextIteration RefNextIteration")
CONTROL_FLOW = SWITCHES | MERGES | ENTERS | EXITS | BACK_EDGES

# The ops that add an item to a TensorList, a stack or a TensorArray, each with the input that holds it.
ADDS_ITEM = {"TensorListPushBack": 1, "TensorListSetItem": 2, "TensorArrayWriteV3": 2, "StackPushV2": 1}

PLACEHOLDERS = op_set("Placeholder PlaceholderV2")
VARIABLES = op_set("VarHandleOp VariableV2 Variable")
VARIABLE_READS = op_set("ReadVariableOp ResourceGather ResourceGatherNd")
# Writes that replace a variable's value, and those that add to it.
ASSIGNMENTS = op_set("Assign AssignVariableOp")
ADJUSTMENTS = op_set("AssignSub AssignAdd AssignSubVariableOp AssignAddVariableOp")
DECREMENTS = op_set("""
    AssignSub AssignSubVariableOp ScatterSub ScatterNdSub ResourceScatterSub ResourceScatterNdSub
""")

# The attributes that carry an op's data type. Others, such as batch norm's U, stay as they are.
TYPE_ATTRIBUTES = op_set("T Tparams Ta Tb Tout TInput element_dtype")

# Each release adds to these families, so they go by name.
_FAMILIES = {
    "random": "Random|TruncatedNormal|Multinomial|^Rng|^Stateful(Uniform|Standard)|^StatelessS[ah]",
    "gradient": "Grad(?!ient)|Backprop(?!Input)",
    "writes": "Assign|Scatter",
    "optimizes": "Apply",
    "on_variable": "Variable|^Resource",
    "reads_dataset": "^Iterator|^QueueDequeue",
}
