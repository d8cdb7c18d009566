"""Finds the gradients that carry no loss scale, and so may not fit float16.

The domain is the set of scaled tensors, which spreads forward from castwise's loss scale through the whole
program. In the gradient of `y = x @ w`, the product `x^T @ dy` has one operand from the forward pass and one
gradient, which is scaled only if the loss scale has flowed into it. Scaling is right for any product, so
whatever may be a gradient counts as one.
"""

from __future__ import annotations

from castwise.base.tf.internals import LOSS_SCALE
from castwise.graph_rewrite.analysis.backward import MOVES
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable


class Unscaled:
    def __init__(self, program: Program) -> None:
        self._flow, self._backward = flow, backward = program.flow, program.backward
        products = [*backward.forward, *backward.gradients]
        gradients = backward.possible_gradients()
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
        gradients.update(reachable(read, lambda t: flow.sources(t) if t.node.op in MOVES else ()))
        # The ops that compute or move them.
        self.ops = {tensor.node for tensor in gradients - scaled} if self.operands else set()

    def _scaled(self) -> set[Tensor]:
        """The tensors that have been multiplied by castwise's loss scale, and not divided by it since."""
        flow = self._flow
        scales = (tensor for node in flow.body if LOSS_SCALE in node.proto.attr for tensor in node.outputs)
        reached = set(reachable(scales, self._backward.linear_results))
        lost: list[Tensor] = []
        for node, body in flow.body.items() if reached else ():
            if node.op == "CastwiseUnscale" or (node.op in opinfo.DIVISIONS and node.inputs[-1] in reached):
                lost += node.outputs
            # A function may get scaled gradients from one caller, and plain ones from another.
            for callee in body.callees.get(node, {}).values() if node.op not in functions.LOOPS else ():
                pairs = zip(functions.arguments_of(node), callee.arguments())
                lost += [inner for outer, inner in pairs if inner in reached and outer not in reached]
        return reached.difference(reachable(lost, self._backward.linear_results))
