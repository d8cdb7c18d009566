"""Replaces chains of cheap ops on large CPU tensors by ops that run each chain in one pass over memory."""

from __future__ import annotations

from typing import Iterator

from castwise.graph_rewrite.graph import opinfo, own_matmul
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Graph, Names, Node
from castwise.graph_rewrite.graph.walk import consumers, reachable
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

from . import candidates, extents, steps, updates
from .grouping import Group, Grouping
from .patches import Fuse

_REASON = "a chain of cheap ops on large tensors runs as one op, in one pass over memory"
_UPDATE = "a variable's update runs as one op, in place and in one pass over memory"


def decide(body: Body, context: Context) -> Iterator[Fuse]:
    has_matmul = any(map(own_matmul.is_bare, body.graph))
    if not context.runs_here(body) or not (has_matmul or extents.has_large(body.analysed)):
        return
    graph = body.sized()
    # A function returns its values through _Retval nodes. Whatever else it names only has to run.
    fetched = set() if body.is_function else graph.fetched
    must_run = map(graph.by_name.__getitem__, body.must_run())
    targets = {node for node in must_run if body.is_function or not node.outputs}
    setting = candidates.settings(body, context, fetched)
    elementwise = {node: where for node, where in setting.items() if steps.is_elementwise(node)}
    groups = updates.groups(graph, elementwise, fetched)
    taken = {node for group in groups for node in group.nodes}
    in_chains = candidates.for_chains(node for node in setting if node not in taken)
    grouping = Grouping(graph, in_chains, setting, fetched | targets, groups)
    groups += [group for group in grouping.groups() if _gains(group)]
    if groups and context.may_hold(body, "CastwiseFused"):
        yield from _patches(graph, grouping, groups, fetched, targets)


def _gains(group: Group) -> bool:
    """Whether fusing pays. Alone, only reductions and 16-bit arithmetic gain, over slow stock kernels."""
    first, *others = group.nodes
    if others or steps.reduces_rows(first) or (first.op in steps.REDUCTIONS and steps.is_final(first)):
        return True
    return first.op in opinfo.ARITHMETIC and first.outputs[0].slot.dtype in steps.ROUNDING


def _patches(
    graph: Graph, grouping: Grouping, groups: list[Group], fetched: set[Node], targets: set[Node]
) -> Iterator[Fuse]:
    gone = {node for group in groups for node in group.nodes}
    kept = [node for node in graph if node not in gone]
    read = fetched | {tensor.node for node in kept for tensor in node.inputs}
    for group in groups:
        read |= {tensor.node for node in group.nodes for tensor in node.inputs}.difference(group.nodes)
    roots = {root for group in groups for root in group.roots}
    stored = {root for root in roots if root.outputs and (root in read or not consumers(root))}

    def replacements(node: Node) -> list[Node]:
        return grouping.control_replacements(node) if node in gone and node not in roots else []

    # A node that is gone may still be a control dependency, and then a NoOp stands in for it.
    controls = [control for node in kept for control in node.controls]
    controls += [control for group in groups for control in group.controls]
    awaited = gone.intersection(reachable([*targets, *controls], replacements)) - stored
    names = Names(graph.by_name)
    for group in groups:
        name = names.fresh(f"{group.roots[-1].name}/castwise_fused")
        # An inlined node may be in several groups, and the first of them leaves its stand-in.
        stand_ins = [(n.name, _names(replacements(n)) or (name,)) for n in group.nodes if n in awaited]
        awaited.difference_update(group.nodes)
        yield Fuse(
            name,
            _UPDATE if any(node.op in steps.WRITES for node in group.nodes) else _REASON,
            _names(group.nodes),
            _names([root for root in group.roots if root in stored]),
            _names(group.controls),
            tuple(stand_ins),
        )


def _names(nodes: list[Node]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)


STAGE = Stage("fusion", Reach.LOWERED, each_body(decide))
