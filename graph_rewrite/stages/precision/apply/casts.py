"""Supplies each tensor in the form that a consumer wants, making every form only once."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from castwise.graph_rewrite.graph import constants, opinfo
from castwise.graph_rewrite.graph.marks import REWRITTEN, set_origin
from castwise.graph_rewrite.graph.precision import ENUM, FLOAT32
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.plan import Decision
from castwise.graph_rewrite.rewrite.builder import Builder
from castwise.graph_rewrite.stages.precision.patches import Hoist


class Form(NamedTuple):
    """Values of `dtype`; if `emulated`, stored as float32."""

    dtype: str = FLOAT32
    emulated: bool = False

    @property
    def storage(self) -> int:
        return int(ENUM[FLOAT32 if self.emulated else self.dtype])


PLAIN = Form()
# For the nodes that change.
Types = Mapping[Node, Decision]


class Casts:
    def __init__(self, build: Builder, types: Types, hoists: Iterable[Hoist], fused_rounding: bool) -> None:
        self._build = build
        # Where a node had to give up its name, the name of what it computes.
        self.renamed: dict[Node, str] = {}
        self.constant_copies: dict[Node, str] = {}
        self._types = types
        self._hoists = {hoist.name: hoist for hoist in hoists}
        self._fused_rounding = fused_rounding
        self._made: dict[tuple[Tensor, Form], str] = {}

    def supply(self, tensor: Tensor, wanted: Form) -> str:
        """The name of a tensor that holds `tensor`'s values in the wanted form."""
        if wanted == PLAIN and self._computed_as(tensor) == FLOAT32:
            return tensor.name
        if (tensor, wanted) not in self._made:
            self._made[tensor, wanted] = self._make(tensor, wanted)
        return self._made[tensor, wanted]

    def supply_late(self, tensor: Tensor, wanted: Form, user: Node) -> str:
        """Like `supply`, with a cast of the user's own that waits for all that the user waits for."""
        others = [*user.controls, *(other.node for other in user.inputs if other.node is not tensor.node)]
        after = sorted({node.name for node in others})
        dtype = self._computed_as(tensor)
        source = self.supply(tensor, Form(dtype)) if wanted == PLAIN else tensor.name
        self._build.at(user)
        return (
            self._cast(source, dtype, FLOAT32, after)
            if wanted == PLAIN
            else self._narrow(source, wanted, after)
        )

    def empty_list(self, like: Node, dtype: str) -> str:
        proto = self._build.copy(like, self._build.names.fresh(f"{like.name}/castwise_{dtype}"))
        proto.attr["element_dtype"].type, proto.attr[REWRITTEN].b = ENUM[dtype], True
        return str(proto.name)

    def _computed_as(self, tensor: Tensor) -> str:
        decision = self._types.get(tensor.node) if tensor.slot.lowerable else None
        if decision is None:
            return FLOAT32
        return decision.results or (decision.dtype if decision.lowered else FLOAT32)

    def _make(self, tensor: Tensor, wanted: Form) -> str:
        node, dtype = tensor.node, self._computed_as(tensor)
        name = self.renamed.get(node, tensor.name)
        self._at(tensor, node)
        if dtype == FLOAT32:
            return self._from_float32(tensor, wanted)
        decision = self._types[node]
        native = decision.lowered and not decision.emulated
        if wanted == Form(dtype):
            return name if native else self._narrow(name, wanted)
        if wanted == Form(dtype, emulated=True):
            if decision.emulated and node.op in opinfo.EXACT:
                return name
            return self._widen(tensor, dtype) if native else self._round(tensor, name, wanted)
        wide = self.supply(tensor, Form(dtype, emulated=True))
        return wide if wanted == PLAIN else self._narrow(wide, wanted)

    def _from_float32(self, tensor: Tensor, wanted: Form) -> str:
        node = tensor.node
        if node not in self._build.graph.fed:
            if node.op == "Const":
                return self._constant(node, wanted)
            if node.op == "Cast" and node.slots[0].dtype == ENUM[wanted.dtype] and not node.controls:
                return tensor.name if wanted.emulated else node.inputs[0].name
            if tensor.name in self._hoists:
                return self._hoist(tensor, self._hoists[tensor.name], wanted)
        return (
            self._round(tensor, tensor.name, wanted) if wanted.emulated else self._narrow(tensor.name, wanted)
        )

    def _round(self, tensor: Tensor, name: str, wanted: Form) -> str:
        return self._narrow(name, wanted) if self._fused_rounding else self._widen(tensor, wanted.dtype)

    def _widen(self, tensor: Tensor, dtype: str) -> str:
        return self._cast(self.supply(tensor, Form(dtype)), dtype, FLOAT32)

    def _narrow(self, source: str, wanted: Form, after: Sequence[str] = ()) -> str:
        if wanted.emulated and self._fused_rounding and "GPU" not in self._build.device:
            return self._add(
                f"round_{wanted.dtype}", "CastwiseRound", source, after=after, to=ENUM[wanted.dtype]
            )
        narrow = self._cast(source, FLOAT32, wanted.dtype, after)
        return self._cast(narrow, wanted.dtype, FLOAT32) if wanted.emulated else narrow

    def _cast(self, source: str, old: str, new: str, after: Sequence[str] = ()) -> str:
        return self._add(new, "Cast", source, after=after, SrcT=ENUM[old], DstT=ENUM[new])

    def _constant(self, node: Node, wanted: Form) -> str:
        name = self._add(
            wanted.dtype, "Const", after=node.controls, value=node.attr("value"), dtype=wanted.storage
        )
        proto = self._build.edit(name)
        constants.convert(proto.attr["value"].tensor, wanted.dtype, keep_storage=wanted.emulated)
        set_origin(proto, node.name)
        self.constant_copies[node] = name
        return name

    def _hoist(self, tensor: Tensor, hoist: Hoist, wanted: Form) -> str:
        enter = self._build.graph.by_name[hoist.enter]
        outside = "" if hoist.is_read else self.supply(enter.inputs[0], wanted)
        self._at(tensor, enter)
        if hoist.is_read:
            read = self._add(
                "read", "ReadVariableOp", enter.inputs[0], after=enter.controls, dtype=PLAIN.storage
            )
            outside = self._narrow(read, wanted)
        frame = {key: enter.attr(key) for key in ("frame_name", "parallel_iterations")}
        entry = self._add(
            "enter", "Enter", outside, after=enter.controls, T=wanted.storage, is_constant=True, **frame
        )
        # A loop constant is live in the iteration that ends the loop, where the original is dead.
        return entry if tensor.node is enter else self._add("alive", "Identity", entry, after=[tensor.node])

    def _at(self, tensor: Tensor, beside: Node) -> None:
        self._build.at(beside, f"{tensor.name.replace(':', '_')}/castwise_")

    def _add(self, suffix: str, op: str, *operands: Any, **attrs: Any) -> str:
        return self._build.op(op, *operands, name=self._build.fresh(suffix), **attrs)
