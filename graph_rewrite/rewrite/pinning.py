"""Leaves marks for the passes of outer settings, which come later and may find the calls inlined."""

from __future__ import annotations

from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.marks import KEEP_DTYPE, PINNED
from castwise.graph_rewrite.graph.scopes import Scopes

from .builder import Builder


def mark(body: Body, claimed: Scopes | None) -> None:
    """Marks the float32 nodes that a call in `keep_dtype_scope` leads to, and those in `claimed`."""
    build = None
    for node in body.graph:
        is_kept = body.keeps(node)
        if not (is_kept or (claimed and claimed.cover(body, node))) or node.op in ("_Arg", "_Retval"):
            continue
        name = KEEP_DTYPE if is_kept else PINNED
        if name not in node.proto.attr and (node.data() or node.results()):
            build = build or Builder(body.graph)
            build.edit(node.name).attr[name].i = 1
    if build:
        body.graph = body.graph.with_nodes(build.nodes())
