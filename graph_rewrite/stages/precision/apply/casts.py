"""Supplies each tensor in the form that a consumer wants, making every form only once."""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple, Sequence

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.graph_rewrite.graph import constants, opinfo, precision
from castwise.graph_rewrite.graph.output import new_node
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Names, Node, Tensor
from castwise.graph_rewrite.plan import Decision
from castwise.graph_rewrite.stages.precision.edits import Hoist


class Form(NamedTuple):
    """Values of `dtype`; if `emulated`, stored as float32."""

    dtype: str = FLOAT32
    emulated: bool = False

    @property
    def storage(self) -> int:
        return int(precision.ENUM[FLOAT32 if self.emulated else self.dtype])


PLAIN = Form()
# For the nodes that change.
Types = Mapping[Node, Decision]


class Casts:
    def __init__(self, graph: Graph, types: Types, hoists: Iterable[Hoist], fused_rounding: bool) -> None:
        self.nodes: list[NodeDef] = []
        self.names = Names(graph.by_name)
        # Where a node had to give up its name, the name of what it computes.
        self.renamed: dict[Node, str] = {}
        self.constant_copies: dict[Node, str] = {}
        self._graph = graph
        self._types = types
        self._hoists = {hoist.name: hoist for hoist in hoists}
        self._fused_rounding = fused_rounding
        self._made: dict[tuple[Tensor, Form], str] = {}

    def add(self, wish: str, op: str, inputs: Sequence[str], device: str, **types: int) -> NodeDef:
        self.nodes.append(new_node(self.names.fresh(wish), op, inputs, device, **types))
        return self.nodes[-1]

    def supply(self, tensor: Tensor, wanted: Form) -> str:
        """The name of a tensor that holds `tensor`'s values in the wanted form."""
        if wanted == PLAIN and self._computed_as(tensor) == FLOAT32:
            return tensor.name
        if (tensor, wanted) not in self._made:
            self._made[tensor, wanted] = self._make(tensor, wanted)
        return self._made[tensor, wanted]

    def supply_late(self, tensor: Tensor, wanted: Form, user: Node) -> str:
        """Like `supply`, with a cast of the user's own that waits for all that the user waits for."""
        waits = [*user.controls, *(other.node for other in user.inputs if other.node is not tensor.node)]
        controls = sorted({f"^{node.name}" for node in waits})
        if wanted == PLAIN:
            dtype = self._computed_as(tensor)
            inputs = [self.supply(tensor, Form(dtype)), *controls]
            return self._cast(inputs, user.name, user.proto.device, dtype, FLOAT32)
        return self._narrow([tensor.name, *controls], user.name, user.proto.device, wanted)

    def empty_list(self, like: Node, dtype: str) -> str:
        types = {"element_dtype": precision.ENUM[dtype], "shape_type": like.attr("shape_type").type}
        return str(
            self.add(
                f"{like.name}/castwise_{dtype}", like.op, like.proto.input, like.proto.device, **types
            ).name
        )

    def _computed_as(self, tensor: Tensor) -> str:
        decision = self._types.get(tensor.node) if tensor.slot.lowerable else None
        if decision is None:
            return FLOAT32
        return decision.results or (decision.dtype if decision.lowered else FLOAT32)

    def _make(self, tensor: Tensor, wanted: Form) -> str:
        node, dtype = tensor.node, self._computed_as(tensor)
        name = self.renamed.get(node, tensor.name)
        if dtype == FLOAT32:
            return self._from_float32(tensor, wanted)
        decision = self._types[node]
        native = decision.lowered and not decision.emulated
        if wanted == Form(dtype):
            return name if native else self._narrow([name], _stem(tensor), node.proto.device, wanted)
        if wanted == Form(dtype, emulated=True):
            if decision.emulated and node.op in opinfo.EXACT:
                return name
            return self._widen(tensor, dtype) if native else self._round(tensor, name, dtype)
        wide = self.supply(tensor, Form(dtype, emulated=True))
        return wide if wanted == PLAIN else self._narrow([wide], _stem(tensor), node.proto.device, wanted)

    def _from_float32(self, tensor: Tensor, wanted: Form) -> str:
        node = tensor.node
        if node not in self._graph.fed:
            if node.op == "Const":
                return self._constant(node, wanted)
            if (
                node.op == "Cast"
                and node.slots[0].dtype == precision.ENUM[wanted.dtype]
                and not node.controls
            ):
                return tensor.name if wanted.emulated else node.inputs[0].name
            if tensor.name in self._hoists:
                return self._hoist(tensor, self._hoists[tensor.name], wanted)
        if wanted.emulated:
            return self._round(tensor, tensor.name, wanted.dtype)
        return self._narrow([tensor.name], _stem(tensor), node.proto.device, wanted)

    def _round(self, tensor: Tensor, name: str, dtype: str) -> str:
        if self._fused_rounding:
            return self._narrow([name], _stem(tensor), tensor.node.proto.device, Form(dtype, emulated=True))
        return self._widen(tensor, dtype)

    def _widen(self, tensor: Tensor, dtype: str) -> str:
        narrow = self.supply(tensor, Form(dtype))
        return self._cast([narrow], _stem(tensor), tensor.node.proto.device, dtype, FLOAT32)

    def _narrow(self, inputs: list[str], stem: str, device: str, wanted: Form) -> str:
        if wanted.emulated and self._fused_rounding and "GPU" not in device:
            wish = f"{stem}/castwise_round_{wanted.dtype}"
            return str(self.add(wish, "CastwiseRound", inputs, device, to=precision.ENUM[wanted.dtype]).name)
        narrow = self._cast(inputs, stem, device, FLOAT32, wanted.dtype)
        return self._cast([narrow], stem, device, wanted.dtype, FLOAT32) if wanted.emulated else narrow

    def _cast(self, inputs: list[str], stem: str, device: str, source: str, target: str) -> str:
        types = {"SrcT": precision.ENUM[source], "DstT": precision.ENUM[target]}
        node = self.add(f"{stem}/castwise_{target}", "Cast", inputs, device, **types)
        node.attr["Truncate"].b = False
        return str(node.name)

    def _constant(self, node: Node, wanted: Form) -> str:
        wish = f"{node.name}/castwise_{wanted.dtype}"
        copy = self.add(wish, "Const", node.proto.input, node.proto.device, dtype=wanted.storage)
        copy.attr["value"].CopyFrom(node.attr("value"))
        constants.convert(copy.attr["value"].tensor, wanted.dtype, keep_storage=wanted.emulated)
        self.constant_copies[node] = copy.name
        return str(copy.name)

    def _hoist(self, tensor: Tensor, hoist: Hoist, wanted: Form) -> str:
        enter = self._graph.by_name[hoist.enter]
        stem, device = _stem(tensor), enter.proto.device
        controls = [f"^{node.name}" for node in enter.controls]
        if hoist.is_read:
            inputs = [enter.inputs[0].name, *controls]
            read = self.add(f"{stem}/castwise_read", "ReadVariableOp", inputs, device, dtype=PLAIN.storage)
            outside = self._narrow([read.name], stem, device, wanted)
        else:
            outside = self.supply(enter.inputs[0], wanted)
        entry = self.add(f"{stem}/castwise_enter", "Enter", [outside, *controls], device, T=wanted.storage)
        for key in ("frame_name", "parallel_iterations"):
            entry.attr[key].CopyFrom(enter.attr(key))
        entry.attr["is_constant"].b = True
        if tensor.node is enter:
            return str(entry.name)
        # A loop constant is live in the iteration that ends the loop, where the original is dead.
        inputs = [entry.name, f"^{tensor.node.name}"]
        return str(self.add(f"{stem}/castwise_alive", "Identity", inputs, device, T=wanted.storage).name)


def _stem(tensor: Tensor) -> str:
    return tensor.name.replace(":", "_")
