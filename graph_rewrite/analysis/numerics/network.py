"""Finds the matrix ops that are inside a neural network, which are the only ones that `auto` lowers.

The domain is sets of the forward pass's tensors, which spread forward from the data and backward from the
deep layers, through the whole program. A *layer* multiplies by weights. A network has an activation between
two layers, and holds the layers on both sides of it and the attention between them.
In `softmax(relu(x @ a) @ b) @ x`, the first product is a hidden layer, the second is the network's last
product, and the third is outside.
"""

from __future__ import annotations

import collections
from typing import Iterable

from castwise.graph_rewrite.analysis.backward import Backward
from castwise.graph_rewrite.analysis.flow import Flow, is_real
from castwise.graph_rewrite.graph import functions, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

from .roles import Roles

_NONLINEAR = opinfo.ACTIVATIONS | {"Maximum", "Minimum", "ClipByValue", "Abs", "Sin", "Cos"}
# A softmax that is written out has an Exp.
_SOFTMAXES = ("Softmax", "Exp")
# What may lie between logits and their loss, and between the loss and its gradient.
_BEFORE_LOSS = opinfo.EXACT | opinfo.SUMS | opinfo.MULTIPLICATIONS | opinfo.SOFTMAXES | opinfo.SHAPE_ONLY
_BEFORE_LOSS |= opinfo.CONTROL_FLOW | functions.CALLS | {"Cast", "RealDiv", "Log", "InTopK", "InTopKV2"}
_BEFORE_LOSS |= {"IdentityN", "_Arg", "_Retval", "OptionalFromValue", "OptionalGetValue"}
# Keras 3's argmax first looks for negative zeros.
_BEFORE_LOSS |= {"Equal", "Bitcast"}


class Network:
    def __init__(self, flow: Flow, backward: Backward, roles: Roles, outputs: Iterable[Tensor]) -> None:
        """`outputs` are the tensors that leave the program."""
        self._flow, self._backward, self._outputs = flow, backward, set(outputs)
        forward = backward.forward
        # A scalar is a setting, such as a rate of dropout.
        inputs = {tensor for tensor in roles.inputs if tensor.shape != ()}
        self._data = set(reachable(inputs, self._after))
        made = reachable(
            _results(forward), lambda t: () if t.node.op in opinfo.REDUCTIONS else self._after(t)
        )
        activations = [tensor for tensor in made if tensor.node.op in _NONLINEAR]
        self._hidden = set(reachable(activations, self._after))
        layers = self._layers(roles, inputs, activations)
        # All that a layer has had a part in.
        self._learned = set(reachable(_results(layers), self._after))
        scores, probabilities, weighted = self._attention([node for node in forward if node not in layers])
        self._hidden.update(reachable(_results(weighted), self._after, seen=set(self._hidden)))
        deep = {
            node for node in layers if node.op in opinfo.RECURRENT or not self._hidden.isdisjoint(node.data())
        }
        self._into_deep = [tensor for node in deep for tensor in node.data() if tensor in self._hidden]
        inner = set(reachable(self._into_deep, self._before))
        weighted = [node for node in weighted if node.outputs[0] in inner]
        weights = (tensor for node in weighted for tensor in node.data() if tensor in probabilities)
        attending = set(reachable(weights, self._back_to_matrix_ops))
        attention = [*weighted, *(node for node in scores if node.outputs[0] in attending)]
        operands = (tensor for node in attention for tensor in node.data() if tensor not in probabilities)
        # Queries, keys and values are hidden values, even where a cache of them is returned.
        projections = set(reachable(operands, self._back_to_matrix_ops))

        inside = deep.union(attention, (node for node in layers if node.outputs[0] in inner))
        ends = {node for node in inside if node.outputs[0] not in inner}
        ends |= self._exposed(inside, attending, projections)
        logits = {node for node in layers if (node in ends or node not in inside) and self._is_logits(node)}
        # The products whose results must not be rounded: heads, scores and routers. cuDNN's recurrent ops
        # end in an activation.
        self.last = {node for node in ends & inside - logits if node.op not in opinfo.RECURRENT}
        # The products that are no part of a network, and their gradients.
        self.outside = set(forward) - inside - logits
        self.outside.update([gradient for gradient, _ in backward.gradients_of(self.outside)])

    def _after(self, tensor: Tensor) -> list[Tensor]:
        return [result for result in self._flow.results(tensor) if result.node not in self._backward.ops]

    def _before(self, tensor: Tensor) -> list[Tensor]:
        return [] if tensor.node in self._backward.ops else self._flow.sources(tensor)

    def _back_to_matrix_ops(self, tensor: Tensor) -> list[Tensor]:
        return [] if tensor.node.op in opinfo.ALLOW else self._before(tensor)

    def _layers(self, roles: Roles, inputs: set[Tensor], activations: list[Tensor]) -> set[Node]:
        """A step of an optimizer leaves weights what they are, so data does not count through a gradient."""
        forward, origin = self._backward.forward, self._flow.origin
        stored, data = roles.parameters, self._data
        if not any(roles.is_stored(tensor) for node in forward for tensor in node.data()):
            # A model that is written as a pure function gets its weights as inputs, one for each layer.
            uses = collections.Counter(origin(tensor) for node in forward for tensor in node.data())
            stored = {tensor for tensor in inputs if uses[tensor] == 1}
            data = set(reachable(inputs - stored, self._after))
        weights = set(reachable(stored, self._after)) - self._hidden - data
        # The first layer's input may be noise or a variable. Otherwise, weights give only other weights.
        activated = set(reachable(activations, self._back_to_matrix_ops))
        return {
            node
            for node in forward
            if not weights.isdisjoint(node.data())
            and (node.outputs[0] not in weights or node.outputs[0] in activated)
        }

    def _attention(self, products: list[Node]) -> tuple[list[Node], set[Tensor], list[Node]]:
        """The products that may give scores, what a softmax makes of those, and the products of that."""

        def onward(tensor: Tensor) -> list[Tensor]:
            return [result for result in self._after(tensor) if result.node.op not in opinfo.ALLOW]

        scores = [node for node in products if not self._learned.isdisjoint(node.data())]
        softmaxes = [tensor for tensor in reachable(_results(scores), onward) if tensor.node.op in _SOFTMAXES]
        probabilities = set(reachable(softmaxes, onward))
        return scores, probabilities, [node for node in products if not probabilities.isdisjoint(node.data())]

    def _exposed(self, inside: set[Node], attending: set[Tensor], hidden: set[Tensor]) -> set[Node]:
        """The products whose results are returned, chosen from or compared with data, whatever else follows.

        The search ends where a result has become a hidden value: a term of a residual stream, an activation
        or a statistic that goes on to another layer. A router's gates go on too, but only past its choice.
        """
        forward_choices = set(self._flow.nodes(opinfo.CHOICES)) - self._backward.ops
        choices = {node for node in forward_choices if node.outputs[0] not in attending}
        passed_on = reachable(self._into_deep, lambda t: () if t.node in choices else self._before(t))
        inner = {tensor.node for tensor in passed_on}

        def step(tensor: Tensor) -> Iterable[Tensor]:
            node, sources = tensor.node, self._before(tensor)
            if node in inside or (node in inner and self._hides(node)):
                return ()
            return [t for t in sources if node.op not in opinfo.REDUCTIONS or t.node not in inner]

        read = [*self._outputs, *(node.inputs[0] for node in choices)]
        read += [tensor for node in self._flow.body if self._is_error(node) for tensor in node.inputs]
        return {tensor.node for tensor in reachable(filter(is_real, read), step, seen=set(hidden))}

    def _hides(self, node: Node) -> bool:
        if node.op in opinfo.SUMS or node.op in opinfo.MULTIPLICATIONS:
            return len(self._learned.intersection(node.inputs)) > 1
        # These also end heads: a probability, a bounded action, a standard deviation.
        return node.op in opinfo.ACTIVATIONS and node.op not in ("Sigmoid", "Tanh", "Softplus")

    def _is_error(self, node: Node) -> bool:
        """Whether it takes the difference of a prediction and its target."""
        if node.op not in ("Sub", "SquaredDifference") or node in self._backward.ops:
            return False
        others = [tensor for tensor in node.inputs if tensor not in self._learned]
        return len(others) == 1 and others[0] in self._data

    def _is_logits(self, layer: Node) -> bool:
        """Whether nothing reads its result but a softmax cross-entropy and its metrics."""
        has_loss = False
        for tensor in reachable(
            layer.outputs, lambda t: (e for e in self._after(t) if e.node.op in _BEFORE_LOSS)
        ):
            uses = [(user, index) for user, index in tensor.uses if user not in self._backward.ops]
            # The second operand holds the labels, which a teacher's logits may have made.
            losses = [user for user, index in uses if user.op in opinfo.CROSS_ENTROPIES and not index]
            users = [user for user, _ in uses if user not in losses]
            has_loss |= bool(losses)
            if tensor in self._outputs or not all(map(_is_part_of_loss, users)):
                return False
        return has_loss


def _is_part_of_loss(node: Node) -> bool:
    if node.op != "ArgMax":
        return node.op in _BEFORE_LOSS

    def moved(tensor: Tensor) -> list[Tensor]:
        return [user.outputs[0] for user, _ in tensor.uses if user.op in opinfo.VIEWS or user.op == "Cast"]

    # An accuracy only compares the choice with its label.
    ends = {user.op for tensor in reachable(node.outputs, moved) for user, _ in tensor.uses}
    return ends - opinfo.VIEWS - opinfo.SHAPE_ONLY - {"Cast"} in ({"Equal"}, {"NotEqual"})


def _results(products: Iterable[Node]) -> list[Tensor]:
    return [tensor for node in products for tensor in node.outputs]
