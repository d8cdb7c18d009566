"""The Plan: what the pass decided and why, as plain data. A change that is not in it is not made."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Optional, Tuple

from castwise.base import files
from castwise.graph_rewrite.graph import naming
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16, FLOAT32

from . import records, report

# The reason of an op that is no news to the user.
ALREADY_CHOSEN = "castwise has chosen its type already, in an inner function or an earlier run"
_FORMAT = "castwise-plan"
_VERSION = 3
_LARGEST_FILE = 256 << 20
_SHAPES_SHOWN = 6
_HINTS_SHOWN = 5
# An op is named from this share of the matrix FLOPs on. Rules are advised while they can gain the second.
_NOTABLE, _WORTH_A_RULE = 0.001, 0.01


# `records` reads these annotations at run time, so they have the form that Python 3.7 can evaluate.
class Decision(NamedTuple):
    """What became of one op."""

    name: str
    op: str
    # The float type that it computes in; empty if it has no float inputs or results.
    dtype: str
    # The kind of reason, shared by many ops, and what is particular to this one.
    reason: str
    detail: str = ""
    # True if this pass changed its type.
    lowered: bool = False
    # True if it runs the float32 kernel between roundings to `dtype`.
    emulated: bool = False
    # Only matrix ops have FLOPs, which count every trip of a loop; 0 where their shapes are unknown.
    flops: Optional[int] = None
    # The library function that holds it; empty in the main graph.
    function: str = ""
    inputs: Tuple[str, ...] = ()
    # Which use of that function it is in: an index into the plan's `calls`.
    call: int = 0
    # The type of its results, if not `dtype`: float32 for a lowered op, or 16 bits for a float32 one.
    results: str = ""
    # True if it gets a mark that tells a later pass that its type is castwise's choice.
    settled: bool = False
    # For a float32 matrix op, the rule that would lower it; empty if none would, or to no good.
    remedy: str = ""

    @property
    def is_change(self) -> bool:
        return self.lowered or self.settled or bool(self.results)


class Edit(NamedTuple):
    """A change to the graph other than an op's type."""

    kind: str
    name: str
    reason: str
    function: str = ""
    call: int = 0
    # The stage that makes it, and all that this needs to know, as names and values. See rewrite/patch.py.
    stage: str = ""
    change: Tuple[Tuple[str, Any], ...] = ()


class Call(NamedTuple):
    """The main graph, or one use of a function. Each use is planned for what it is passed."""

    function: str
    # The names of the calls that lead to it, the first way that was found.
    path: str
    # For each call that it makes, the node's name and an index into the plan's `calls`.
    callees: Tuple[Tuple[str, int], ...]


class Hint(NamedTuple):
    """A matrix op in float32, with its share of the matrix FLOPs and the policy that would lower it."""

    op: Decision
    share: float
    policy: str

    def __str__(self) -> str:
        detail = f" ({self.op.detail})" if self.op.detail else ""
        remedy = f"\n{'':9}  to lower it: policy={self.policy}" if self.policy else ""
        return f"{self.share:7.1%}  {self.op.name}: {self.op.reason}{detail}{remedy}"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """`print(plan)` gives a summary; `plan["dense/MatMul"]` one op's decision. It iterates over names."""

    graph: str
    precision_mode: Optional[str]
    device: str
    decisions: Tuple[Decision, ...]
    edits: Tuple[Edit, ...] = ()
    casts: int = 0
    # Why nothing was lowered, if nothing was.
    why_unchanged: str = ""
    # The shape that was planned for, for each tensor whose size the graph leaves open.
    assumed_shapes: Tuple[Tuple[str, Tuple[int, ...]], ...] = ()
    skipped_stages: Tuple[str, ...] = ()
    warnings: Tuple[str, ...] = ()
    # What applying it takes, which version 1 lacks: the graph's hash, the nodes that are fed and fetched,
    # and the main graph followed by the functions that it calls.
    digest: str = ""
    feeds: Tuple[str, ...] = ()
    fetches: Tuple[str, ...] = ()
    calls: Tuple[Call, ...] = ()
    # Whether it is for XLA's auto-clustering.
    xla: bool = False
    notes: Tuple[str, ...] = ()
    # Where float16 gradients get to with no scale: "update" or "output". Empty unless 0.1.0 made the plan.
    unscaled: str = ""
    # What the run-time check has measured, or why it has not. Empty before version 3.
    measured: str = ""
    # From its latest run: the largest relative error, and the speed over float32's if that was timed.
    error: Optional[float] = None
    speedup: Optional[float] = None

    def __iter__(self) -> Iterator[str]:
        return (decision.name for decision in self.decisions)

    def __getitem__(self, name: str) -> Decision:
        for decision in self.decisions:
            if decision.name == name:
                return decision
        raise KeyError(f"the plan has no op named {name!r}")

    @property
    def lowered(self) -> list[Decision]:
        """The decision for each op that computes in 16 bits."""
        return [decision for decision in self.decisions if decision.lowered]

    @property
    def matrix_ops(self) -> list[Decision]:
        """The decision for each matmul and convolution."""
        return [decision for decision in self.decisions if decision.flops is not None]

    @property
    def flops_lowered(self) -> float:
        """The share of matrix FLOPs in 16 bits. An op of unknown size counts as an average one."""
        shares = self._shares()
        low = [share for op, share in shares if op.dtype in (FLOAT16, BFLOAT16)]
        return sum(low) / sum(share for _, share in shares) if low else 0.0

    def _shares(self) -> list[tuple[Decision, float]]:
        matrix_ops = self.matrix_ops
        known = [op.flops for op in matrix_ops if op.flops]
        average = sum(known) / len(known) if known else 1.0
        return [(op, (op.flops or average) / (average * len(matrix_ops))) for op in matrix_ops]

    def _hints(self) -> list[Hint]:
        """The matrix ops that are left in float32, the largest first."""
        left = sorted(
            (pair for pair in self._shares() if pair[0].dtype == FLOAT32), key=lambda pair: -pair[1]
        )
        selectors = naming.Selectors(op.name for op in self.matrix_ops)
        hints, to_gain = [], self._share_open_to_rules()
        for op, share in left:
            helps = op.remedy and share >= _NOTABLE and to_gain >= _WORTH_A_RULE
            policy = json.dumps({"nodes": {selectors.of(op.name): op.remedy}}) if helps else ""
            hints.append(Hint(op, share, policy))
            to_gain -= share * bool(op.remedy)
        return hints

    def _share_open_to_rules(self) -> float:
        return sum(share for op, share in self._shares() if op.remedy)

    def _verdict(self) -> str:
        """What to say in place of advice."""
        is_futile = self.matrix_ops and self._share_open_to_rules() < _WORTH_A_RULE
        return "No rule would make it faster." if is_futile else ""

    def headline(self) -> str:
        """The line that castwise logs for the graph."""
        lowered = self.lowered
        compiled = "; XLA compiles it, so its first step will be slow" if self.xla and self.matrix_ops else ""
        if not lowered:
            return f"{self.graph}: nothing lowered: {self.why_unchanged}{compiled}"
        types = " and ".join(sorted({decision.dtype for decision in lowered}))
        emulated = " (emulated)" if any(decision.emulated for decision in lowered) else ""
        matrix_ops = self.matrix_ops
        return (
            f"{self.graph}: lowered {len(lowered)} ops to {types}{emulated}: "
            f"{sum(op.lowered for op in matrix_ops)} of {len(matrix_ops)} matrix ops, "
            f"{self.flops_lowered:.0%} of matrix FLOPs, {self.casts} casts added{compiled}"
        )

    def __str__(self) -> str:
        lines = [self.headline(), f"precision_mode {self.precision_mode or 'not set'}, on {self.device}"]
        lines += [self.measured] * bool(self.measured)
        hints = self._hints()
        named = [hint for hint in hints[:_HINTS_SHOWN] if hint.share >= _NOTABLE]
        # An op with a rule is not left out for larger ones that nothing helps.
        named += [hint for hint in hints[_HINTS_SHOWN:] if hint.policy][:1] * (
            not any(hint.policy for hint in named)
        )
        # Then the headline has said it all.
        if all(
            hint.op.reason == self.why_unchanged and not (hint.op.detail or hint.policy) for hint in hints
        ):
            named = []
        if named:
            lines += ["The largest matrix ops in float32, by share of matrix FLOPs:", *map(str, named)]
        rest = sum(hint.share for hint in hints) - sum(hint.share for hint in named)
        if named and rest >= _NOTABLE:
            lines.append(f"{rest:7.1%}  {len(hints) - len(named)} more")
        lines += filter(None, [self._verdict()])
        if self.assumed_shapes:
            shown = ", ".join(f"{name} {list(shape)}" for name, shape in self.assumed_shapes[:_SHAPES_SHOWN])
            others = len(self.assumed_shapes) - _SHAPES_SHOWN
            lines.append(f"Sizes assumed (see input_shapes): {shown}" + f" and {others} more" * (others > 0))
        kept = collections.defaultdict(list)
        for decision in self.decisions:
            if decision.dtype == FLOAT32:
                kept[decision.reason].append(decision)
        if kept:
            lines.append("Kept in float32:")
        for reason, group in sorted(kept.items(), key=lambda item: -len(item[1])):
            counts = collections.Counter(decision.op for decision in group)
            ops = ", ".join(op for op, _ in counts.most_common(3)) + ", ..." * (len(counts) > 3)
            lines.append(f"{len(group):7}  {reason} ({ops})")
        if self.edits:
            lines.append("Other changes:")
        for reason, count in collections.Counter(edit.reason for edit in self.edits).most_common():
            lines.append(f"{count:7}  {reason}")
        if self.skipped_stages:
            lines.append(f"Stages switched off: {', '.join(self.skipped_stages)}")
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def __repr__(self) -> str:
        return f"<Plan {self.headline()}>"

    def to_json(self) -> str:
        document: dict[str, Any] = {"format": _FORMAT, "version": _VERSION}
        document.update({field.name: getattr(self, field.name) for field in dataclasses.fields(self)})
        document["decisions"] = [decision._asdict() for decision in self.decisions]
        document["edits"] = [{**edit._asdict(), "change": dict(edit.change)} for edit in self.edits]
        document["calls"] = [call._asdict() for call in self.calls]
        return json.dumps(document)

    def save(self, path: str | os.PathLike) -> None:
        """Writes an offline page to browse if the name ends in .html, and otherwise JSON."""
        is_page = Path(path).suffix.lower() in (".html", ".htm")
        files.write_atomically(path, self._page() if is_page else self.to_json())

    def _page(self) -> str:
        order = {id(decision): index for index, decision in enumerate(self.decisions)}
        hints = [
            (order[id(hint.op)], hint.share, hint.policy) for hint in self._hints() if hint.share >= _NOTABLE
        ]
        forward = (op.name for op in self.matrix_ops if not naming.gradient_scope(op.name))
        # Keras puts all layers in a scope that it names after the model.
        scopes = {name.split("/")[0] for name in map(naming.as_written, forward) if "/" in name}
        title = scopes.pop() if len(scopes) == 1 else self.graph
        return report.page(title, self.headline(), self._verdict(), self.to_json(), json.dumps(hints))

    @classmethod
    def load(cls, path: str | os.PathLike) -> Plan:
        """Reads a plan that was saved as JSON. The file may have 256 MiB, and 16 levels of nesting."""
        text = files.read_text(path, _LARGEST_FILE, "a plan")
        try:
            plan: Plan = records.read(cls, files.without_header(json.loads(text), _FORMAT, _VERSION))
        except RecursionError:
            raise ValueError(
                f"{os.fspath(path)} is nested more than {files.MAX_DEPTH} levels deep, the limit for a plan"
            ) from None
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)} is not a castwise plan: {error}") from None
        return plan
