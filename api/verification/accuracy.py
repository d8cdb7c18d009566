"""Finds the ops that lose too much on a call's data.

A deep untrained network magnifies any noise, so comparing whole steps would condemn healthy ones. Each matrix
op is therefore judged alone, on float32's inputs. That cannot see harm that is done later, so results, loops
and subtractions that cancel are also compared after a second run, which has the plan's roundings.

Training often passes through a phase in which the hidden values of all examples are nearly alike. Once a step
has passed its first check, and while its inputs do, that is a fault only if the second run shows harm.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, NamedTuple

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from castwise.base.amounts import percent
from castwise.graph_rewrite.analysis.program import Program
from castwise.graph_rewrite.graph import functions, naming, opinfo, precision
from castwise.graph_rewrite.graph.view import Node, Tensor
from castwise.graph_rewrite.graph.walk import reachable, skip
from castwise.graph_rewrite.options.findings import RAW_INPUTS, Kept
from castwise.graph_rewrite.policy import Range
from castwise.graph_rewrite.survey import Lowering

from .effects import Effects, changes_variable
from .runs import DIFFERENCES, Reference, Rounded
from .slicing import Dependencies, Slice

# Healthy layers stay below 0.03, and one that reads latitudes has 0.4.
OP_TOLERANCE = 0.1
_RESULT_TOLERANCE = 0.05
# Noise of this size in a residual adds 6% to a squared loss.
_DIFFERENCE_TOLERANCE = 0.25
# A subtraction is looked at once it has cancelled all but this many of a type's bits.
_BITS_LEFT = 4
# An op that runs this often may be part of a recurrence.
_RECURRENT = 16

Lowered = Mapping[Node, Lowering]


class Outcome(NamedTuple):
    kept: list[Kept]
    # The largest error of a matrix op that stays lowered, and of a result if those were compared.
    op_error: float
    result_error: float | None
    # How many of the lowered matrix ops of the forward pass ran, and how many there are.
    reached: int
    total: int
    is_conclusive: bool


class Sites:
    """What to run and to compare, for one program and the ops that are `lowered` in it."""

    def __init__(self, program: Program, lowered: Lowered) -> None:
        flow = self._flow = program.flow
        backward = self.backward = {
            node for node in flow.body if node in program.backward.ops or naming.differentiated(node.name)
        }
        self.forward = [node for node in lowered if node not in backward and node.op in opinfo.ALLOW]
        self.reading_raw_inputs = program.roles.reading_raw_inputs()
        noisy = set(reachable(_outputs(self.forward), flow.results))
        after_gradients = Dependencies(program).after(backward) if backward else set()
        writes = [node for node in flow.body if changes_variable(node) or opinfo.info(node.op).writes]
        is_training = self.is_training = not after_gradients.isdisjoint(writes)
        self.writes = [node for node in writes if changes_variable(node) and node not in after_gradients]
        before_matrix_ops = set(reachable(_outputs(flow.nodes(opinfo.ALLOW)), flow.sources))

        def is_watched(tensor: Tensor) -> bool:
            # The weights' gradients would take as much memory as a float32 step.
            is_cheap = tensor not in after_gradients or tensor in before_matrix_ops
            is_cheap |= tensor.shape == () and not is_training
            return (
                is_cheap and tensor in noisy and tensor.slot.dtype == DT_FLOAT and tensor.node not in backward
            )

        self.differences = set(filter(is_watched, _outputs(flow.nodes(DIFFERENCES))))
        results = (tensor for tensor in program.outputs if tensor.shape == () or not is_training)
        self.results = set(filter(is_watched, results))
        # A loop's result is compared only if something else needs it.
        self.loop_results = set(filter(is_watched, _outputs(flow.nodes((*functions.LOOPS, *opinfo.EXITS)))))

    @property
    def targets(self) -> list[Tensor]:
        return [*(node.outputs[0] for node in self.forward), *self.differences, *self.results]

    def lowered_before(self, tensors: Iterable[Tensor], lowered: Lowered) -> set[Node]:
        return {tensor.node for tensor in reachable(tensors, self._flow.sources) if tensor.node in lowered}

    def without(self, kept: Iterable[Node], lowered: Lowered) -> Lowered:
        """What is still lowered when these are not. An infer-list op follows the matrix ops before it."""
        rest = lowered.keys() - set(kept)
        matrix_ops = (node for node in rest if node.op in opinfo.ALLOW)
        fed = reachable(matrix_ops, lambda node: (u for t in node.outputs for u, _ in t.uses if u in rest))
        return {node: lowered[node] for node in fed}


def _outputs(nodes: Iterable[Node]) -> list[Tensor]:
    return [tensor for node in nodes for tensor in node.outputs]


class Inspection:
    """One check of one call. `effects` makes the state of a run, and `given` has the program's inputs."""

    def __init__(
        self,
        program: Program,
        sites: Sites,
        part: Slice,
        effects: Callable[[], Effects],
        given: Mapping[Tensor, Any],
    ) -> None:
        self._program, self._sites, self._slice, self._effects, self._given = (
            program,
            sites,
            part,
            effects,
            given,
        )
        self._kept: dict[Node, Kept] = {}

    def run(self, lowered: Lowered, is_first: bool) -> Outcome:
        """After the first check, the second run is made only if the first gives a reason to."""
        sites = self._sites
        watched = sites.differences | sites.results | sites.loop_results
        reference = Reference(self._slice, self._effects(), lowered, watched, self._program.roles)
        reference.run(self._program.roots[-1], self._given)
        lossy = [n for n, error in reference.errors.items() if error > OP_TOLERANCE and lowered[n].is_open]
        is_phase = sites.is_training and not is_first and sites.reading_raw_inputs.isdisjoint(lossy)
        doubted = lossy if is_phase else []
        self._judge_alone(reference, lowered, [] if is_phase else lossy)
        forward = [node for node in sites.forward if node in lowered]
        lowered = sites.without(self._kept, lowered)
        bits = min((precision.SIGNIFICANT_BITS[lowering.dtype] for lowering in lowered.values()), default=0)
        limits = dict.fromkeys(sites.results | sites.loop_results, _RESULT_TOLERANCE)
        cancelling = [t for t, factor in reference.cancellations.items() if factor > 2 ** (bits - _BITS_LEFT)]
        limits = {**dict.fromkeys(cancelling, _DIFFERENCE_TOLERANCE), **limits}
        is_recurrent = any(reference.counts[node] >= _RECURRENT for node in reference.errors)
        is_compared = lowered and limits and (is_first or doubted or cancelling or is_recurrent)
        errors = self._judge_together(reference, lowered, limits) if is_compared else {}
        return Outcome(
            list(self._kept.values()),
            max(
                map(reference.errors.__getitem__, reference.errors.keys() - {*self._kept, *doubted}),
                default=0,
            ),
            max((errors[tensor] for tensor in sites.results if tensor in errors), default=None),
            len(reference.errors),
            len(forward),
            reference.has_spread or not reference.errors,
        )

    def _keep(self, node: Node, reason: str, detail: str) -> None:
        self._kept.setdefault(node, Kept(naming.as_written(node.name), reason, detail))

    def _judge_alone(self, reference: Reference, lowered: Lowered, lossy: list[Node]) -> None:
        def keep_if_too_large(nodes: Iterable[Node]) -> None:
            for node in nodes:
                peak = reference.peaks.get(node, 0)
                if lowered[node].is_open and Range(peak, peak).overflows(lowered[node].dtype):
                    self._keep(
                        node, "on your data, a value is too large for 16 bits", f"it reached {peak:.3g}"
                    )

        keep_if_too_large(reference.errors)
        for node in lossy:
            error = percent(reference.errors[node])
            detail = f"in {lowered[node].dtype} its error is {error} of its result's spread"
            self._keep(node, "on your data, it loses too much in 16 bits", detail)
        keep_if_too_large(
            n for n in self._sites.without(self._kept, lowered) if n not in self._sites.backward
        )
        unreached = [node for node in self._sites.forward if node in lowered and node not in reference.errors]
        for node in filter(self._sites.reading_raw_inputs.__contains__, unreached):
            if lowered[node].is_open and lowered[node].is_automatic:
                self._keep(node, RAW_INPUTS, "")

    def _judge_together(
        self, reference: Reference, lowered: Lowered, limits: Mapping[Tensor, float]
    ) -> dict[Tensor, float]:
        """Keeps ever more ops in float32, the likeliest first, until all is within `limits`."""

        def errors_without(kept: list[Node]) -> dict[Tensor, float]:
            run = Rounded(self._slice, self._effects(), self._sites.without(kept, lowered), reference)
            run.run(self._program.roots[-1], self._given)
            return run.errors

        def failing(errors: dict[Tensor, float]) -> list[Tensor]:
            return [tensor for tensor, error in errors.items() if error > limits.get(tensor, error)]

        first = errors = errors_without([])
        failed = failing(first)
        before = self._sites.lowered_before(failed, lowered)
        suspects = [
            node for node in reversed(list(reference.errors)) if node in before and lowered[node].is_open
        ]
        suspects.sort(key=lambda node: (reference.errors[node] <= OP_TOLERANCE, -reference.counts[node]))
        count = 0
        while count < len(suspects) and failing(errors):
            count = min(2 * count or 1, len(suspects))
            errors = errors_without(suspects[:count])
        for node in suspects[:count]:
            worst = max(failed, key=first.__getitem__)
            what = naming.as_written(skip(worst, ("Identity",)).node.name)
            detail = f"in {lowered[node].dtype}, {what} is {percent(first[worst])} off"
            self._keep(node, "on your data, a later op magnifies its rounding", detail)
        return errors
