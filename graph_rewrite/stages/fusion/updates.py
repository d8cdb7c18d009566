"""Gathers the update of each variable into a group: its reads, its arithmetic and its writes.

An optimizer writes an update as a dozen ops, each a pass over memory. As one op it reads the gradient, the
slots and the variable once, and writes them in place. No optimizer is known by name.

A group runs in the turn of its last node, its *exit*. A node joins only if the group alone reads its
result, and all else that waits for it comes after the exit. So nothing overtakes a read or a write, and no
cycle arises.
"""

from __future__ import annotations

from typing import Hashable, Mapping

from castwise.graph_rewrite.graph.view import Graph, Node
from castwise.graph_rewrite.graph.walk import consumers, dependencies, reachable
from castwise.graph_rewrite.rewrite.pattern import Op

from . import extents, steps
from .grouping import Group

# On a small variable, a fused op takes as long as about this many stock ones.
_FEWEST_NODES = 4
# This bounds a program's scratch memory.
_MOST_NODES = 64
# Once a sparse op has used a variable, TensorFlow copies it for every read. A fused read does not.
_READ_AND_CAST = Op("Cast", Op("ReadVariableOp"))


def groups(graph: Graph, setting: Mapping[Node, Hashable], fetched: set[Node]) -> list[Group]:
    """`setting` has the nodes that may be fused, each with where and when it runs."""
    position = {node: index for index, node in enumerate(graph)}
    control_outputs: dict[Node, list[Node]] = {}
    for node in graph:
        for control in node.controls:
            control_outputs.setdefault(control, []).append(node)
    exit_of: dict[Node, Node] = {}
    members: dict[Node, list[Node]] = {}

    def exit_to_join(node: Node) -> Node | None:
        users = consumers(node)
        later = control_outputs.get(node, [])
        # A write hands its value on to the next op on the same variable.
        linked = users or [other for other in later if _share_variable(node, other)]
        last = exit_of.get(min(linked, key=position.__getitem__)) if linked else None
        if last is None or setting[node] != setting[last] or len(members[last]) >= _MOST_NODES:
            return None
        if (users and node in fetched) or _shape(node) != _shape(last):
            return None
        is_private = all(exit_of.get(user) is last for user in users)
        is_in_time = all(exit_of.get(other) is last or position[other] > position[last] for other in later)
        return last if is_private and is_in_time else None

    for node in reversed(graph.nodes):
        if node not in setting or steps.is_final(node) or not _shape(node):
            continue
        if node.op == "AssignVariableOp" and not _follows_read(node):
            continue
        ends = node.op in steps.WRITES or (_READ_AND_CAST.match(node) and extents.is_large(node.inputs[0]))
        last = exit_to_join(node) or (node if ends else None)
        if last:
            exit_of[node] = last
            members.setdefault(last, []).append(node)

    found = []
    for last, backwards in members.items():
        nodes = backwards[::-1]
        if len(nodes) >= (2 if extents.is_large(last.inputs[-1]) else _FEWEST_NODES):
            controls = {control for node in nodes for control in node.controls}.difference(nodes)
            found.append(Group(nodes, nodes, sorted(controls, key=position.__getitem__)))
    return found[::-1]


def _shape(node: Node) -> tuple[int, ...] | None:
    return (node.inputs[1] if node.op in steps.WRITES else node.outputs[0]).shape_hint


def _share_variable(write: Node, other: Node) -> bool:
    return write.op in steps.WRITES and other.op in steps.ON_VARIABLES and other.inputs[0] is write.inputs[0]


def _follows_read(assignment: Node) -> bool:
    """Whether the variable is sure to exist. A first assignment would have to create it."""
    before = reachable(dependencies(assignment), dependencies, _MOST_NODES)
    return any(_share_variable(assignment, node) for node in before)
