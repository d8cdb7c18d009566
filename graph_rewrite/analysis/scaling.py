"""Finds the gradients that carry no loss scale, and so may not fit float16.

It follows tensors forwards through the whole program. In the gradient of `y = x @ w`, the product `x^T @ dy`
has one operand from the forward pass and one gradient, which is scaled only if castwise's loss scale has
flowed into it. Scaling is right for any product, so whatever may be a gradient counts as one.
"""

from __future__ import annotations

from typing import Iterator

from castwise.base.tf.internals import LOSS_SCALE
from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

from .backward import is_named_as_gradient
from .flow import is_real
from .program import Program

# They are not linear, so what they make of a gradient is a forward value again.
_NONLINEAR = opinfo.ACTIVATIONS | opinfo.CHOICES | {"Sign"}
_MOVES = opinfo.EXACT | opinfo.CONTROL_FLOW | functions.CALLS | {"_Arg", "IdentityN"}


class Unscaled:
    def __init__(self, program: Program) -> None:
        self._flow, self._backward = flow, backward = program.flow, program.backward
        products = [*backward.forward, *backward.gradients]
        seeds = [tensor for node in flow.body for tensor in self._gradients_made_by(node)]
        gradients = set(
            reachable([*seeds, *self._before_updates(products, set(seeds))], self._linear_results)
        )
        derived = {node for node in products if node.outputs[0] in gradients}
        forward = {backward.source(t) for node in products if node not in derived for t in node.data()}
        scaled = self._scaled()
        # For each matrix op that reads such gradients, their positions among its inputs.
        self.operands: dict[Node, tuple[int, ...]] = {}
        for node in derived:
            own = [t for t in node.data() if t in gradients or backward.source(t) not in forward]
            if own and scaled.isdisjoint(own):
                self.operands[node] = tuple(i for i, tensor in enumerate(node.inputs) if tensor in own)
        read = (node.inputs[index] for node, indices in self.operands.items() for index in indices)
        gradients.update(reachable(read, lambda t: flow.sources(t) if t.node.op in _MOVES else ()))
        # The ops that compute or move them.
        self.ops = {tensor.node for tensor in gradients - scaled} if self.operands else set()

    def _gradients_made_by(self, node: Node) -> list[Tensor]:
        if node.op in opinfo.CROSS_ENTROPIES:
            return node.outputs[1:]
        if _is_gradient_op(node):
            return list(filter(is_real, node.outputs))
        # A gradient's scope also moves the forward pass's values.
        moves = node.op in _MOVES or node.op in opinfo.IGNORE_VALUES or not any(map(is_real, node.inputs))
        if moves or not (node in self._backward.ops or is_named_as_gradient(node)):
            return []
        return [tensor for tensor in node.outputs if is_real(tensor) and self._flow.origin(tensor) is tensor]

    def _before_updates(self, products: list[Node], seeds: set[Tensor]) -> set[Tensor]:
        """What may be a gradient without the name: one written by hand, or that of a tape in 1.15."""
        flow = self._flow
        ends = [tensor for node in flow.body for tensor in _steps_taken_by(node)]
        ends += [
            tensor
            for node in flow.body
            if _is_gradient_op(node) and not is_named_as_gradient(node)
            for tensor in filter(is_real, node.inputs)
        ]
        named = {tensor for tensor in seeds if is_named_as_gradient(tensor.node)}
        before = reachable(
            ends, lambda tensor: (t for t in flow.sources(tensor) if t.node.op not in _NONLINEAR), seen=named
        )
        made = set(reachable((tensor for node in products for tensor in node.outputs), flow.results))
        return {tensor for tensor in before if tensor in made and tensor.node.op not in _NONLINEAR}

    def _linear_results(self, tensor: Tensor) -> Iterator[Tensor]:
        return (result for result in self._flow.results(tensor) if result.node.op not in _NONLINEAR)

    def _scaled(self) -> set[Tensor]:
        """The tensors that have been multiplied by castwise's loss scale, and not divided by it since."""
        flow = self._flow
        scales = (tensor for node in flow.body if LOSS_SCALE in node.proto.attr for tensor in node.outputs)
        reached = set(reachable(scales, self._linear_results))
        lost: list[Tensor] = []
        for node, body in flow.body.items() if reached else ():
            if node.op == "CastwiseUnscale" or (node.op in opinfo.DIVISIONS and node.inputs[-1] in reached):
                lost += node.outputs
            # A function may get scaled gradients from one caller, and plain ones from another.
            for callee in body.callees.get(node, {}).values() if node.op not in functions.LOOPS else ():
                pairs = zip(functions.arguments_of(node), callee.arguments())
                lost += [inner for outer, inner in pairs if inner in reached and outer not in reached]
        return reached.difference(reachable(lost, self._linear_results))


def _is_gradient_op(node: Node) -> bool:
    # A convolution's gradient for its input also serves as a transposed convolution.
    op = node.op
    return ("Grad" in op and "Gradient" not in op) or ("Backprop" in op and "Input" not in op)


def _steps_taken_by(node: Node) -> list[Tensor]:
    """What it adds to a matrix of weights. Statistics and metrics have fewer axes."""
    is_sum = node.op in opinfo.ASSIGNMENTS and node.inputs[1].node.op in opinfo.SUMS
    if not (is_sum or node.op in opinfo.ADJUSTMENTS or "Apply" in node.op):
        return []
    return [t for t in node.inputs[1:] if is_real(t) and (t.shape is None or len(t.shape) > 1)]
