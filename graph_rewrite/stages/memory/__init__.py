"""Shortens the lives of large tensors, above all the float32 ones that the backward pass reads.

A tensor that would wait long for its next reader is dropped, and computed again just before that
reader from smaller tensors that are kept instead. Only cheap ops that always give the same result are
repeated, so no number changes. Control dependencies then hold the large ops to an order that needs
little memory; they also keep Grappler from merging a repeat with its original.
"""

from __future__ import annotations

from typing import Iterator

from castwise.graph_rewrite.analysis.control_dependencies import ControlDependencies
from castwise.graph_rewrite.analysis.memory import buffers
from castwise.graph_rewrite.analysis.memory.schedule import Large, frugal_order
from castwise.graph_rewrite.graph.body import Body
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.stages import Context, Reach, Stage, each_body

from .order import Timeline
from .patches import Drop, Recompute, Wait
from .storage import Storage

# A body in which less than this could be freed is left alone.
WORTHWHILE_BYTES = 64 << 20
# Where the stage would slow a step down, it has to free this much of the device's memory.
_SHARE_OF_MEMORY = 1 / 4
_SMALLEST_BYTES = 128 << 10


def decide(body: Body, context: Context) -> Iterator[Recompute | Drop | Wait]:
    # `auto` is after speed alone, and XLA fuses and orders the ops by itself.
    if context.options.mode.automatic or context.is_compiled(body):
        return
    sizes = buffers.tensor_bytes(body.analysed)
    worthwhile = WORTHWHILE_BYTES
    if _costs_speed(context):
        sizes = {tensor: size for tensor, size in sizes.items() if not tensor.guessed}
        worthwhile = max(worthwhile, int(_SHARE_OF_MEMORY * context.machine.memory()))
    if sum(size for size in sizes.values() if size >= _SMALLEST_BYTES) < worthwhile:
        return
    graph = body.sized()
    goals = _goals(body)
    dependencies = ControlDependencies(graph, goals)
    needed = [node for node in graph if dependencies.is_needed(node)]
    large = Large(graph.nodes, _SMALLEST_BYTES)
    order = frugal_order(needed, large)
    pinned = graph.fed.union(*goals)
    storage = Storage(graph, order, large, pinned)
    if storage.saved >= worthwhile:
        yield from Timeline(graph, large, dependencies, storage).patches(order, pinned)


def _costs_speed(context: Context) -> bool:
    """Whether recomputing would slow the step. In native 16 bits it shows, and tensors are small already."""
    where = context.machine.device()
    is_native = context.options.dtype_on(where) in where.fast
    return is_native and not context.options.limits_memory


def _goals(body: Body) -> list[list[Node]]:
    """The groups of nodes that may be run separately: each fetch of a graph, or a function as a whole."""
    goals = [body.graph.by_name[name] for name in body.must_run()]
    if body.is_function:
        return [[*goals, *(node for node in body.graph if node.op == "_Retval")]]
    return [[goal] for goal in goals]


STAGE = Stage("memory", Reach.LOWERED, each_body(decide))
