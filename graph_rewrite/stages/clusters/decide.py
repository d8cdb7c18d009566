"""A function that XLA compiles as a whole has XLA's numbers without castwise too, and is left alone."""

from __future__ import annotations

from typing import Iterator

from castwise.graph_rewrite.graph import lists
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.stages import Context

from .edits import ATTRIBUTE, Exclude


def decide(body: Body, context: Context) -> Iterator[Exclude]:
    for node in body.graph if context.options.xla and not body.compiled else ():
        if lists.RANDOM.match(node.op) and ATTRIBUTE not in node.proto.attr:
            yield Exclude(node.name, "a random op stays outside XLA's clusters, and so keeps its numbers")
