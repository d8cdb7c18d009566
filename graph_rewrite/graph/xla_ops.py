"""The ops that mean the same under XLA as in TensorFlow's own kernels. Any other stays out of the clusters.

Among those that differ are sorting and `ArgMax`, which rank NaN otherwise, `SeluGrad` at zero, and the random
ops. tests/graph_rewrite/stages/clusters runs the ops here both ways.
"""

from __future__ import annotations

from .opinfo import op_set

ELEMENTWISE = op_set("""
    Abs Neg Square Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Sin Cos Erf Erfc Floor Ceil Rint Round Sign
    Tanh Sigmoid Softplus Softsign Relu Relu6 LeakyRelu Elu Selu IsFinite IsInf IsNan
    Add AddV2 Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv FloorMod Pow SquaredDifference Maximum Minimum
    TanhGrad SigmoidGrad SoftplusGrad SoftsignGrad ReluGrad Relu6Grad LeakyReluGrad EluGrad
    SqrtGrad RsqrtGrad ReciprocalGrad
    Equal NotEqual Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr LogicalNot
    BitwiseAnd BitwiseOr BitwiseXor Invert
""")
REDUCTIONS = op_set("Sum Mean Prod Max Min All Any")
# XLA moves an index that is out of range to the edge, where a kernel gives zeros or an error.
GATHERS = op_set("Gather GatherV2")
SLICES = op_set("Slice StridedSlice StridedSliceGrad DynamicStitch")
# On integers, a kernel refuses a divisor of zero and a negative exponent, and XLA refuses to round.
PARTIAL = op_set("Div FloorDiv FloorMod Pow Round")
# Their kernels give zero where the incoming gradient is zero, as for a masked distance of zero. XLA gives NaN
# there unless it gets a guard. Every norm has one of them, so keeping them out would cut a step to pieces.
INFINITE_SLOPES = op_set("SqrtGrad RsqrtGrad ReciprocalGrad")
OTHERS = op_set("""
    Const NoOp Identity IdentityN Snapshot StopGradient PreventGradient Cast AddN Select SelectV2 ClipByValue
    Shape ShapeN Size Rank Reshape Squeeze ExpandDims Transpose InvertPermutation Range Fill
    ZerosLike OnesLike BroadcastTo BroadcastArgs BroadcastGradientArgs Tile Pack Unpack Split SplitV
    ConcatV2 ConcatOffset Pad PadV2 MirrorPad ReverseV2 OneHot MatrixBandPart Cumsum Cumprod
    Bitcast UnsortedSegmentSum L2Loss
    DepthToSpace SpaceToDepth SpaceToBatchND BatchToSpaceND DataFormatDimMap DataFormatVecPermute
    MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum BiasAdd BiasAddGrad
    Conv2D Conv2DBackpropInput Conv2DBackpropFilter Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2
    DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter
    AvgPool AvgPoolGrad AvgPool3D AvgPool3DGrad MaxPool MaxPoolGrad MaxPool3D MaxPool3DGrad
    FusedBatchNormV3 FusedBatchNormGradV3
    Softmax LogSoftmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
    ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp
    ResourceApplyGradientDescent ResourceApplyMomentum ResourceApplyKerasMomentum ResourceApplyAdam
    ResourceApplyRMSProp
""")
# Grappler makes them of the ops above.
REMAPPED = op_set("_FusedBatchNormEx _UnaryOpsComposition")
SAME = ELEMENTWISE | REDUCTIONS | GATHERS | SLICES | OTHERS | REMAPPED

# The shape of their result depends on their inputs' values. XLA pads such a result to a bound, and many of
# its ops then mistake the padding for elements.
SHAPED_BY_VALUES = op_set("""
    Where Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 ListDiff DynamicPartition Bincount DenseBincount
    NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5
    SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd RaggedRange
""")
# An operand states the shape of their result, whatever the shape of their data.
SHAPED_BY_OPERAND = op_set("UnsortedSegmentSum ScatterNd StridedSliceGrad SparseToDense")
