"""Replaces chains of cheap ops on large CPU tensors by ops that run each chain in one pass over memory."""

from __future__ import annotations

from castwise.base import notices
from castwise.graph_rewrite.draft import Draft
from castwise.graph_rewrite.graph import lists
from castwise.graph_rewrite.graph.view import Graph, Names, Node
from castwise.graph_rewrite.plan import Edit
from castwise.graph_rewrite.stages.fusion import apply as writing
from castwise.graph_rewrite.stages.fusion import steps
from castwise.ops import loader

from . import candidates, extents, updates
from .grouping import Group, Grouping

_REASON = "a chain of cheap ops on large tensors runs as one op, in one pass over memory"
_UPDATE = "a variable's update runs as one op, in place and in one pass over memory"


def apply(draft: Draft) -> None:
    if not extents.has_large(draft.body.graph):
        return
    graph = draft.view()
    fed, fetched = ({graph.by_name[n.name] for n in nodes} for nodes in (draft.body.fed, draft.body.fetched))
    # A function returns its values through _Retval nodes. Whatever else it names only has to run.
    targets = set()
    if any(node.op in ("_Arg", "_Retval") for node in graph):
        named = draft.body.function.control_ret.values() if draft.body.function else ()
        targets, fetched = fetched.union(map(graph.by_name.__getitem__, named)), set()
    targets |= {node for node in fetched if not node.outputs}
    setting = candidates.settings(graph, draft, fed, fetched)
    groups = updates.groups(graph, setting, fetched)
    taken = {node for group in groups for node in group.nodes}
    in_chains = candidates.for_chains(node for node in setting if node not in taken)
    grouping = Grouping(graph, in_chains, setting, fetched | targets, groups)
    groups += [group for group in grouping.groups() if _gains(group)]
    if groups and draft.may_use_own_ops() and _op_loads():
        _replace(draft, graph, grouping, groups, fetched, targets)


def _gains(group: Group) -> bool:
    """Alone, only a sum or 16-bit arithmetic gains, since TensorFlow's kernels for those are slow."""
    first = group.nodes[0]
    if len(group.nodes) > 1 or first.op in steps.REDUCTIONS:
        return len(group.nodes) > 1 or steps.is_final(first)
    return first.op in lists.ARITHMETIC and first.outputs[0].slot.dtype in steps.ROUNDING


def _op_loads() -> bool:
    try:
        loader.fusion()
    except loader.BuildError as error:
        notices.warn_once(f"leaving chains of cheap ops unfused, which is slower: {error}")
        return False
    return True


def _replace(
    draft: Draft,
    graph: Graph,
    grouping: Grouping,
    groups: list[Group],
    fetched: set[Node],
    targets: set[Node],
) -> None:
    gone = {node for group in groups for node in group.nodes}
    kept = [node for node in graph if node not in gone]
    read = fetched | {tensor.node for node in kept for tensor in node.inputs}
    for group in groups:
        read |= {tensor.node for node in group.nodes for tensor in node.inputs}.difference(group.nodes)

    names = Names(graph.by_name)
    draft.nodes = [node.proto for node in kept]
    fused_into: dict[Node, str] = {}
    for group in groups:
        name = names.fresh(f"{group.roots[-1].name}/castwise_fused")
        stored = [root for root in group.roots if root.outputs and (root in read or not root.outputs[0].uses)]
        draft.nodes += writing.fused(group, name, stored)
        draft.edits.append(
            Edit(
                "fuse",
                name,
                _UPDATE if any(node.op in steps.WRITES for node in group.nodes) else _REASON,
                draft.body.name,
            )
        )
        fused_into.update(dict.fromkeys(group.roots, name))
        gone.difference_update(stored)

    awaited = [control for node in kept for control in node.controls]
    awaited += [node for node in graph if node in targets]
    awaited += [node for group in groups for node in group.waits]
    for node in awaited:
        if node in gone:
            gone.remove(node)
            instead = [] if node in fused_into else grouping.instead_of(node)
            draft.nodes.append(
                writing.stand_in(node, [other.name for other in instead] or [fused_into[node]])
            )
            awaited += instead

    missing = {node.name for node in gone}
    for node in kept:
        writing.forget_colocation(node.proto, missing)
