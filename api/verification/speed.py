"""Times 16 bits against float32 on this CPU: each matrix op alone, and in doubt the whole graph."""

from __future__ import annotations

import functools
import math
import statistics
import time
from typing import Any, Callable, Mapping, NamedTuple, Tuple

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from castwise.base.tf import eager_ops
from castwise.graph_rewrite import bridge
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.devices.device import local_cpu
from castwise.graph_rewrite.graph import naming, opinfo, own_matmul, precision, sizes
from castwise.graph_rewrite.graph.view import Node
from castwise.graph_rewrite.options.findings import Kept
from castwise.graph_rewrite.survey import Lowering

# A candidate must be this much faster, so that noise does not choose.
MARGIN = 1.02
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 60
# Ops go back to float32 if each is this much slower, and together they lose this share of all ops' time.
_SLOWER, _SIGNIFICANT = 1.15, 0.03
# Ops that gain less by themselves are too small to fill the cores, and the ops between them decide.
_CLEAR_GAIN = 1.5
# Larger ops are timed at these sizes, which takes less time and memory.
_LONGEST_AXIS, _LARGEST_BATCH = 512, 4
_ROUNDS_FOR_BAD_NEWS, _SECONDS_FOR_AN_OP = 6, 0.2

Sizes = Tuple[int, ...]


class MatrixTimes(NamedTuple):
    """The seconds of a call's matrix ops, by the plan without `slow`, and in float32."""

    slow: list[Kept]
    mixed: float
    float32: float
    # Whether they gain little, or less than casting all their tensors would take.
    is_in_doubt: bool


def time_matrix_ops(program: Program, lowered: Mapping[Node, Lowering]) -> MatrixTimes:
    runs, times, casts = program.runs(), {}, {}
    for node, lowering in lowered.items():
        if lowering.is_timed and lowering.pays and node.op in opinfo.ALLOW:
            body = program.flow.body[node]
            once = None if body.compiled else _seconds(node, lowering.dtype)
            if once is None:
                return MatrixTimes([], 0, 0, True)
            times[node] = tuple(seconds * node.runs * runs[body] for seconds in once)
            form = _own_form(node, lowering.dtype)
            packed = (form and sizes.elements(node.inputs[form.packed].shape_hint)) or 0
            casts[node] = local_cpu().costs.cast(sizes.traffic(node) - packed) / 1e6 * node.runs * runs[body]
    float32 = sum(wide for wide, _ in times.values())
    slow = {
        node: f"it takes {narrow / wide:.1f} times as long"
        for node, (wide, narrow) in times.items()
        if narrow > _SLOWER * wide + casts[node]
    }
    if sum(times[node][1] - times[node][0] for node in slow) < _SIGNIFICANT * float32:
        slow = {}
    mixed = sum(wide if node in slow else narrow for node, (wide, narrow) in times.items())
    rest = [node for node in times if node not in slow]
    reason = "at your sizes, it is slower in 16 bits"
    kept = [Kept(naming.as_written(node.name), reason, detail, True) for node, detail in slow.items()]
    is_narrow = float32 - mixed < sum(map(casts.__getitem__, rest)) or float32 < _CLEAR_GAIN * mixed
    return MatrixTimes(kept, mixed, float32, bool(rest) and is_narrow)


def _own_form(node: Node, dtype: str) -> own_matmul.Form | None:
    form = own_matmul.form(node, local_cpu().has_amx) if dtype == precision.BFLOAT16 else None
    return form if form and bridge.loads(own_matmul.OP) else None


def _seconds(node: Node, dtype: str) -> tuple[float, float] | None:
    """One run of the op in float32, and one in `dtype`. None if its sizes are unknown."""
    tensors = [*node.data(), node.outputs[0]]
    if node.op not in opinfo.MATMULS | opinfo.CONVOLUTIONS | {"Einsum"}:
        return None
    if any(tensor.guessed or tensor.shape_hint is None for tensor in tensors):
        return None
    shapes = [tuple(tensor.shape_hint or ()) for tensor in tensors]
    smaller, share = _smaller(node, shapes)
    attributes = {key: value for key, value in node.proto.attr.items() if not key.startswith("_")}
    lowerable = tuple(
        slot.attribute if slot.lowerable else "" for slot in (*node.slots, node.outputs[0].slot)
    )
    proto = NodeDef(op=node.op, attr=attributes).SerializeToString(deterministic=True)
    measured = _measured(proto, lowerable, smaller, dtype, _own_form(node, dtype))
    return measured and (measured[0] / share, measured[1] / share)


def _smaller(node: Node, shapes: list[Sizes]) -> tuple[tuple[Sizes, ...], float]:
    """The shapes of the operands and the result to time, and their share of the op's arithmetic."""
    if node.op in opinfo.CONVOLUTIONS:
        kernel = (
            len(shapes) - 1
            if node.op in opinfo.CONV_FILTER_GRADIENTS
            else int(node.op not in opinfo.CONV_INPUT_GRADIENTS)
        )
        batch = shapes[1 if kernel == 0 else 0][0]
        cut = min(batch, _LARGEST_BATCH)
        return tuple(s if i == kernel else (cut, *s[1:]) for i, s in enumerate(shapes)), cut / max(
            batch, 1
        ) or 1
    smaller = tuple(tuple(min(size, _LONGEST_AXIS) for size in shape) for shape in shapes)
    # Each axis of a product is in two of its three tensors, but for those of a batch, which are short.
    share = sizes.product(map(sizes.product, smaller)) / max(sizes.product(map(sizes.product, shapes)), 1)
    return smaller, math.sqrt(share) or 1


@functools.lru_cache(maxsize=4096)
def _measured(
    proto: bytes,
    lowerable: tuple[str, ...],
    shapes: tuple[Sizes, ...],
    dtype: str,
    form: own_matmul.Form | None,
) -> tuple[float, float] | None:
    def prepared(name: str) -> Callable[[], float]:
        node, enum = NodeDef.FromString(proto), precision.ENUM.get(name, tf.float32.as_datatype_enum)
        for attribute in filter(None, lowerable):
            node.attr[attribute].type = enum
        operands = (eager_ops.cast(tf.fill(shape, 0.01), enum) for shape in shapes)
        # The one input that is no operand is the shape of a gradient's result.
        inputs = [next(operands) if attribute else tf.constant(shapes[-1]) for attribute in lowerable[:-1]]
        if form and name == dtype:
            ordered = [inputs[index] for index in form.order]
            attributes = own_matmul.attributes(form, node.op, enum, not form.sums_examples)
            attributes["Tin"] = [*map(eager_ops.type_of, ordered)]
            return timed(
                functools.partial(eager_ops.run, own_matmul.OP, ordered, sum(attributes.items(), ()))
            )
        return timed(functools.partial(eager_ops.run, node.op, inputs, eager_ops.attributes(node)))

    try:
        sides = prepared(precision.FLOAT32), prepared(dtype)
        wide: list[float] = []
        narrow: list[float] = []
        # The first run prepares the kernel. The machine may be busy, so bad news has to be confirmed.
        while len(wide) < (2 if not wide or min(narrow) < min(wide) else _ROUNDS_FOR_BAD_NEWS):
            wide.append(sides[0]())
            narrow.append(sides[1]())
            if min(wide) * len(wide) > _SECONDS_FOR_AN_OP:
                break
    except tf.errors.OpError:
        return None
    return min(wide), min(narrow)


def timed(action: Callable[[], Any]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return seconds


def time_pair(
    baseline: Callable[[], float],
    candidate: Callable[[], float],
    fewest_in_doubt: int,
    seconds_in_doubt: float,
) -> tuple[float, float]:
    """Returns the baseline's seconds and the candidate's speed-up, as medians of interleaved rounds."""
    ratios: list[float] = []
    times, start = [], time.perf_counter()
    while len(ratios) < _MOST_ROUNDS:
        seconds = {
            side: side() for side in ((baseline, candidate) if len(ratios) % 2 else (candidate, baseline))
        }
        times.append(seconds[baseline])
        ratios.append(seconds[baseline] / seconds[candidate])
        is_over = len(ratios) >= fewest_in_doubt and time.perf_counter() - start > seconds_in_doubt
        if is_over or (len(ratios) >= _FEWEST_ROUNDS and _is_clear(ratios)):
            break
    return statistics.median(times), statistics.median(ratios)


def _is_clear(ratios: list[float]) -> bool:
    """Whether the median is further from the margin than the rounds' scatter explains."""
    logs = [math.log(ratio / MARGIN) for ratio in ratios]
    # A little above Student's t for 95%, since the question is asked after every round.
    errors = 2 + 5 / (len(logs) - 1)
    return abs(statistics.median(logs)) > errors * statistics.stdev(logs) / math.sqrt(len(logs))
