"""The Plan: what the pass decided for each op and why, as plain data."""

from __future__ import annotations

import collections
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from castwise.base import files
from castwise.graph_rewrite.graph.precision import BFLOAT16, FLOAT16, FLOAT32

from . import report

_FORMAT = "castwise-plan"
_VERSION = 1
_SHAPES_SHOWN = 6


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
    flops: int | None = None
    # The library function that holds it; empty in the main graph.
    function: str = ""
    inputs: tuple[str, ...] = ()


class Edit(NamedTuple):
    """A change to the graph other than an op's type."""

    kind: str
    name: str
    reason: str
    function: str = ""


@dataclass(frozen=True, repr=False)
class Plan:
    """`print(plan)` gives a summary; `plan["dense/MatMul"]` one op's decision."""

    graph: str
    precision_mode: str | None
    device: str
    decisions: tuple[Decision, ...]
    edits: tuple[Edit, ...] = ()
    casts: int = 0
    # Why nothing was lowered, if nothing was.
    why_unchanged: str = ""
    # The shape that was planned for, for each tensor whose size the graph leaves open.
    assumed_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()

    def __getitem__(self, name: str) -> Decision:
        for decision in self.decisions:
            if decision.name == name:
                return decision
        raise KeyError(f"the plan has no op named {name!r}")

    @property
    def lowered(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.lowered]

    @property
    def matrix_ops(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.flops is not None]

    @property
    def flops_lowered(self) -> float:
        """The share of matrix FLOPs in 16 bits. An op of unknown size counts as an average one."""
        known = [op.flops for op in self.matrix_ops if op.flops]
        average = sum(known) / len(known) if known else 1.0
        weights = [(op.flops or average, op.dtype in (FLOAT16, BFLOAT16)) for op in self.matrix_ops]
        return sum(w for w, low in weights if low) / sum(w for w, _ in weights) if weights else 0.0

    def headline(self) -> str:
        lowered = self.lowered
        if not lowered:
            return f"{self.graph}: nothing lowered: {self.why_unchanged}"
        types = " and ".join(sorted({decision.dtype for decision in lowered}))
        emulated = " (emulated)" if any(decision.emulated for decision in lowered) else ""
        matrix_ops = self.matrix_ops
        return (
            f"{self.graph}: lowered {len(lowered)} ops to {types}{emulated}: "
            f"{sum(op.lowered for op in matrix_ops)} of {len(matrix_ops)} matrix ops, "
            f"{self.flops_lowered:.0%} of matrix FLOPs, {self.casts} casts added"
        )

    def __str__(self) -> str:
        lines = [self.headline(), f"precision_mode {self.precision_mode or 'not set'}, on {self.device}"]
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
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan {self.headline()}>"

    def to_json(self) -> str:
        document = {"format": _FORMAT, "version": _VERSION, **vars(self)}
        document["decisions"] = [decision._asdict() for decision in self.decisions]
        document["edits"] = [edit._asdict() for edit in self.edits]
        return json.dumps(document)

    def save(self, path: str | os.PathLike) -> None:
        """Writes an offline page to browse if the name ends in .html, and otherwise JSON."""
        is_page = Path(path).suffix.lower() in (".html", ".htm")
        files.write_atomically(
            path, report.page(self.headline(), self.to_json()) if is_page else self.to_json()
        )

    @classmethod
    def load(cls, path: str | os.PathLike) -> Plan:
        """Reads a plan that was saved as JSON."""
        try:
            fields = files.without_header(json.loads(Path(path).read_bytes()), _FORMAT, _VERSION)
            decisions = tuple(
                Decision(**{**d, "inputs": tuple(d["inputs"])}) for d in fields.pop("decisions")
            )
            edits = tuple(Edit(**edit) for edit in fields.pop("edits"))
            assumed = tuple((name, tuple(shape)) for name, shape in fields.pop("assumed_shapes", ()))
            return cls(decisions=decisions, edits=edits, assumed_shapes=assumed, **fields)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{os.fspath(path)} is not a castwise plan: {error}") from None
