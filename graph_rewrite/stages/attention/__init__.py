"""Replaces attention, and its gradient, by ops that never store the scores.

It matches the float32 graph by its data flow, and rewrites the lowered one, so the precision stage has chosen
the types. On a CPU the ops are castwise's own. On a GPU they are XLA's calls of cuDNN.
"""

from __future__ import annotations

from typing import Iterator

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from castwise.base.tf import internals
from castwise.graph_rewrite.analysis.control_dependencies import has_state
from castwise.graph_rewrite.graph import functions, opinfo, precision
from castwise.graph_rewrite.graph.body import Body, computing
from castwise.graph_rewrite.graph.marks import PINNED, REWRITTEN
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.graph.walk import reachable
from castwise.graph_rewrite.stages import Context, Reach, Remark, Stage, each_body

from . import cudnn_form, spec
from .chains import ChainOp
from .matching import AttentionMatch, LeftAlone, is_matmul, looks_like_attention
from .patches import Attention
from .spec import Cudnn, Step

_ON_CPU = "attention runs as one op, which never stores its scores"
_ON_GPU = "attention runs as cuDNN's fused call, which never stores its scores"
# Beyond this the matmuls are most of the work, and oneDNN's kernels are the better ones.
_WIDEST = 128
# With fewer queries, rearranging the keys and values costs more than the scores do.
_FEWEST_QUERIES = 16
_ALWAYS_LIVE = functions.CALLS | opinfo.CONTROL_FLOW | {"_Retval"}


def decide(body: Body, context: Context) -> Iterator[Attention | Remark]:
    softmaxes = [node for node in body.analysed if node.op == "Softmax" and node.data()]
    live = _live(body) if softmaxes else set()
    scaled = {entry.name for entry in context.edits(body) if entry.kind == "scale"}
    taken: set[Node] = set()
    for softmax in (node for node in softmaxes if node in live):
        try:
            match = AttentionMatch(softmax, body.analysed, live)
            if not taken.isdisjoint(match.nodes()):
                raise LeftAlone("its scores are the result of another attention")
            patch = _patch(match, body, context, scaled)
        except LeftAlone as reason:
            if looks_like_attention(softmax):
                yield Remark(body.path + softmax.name, f"attention is not fused, because {reason}")
        else:
            taken.update(match.nodes())
            yield patch


def _live(body: Body) -> set[Node]:
    """The nodes whose values are needed. A trace also holds unused gradients, such as those of masks."""
    graph = body.analysed
    nodes = [graph.by_name[name] for name in body.must_run() if name in graph.by_name]
    nodes += [node for node in graph if _has_effect(node)]
    return set(reachable(nodes, lambda node: [tensor.node for tensor in node.inputs]))


def _has_effect(node: Node) -> bool:
    takes_variable = (slot.is_ref or slot.dtype == DT_RESOURCE for slot in node.slots)
    return node.op in _ALWAYS_LIVE or has_state(node) or any(takes_variable)


def _patch(match: AttentionMatch, body: Body, context: Context, scaled: set[str]) -> Attention:
    def name(node: Node) -> str:
        return computing(body.graph, node.name).name

    nodes = list(match.nodes())
    if any(_is_decided(node, body, context) for node in nodes):
        raise LeftAlone("a scope, a rule or another setting has decided the type of one of its ops")
    if len({node.proto.device for node in nodes}) > 1:
        raise LeftAlone("its ops are on several devices")
    steps = [(phase, op) for phase, ops in sorted(match.phases.items()) for op in ops]
    if any(op.operand and op.operand.shape is None for _, op in steps):
        raise LeftAlone("the rank of its mask is unknown")
    # The types that the precision stage has given the matmuls' operands.
    matmuls = [node for node in nodes if is_matmul(node) and node.name not in scaled]
    types = {computing(body.graph, node.name).slots[0].dtype for node in matmuls}
    dtype = precision.NAME[types.pop()] if len(types) == 1 else FLOAT32
    form = None
    if context.device(body, match.softmax).kind == "CPU":
        _check_cpu(match, body, context)
    else:
        form = _cudnn_form(match, dtype, body, context)
    if any(node.name in scaled for node in nodes):
        raise LeftAlone("its float16 gradients need the one scale of a LossScaleOptimizer")
    return Attention(
        match.softmax.name,
        _ON_GPU if form else _ON_CPU,
        dtype,
        match.batch,
        tuple((role, name(node), place, axes) for role, (node, place, axes) in match.operands.items()),
        tuple((role, name(node), axes) for role, (node, axes) in match.results.items()),
        tuple(tensor.node.name for tensor in match.inner if is_matmul(tensor.node)),
        tuple(_step(phase, op, match.inner[op.result]) for phase, op in steps),
        tuple((name(node), index, match.inner[node.inputs[index]]) for node, index in match.measures),
        form,
    )


def _step(phase: int, op: ChainOp, axes: str) -> Step:
    name, shape = (op.operand.name, op.operand.shape or ()) if op.operand else ("", ())
    return Step(phase, op.kind, name, axes, tuple(max(size, -1) for size in shape), repr(op.constant))


def _is_decided(node: Node, body: Body, context: Context) -> bool:
    """Whether a setting forbids fusing it. Between the matmuls, the fused op computes in float32 anyway."""
    rule = context.rules.for_node(body.path + node.name) or context.rules.for_op(node.op)
    if body.keeps(node):
        return True
    if not is_matmul(node):
        return bool(rule and rule.compute in precision.ENUM and rule.compute != FLOAT32)
    is_marked = PINNED in node.proto.attr or REWRITTEN in node.proto.attr
    has_rule = bool(rule and (rule.compute == FLOAT32 or rule.results))
    return is_marked or has_rule or not context.scopes.cover(body, node)


def _check_cpu(match: AttentionMatch, body: Body, context: Context) -> None:
    if not context.runs_here(body):
        raise LeftAlone("this graph may be exported or compiled, so on a CPU it holds only stock ops")
    size_of: dict[str, int] = {}
    for operand in match.operands.values():
        size_of.update(zip(operand.axes, operand.tensor.shape_hint or ()))
    if max(size_of.get(name, 0) for name in (spec.WIDTH, spec.VALUE_WIDTH)) > _WIDEST:
        raise LeftAlone(f"its heads are wider than {_WIDEST} numbers")
    if context.options.mode.automatic and size_of.get(spec.QUERY, _FEWEST_QUERIES) < _FEWEST_QUERIES:
        raise LeftAlone("it has too few queries to gain")
    # A described CPU says nothing of where the op will be placed.
    if "GPU" in body.placement(match.softmax).upper() or not context.may_hold(body, "CastwiseAttention"):
        raise LeftAlone("castwise's kernel for it is not available")


def _cudnn_form(match: AttentionMatch, dtype: str, body: Body, context: Context) -> Cudnn:
    if not context.device(body, match.softmax).has_fused_attention or not internals.op_def("XlaCustomCallV2"):
        raise LeftAlone("cuDNN's call needs a GPU of compute capability 8.0 or more, and a recent TensorFlow")
    if not body.compiled:
        raise LeftAlone("on a GPU that needs jit_compile=True")
    if context.cudnn_works is None:
        raise LeftAlone("this graph may be exported, or was traced before castwise was turned on")
    if dtype == FLOAT32:
        raise LeftAlone("cuDNN needs all of its products in one 16-bit type")
    form = cudnn_form.form(match, context.program.ranges[body], body.analysed.fed)
    if not context.cudnn_works(dtype, form.mask):
        raise LeftAlone("cuDNN's call has failed its check on this GPU")
    return form


STAGE = Stage("attention", Reach.LOWERED, each_body(decide))
