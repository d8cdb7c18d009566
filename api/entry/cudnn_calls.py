"""Takes cuDNN's calls out of a traced function again, where it is exported or has no GPU to run on."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef

from castwise.base import notices
from castwise.base.tf import eager_context, exporting, gpus
from castwise.base.tf.definitions import Traced
from castwise.entry import cudnn_proof
from castwise.graph_rewrite.graph.linking import original_name
from castwise.graph_rewrite.graph.marks import SETTLED

# Gives a function without the calls, followed by the new functions that it calls.
Unfused = Callable[[], Sequence[FunctionDef]]


class _Holder:
    """A function that has the calls, or calls one that has."""

    def __init__(self, traced: Traced, unfused: Unfused | None, callees: list[_Holder]) -> None:
        self.unfused = unfused and functools.lru_cache(maxsize=1)(unfused)
        self._traced, self._callees, self.is_fused = traced, callees, True

    def unfuse(self) -> None:
        self.is_fused = False
        for callee in (callee for callee in self._callees if callee.is_fused):
            callee.unfuse()
        if self.unfused:
            function, *clones = self.unfused()
            self._traced.replace(function, clones, original_name)


_holders: weakref.WeakValueDictionary[str, _Holder] = weakref.WeakValueDictionary()


def are_in(function: FunctionDef) -> bool:
    return any(node.op == "XlaCustomCallV2" and SETTLED in node.attr for node in function.node_def)


def watch(traced: Traced, unfused: Unfused | None) -> None:
    """Takes each traced function. `unfused` is None if its own nodes and clones have no such call."""
    callees = [_holders[name] for name in traced.callee_names() if name in _holders] if _holders else []
    if not (unfused or callees):
        return
    _watch_exports()
    holder = _holders[traced.name] = _Holder(traced, unfused, callees)
    # It lasts as long as the trace.
    traced.graph.castwise_holders = [*getattr(traced.graph, "castwise_holders", ()), holder]
    traced.wrap_calls(_unfusing, "castwise_unfusing")


def without(library: Iterable[FunctionDef]) -> list[FunctionDef]:
    found: dict[str, FunctionDef] = {}
    for function in library:
        holder = _holders.get(function.signature.name)
        if holder and holder.unfused:
            found.update((each.signature.name, each) for each in holder.unfused())
        # A clone that has the calls serves only a function that is replaced here.
        elif not are_in(function):
            found[function.signature.name] = function
    return list(found.values())


@functools.lru_cache(maxsize=None)
def _watch_exports() -> None:
    exporting.on_meta_graph(_take_out)


def _take_out(graph_def: GraphDef) -> bool:
    if not any(map(are_in, graph_def.library.function)):
        return False
    library = type(graph_def.library)(function=without(graph_def.library.function))
    del graph_def.library.function[:]
    graph_def.library.MergeFrom(library)
    return True


def _unfusing(name: str, arguments: Sequence[Any], call: Callable[[Sequence[Any]], Any]) -> Any:
    holder = _holders.get(name) if tf.executing_eagerly() and not cudnn_proof.is_trial else None
    if holder and holder.is_fused and (not gpus.visible() or "CPU" in eager_context.device()):
        holder.unfuse()
        notices.warn_once(
            "a function that was planned for a GPU is called without one, so its attention is unfused"
        )
    return call(arguments)
