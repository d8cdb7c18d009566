"""Finds the lists in which a loop saves tensors for its gradient, and lets them hold 16 bits.

Otherwise the gradient's loop would cast every saved tensor again, the unchanging weights among them.
"""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple

from castwise.graph_rewrite.devices.device import Device
from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node, Tensor

from .choice import Choice, Choices

_REASON = "a loop saves this tensor only for 16-bit ops of its gradient"


class Tape(NamedTuple):
    # The Enter that takes the empty list into the loop. Several may share the op that makes one.
    entry: Node
    push: Node
    pop: Node

    @property
    def saved(self) -> Tensor:
        return self.push.inputs[1]

    @property
    def restored(self) -> Tensor:
        return self.pop.outputs[1]


def find(body: Body) -> Iterator[Tape]:
    """The float32 lists that only one op adds to and only one takes from, all within this body."""
    for entry in body.graph:
        if entry.op != "Enter" or entry.inputs[0].node.op != "EmptyTensorList":
            continue
        path = _path(entry)
        others = sorted((n for n in path if not _hands_on(n)), key=lambda node: node.op)
        if [node.op for node in others] != ["TensorListPopBack", "TensorListPushBack"]:
            continue
        tape = Tape(entry, others[1], others[0])
        members = set(path)
        is_closed = all(t.node in members for node in path if "Merge" in node.op for t in node.inputs)
        if (
            is_closed
            and tape.restored.slot.lowerable
            and not any(n in body.graph.fed or n in body.graph.fetched for n in (entry.inputs[0].node, *path))
        ):
            yield tape


def _hands_on(node: Node) -> bool:
    return node.op == "Identity" or node.op in opinfo.CONTROL_FLOW


def _path(entry: Node) -> list[Node]:
    """The nodes that get the list."""
    path, seen = [entry], {entry}
    for node in path:
        for tensor in node.outputs:
            is_list = tensor.slot.dtype == entry.outputs[0].slot.dtype
            for user, _ in tensor.uses if is_list else ():
                if user not in seen:
                    seen.add(user)
                    path.append(user)
    return path


def narrow(tape: Tape, choices: Choices, device_of: Callable[[Node], Device]) -> None:
    """The readers get the same numbers, since each would have rounded the tensor first."""
    wanted = {
        (choices.of[user].dtype, choices.of[user].emulated)
        if user.slots[index].lowerable and choices.of[user].lowered and index not in choices.of[user].scaled
        else None
        for user, index in tape.restored.uses
    }
    only = wanted.pop() if len(wanted) == 1 else None
    if only and not only[1] and all(device_of(node).has_kernel(node, only[0]) for node in tape[1:]):
        choices.of.update(dict.fromkeys(tape[1:], Choice(_REASON, dtype=only[0])))
        choices.narrowed_lists[tape.entry] = only[0]
