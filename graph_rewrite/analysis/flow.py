"""The data flow of a whole program: through ops, calls, branches, loops and the TensorLists that loops fill.

It gives the steps, forward and backward, along which other analyses walk. For `y = f(x)`, the `results` of
`x` hold the argument of `f`, and that argument's `origin` is `x`. A variable is no edge, since every weight
would then depend on all data. `writes` leads through one.
"""

from __future__ import annotations

import collections
from typing import Container, Iterable, Sequence

from tensorflow.core.framework import types_pb2

from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import skip

_DISCRETE = frozenset(
    value for name, value in types_pb2.DataType.items() if "INT" in name or "BOOL" in name or "STRING" in name
)
# Their result is their first input's value.
_CARRIERS = opinfo.CONTROL_FLOW | opinfo.op_set("""
    Identity StopGradient Conj ReadVariableOp TensorListPopBack StackPopV2 OptionalFromValue OptionalGetValue
""")


class Flow:
    """Follows real numbers only: integers and booleans carry no rounding error."""

    def __init__(self, bodies: Sequence[Body], captures: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        """`captures` pairs tensors of a forward function with the arguments of its backward function."""
        self.body = {node: body for body in bodies for node in body.analysed}
        # Edges that no graph shows, in both directions.
        self._from: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
        self._to: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
        self._origins: dict[Tensor, Tensor] = {}
        self._calls = {call for body in bodies for call in body.callees}
        for body in bodies:
            for call, callees in body.callees.items():
                for name, callee in callees.items():
                    self._link_call(call, callee, functions.returns_from(call, name))
        for push in self.nodes(("StackPushV2",)):
            self._link(push.inputs[1], skip(push.inputs[0], ("Enter", "Switch", "Identity")))
        for tensor, argument in captures:
            self._link(tensor, argument)
        # For the origin of each variable, the values that are written to it.
        self.writes: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
        for node in filter(is_write, self.body):
            self.writes[self.origin(node.inputs[0])] += filter(is_real, node.inputs[1:])

    def nodes(self, ops: Container[str]) -> list[Node]:
        return [node for node in self.body if node.op in ops]

    def sources(self, tensor: Tensor) -> list[Tensor]:
        node = tensor.node
        if node in self._calls or node.op in opinfo.IGNORE_VALUES:
            inputs = []
        else:
            inputs = [node.inputs[tensor.port]] if node.op == "IdentityN" else node.inputs
        return [
            source for source in (*inputs, *self._from.get(tensor, ())) if source.slot.dtype not in _DISCRETE
        ]

    def results(self, tensor: Tensor) -> list[Tensor]:
        """The inverse of `sources`."""
        found = list(self._to.get(tensor, ()))
        for user, index in tensor.uses:
            if user not in self._calls and user.op not in opinfo.IGNORE_VALUES:
                found += [user.outputs[index]] if user.op == "IdentityN" else user.outputs
        return [result for result in found if result.slot.dtype not in _DISCRETE]

    def origin(self, tensor: Tensor) -> Tensor:
        """Where its value was computed. For a loop's variable, that is the value that it starts with."""
        path: dict[Tensor, None] = {}
        while tensor not in self._origins and tensor not in path:
            path[tensor] = None
            tensor = self._carried(tensor) or tensor
        found = self._origins.get(tensor, tensor)
        self._origins.update(dict.fromkeys(path, found))
        return found

    def _carried(self, tensor: Tensor) -> Tensor | None:
        node, passed = tensor.node, self._from.get(tensor)
        if node.op in opinfo.ADDS_ITEM:
            return node.inputs[opinfo.ADDS_ITEM[node.op]]
        # A TensorList, or a branch's Optional, stands for what a later step or the other branch puts in it.
        if tensor.slot.dtype == types_pb2.DT_VARIANT and (passed or node.op in opinfo.MERGES):
            choices = passed or node.inputs
            return next((t for t in reversed(choices) if not _adds_nothing(t)), choices[0])
        if passed:
            return passed[0]
        if node.op == "IdentityN":
            return node.inputs[tensor.port]
        return node.inputs[0] if node.op in _CARRIERS else None

    def _link_call(self, call: Node, callee: Body, returns: bool) -> None:
        arguments = callee.arguments()
        for given, argument in zip(functions.arguments_of(call), arguments):
            self._link(given, argument)
        for index, (result, output) in enumerate(zip(callee.results(), call.outputs if returns else ())):
            self._link(result, output)
            if call.op in functions.LOOPS:
                self._link(result, arguments[index])

    def _link(self, source: Tensor, target: Tensor) -> None:
        self._from[target].append(source)
        self._to[source].append(target)


def is_real(tensor: Tensor) -> bool:
    return tensor.slot.dtype not in _DISCRETE


def is_write(node: Node) -> bool:
    """Whether it puts its other inputs into the variable that is its first."""
    if not (node.inputs and opinfo.info(node.op).writes):
        return False
    return node.slots[0].is_ref or node.slots[0].dtype == types_pb2.DT_RESOURCE


def _adds_nothing(tensor: Tensor) -> bool:
    return skip(tensor, ("Identity", "NextIteration")).node.op in ("OptionalNone", "TensorListPopBack")
