"""Finds the casts that a loop would repeat in every iteration.

A loop invariant is cast once, before the loop. A TensorList in which a loop saves tensors for its gradient
holds 16 bits, or else the gradient's loop would cast each again, the unchanging weights among them.
"""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple

from tensorflow.core.framework.types_pb2 import DT_VARIANT

from castwise.graph_rewrite.analysis.numerics.ranges import is_invariant
from castwise.graph_rewrite.analysis.variables import Variables
from castwise.graph_rewrite.devices.device import Device
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.precision import FLOAT32
from castwise.graph_rewrite.graph.view import Graph, Node, Tensor, is_back_edge
from castwise.graph_rewrite.graph.walk import reachable, skip

from .choice import Choice, Choices, LoopEntry

_REASON = "a loop saves this tensor only for 16-bit ops of its gradient"
_FORWARDING = opinfo.CONTROL_FLOW | {"Identity"}


def hoist(tensor: Tensor, variables: Variables) -> LoopEntry | None:
    """Where the value of `tensor` enters its loop, if it can be cast before that."""
    # An op with a control dependency on a Switch would run whichever way the Switch goes.
    if tensor.node.op == "Switch":
        return None
    source = skip(tensor, ("Identity",)).node
    is_read = source.op == "ReadVariableOp"
    enter = _enter(source.inputs[0] if is_read else tensor)
    if enter is None or (is_read and variables.written_before(source.inputs[0], source)):
        return None
    return LoopEntry(enter, is_read)


def _enter(tensor: Tensor) -> Node | None:
    """The Enter of a loop constant, or of a loop variable that never changes."""
    node = skip(tensor, ("Identity",)).node
    if node.op == "Enter":
        return node if node.attr("is_constant").b else None
    if node.op != "Switch" or node.inputs[1].node.op != "LoopCond":
        return None
    merge = node.inputs[0].node
    starts = [tensor.node for tensor in merge.inputs if not is_back_edge(tensor.node)]
    is_loop_variable = merge.op == "Merge" and [start.op for start in starts] == ["Enter"]
    return starts[0] if is_loop_variable and len(merge.inputs) > 1 and is_invariant(merge) else None


class SavedList(NamedTuple):
    """A TensorList that a loop pushes to, and that its gradient pops from."""

    # It takes the empty list into the loop. Several may share the op that makes one.
    enter: Node
    pop: Node
    push: Node


def saved_lists(graph: Graph) -> Iterator[SavedList]:
    """The float32 lists that only one op adds to and only one takes from, all within this graph."""
    for enter in (n for n in graph if n.op == "Enter" and n.inputs[0].node.op == "EmptyTensorList"):
        holders = set(reachable([enter], _list_consumers))
        ends = sorted((node for node in holders if node.op not in _FORWARDING), key=lambda node: node.op)
        if [node.op for node in ends] != ["TensorListPopBack", "TensorListPushBack"]:
            continue
        is_closed = all(
            t.node in holders for node in holders if node.op in opinfo.MERGES for t in node.inputs
        )
        is_pinned = {enter.inputs[0].node, *holders} & (graph.fed | graph.fetched)
        if is_closed and not is_pinned and ends[0].outputs[1].slot.lowerable:
            yield SavedList(enter, *ends)


def _list_consumers(node: Node) -> list[Node]:
    return [user for tensor in node.outputs if tensor.slot.dtype == DT_VARIANT for user, _ in tensor.uses]


def narrow(saved: SavedList, choices: Choices, device_of: Callable[[Node], Device]) -> None:
    """Makes the list hold 16 bits, if each consumer would have rounded its items to the same type anyway."""
    types = set()
    for user, index in saved.pop.outputs[1].uses:
        choice = choices.of[user]
        is_rounded = user.slots[index].lowerable and not choice.emulated and index not in choice.scaled
        types.add(choice.dtype if is_rounded else FLOAT32)
    dtype = types.pop() if len(types) == 1 else FLOAT32
    if dtype != FLOAT32 and all(device_of(node).has_kernel(node, dtype) for node in (saved.push, saved.pop)):
        choices.of[saved.push] = choices.of[saved.pop] = Choice(_REASON, dtype=dtype)
        choices.narrowed_lists[saved.enter] = dtype
