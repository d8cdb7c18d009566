"""The entry point for a GraphDef."""

from __future__ import annotations

from typing import Any, Iterable

from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.graph_rewrite.options.checked import from_keywords
from castwise.graph_rewrite.pipeline import Rewritten, rewrite_graph


def rewrite(
    graph_def: GraphDef,
    outputs: Iterable[Any] | None = None,
    precision_mode: str | None = None,
    *,
    inputs: Iterable[Any] = (),
    **options: Any,
) -> Rewritten:
    """Returns a mixed-precision copy of `graph_def` as `.graph_def`, and its `.plan`.

    `outputs` are the tensors that will be fetched, by default those that nothing reads. `inputs` are
    any other than placeholders that will be fed. Both keep their names and types.
    """
    if not isinstance(graph_def, GraphDef):
        raise TypeError(f"expected a GraphDef, such as graph.as_graph_def(), not {type(graph_def).__name__}")
    chosen = from_keywords(precision_mode, **options)
    fetches = None if outputs is None else _names(outputs)
    result = rewrite_graph(graph_def, chosen, _names(inputs), fetches, is_only_graph=True)
    if result.graph_def is not graph_def:
        return result
    copy = GraphDef()
    copy.CopyFrom(graph_def)
    return result._replace(graph_def=copy)


def _names(tensors: Iterable[Any]) -> list[str]:
    if isinstance(tensors, str) or hasattr(tensors, "name"):
        tensors = [tensors]
    return [tensor if isinstance(tensor, str) else tensor.name for tensor in tensors]
