"""Decides the type of every op in one body. It changes nothing."""

from __future__ import annotations

import functools

from tensorflow.core.framework.types_pb2 import DT_DOUBLE, DT_FLOAT, DT_RESOURCE, DT_VARIANT

from castwise.base.tf import TF1
from castwise.graph_rewrite import policy
from castwise.graph_rewrite.analysis.numerics.network import Network
from castwise.graph_rewrite.analysis.numerics.scaling import Unscaled
from castwise.graph_rewrite.analysis.numerics.sensitivity import Sensitivity
from castwise.graph_rewrite.analysis.variables import Variables
from castwise.graph_rewrite.devices.device import Device
from castwise.graph_rewrite.graph import mixed, naming, opinfo, own_matmul, precision, sizes
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import PINNED, REWRITTEN
from castwise.graph_rewrite.graph.opinfo import Precision
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16, FLOAT32
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable
from castwise.graph_rewrite.options.findings import RAW_INPUTS
from castwise.graph_rewrite.plan import ALREADY_CHOSEN
from castwise.graph_rewrite.stages import Context

from . import cost, kept, loops, pairs, rules, scales
from .choice import OUT_OF_SCOPE, USER_RULE, Choice, Choices
from .infer import InferList

_STORAGE = Choice("variables, updates, feeds and fetches keep their types")
_STORAGE_OPS = opinfo.PLACEHOLDERS | {"PlaceholderWithDefault", "_Arg", "_Retval"}
_UNLISTED = Choice("castwise does not know this kind of op to be safe in 16 bits")
_SMALL_WINDOW = 9
_FLOAT_NAMES = {**precision.NAME, DT_DOUBLE: "float64"}
_INFERRED = "its input arrives in 16 bits, and it is safe in them"
_LOGITS = "it is a last matrix op, whose results may differ by less than 16 bits can show"
_AROUND = "its operands are rounded around the float32 kernel, so that its result is float32"


class ProgramFacts:
    """What the planners of all bodies share."""

    def __init__(self, context: Context) -> None:
        program = context.program
        self.sensitivity = Sensitivity(program)
        # The last matrix ops of a network, and those that are no part of one. Only `auto` tells them apart.
        self.last: set[Node] = set()
        self.outside: set[Node] = set()
        if context.options.mode.automatic and program.backward.forward:
            network = Network(program.flow, program.backward, program.roles, program.outputs)
            self.last, self.outside = network.last, network.outside
        options = context.options
        # What the run-time check has found. Where it cannot run, raw data is the likeliest to lose too much.
        self.kept = {op.name: op for op in options.findings.kept} if options.findings else {}
        is_measured = options.findings or options.policy.shapes
        is_unchecked = options.mode.automatic and options.verifies and not is_measured
        self.raw = program.roles.reading_raw_inputs() - program.backward.gradients if is_unchecked else set()
        # The matrix ops that get a float32 result where that is free.
        is_compiled = any(body.compiled for body in program.bodies)
        self.logits = self.last.union(self.sensitivity.logits() if is_compiled else ())
        # A matrix op that the program's author has written in 16 bits, if there is one.
        self.written_in_16_bits = next(filter(_is_written_in_16_bits, program.flow.body), None)
        # Ops in the backward pass whose terms cancel.
        self.exact = self.sensitivity.around_gradients()
        # The gradients of the matrix ops that the user, or the data, keeps in float32.
        self.pinned: set[Node] = set()
        # The gradients that have no loss scale. Only float16 needs to know them.
        self.unscaled = functools.lru_cache(maxsize=None)(lambda: Unscaled(program))
        # The choices for the bodies that have been planned.
        self.earlier: dict[Node, Choice] = {}


class Planner:
    def __init__(self, body: Body, context: Context, facts: ProgramFacts) -> None:
        self._facts = facts
        self._body = body
        self._context = context
        self._options = context.options
        self._ranges = context.program.ranges[body]
        self._backward = context.program.backward
        self._variables = Variables(body.graph)
        self._choices = Choices()
        self._insisted: set[Node] = set()

    def decide(self) -> Choices:
        body, choices = self._body, self._choices
        for node in body.graph:
            self._classify(node)
        norms = pairs.join(body.graph, choices)
        InferList(body.graph, self._ranges, choices, norms, self._float32_activation).decide()
        # XLA fuses the casts away. On a CPU it has few 16-bit kernels, so the costs still count there.
        for_xla = self._context.is_compiled(body) and self._context.machine.device().kind == "GPU"
        if for_xla:
            kept.lower_consumers(body.graph, choices, self._backward.ops, self._facts.exact)
        self._place_casts()
        saved = list(loops.saved_lists(body.graph))
        if self._options.mode.automatic and not for_xla:
            origins = {pop.outputs[1]: push.inputs[1] for _, pop, push in saved}
            fuses = not TF1 and self._context.runs_here(body) and "fusion" not in self._options.skip_stages
            fuses |= self._context.is_compiled(body)
            cost.drop_unprofitable(
                body, choices, self._device, self._insisted, origins, fuses, *self._own_casts()
            )
        for tensor_list in saved:
            loops.narrow(tensor_list, choices, self._device)
        return choices

    def _classify(self, node: Node) -> None:
        """Gives the node its choice, or makes it a candidate for `InferList`."""
        matcher, calls = self._context.rules, self._body.path
        rule = matcher.for_node(node.name, calls) or matcher.for_op(node.op)
        measured = matcher.range_of(node.name, calls)
        choice, is_pinned = self._untouchable(node), self._body.keeps(node)
        if choice is None:
            device = self._device(node)
            dtype = self._options.dtype_on(device)
            if rule:
                choice = self._by_rule(node, device, dtype, rule)
            else:
                choice = rules.measured_out_of_range(measured, dtype) if measured and dtype else None
                is_pinned |= choice is not None
                choice = choice or self._by_lists(node, device, dtype)
                if (choice or self._choices.candidates[node]).lowered:
                    choice = self._by_findings(node) or choice
            choice = self._with_scale(node, choice)
            if rule or measured or node.op in opinfo.ALLOW or self._options.mode.forced:
                self._choices.to_mark.add(node)
            if dtype and node.op in opinfo.ALLOW and self._would_gain(node, device, dtype):
                self._choices.open_to_rules.add(node)
        if node.op in opinfo.ALLOW and (is_pinned or (rule and rule.compute == FLOAT32)):
            self._facts.pinned.update(gradient for gradient, _ in self._backward.gradients_of([node]))
        if choice is not None:
            self._choices.of[node] = choice

    def _would_gain(self, node: Node, device: Device, dtype: str) -> bool:
        if device.emulates(node, dtype, self._body.compiled):
            return False
        return self._context.is_compiled(self._body) or cost.pays_alone(node, device)

    def _by_findings(self, node: Node) -> Choice | None:
        """Why an op that the graph gives no reason to keep in float32 stays there."""
        facts, findings = self._facts, self._options.findings
        kept = (
            next(filter(None, map(facts.kept.get, naming.spellings(node.name))), None) if facts.kept else None
        )
        if kept and (self._options.mode.automatic or not kept.is_slow):
            choice = Choice(kept.reason, kept.detail, is_final=kept.reason != RAW_INPUTS)
        elif findings and findings.slower and self._options.mode.automatic:
            choice = Choice("the plan was no faster than float32", findings.slower, is_final=True)
        elif node in facts.raw:
            choice = Choice(RAW_INPUTS)
        else:
            return None
        self._choices.candidates.pop(node, None)
        self._choices.to_mark.add(node)
        if node.op in opinfo.ALLOW and not (kept and kept.is_slow):
            facts.pinned.update(gradient for gradient, _ in self._backward.gradients_of([node]))
        return choice

    def _with_scale(self, node: Node, choice: Choice | None) -> Choice | None:
        """The choice, corrected where it would take a gradient without a loss scale into float16."""
        wanted = choice or self._choices.candidates[node]
        if FLOAT16 not in (wanted.dtype, wanted.round_results):
            return choice
        scaled = scales.instead_of(wanted, node, self._facts.unscaled())
        if scaled and self._choices.candidates.pop(node, None):
            self._choices.unscaled_infer_ops.add(node)
        return scaled or choice

    def _float32_activation(self, tensor: Tensor) -> Node | None:
        source = self._facts.sensitivity.flow.origin(tensor).node
        choice = self._choices.of.get(source) or self._facts.earlier.get(source)
        return source if choice and not choice.lowered and source.op in opinfo.SATURATING else None

    def _untouchable(self, node: Node) -> Choice | None:
        """The choice for a node that no mode and no rule may change."""
        slots = [*node.slots, *[tensor.slot for tensor in node.outputs]]
        types = {slot.dtype for slot in slots}
        if node.definition is None:
            return Choice("TensorFlow does not know this op")
        attr = node.proto.attr
        if REWRITTEN in attr:
            return Choice(ALREADY_CHOSEN)
        if DT_FLOAT not in types:
            return Choice("it has no float32 inputs or results")
        if node.op == "Const":
            return Choice("a constant takes the type that its readers need")
        if node.op in opinfo.CONTROL_FLOW:
            return Choice("branches and loops carry their values in float32")
        if node in self._body.callees:
            return Choice("a function's arguments and results keep their types")
        if opinfo.info(node.op).random:
            return Choice("random numbers would differ in another type")
        if self._body.keeps(node):
            return Choice("it was built in keep_dtype_scope")
        if PINNED in attr:
            return Choice("its own function or model has a mode, which keeps it in float32")
        if not self._context.scopes.cover(self._body, node):
            return Choice(OUT_OF_SCOPE)
        stores = DT_RESOURCE in types or any(slot.is_ref for slot in slots)
        if stores or node.op in _STORAGE_OPS or node in self._body.graph.fed:
            return _STORAGE
        if node.outputs and self._variables.shares_buffer(node.outputs[0]):
            return _STORAGE
        if not node.data() or DT_VARIANT in types:
            return _UNLISTED
        # One Cast can take over a fetched node's name, but only for one output.
        if node in self._body.graph.fetched and len(node.outputs) > 1:
            return _STORAGE
        return None

    def _by_rule(self, node: Node, device: Device, dtype: str | None, rule: policy.Rule) -> Choice | None:
        if rule.compute == FLOAT32:
            rounds = rule.results != FLOAT32 and node not in self._body.graph.fetched
            return Choice(USER_RULE, rule.source, round_results=rule.results if rounds else None)
        dtype = rule.compute if rule.compute in precision.ENUM else dtype
        if dtype is None:
            return self._no_type(device)
        emulated = device.emulates(node, dtype, self._body.compiled) or not device.has_kernel(node, dtype)
        choice = Choice(USER_RULE, rule.source, dtype, emulated)
        if rule.compute == policy.FOLLOW:
            self._choices.candidates[node] = choice._replace(insisted=True)
            return None
        self._insisted.add(node)
        return self._unrounded(node, choice) if rule.results == FLOAT32 else choice

    def _by_lists(self, node: Node, device: Device, dtype: str | None) -> Choice | None:
        mode, info = self._options.mode, opinfo.info(node.op)
        if dtype is None:
            return self._no_type(device)
        is_matrix_op = info.precision is Precision.ALLOW
        is_denied = info.precision is Precision.DENY and not (mode.forced or _is_short_pool(node, device))
        if is_denied or info.precision is Precision.NEVER:
            return Choice(info.reason)
        if info.precision is Precision.UNLISTED:
            return _UNLISTED
        excluded = self._excluded(node, dtype, device)
        if excluded:
            return excluded
        emulated = device.emulates(node, dtype, self._body.compiled)
        if mode.forced:
            return Choice("force_fp16 lowers whatever has a kernel", "", dtype, emulated)
        objection = self._objection(node, dtype)
        if objection:
            return objection
        if node in self._facts.outside:
            return Choice("auto lowers only the layers of a network and the attention between them")
        if node in self._facts.last and not self._has_mixed_kernel(node, dtype):
            return Choice(_LOGITS, "here it has no 16-bit kernel with a float32 result")
        if mode.automatic and emulated:
            return Choice("the device has no usable 16-bit kernel for it", device.description)
        if mode.automatic and device.kind == "CPU" and node.op in opinfo.SLOW_ON_CPU:
            return Choice("it is slower in 16 bits on this device", device.description)
        if not is_matrix_op:
            self._choices.candidates[node] = Choice(_INFERRED, "", dtype, emulated)
            return None
        choice = Choice("it is a matrix op", "", dtype, emulated)
        if mode.float32_results:
            return self._unrounded(node, choice)
        if node in self._facts.logits and mode.infers and self._has_mixed_kernel(node, dtype):
            return self._unrounded(node, choice._replace(reason=_LOGITS))
        return choice

    def _excluded(self, node: Node, dtype: str, device: Device) -> Choice | None:
        """Reasons, other than safety, to leave a listed op in float32."""
        if node.op in opinfo.ALLOW:
            if node in self._facts.pinned:
                return Choice("it is the gradient of an op that is kept in float32", is_final=True)
            authored = self._facts.written_in_16_bits
            if authored and not self._options.mode.forced:
                reason = "the program has mixed precision of its own, which keeps it in float32"
                return Choice(reason, f"{authored.name} is written in 16 bits")
            return None
        if not self._options.mode.infers:
            return Choice("this mode lowers matrix ops only")
        if not device.has_kernel(node, dtype):
            return Choice("the device has no 16-bit kernel for it", f"{dtype} on {device.description}")
        return None

    def _objection(self, node: Node, dtype: str) -> Choice | None:
        """Why the op would not be safe in `dtype`."""
        need = self._facts.sensitivity.of.get(node)
        if need and need.bits > precision.SIGNIFICANT_BITS[dtype]:
            return Choice(need.reason, need.detail)
        is_gradient = node in self._backward.gradients
        scaled = is_gradient and dtype == FLOAT16 and self._facts.unscaled().operands.get(node)
        if scaled:
            return scales.objection(node, scaled, self._ranges)
        objection = rules.objection(node, dtype, self._ranges, is_gradient)
        return objection and objection._replace(is_final=True)

    def _unrounded(self, node: Node, choice: Choice) -> Choice:
        """The choice with 16-bit operands and a true float32 result."""
        if node.op in opinfo.RECURRENT or node.op in opinfo.RECURRENT_GRADIENTS:
            return choice
        is_native = not choice.emulated and self._has_mixed_kernel(node, choice.dtype)
        how = "its kernel gives a float32 result" if is_native else _AROUND
        detail = f"{choice.detail}; {how}" if choice.detail else how
        return choice._replace(detail=detail, emulated=not is_native, float32_results=True)

    def _has_mixed_kernel(self, node: Node, dtype: str) -> bool:
        # Auto-clustering may run any op uncompiled, and TensorFlow's own kernels have one type.
        if self._body.compiled:
            return mixed.has_form(node)
        return dtype == BFLOAT16 and self._context.own_form(self._body, node) is not None

    def _own_casts(self) -> tuple[set[Tensor], set[Tensor]]:
        """The variables that castwise's own op will round by itself, and the results that it will widen."""
        forms = {
            node: self._context.own_form(self._body, node)
            for node, choice in self._choices.of.items()
            if choice.dtype == BFLOAT16 and node.op in opinfo.ALLOW
        }
        packed = (node.inputs[form.packed] for node, form in forms.items() if form)
        views = (reachable([t], lambda t: t.node.inputs[:1] * own_matmul.is_view(t.node)) for t in packed)
        weights = {t for chain in map(list, views) if chain[-1].node.op == "ReadVariableOp" for t in chain}
        return weights, {node.outputs[0] for node, form in forms.items() if form}

    def _no_type(self, device: Device) -> Choice:
        if self._options.mode.automatic:
            return Choice(f"no 16-bit type is faster than float32 on {device.description}")
        name = self._options.precision_mode
        return Choice(f"precision_mode {name} keeps every type" if name else "no precision_mode is set")

    def _place_casts(self) -> None:
        """Finds the casts that must follow a write to a variable, and those that can leave a loop."""
        choices = self._choices
        for node, choice in choices.of.items():
            for index, tensor in enumerate(node.inputs if choice.lowered else ()):
                if not node.slots[index].lowerable or choices.dtype(tensor) != FLOAT32:
                    continue
                if self._variables.written_before(tensor, node):
                    choices.ordered.setdefault(node, []).append(index)
                    continue
                hoist = loops.hoist(tensor, self._variables)
                if hoist:
                    choices.hoisted[tensor] = hoist

    def _device(self, node: Node) -> Device:
        return self._context.device(self._body, node)


def _is_short_pool(node: Node, device: Device) -> bool:
    is_pool = node.op in opinfo.POOLS and device.kind == "GPU"
    return is_pool and sizes.product(node.attr("ksize").list.i) <= _SMALL_WINDOW


def written_type(node: Node) -> str:
    """The float type that the node computes in, or emulates, as the pass finds it; empty if it has none."""
    emulated = node.proto.attr[REWRITTEN].s if REWRITTEN in node.proto.attr else b""
    slots = (*(tensor.slot for tensor in node.outputs), *node.slots)
    return emulated.decode() or next((_FLOAT_NAMES[s.dtype] for s in slots if s.dtype in _FLOAT_NAMES), "")


def _is_written_in_16_bits(node: Node) -> bool:
    if not (node.op in opinfo.ALLOW or node.op in opinfo.REMAPPED):
        return False
    # The remapper drops the mark of an op that castwise has lowered, but not those of its casts.
    is_ours = any(REWRITTEN in near.proto.attr for near in (node, *(tensor.node for tensor in node.inputs)))
    return not is_ours and written_type(node) in (FLOAT16, BFLOAT16)
