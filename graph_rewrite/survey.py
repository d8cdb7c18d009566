"""Says which ops of an analysed float32 program a setting would lower. It rewrites nothing."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Iterator, NamedTuple

from castwise.base.tf import internals

from . import bridge
from .analysis.program import Program
from .devices.device import Machine
from .graph.scopes import Scopes
from .options.checked import Options
from .options.findings import Findings
from .plan import Decision, Edit
from .policy.matching import Matcher
from .stages import Context, precision
from .stages.precision.decide.choice import COSTLY, OUT_OF_SCOPE, USER_RULE
from .stages.precision.patches import Scale


class Lowering(NamedTuple):
    """What a setting does to an op that is safe in 16 bits, as far as the graph shows."""

    dtype: str
    rounds_result: bool
    # False where a rule of the user's, or `verify=False`, has the last word.
    is_open: bool
    # False if the cost model leaves it in float32, which at other sizes it may not.
    pays: bool
    is_automatic: bool
    # Whether a timing on this machine may overrule the cost model.
    is_timed: bool


def is_checked(options: Options) -> bool:
    """Whether the setting may lower an op that the run-time check has a say in."""
    return options.verifies and bool(options.dtype_on(Machine(options.target).device()))


def decide(program: Program, options: Options, findings: Findings) -> tuple[list[Decision], list[Edit]]:
    options = dataclasses.replace(options, findings=findings)
    names = (node.name for node in program.flow.body)
    machine, rules, scopes = Machine(options.target), Matcher(options.policy, names), Scopes(options.scopes)
    context = Context(
        program, options, machine, rules, bridge.loads, scopes, None, lambda _: (), lambda _: ()
    )
    changes = precision.STAGE.decide(program.bodies, context).items()
    entries = [(body, change) for body, own in changes for change in own]
    return (
        [change for _, change in entries if isinstance(change, Decision)],
        [change.as_edit(precision.STAGE.name, body) for body, change in entries if isinstance(change, Scale)],
    )


def lowerings(
    decisions: Iterable[Decision], edits: Iterable[Edit], options: Options
) -> Iterator[tuple[Decision, Lowering | None]]:
    """For the ops that the setting covers. None is float32."""
    device = Machine(options.target).device()
    dtype, is_automatic = options.dtype_on(device), options.mode.automatic
    is_timed = is_automatic and device.kind == "CPU" and not (options.target or internals.is_deterministic())
    # castwise scales these to fit, so rounding them as they are would mislead.
    scaled = {(edit.call, edit.name) for edit in edits if edit.kind == Scale.__name__.lower()}
    for decision in decisions:
        if (decision.call, decision.name) in scaled:
            yield decision, None
        elif decision.lowered or (dtype and decision.reason == COSTLY):
            is_open = options.verifies and decision.reason != USER_RULE
            low = decision.dtype if decision.lowered else str(dtype)
            yield (
                decision,
                Lowering(
                    low, not decision.results, is_open, decision.lowered, is_automatic, is_open and is_timed
                ),
            )
        elif decision.reason != OUT_OF_SCOPE:
            yield decision, None
