"""Leaves marks for the passes of outer settings, which come later and may find the calls inlined."""

from __future__ import annotations

from .body import Body
from .marks import KEEP_DTYPE, PINNED
from .output import Output
from .scopes import Scopes


def mark(body: Body, claimed: Scopes | None) -> None:
    """Marks the float32 nodes that a call in `keep_dtype_scope` leads to, and those in `claimed`."""
    output = None
    for node in body.graph:
        is_kept = body.keeps(node)
        if not (is_kept or (claimed and claimed.cover(body, node))) or node.op in ("_Arg", "_Retval"):
            continue
        name = KEEP_DTYPE if is_kept else PINNED
        if name not in node.proto.attr and (node.data() or node.results()):
            output = output or Output(body.graph)
            output.edit(node.name).attr[name].i = 1
    if output:
        body.graph = body.graph.with_nodes(output.nodes())
