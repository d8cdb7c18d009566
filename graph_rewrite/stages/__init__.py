"""What every stage is. It looks at bodies without changing them, and yields patches."""

from __future__ import annotations

import collections
import enum
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Optional, Sequence

from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import TF1
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.devices.device import Device, Machine
from castwise.graph_rewrite.graph import own_matmul
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.scopes import Scopes
from castwise.graph_rewrite.graph.view import Graph, Node
from castwise.graph_rewrite.options.checked import Options
from castwise.graph_rewrite.plan import Decision, Edit
from castwise.graph_rewrite.policy.matching import Matcher
from castwise.graph_rewrite.rewrite import patch

# Loads the op of ours that it is given the name of, and says whether that worked.
# None for a graph that may be exported, or run in another process.
OwnOps = Optional[Callable[[str], bool]]
# Whether cuDNN's fused attention works in a type and with a kind of mask. None if it may not be used.
CudnnWorks = Optional[Callable[[str, str], bool]]


class Context(NamedTuple):
    """All that a `decide` may know beside its bodies."""

    program: Program
    options: Options
    machine: Machine
    rules: Matcher
    own_ops: OwnOps
    scopes: Scopes
    cudnn_works: CudnnWorks
    # The types that the precision stage has chosen for a body.
    decisions: Callable[[Body], Sequence[Decision]]
    # The other changes that the stages so far have made to it.
    edits: Callable[[Body], Sequence[Edit]]

    def device(self, body: Body, node: Node) -> Device:
        return self.machine.device(body.placement(node))

    def is_compiled(self, body: Body) -> bool:
        """Whether XLA will compile it, as a whole or in clusters."""
        return body.compiled or bool(self.options.xla)

    def runs_here(self, body: Body) -> bool:
        """Whether the body will run only in this process, and not under XLA."""
        return self.own_ops is not None and not self.is_compiled(body)

    def may_hold(self, body: Body, own_op: str) -> bool:
        return self.own_ops is not None and self.runs_here(body) and self.own_ops(own_op)

    def own_form(self, body: Body, node: Node) -> own_matmul.Form | None:
        """How castwise's own op would compute a matrix op in bfloat16. None if it may not."""
        if TF1 or "matmuls" in self.options.skip_stages or not self.runs_here(body) or body.keeps(node):
            return None
        device = self.device(body, node)
        # A described CPU says nothing of where the op will be placed.
        if device.kind != "CPU" or not device.fast or "GPU" in body.placement(node).upper():
            return None
        form = own_matmul.form(node, device.has_amx)
        return form if form and self.may_hold(body, own_matmul.OP) else None


class Reach(enum.Enum):
    """The bodies that a stage gets."""

    # Each as it is found, before the analysis.
    UNANALYSED = enum.auto()
    ALL = enum.auto()
    # Those that the precision stage has changed, and their callers.
    LOWERED = enum.auto()
    MAIN = enum.auto()


class Remark(NamedTuple):
    """Why a stage leaves a node alone that a user may expect it to change."""

    name: str
    reason: str
    is_warning: bool = False


def as_notes(remarks: Iterable[Remark]) -> list[str]:
    names = collections.defaultdict(list)
    for remark in remarks:
        names[remark.reason].append(remark.name)
    return [
        f"{reason} ({first}{f' and {len(rest)} more' if rest else ''})"
        for reason, (first, *rest) in names.items()
    ]


Decide = Callable[[Sequence[Body], Context], Mapping[Body, Iterable[Any]]]


class Stage(NamedTuple):
    name: str
    reach: Reach
    # Changes nothing, and gives each body's patches and remarks.
    decide: Decide
    # A stage has one of its own if its changes depend on each other, as a cast does on the types of two ops.
    apply: Callable[[Graph, Sequence[Any]], list[NodeDef]] = patch.apply
    # Given why the stage does nothing, it says so in the plan in `decide`'s place.
    idle: Callable[[str], Decide] | None = None


def each_body(decide: Callable[[Body, Context], Iterable[Any]]) -> Decide:
    return lambda bodies, context: {body: decide(body, context) for body in bodies}
