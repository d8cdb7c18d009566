"""Splits the remapper's fused matrix ops into their parts, where it ran before us.

That happens only under a config entry written by hand, or in a graph that was saved optimised. Each part
gets a decision of its own, and Grappler's second round fuses again whatever this machine can run fused.
An op is split only if its parts account for all its attributes and operands.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable, Iterator

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.base.tf import Shape, internals
from castwise.graph_rewrite.graph import opinfo, shapes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.rewrite.patch import Patch
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

_REASON = "an op that TensorFlow had fused is split, so that each part can get its own type"
# These describe the fused op's list of operands and steps, and not what any of them computes.
_BOOKKEEPING = frozenset(("fused_ops", "num_args", "TArgs"))


@dataclasses.dataclass
class Split(Patch):
    # With oneDNN, the remapper also calls it a bias when an Add has an operand like [1, n].
    bias_is_vector: bool

    def write(self, build: Builder) -> None:
        build.rename(_Parts(build, build.graph.by_name[self.name], self.bias_is_vector).result, self.name)


def decide(body: Body, context: Context) -> Iterator[Split]:
    fused = [node for node in body.graph if node.op in opinfo.REMAPPED and len(node.inputs) > 2]
    if fused:
        shapes.annotate(body.graph, body.argument_shapes, context.program.library)
        scratch = Builder(body.graph)
    for node in fused:
        bias_is_vector = len(node.inputs[2].shape or ()) == 1
        try:
            operands = _Parts(scratch, node, bias_is_vector).broadcast
        except _Unaccounted:
            continue
        if all(_broadcasts_to(operand.shape, node.outputs[0].shape) for operand in operands):
            yield Split(node.name, _REASON, bias_is_vector)


def _broadcasts_to(operand: Shape, result: Shape) -> bool:
    """Whether stock ops would broadcast it to the product's shape, and not beyond."""
    if operand is None or result is None or len(operand) > len(result):
        return False
    return all(size in (1, full) and size != -1 for size, full in zip(operand[::-1], result[::-1]))


class _Unaccounted(Exception):
    """The parts might not compute what the fused op does."""


class _Parts:
    """Builds the stock ops. It raises unless they take all of the fused op's attributes and operands."""

    def __init__(self, build: Builder, fused: Node, bias_is_vector: bool) -> None:
        if fused.definition is None or fused.attr("T").type != DT_FLOAT:
            raise _Unaccounted
        self._build, self._fused, self.bias_is_vector = build, fused, bias_is_vector
        # The operands that stock ops will broadcast.
        self.broadcast: list[Tensor] = []
        self._unread, self._accounted = list(fused.inputs), set(_BOOKKEEPING)
        self.result = fused.name
        self.result = self.add(
            opinfo.REMAPPED[fused.op], self.operand(), self.operand(), after=fused.controls
        )
        for step in (step.decode() for step in fused.attr("fused_ops").list.s):
            if step not in _STEPS:
                raise _Unaccounted
            self.result = _STEPS[step](self, self.result)
        # An attribute that no part has taken, such as the padding of an absorbed Pad, must say nothing.
        defaults = {attr.name: attr.default_value for attr in fused.definition.attr}
        # The remapper writes an epsilon whether or not there is a norm to use it.
        unused = {key for key in fused.proto.attr if key[0] != "_"} - self._accounted - {"epsilon"}
        if self._unread or any(fused.proto.attr[key] != defaults.get(key) for key in unused):
            raise _Unaccounted

    def operand(self, is_broadcast: bool = False) -> Tensor:
        if not self._unread:
            raise _Unaccounted
        self.broadcast += self._unread[:is_broadcast]
        return self._unread.pop(0)

    def attr(self, name: str) -> Any:
        self._accounted.add(name)
        return self._fused.attr(name)

    def add(self, op: str, *operands: Any, **attrs: Any) -> str:
        """Adds an op with those of the fused op's attributes that it knows."""
        # The fused op bears its last part's name; the others most likely stood in the same scope.
        name = self._fused.name
        self._build.at(self._fused, name[: name.rfind("/") + 1], frame=self.result, final=False)
        definition = internals.op_def(op)
        known = {attr.name: self.attr(attr.name) for attr in (definition.attr if definition else ())}
        return self._build.op(op, *operands, **{**{key: a for key, a in known.items() if a}, **attrs})


def _bias_add(parts: _Parts, x: str) -> str:
    layout = parts.attr("data_format")
    channels_first = bool(layout) and layout.s.startswith(b"NC")
    if parts.bias_is_vector:
        return parts.add("BiasAdd", x, parts.operand(), data_format="NCHW" if channels_first else "NHWC")
    if channels_first:
        raise _Unaccounted
    return parts.add("AddV2", x, parts.operand(is_broadcast=True))


def _gelu(parts: _Parts, x: str, exact: bool) -> str:
    add = parts.add
    if exact:
        step = add("Erf", add("Mul", math.sqrt(0.5), x))
    else:
        cubic = add("AddV2", x, add("Mul", 0.044715, add("Mul", x, add("Square", x))))
        step = add("Tanh", add("Mul", math.sqrt(2 / math.pi), cubic))
    return add("Mul", add("Mul", 0.5, x), add("AddV2", 1.0, step))


def _unary(op: str) -> Callable[[_Parts, str], str]:
    return lambda parts, x: parts.add(op, x)


_STEPS: dict[str, Callable[[_Parts, str], str]] = {
    **{op: _unary(op) for op in ("Relu", "Relu6", "Elu", "Tanh", "Sigmoid")},
    "BiasAdd": _bias_add,
    "FusedBatchNorm": lambda parts, x: parts.add(
        "FusedBatchNormV3", x, *[parts.operand() for _ in range(4)], U=DT_FLOAT, is_training=False
    ),
    "LeakyRelu": lambda parts, x: parts.add("LeakyRelu", x, alpha=parts.attr("leakyrelu_alpha")),
    "Add": lambda parts, x: parts.add("AddV2", x, parts.operand(is_broadcast=True)),
    "Mul": lambda parts, x: parts.add("Mul", x, parts.operand(is_broadcast=True)),
    "GeluExact": lambda parts, x: _gelu(parts, x, exact=True),
    "GeluApproximate": lambda parts, x: _gelu(parts, x, exact=False),
    "_MklSwish": lambda parts, x: parts.add("Mul", x, parts.add("Sigmoid", x)),
    "_MklFusedMish": lambda parts, x: parts.add("Mul", x, parts.add("Tanh", parts.add("Softplus", x))),
}


STAGE = Stage("unfuse", Reach.UNANALYSED, each_body(decide))
