"""Tells a neural layer from a matrix op that does plain arithmetic, by where its operands come from.

The domain is three marks on a tensor: data, stored weights and hidden. Each spreads forward through the whole
program. In `relu(x @ w)`, `x` is data, `w` is weights, the product is a layer, and the Relu's result is
hidden.
"""

from __future__ import annotations

from tensorflow.core.framework import types_pb2

from castwise.graph_rewrite.analysis.flow import Flow, is_real
from castwise.graph_rewrite.graph import constants, opinfo
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable

_VARIABLES = opinfo.VARIABLE_READS | {"VariableV2", "Variable"}
_ACTIVATIONS = opinfo.ACTIVATIONS | opinfo.SOFTMAXES
_NOT_DATA = _VARIABLES | {"Const"}
_LOOKUPS = ("ResourceGather", "GatherV2", "Gather", "OneHot")
_OPAQUE = (types_pb2.DT_RESOURCE, types_pb2.DT_VARIANT)


class Roles:
    def __init__(self, flow: Flow, matrix_ops: list[Node]) -> None:
        self._flow = flow
        made = [tensor for node in matrix_ops for tensor in node.outputs]
        activated = (t for t in reachable(made, flow.results) if t.node.op in _ACTIVATIONS)
        # What has been through a hidden layer, and so carries the rounding of 16 bits in any case.
        self.hidden = set(reachable(activated, flow.results))
        tensors = [tensor for node in flow.body for tensor in node.outputs if is_real(tensor)]
        # Where data and weights come into the program.
        self.inputs = set(filter(self._is_data, tensors))
        self.parameters = {tensor for tensor in tensors if _is_stored(tensor.node)}
        self.data = set(reachable(self.inputs, flow.results))
        self._stored = set(reachable(self.parameters, flow.results))

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether any weights have gone into it."""
        return tensor in self._stored

    def is_weights(self, tensor: Tensor) -> bool:
        return tensor in self._stored and tensor not in self.data

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor not in self._stored and tensor not in self.data

    def weights_of(self, product: Node) -> Tensor | None:
        """The weights of a layer, which is a product of those and data."""
        operands = product.data()
        weights = [tensor for tensor in operands if self.is_weights(tensor)]
        return weights[0] if len(weights) == 1 and not self.data.isdisjoint(operands) else None

    def reading_raw_inputs(self) -> set[Node]:
        """The matrix ops that are the first to read the program's data. An embedding is no such data."""
        given = (t for t in self.inputs if t.node.op not in _LOOKUPS and t.shape != ())
        raw = reachable(given, lambda t: () if t.node.op in opinfo.ALLOW else self._flow.results(t))
        return {tensor.node for tensor in raw if tensor.node.op in opinfo.ALLOW}

    def _is_data(self, tensor: Tensor) -> bool:
        node = tensor.node
        if node in self._flow.body[node].analysed.fed or opinfo.info(node.op).reads_dataset:
            return tensor.slot.dtype != types_pb2.DT_RESOURCE
        if node.op in _LOOKUPS or node.op == "Cast":
            indices = node.inputs[0 if node.op in ("OneHot", "Cast") else 1]
            return not is_real(indices) and indices.node.op not in _NOT_DATA
        is_given = tensor.slot.dtype not in _OPAQUE and node.op not in _NOT_DATA
        return is_given and not node.inputs and not self._flow.sources(tensor)


def _is_stored(node: Node) -> bool:
    if node.op == "Const":
        numbers = constants.stored_numbers(node.attr("value").tensor)
        # Windows and smoothing filters have one sign.
        return numbers is not None and constants.look_trained(numbers) and numbers.min() < 0 < numbers.max()
    return node.op in _VARIABLES
