"""The op lists. An op that is on none of them stays as it is written."""

from __future__ import annotations

import re


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


# cuDNN's recurrent layers. Each hands its gradient an opaque buffer under its float type.
RECURRENT = op_set("CudnnRNN CudnnRNNV2 CudnnRNNV3")
RECURRENT_GRADIENTS = op_set("CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")

# Allow: matrix ops, which are where 16 bits pay. Where the remapper has run first, its fused forms
# are split into these and their followers before planning (see stages/unfuse).
ALLOW = (
    RECURRENT
    | RECURRENT_GRADIENTS
    | op_set("""
    MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum
    Conv Conv2D Conv2DBackpropInput Conv2DBackpropFilter Conv2DBackpropInputV2 Conv2DBackpropFilterV2
    Conv3D Conv3DBackpropInput Conv3DBackpropInputV2 Conv3DBackpropFilter Conv3DBackpropFilterV2
    DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter
""")
)

# The remapper's forms, each with the matrix op in it.
REMAPPED = {
    "_FusedMatMul": "MatMul",
    "_FusedConv2D": "Conv2D",
    "_FusedConv3D": "Conv3D",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "_MklFusedBatchMatMulV2": "BatchMatMulV2",
}

# Their result is their first input's buffer under another name or shape.
VIEWS = op_set("Identity StopGradient PreventGradient EnsureShape Reshape Squeeze ExpandDims")

# Follow the input, exactly: each result is one of the inputs' elements, or zero.
# Those that keep every element of one input can as well run after a cast as before it.
REARRANGE = VIEWS | op_set("""
    Snapshot DeepCopy Transpose ConjugateTranspose Reverse ReverseV2 ReverseSequence Roll
    Split SplitV Unpack Tile BroadcastTo Pad MirrorPad
    DepthToSpace SpaceToDepth SpaceToBatch SpaceToBatchND
    Relu Relu6 Neg Abs Fill OneHot
""")
PICK = op_set("""
    Slice StridedSlice StridedSliceGrad Gather GatherV2 GatherNd BatchToSpace BatchToSpaceND
    Concat ConcatV2 Pack PadV2 Select SelectV2 Maximum Minimum ClipByValue Max Min
    MatrixBandPart ResizeNearestNeighbor DynamicPartition DynamicStitch ZerosLike OnesLike
    MaxPool MaxPoolV2 MaxPool3D MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad ReluGrad Relu6Grad
    MaxPoolGradGrad MaxPoolGradGradV2 MaxPool3DGradGrad
""")
EXACT = REARRANGE | PICK

# Follow the input, with one more rounding.
SUMS = op_set("Add AddV2 AddN Sub BiasAdd BiasAddV1")
PRODUCTS = op_set("Mul MulNoNan")
SATURATING = op_set("Tanh Sigmoid Softsign Erf Erfc Elu Selu")
SMOOTH = op_set("""
    LeakyRelu Softplus
    LeakyReluGrad TanhGrad SigmoidGrad SoftplusGrad SoftsignGrad EluGrad SeluGrad
""")
# Gradients that compute from their activation's result, which is this input.
SLOPE_FROM_RESULT = {"SigmoidGrad": 0, "TanhGrad": 0, "EluGrad": 1, "SeluGrad": 1}
# These read and write 16 bits, but keep their statistics and arithmetic in float32.
NORMS = op_set("FusedBatchNormV2 FusedBatchNormV3 _FusedBatchNormEx")
NORM_GRADIENTS = op_set("FusedBatchNormGradV2 FusedBatchNormGradV3 _FusedBatchNormGradEx")
ARITHMETIC = SUMS | PRODUCTS | SATURATING | SMOOTH | NORMS | NORM_GRADIENTS

# What makes a layer's result a hidden value.
ACTIVATIONS = SATURATING | NORMS | RECURRENT | op_set("Relu Relu6 LeakyRelu Softplus FusedBatchNorm")
CROSS_ENTROPIES = op_set("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
# Ops for which the differences within a row of their first input count, and not its size.
CHOICES = CROSS_ENTROPIES | op_set("""
    Softmax LogSoftmax ArgMax ArgMin TopK TopKV2 ApproxTopK Multinomial StatelessMultinomial
""")

# Follow the input, and never look at its values.
SHAPE_ONLY = op_set("Shape ShapeN Size Rank")

IGNORE_VALUES = SHAPE_ONLY | op_set("ZerosLike OnesLike")

FOLLOW = EXACT | ARITHMETIC | SHAPE_ONLY

# Deny: kept in float32, for the reason that each list is filed under.
DENY_BECAUSE = {
    "a long sum loses its small terms in 16 bits": op_set("""
        Sum Mean Prod Cumsum Cumprod CumulativeLogsumexp EuclideanNorm L2Loss BiasAddGrad
        AvgPool AvgPool3D AvgPoolGrad AvgPool3DGrad SegmentSum SegmentMean UnsortedSegmentSum
        SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN MirrorPadGrad ResizeNearestNeighborGrad
        ScatterNd
    """),
    "its result can leave the range of 16 bits": op_set("""
        Exp Expm1 Pow Square SquaredDifference Sinh Cosh Tan
        Div RealDiv DivNoNan Xdivy Reciprocal Inv Rsqrt ReciprocalGrad InvGrad SqrtGrad RsqrtGrad
    """),
    "it magnifies the rounding of its input": op_set("""
        Log Log1p Xlogy Xlog1py Sqrt Sin Cos Asin Acos Atanh Lgamma Digamma
        Floor Ceil Round Rint FloorDiv FloorMod
    """),
    "probabilities, losses and statistics need float32": op_set("""
        Softmax LogSoftmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
        LRN LRNGrad FusedBatchNorm FusedBatchNormGrad
    """),
    "the remapper made it for a float32 kernel, before castwise saw the graph": op_set("""
        _FusedMatMul _FusedConv2D _FusedConv3D _FusedDepthwiseConv2dNative _MklFusedBatchMatMulV2
        _MklLayerNorm _MklSwish _MklFusedMish _MklFusedInstanceNorm _UnaryOpsComposition
    """),
}
DENY = {op: reason for reason, ops in DENY_BECAUSE.items() for op in ops}

# Never: kept in float32 even by force_fp16.
NEVER_BECAUSE = {
    "it compares or tests values, and rounding would change its answer": op_set("""
        Equal NotEqual Greater GreaterEqual Less LessEqual Sign Where ArgMax ArgMin TopK TopKV2
        IsFinite IsInf IsNan CheckNumerics
    """),
    "its kernel would add up a recurrent state in 16 bits": op_set("""
        BlockLSTM BlockLSTMV2 BlockLSTMGrad BlockLSTMGradV2 LSTMBlockCell LSTMBlockCellGrad
        GRUBlockCell GRUBlockCellGrad
    """),
    "its kernel gains nothing from 16 bits": op_set("ResizeBilinear FusedPadConv2D"),
    "it hands on several tensors as they are": op_set("IdentityN SaveV2 While StatelessWhile"),
}
NEVER = {op: reason for reason, ops in NEVER_BECAUSE.items() for op in ops}

# Readers that magnify the rounding of a matrix op before them without bound. See analysis/needs.py.
PERIODIC = op_set("Sin Cos Tan FloorMod Mod TruncateMod")
STEEP = op_set("Acos Asin Acosh Atanh Erfinv Ndtri Atan2 Angle")
ROUNDING = op_set("""
    Floor Ceil Round Rint FloorDiv TruncateDiv Bucketize
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 QuantizeV2
""")
DIVISIONS = op_set("RealDiv Div DivNoNan Xdivy Reciprocal Inv")
FACTORISATIONS = op_set("""
    Cholesky CholeskyGrad Qr Lu Svd Eig SelfAdjointEig SelfAdjointEigV2 MatrixInverse MatrixSquareRoot
    MatrixLogarithm MatrixExponential MatrixDeterminant LogMatrixDeterminant
    MatrixSolve MatrixSolveLs MatrixTriangularSolve BandedTriangularSolve TridiagonalSolve
    XlaSvd XlaSelfAdjointEig
""")

# Denied, but their result is as near to the true one as their input is.
AVERAGES = op_set("Mean AvgPool AvgPool3D")
# On a GPU these follow their input, if their window is small.
POOLS = op_set("AvgPool AvgPool3D AvgPoolGrad AvgPool3DGrad")

# Followers that a CPU computes more slowly in 16 bits than with two casts around float32.
SLOW_ON_CPU = op_set("Erf Erfc Elu Selu Softplus Softsign SoftplusGrad SoftsignGrad")

# Inputs of which an op uses only the shape, the sign or the position of the largest, by index.
STEERING_INPUTS = {
    **dict.fromkeys(IGNORE_VALUES - SHAPE_ONLY, (0,)),
    **dict.fromkeys(op_set("ReluGrad LeakyReluGrad"), (1,)),
    **{op: (0, 1) for op in PICK if op.startswith("MaxPool") and "Grad" in op},
}

# Matches the ops that draw random numbers, or that keep a generator's state.
RANDOM = re.compile(r".*(Random|TruncatedNormal|Multinomial)|Rng|Stateful(Uniform|Standard)|StatelessS[ah]")

# The attributes that carry an op's data type. Others, such as batch norm's U, stay as they are.
TYPE_ATTRIBUTES = op_set("T Tparams Ta Tb Tout TInput element_dtype")

SWITCHES = op_set("Switch RefSwitch _SwitchN")
MERGES = op_set("Merge RefMerge")
CONTROL_FLOW = SWITCHES | MERGES | op_set("Enter RefEnter Exit RefExit NextIteration RefNextIteration")

# Writes that replace a variable's value, and those that add to it.
ASSIGNMENTS = op_set("Assign AssignVariableOp")
ADJUSTMENTS = op_set("AssignSub AssignAdd AssignSubVariableOp AssignAddVariableOp")
