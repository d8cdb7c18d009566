"""The entry points for a GraphDef."""

from __future__ import annotations

import copy
from typing import Any, Iterable

from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.entry import precedence
from castwise.graph_rewrite import history, pipeline
from castwise.graph_rewrite.options import table
from castwise.graph_rewrite.options.checked import from_keywords
from castwise.graph_rewrite.pipeline import Rewritten
from castwise.graph_rewrite.plan import Plan


@table.entry_point
def rewrite(
    graph_def: GraphDef,
    outputs: Iterable[Any] | None = None,
    precision_mode: str | None = None,
    *,
    inputs: Iterable[Any] = (),
    precision_mode_v2: str | None = None,
    policy: table.PolicyOption = None,
    modify_mixlist: table.PathOption = None,
    customize_dtypes: table.PathOption = None,
    target: str | None = None,
    input_shapes: table.ShapesOption = None,
    xla: bool | None = None,
    skip_stages: table.StagesOption = None,
    verify: bool | None = None,
    check_finite: bool | None = None,
) -> Rewritten:
    """Returns a mixed-precision copy of `graph_def` as `.graph_def`, and its `.plan`.

    `outputs` are the tensors that will be fetched, by default those that nothing reads. `inputs` are
    any other than placeholders that will be fed. Both keep their names and types.
    """
    chosen = precedence.flagged(from_keywords(locals()))
    fetches = None if outputs is None else _names(outputs)
    mixed, plan = pipeline.rewrite_graph(
        _checked(graph_def), chosen, _names(inputs), fetches, is_only_graph=True
    )
    history.announce(plan)
    return Rewritten(copy.deepcopy(mixed) if mixed is graph_def else mixed, plan)


def apply_plan(graph_def: GraphDef, plan: Plan) -> GraphDef:
    """Makes the changes that `plan` lists, to a copy of the graph that it was made for.

    It decides nothing, so the result is that of the `rewrite` that gave the plan, on any machine.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"expected a Plan, such as castwise.Plan.load(path), not {type(plan).__name__}")
    mixed = pipeline.apply_plan(_checked(graph_def), plan)
    return copy.deepcopy(mixed) if mixed is graph_def else mixed


def _checked(graph_def: Any) -> GraphDef:
    if not isinstance(graph_def, GraphDef):
        raise TypeError(f"expected a GraphDef, such as graph.as_graph_def(), not {type(graph_def).__name__}")
    return graph_def


def _names(tensors: Iterable[Any]) -> list[str]:
    if isinstance(tensors, str) or hasattr(tensors, "name"):
        tensors = [tensors]
    return [tensor if isinstance(tensor, str) else tensor.name for tensor in tensors]
