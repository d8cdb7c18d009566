"""Gives one type to a cuDNN op and the gradients that it saves a buffer for.

The buffer's layout depends on that type, and a cast would corrupt it.
"""

from __future__ import annotations

from typing import NamedTuple

from castwise.graph_rewrite.graph import opinfo
from castwise.graph_rewrite.graph.view import Graph, Node

from .choice import Choice, Choices

_GRADIENTS = opinfo.NORM_GRADIENTS | opinfo.RECURRENT_GRADIENTS
# Every such op gives what it saves after its first three results.
_SAVED = slice(3, None)
_CARRIER = "it hands on a buffer that must not be cast"
_UNPAIRED = Choice("it and its gradient share a buffer, and cannot both be lowered")


class _Pair(NamedTuple):
    # The forward op comes first. A gradient whose forward op is elsewhere stands alone.
    ops: list[Node]
    # The Identity ops that pass a buffer on under the ops' float type.
    carriers: list[Node]
    # False if the buffer comes from, or goes to, anything else.
    is_whole: bool


def join(graph: Graph, choices: Choices) -> dict[Node, Node]:
    """Decides each pair. Returns the candidates that must wait for a norm's type, each with that norm."""
    pairs = [
        _pair_of(node, graph) for node in graph if node.op in opinfo.NORMS or node.op in opinfo.RECURRENT
    ]
    paired = {node for pair in pairs for node in pair.ops}
    pairs += [_Pair([node], [], False) for node in graph if node.op in _GRADIENTS and node not in paired]
    return {node: pair.ops[0] for pair in pairs for node in _join(pair, choices)}


def _pair_of(forward: Node, graph: Graph) -> _Pair:
    ops, carriers, is_whole = [forward], [], True
    pending = [(tensor, tensor.slot.lowerable) for tensor in forward.outputs[_SAVED]]
    for tensor, has_type in pending:
        for user, _ in tensor.uses:
            if user.op == "Identity" and user not in graph.fed and user not in graph.fetched:
                carriers += [user] * has_type
                pending.append((user.outputs[0], has_type))
            elif user.op not in _GRADIENTS:
                is_whole &= user.op in opinfo.IGNORE_VALUES
            elif user not in ops:
                ops.append(user)
    return _Pair(ops, carriers, is_whole)


def _join(pair: _Pair, choices: Choices) -> list[Node]:
    members = [*pair.ops, *pair.carriers]
    wanted = [choices.candidates.get(node) or choices.of[node] for node in members]
    # Emulation would round the buffer, which a recurrent op gives under its float type.
    is_exact = pair.ops[0].op in opinfo.NORMS or not any(choice.emulated for choice in wanted)
    agree = len({choice.dtype for choice in wanted[: len(pair.ops)]}) == 1 and wanted[0].lowered
    can_lower = pair.is_whole and is_exact and agree
    if can_lower and pair.ops[0] in choices.candidates:
        choices.candidates.update(zip(members, wanted))
        return members[1:]
    for node, choice in zip(members, wanted):
        choices.candidates.pop(node, None)
        if can_lower:
            choices.of[node] = choice if node in pair.ops else wanted[0]._replace(reason=_CARRIER)
            continue
        choices.open_to_rules.discard(node)
        choices.of[node] = _UNPAIRED if choice.lowered or choice.round_results else choice
        # Grappler may yet inline a pair's two functions, and offer the graph again.
        (choices.to_mark.add if pair.is_whole else choices.to_mark.discard)(node)
        if choice.lowered and is_exact and not pair.is_whole and node.op in opinfo.ALLOW:
            choices.apart.append(node)
    return []
