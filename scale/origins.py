"""Follows the loss scale through a program, so that a gradient itself shows whether it carries one.

`scale_loss` marks its result. A gradient is marked after the loss that it was taken of, and any other tensor
after the inputs of its op: in eager mode as the op runs, in a graph by walking back from it. A traced
function has a summary, which takes the marks across its calls. Only values that leave TensorFlow lose them.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from castwise.base.tf import definitions, differentiation, eager_context, traced_functions, tracing
from castwise.scale import marks
from castwise.scale.marks import NONE, Kind, Mark, Marks

# The value is the last input of each.
_WRITES = frozenset(
    [f"Assign{how}{kind}" for how in ("", "Add", "Sub") for kind in ("", "VariableOp")]
    + [f"{kind}Scatter{how}" for how in ("Add", "Sub", "Update") for kind in ("", "Resource")]
)
# For each op with functions, the attributes that name those whose results it gives, and its own first inputs.
_CONTROL_FLOW = {
    f"{prefix}{op}": form
    for prefix in ("", "Stateless")
    for op, form in {
        "While": (("body",), 0),
        "If": (("then_branch", "else_branch"), 1),
        "Case": (("branches",), 1),
    }.items()
}
# A running sum would otherwise gather a mark for every scale that there has been.
_MOST_MARKS = 16
_TRACED = "_castwise_traced"


@dataclasses.dataclass
class _Traced:
    """What is known of a graph in which something has been marked."""

    # How many of its ops have been searched for writes.
    searched: int = 0
    # For the position of an input that was taken for a gradient: its supposed scale, or None.
    assumed: dict[int, marks.Scale | None] = dataclasses.field(default_factory=dict)
    summaries: list[_Summary] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Summary:
    results: list[Marks]
    assumed: dict[int, marks.Scale | None]


class _Thread(threading.local):
    stop: Callable[[], None] | None = None
    paused = False


_thread = _Thread()
_summaries: weakref.WeakValueDictionary[str, _Summary] = weakref.WeakValueDictionary()
_users: weakref.WeakSet[Any] = weakref.WeakSet()


def follow_for(user: Any) -> None:
    """Follows the marks for as long as `user` lives."""
    _install()
    _users.add(user)


@functools.lru_cache(maxsize=None)
def _install() -> None:
    differentiation.on_gradients(_differentiate)
    definitions.on_definition(_summarise)


def mark(tensors: Iterable[Any], given: Marks) -> None:
    for tensor in filter(tf.is_tensor, map(marks.values_of, tensors)) if _users else ():
        marks.put(tensor, given)
        if not hasattr(tensor, "numpy"):
            _traced(tensor.graph)
        elif not _thread.stop:
            _thread.stop = eager_context.watch_ops(_follow)


def of(tensors: Sequence[Any]) -> list[Marks]:
    """The marks of each tensor, sparse gradient or variable. Anything else has none."""
    if not _users:
        return [NONE] * len(tensors)
    walk = _Walk()
    return [walk.to(marks.values_of(tensor)) for tensor in tensors]


def assume(given: Marks, scale: marks.Scale | None) -> None:
    """Has each call check that the arguments behind a gradient with these marks carry `scale`."""
    for argument in marks.among(given, Kind.ARGUMENT):
        graph, position = argument.of
        _traced(graph()).assumed[position] = scale


def unfollowed(compute: Callable[[], Any]) -> Any:
    """Passes over ops whose results are marked afresh, or must not be marked."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    _note_writes(graph)
    before, _thread.paused = _thread.paused, True
    try:
        return compute()
    finally:
        _thread.paused = before
        _new_operations(graph)


def _follow(op: str, inputs: Sequence[Any], outputs: Sequence[Any], is_eager: bool) -> None:
    if not is_eager or _thread.paused:
        return
    given = [marks.on(tensor) or NONE for tensor in inputs]
    if not any(given):
        if op == "AssignVariableOp":
            marks.put(inputs[0], NONE)
    elif op in _WRITES:
        marks.put(inputs[0], _written(op, given[0], given[-1]))
    else:
        result = marks.of_result(op, inputs, given)
        if len(result) > _MOST_MARKS:
            result = frozenset(sorted(result, key=lambda each: -each.kind.value)[:_MOST_MARKS])
        for output in filter(marks.can_carry, outputs or ()):
            marks.put(output, result)


def _written(op: str, before: Marks, value: Marks) -> Marks:
    """Only the latest scale counts, since `sum.assign(sum * 0)` would keep them all."""
    keeps = not marks.among(value, *marks.GRADIENTS) and op not in ("Assign", "AssignVariableOp")
    return before if keeps else marks.stored(value)


def _differentiate(targets: list[Any], seeds: list[Any], compute: Callable[[], list[Any]]) -> list[Any]:
    if not _users:
        if _thread.stop:
            _thread.stop()
            _thread.stop = None
        return compute()
    seeded = NONE.union(*of(seeds))
    sources = marks.among(NONE.union(*of(targets)), Kind.LOSS) | marks.among(seeded, *marks.SCALED)
    scales = {source.of for source in sources}
    grads = unfollowed(compute) if len(scales) < 2 else compute()
    rest = marks.among(seeded, *marks.GRADIENTS, Kind.ARGUMENT) - sources
    # Where losses with several scales are summed, each gradient has those that were multiplied into it.
    for grad, found in zip(grads, of(grads) if len(scales) > 1 else [NONE] * len(grads)):
        own = {each.of for each in marks.among(found, Kind.LOSS)} or scales
        mark([grad], rest.union(Mark(Kind.GRADIENT, scale) for scale in own) or marks.one(Kind.PLAIN))
    for scale in scales:
        scale.on_gradients(scale)
    return list(grads)


class _Walk:
    """Finds the marks of a graph's tensors, without recursion and visiting each tensor once."""

    def __init__(self) -> None:
        self._found: dict[int, Marks] = {}
        # So that no id is reused.
        self._asked: list[Any] = []
        self._boundaries: dict[tf.Graph, tuple[dict[int, Any], dict[int, int]]] = {}

    def to(self, tensor: Any) -> Marks:
        if not tf.is_tensor(tensor):
            return NONE
        if not isinstance(tensor, tf.Tensor):
            tensor = tf.convert_to_tensor(tensor)
        self._asked.append(tensor)
        pending = [(tensor, False)]
        while pending:
            each, is_ready = pending.pop()
            if is_ready:
                self._found[id(each)] = self._derived(each)
            elif id(each) not in self._found:
                # This also ends the cycle of a session's loop.
                self._found[id(each)] = NONE
                sources = self._sources(each)
                pending += [(each, True), *((source, False) for source in sources)]
        return self._found[id(tensor)]

    def outside(self, tensor: Any) -> Any:
        """The tensor that this one has captured, through any number of functions."""
        while not hasattr(tensor, "numpy") and id(tensor) in self._boundary(tensor.graph)[0]:
            tensor = self._boundary(tensor.graph)[0][id(tensor)]
        return tensor

    def _boundary(self, graph: tf.Graph) -> tuple[dict[int, Any], dict[int, int]]:
        if graph not in self._boundaries:
            positions = {id(each): at for at, each in enumerate(getattr(graph, "inputs", ()))}
            self._boundaries[graph] = traced_functions.captures_of(graph), positions
            _note_writes(graph)
        return self._boundaries[graph]

    def _sources(self, tensor: Any) -> list[Any]:
        outer = self.outside(tensor)
        if outer is not tensor:
            return [outer]
        is_known = hasattr(tensor, "numpy") or marks.on(tensor) is not None
        return [] if is_known or not marks.can_carry(tensor) else list(tensor.op.inputs)

    def _derived(self, tensor: Any) -> Marks:
        outer = self.outside(tensor)
        if outer is not tensor:
            return self._found[id(outer)]
        if hasattr(tensor, "numpy") or marks.on(tensor) is not None or not marks.can_carry(tensor):
            return marks.on(tensor) or NONE
        position = self._boundary(tensor.graph)[1].get(id(tensor))
        if position is not None:
            return marks.one(Kind.ARGUMENT, (weakref.ref(tensor.graph), position))
        op, inputs = tensor.op, list(tensor.op.inputs)
        given = [self._found.get(id(each), NONE) for each in inputs]
        if op.type in _CONTROL_FLOW:
            return _of_control_flow(tensor, given)
        return marks.of_result(op.type, inputs, given) if any(given) else NONE


def _note_writes(graph: tf.Graph | None) -> None:
    walk = _Walk()
    for op in (op for op in _new_operations(graph) if op.type in _WRITES):
        value = walk.to(list(op.inputs)[-1])
        # A graph also holds the ops that clear a sum, and does not say when they will run.
        if marks.among(value, *marks.GRADIENTS):
            marks.put(walk.outside(op.inputs[0]), marks.stored(value))


def _new_operations(graph: Any) -> list[tf.Operation]:
    traced = getattr(graph, _TRACED, None)
    if traced is None:
        return []
    operations = graph.get_operations()
    new, traced.searched = operations[traced.searched :], len(operations)
    return list(new)


def _of_control_flow(tensor: Any, given: Sequence[Marks]) -> Marks:
    attributes, first = _CONTROL_FLOW[tensor.op.type]
    index, result = tensor.value_index, given[tensor.value_index] if first == 0 else NONE
    for function in tf.nest.flatten([tensor.op.get_attr(key) for key in attributes]):
        summary = _summaries.get(function.name)
        if summary is None or index >= len(summary.results):
            return NONE.union(*given)
        result |= _substituted(summary.results[index], given[first:], lambda scale: scale)
    return result


def _substituted(
    result: Marks, given: Sequence[Marks], reread: Callable[[marks.Scale], marks.Scale]
) -> Marks:
    """The marks of a function's result, as its caller sees them."""
    arguments = marks.among(result, Kind.ARGUMENT)
    own = [Mark(each.kind, each.of and reread(each.of)) for each in result - arguments]
    return NONE.union(own, *(given[each.of[1]] for each in arguments))


def _traced(graph: tf.Graph) -> _Traced:
    traced = getattr(graph, _TRACED, None) or _Traced()
    setattr(graph, _TRACED, traced)
    return traced


def _summarise(function: definitions.Traced) -> None:
    traced = getattr(function.graph, _TRACED, None)
    if traced is None:
        return
    _note_writes(function.graph)
    results = of(function.graph.outputs)
    summary = _summaries[function.name] = _Summary(results, traced.assumed)
    traced.summaries.append(summary)
    if traced.assumed or any(result - marks.among(result, Kind.ARGUMENT) for result in results):
        function.wrap_calls(_call)


def _call(name: str, arguments: Sequence[Any], call: Callable[[Sequence[Any]], Any]) -> Any:
    summary, arguments = _summaries[name], list(arguments)
    needed = {each.of[1] for result in summary.results for each in marks.among(result, Kind.ARGUMENT)}
    positions = sorted(needed.union(summary.assumed))
    given = [NONE] * len(arguments)
    for position, found in zip(positions, of([arguments[at] for at in positions])):
        given[position] = found
    reread = functools.lru_cache(maxsize=None)(lambda scale: scale.again())
    for position, scale in summary.assumed.items():
        arguments[position] = _as_assumed(arguments[position], given[position], scale and reread(scale), name)
    # The function may change the scale, so that is read first.
    results = [_substituted(result, given, reread) for result in summary.results]
    outputs = unfollowed(lambda: call(arguments))
    for output, result in zip(outputs if isinstance(outputs, (list, tuple)) else (), results):
        mark([output], result)
    return outputs


def _as_assumed(argument: Any, given: Marks, scale: marks.Scale | None, function: str) -> Any:
    carried = {each.of for each in marks.among(given, Kind.GRADIENT)}
    is_true = marks.among(given, Kind.UNSCALED, Kind.PLAIN, Kind.UNSCALED_TWICE)
    if not marks.among(given, *marks.GRADIENTS):
        assume(given, scale)
    elif len(carried) > 1 or (is_true if scale else marks.among(given, *marks.SCALED, Kind.UNSCALED_TWICE)):
        raise RuntimeError(
            f"{function} was traced for {'scaled' if scale else 'unscaled'} gradients, and these are not. "
            "Compute and apply the gradients in one tf.function, or apply them outside any."
        )
    elif scale and carried and scale not in carried:
        return argument * tf.cast(scale.tensor / value_of(carried.pop()), argument.dtype)
    return argument


def value_of(scale: marks.Scale) -> tf.Tensor:
    """The number, as a tensor that the graph being built can use."""
    for tensor in (scale.tensor, getattr(scale.key, "last", None)):
        if tensor is not None and (hasattr(tensor, "numpy") or tracing.can_read(tensor)):
            return tensor
    return scale.again().tensor
