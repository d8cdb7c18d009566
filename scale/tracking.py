"""Keeps the unit of each tensor: in eager mode as its op runs, and in a graph by interpreting that.

A traced function is interpreted for the units of its arguments and variables before it runs.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Sequence

import tensorflow as tf

from castwise.base.tf import definitions, differentiation, eager_context, tracing
from castwise.base.tf.internals import is_eager, is_zero
from castwise.base.tf.tf_compat import in_function, is_handle, v1
from castwise.base.tf.traced_functions import captures_of
from castwise.scale import gradients, interpreter, units
from castwise.scale.interpreter import Interpreter
from castwise.scale.units import PLAIN, UNKNOWN, WEIGHT, ZERO, Kind, ScaleUnit

# By the id of a live eager tensor: its unit, its hold on the watch, and what removes the entry. In some
# releases, an attribute of the tensor would never be freed.
_marks: dict[int, tuple[ScaleUnit, Any, Any]] = {}
_INTERPRETER, _HAS_RULES, _OUTCOMES = "_castwise_interpreter", "_castwise_has_rules", "_castwise_outcomes"
# Units are kept while one of these lives.
ledgers: weakref.WeakSet[Any] = weakref.WeakSet()


class _Eager(Interpreter):
    def of(self, tensor: Any) -> ScaleUnit:
        return _marks.get(id(tensor), (PLAIN,))[0]

    def put(self, tensor: Any, unit: ScaleUnit) -> None:
        is_variable = tensor.dtype == tf.resource
        if is_variable and (unit == ZERO or (unit.power and unit.kind is Kind.VALUE and is_zero(tensor))):
            unit = PLAIN
        # While scaled gradients are unaccounted for, a true one that is not followed would be taken for them.
        is_rival = unit.is_followed and not is_variable and any(ledger.is_waiting for ledger in ledgers)
        hold = watch.hold() if ledgers and (unit.power or unit.error or is_rival) else None
        _marks[id(tensor)] = unit, hold, weakref.ref(tensor, functools.partial(_marks.pop, id(tensor)))

    def scale(self, manager: Any, tensor: Any) -> ScaleUnit:
        return ScaleUnit(1, float(tensor), manager=manager)


_eager = _Eager(None, {})
watch = eager_context.Watch(_eager.follow)


@functools.lru_cache(maxsize=None)
def install() -> None:
    differentiation.on_gradients(_differentiate)
    definitions.on_definition(_register)
    for function in definitions.defined_so_far():
        _register(function)


def of(tensor: Any) -> ScaleUnit:
    is_symbolic = isinstance(tensor, tf.Tensor) and not is_eager(tensor)
    return (interpreted(tensor.graph) if is_symbolic else _eager).of(tensor)


def interpreted(graph: Any) -> Interpreter:
    """The interpreter of a graph that is being built. Only its calls will show what its arguments carry."""
    current, outer = getattr(graph, _INTERPRETER, None), getattr(graph, "outer_graph", None)
    current = current or Interpreter(graph, interpreted(outer).updates if outer else {})
    setattr(graph, _INTERPRETER, current)
    if current.version == graph.version:
        return current
    captures = captures_of(graph)
    given = [_on_entry(of(captures.get(id(tensor)))) for tensor in getattr(graph, "inputs", ())]
    return current.advance([UNKNOWN if unit == PLAIN else unit for unit in given])


def mark(tensor: Any, rule: Callable[[Interpreter], ScaleUnit]) -> None:
    """Lets `rule` derive the tensor's unit from those of earlier ones, in a function anew for each call."""
    if is_eager(tensor):
        _eager.put(tensor, rule(_eager))
        return
    setattr(tensor, interpreter.RULE, rule)
    for graph in tracing.enclosing_graphs():
        setattr(graph, _HAS_RULES, True)


def _differentiate(targets: Any, seeds: Any, variables: Any, compute: Callable[[], list[Any]]) -> list[Any]:
    if not ledgers or watch.is_paused:
        return compute()
    for handle in variables:
        mark(handle, lambda _: WEIGHT)
        if not is_eager(handle):
            setattr(handle.graph, _INTERPRETER, None)
    terms = list(zip(map(gradients.local, targets), map(gradients.local, seeds)))

    def of_gradient(unit_of: Callable[[Any], ScaleUnit]) -> ScaleUnit:
        parts = [units.product("A gradient", *map(unit_of, term), units.UNSCALED) for term in terms]
        return units.joined("A gradient", parts).checked()

    unit = of_gradient(of)
    with watch.paused():
        grads = gradients.distinct(compute())
    for ledger in ledgers if unit.power or variables else ():
        ledger.note_gradients(unit)
    for values in filter(units.can_carry, map(gradients.values_of, grads)):
        mark(values, lambda current: of_gradient(current.of))
    return grads


def _register(function: definitions.Traced) -> None:
    interpreter.graphs[function.name] = function.graph
    function.wrap_calls(_call)


def _call(function: Any, arguments: Sequence[Any], call: Callable[[Sequence[Any]], Any]) -> Any:
    graph = interpreter.graphs.get(definitions.name_of(function))
    is_involved = ledgers and hasattr(graph, "inputs") and (hasattr(graph, _HAS_RULES) or watch.is_held)
    if tf.executing_eagerly():
        return (
            _checked(graph, list(arguments), call) if is_involved and not watch.is_paused else call(arguments)
        )
    tracing.keep(graph)
    outputs = call(arguments)
    if is_involved:
        # The caller needs checking too, and a session's graph can be checked at once.
        mark(tf.constant(False), lambda _: PLAIN)
    if ledgers and not in_function():
        interpreted(v1.get_default_graph())
    return outputs


def _checked(graph: Any, arguments: list[Any], call: Callable[[Sequence[Any]], Any]) -> Any:
    scale_of = functools.lru_cache(maxsize=None)(lambda manager: float(manager.get_loss_scale()))
    given = [_eager.of(argument) for argument in arguments]
    for position, unit in [pair for pair in enumerate(given) if pair[1].reading]:
        # The function knows only the present scale.
        ratio = isinstance(unit.reading, float) and scale_of(unit.manager) / unit.reading
        if ratio and ratio != 1 and arguments[position].dtype.is_floating:
            arguments[position], ratio = arguments[position] * ratio**unit.power, 1
        given[position] = _on_entry(unit) if ratio == 1 else unit
    error, results, after, updates = _outcome(graph, given)
    if error or any(unit.error for unit in (*results, *after.values())):
        # An argument or a variable may be a sum that is still empty.
        given = [ZERO if u.kind is Kind.VALUE and is_zero(x) else u for x, u in zip(arguments, given)]
        error, results, after, updates = _outcome(graph, given)
    if error:
        raise RuntimeError(error)
    # The function may change the scale, so that is read first.
    on_entry = {unit.manager: scale_of(unit.manager) for unit in (*results, *after.values()) if unit.power}
    with watch.paused():
        outputs = call(arguments)
    written = [(arguments[at], unit) for at, unit in after.items() if is_handle(arguments[at])]
    for tensor, unit in (*zip(outputs or (), results), *written):
        if isinstance(unit.reading, tuple):
            # Updates in a branch or a loop are not counted, so a sum that outlasts them has the latest scale.
            is_latest = unit.reading[1] or (tensor.dtype == tf.resource and unit.manager not in updates)
            number = float(unit.manager.get_loss_scale()) if is_latest else on_entry[unit.manager]
            unit = unit.but(reading=number, scale=None)
        for ledger in ledgers if unit.power and unit.is_followed else ():
            ledger.note_gradients(unit)
        _eager.put(tensor, unit)
    return outputs


def _outcome(graph: Any, given: Sequence[ScaleUnit]) -> tuple[str, Any, Any, Any]:
    """A call's error, or else the units of its results and of the arguments that change, and its updates."""
    known, key = getattr(graph, _OUTCOMES, {}), (len(graph.outputs), *given)
    setattr(graph, _OUTCOMES, known)
    return known.get(key) or known.setdefault(key, _interpret_call(graph, given))


def _interpret_call(graph: Any, given: Sequence[ScaleUnit]) -> tuple[str, Any, Any, Any]:
    try:
        run = Interpreter(graph, {}).advance(given)
    except RuntimeError as error:
        return str(error), (), {}, {}
    after = enumerate(map(run.of, graph.inputs))
    changed = {at: unit for at, unit in after if unit != given[at] or unit.reading or unit == ZERO}
    return "", [*map(run.of, graph.outputs)], changed, run.updates


def _on_entry(unit: ScaleUnit) -> ScaleUnit:
    """The unit of an eager value, for a function that is called while its scale is current."""
    is_relative = isinstance(unit.reading, float) and unit.manager.is_dynamic
    return unit.but(reading=(unit.manager, 0)) if is_relative else unit
