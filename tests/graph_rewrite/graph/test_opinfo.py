from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.graph_rewrite.analysis.numerics import ranges
from castwise.graph_rewrite.graph.opinfo import Kind, OpInfo, Precision, having, info, op_set
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.stages.fusion import steps
from support import v1

# Their results are taken to be of ordinary size, or are booleans.
NO_RANGE_RULE = op_set("""
    Tan Asin Acos Atanh Lgamma Digamma Xlogy Xlog1py FloorMod
    Equal NotEqual Greater GreaterEqual Less LessEqual IsFinite IsInf IsNan
""")
# The fused kernel has no steps that give their bits, so a chain ends at them.
NOT_FUSED = op_set("""
    BiasAddV1 MulNoNan DivNoNan Xdivy Inv Pow Select ClipByValue NotEqual Sign
    Elu Selu Softplus Softsign EluGrad SeluGrad SoftplusGrad SoftsignGrad
    ReciprocalGrad InvGrad SqrtGrad RsqrtGrad IsFinite IsInf IsNan CheckNumerics
    Expm1 Log1p Xlogy Xlog1py Sin Cos Tan Sinh Cosh Asin Acos Atanh Lgamma Digamma
    Floor Ceil Round Rint FloorDiv FloorMod
""")


def test_an_elementwise_op_has_a_range_rule_or_says_so():
    assert having(Kind.ELEMENTWISE) - ranges.OPS_WITH_RULES == NO_RANGE_RULE


def test_an_elementwise_op_can_be_fused_or_says_so():
    types = {"T": v1.AttrValue(type=DT_FLOAT)}
    nodes = [Node(v1.NodeDef(op=op, attr=types), {}) for op in having(Kind.ELEMENTWISE)]
    assert {node.op for node in nodes if not steps.can_lower(node)} == NOT_FUSED


def test_an_op_has_its_row_and_the_facts_that_cut_across_rows():
    assert info("Reshape") == OpInfo(Kind.VIEW, Precision.FOLLOW, aliases_input=True)
    assert info("TanhGrad") == OpInfo(Kind.ELEMENTWISE, Precision.FOLLOW, in_place=True, gradient=True)
    assert info("Exp").precision is Precision.DENY and "range" in info("Exp").reason
    assert info("StatelessRandomUniformV2") == OpInfo(random=True)
    assert not info("StopGradient").gradient and not info("Conv2DBackpropInput").gradient
    assert info("SomeoneElsesOp") == OpInfo()
